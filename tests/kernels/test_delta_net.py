"""The C++ gated delta rule: it agrees with the reference, and a token has the same bits however it is reached."""

import pytest
import torch
from torch.testing import assert_close

from freetoken.kernels.interface import CONV_SIZE, DeltaNetShape, DeltaNetWeights, ForwardBatch, RecurrentCache
from freetoken.kv_cache.sequence import StateSpan
from tests.support.kernels import int32

NUM_TOKENS = 90
SHAPES = [DeltaNetShape(1, 1, 1, 1), DeltaNetShape(2, 6, 13, 71), DeltaNetShape(1, 2, 128, 128)]


class Layer:
    def __init__(self, kernels, shape):
        torch.manual_seed(0)
        self.kernels = kernels
        self.shape = shape
        self.inputs = torch.randn(NUM_TOKENS, shape.input_width)
        heads = shape.num_value_heads
        self.weights = DeltaNetWeights(
            torch.randn(CONV_SIZE, shape.conv_width), torch.rand(heads) / 9, torch.randn(heads)
        )
        self.cache = RecurrentCache.allocate(3, shape, kernels.device)
        self.cache.states.fill_(torch.nan)
        self.cache.ring.fill_(torch.nan)

    def run(self, *spans):
        """Each span is its inputs, its first position and a `StateSpan`. Returns the outputs of each."""
        positions = int32(position for inputs, start, _ in spans for position in range(start, start + len(inputs)))
        sequences = int32(index for index, (inputs, _, _) in enumerate(spans) for _ in inputs)
        batch = ForwardBatch(positions, positions, sequences, int32([[0]]))
        wider = torch.cat([inputs for inputs, _, _ in spans]).repeat(1, 2)
        out = torch.full((len(positions), self.shape.num_value_heads * self.shape.value_dim), torch.nan)
        state_table = int32(list(state) for _, _, state in spans)
        self.kernels.gated_delta_rule(
            wider[:, : self.shape.input_width], self.weights, batch, state_table, self.cache, out
        )
        return out.split([len(inputs) for inputs, _, _ in spans])

    def all_at_once(self):
        return self.run((self.inputs, 0, StateSpan(2)))[0]


@pytest.fixture(params=SHAPES, ids=str)
def layer(request, native):
    return Layer(native, request.param)


def test_it_matches_the_reference(layer, reference):
    assert_close(layer.all_at_once(), Layer(reference, layer.shape).all_at_once(), atol=1e-5, rtol=1e-4)


def test_rejected_drafts_and_other_sequences_change_no_bit(layer):
    expected = layer.all_at_once()
    start = 0
    for num_right in [1, 2, 16, 1, 16, 16, 5, 3]:
        rows = torch.cat(
            [layer.inputs[start : start + num_right], torch.randn(16 - num_right, layer.shape.input_width)]
        )
        _, out = layer.run((rows.flip(0), 0, StateSpan(0)), (rows, start, StateSpan(1, num_committed_rows=0)))
        assert torch.equal(out[:num_right], expected[start : start + num_right])
        start += num_right


@pytest.mark.parametrize("position", [16, 48, 64], ids=["in the ring", "part way", "at the end"])
def test_a_sequence_goes_on_from_a_snapshot(layer, position):
    expected = layer.all_at_once()
    layer.run((layer.inputs[:17], 0, StateSpan(0, num_committed_rows=10)))
    layer.run((layer.inputs[17:64], 17, StateSpan(0, snapshot_position=position, snapshot_slot=1)))
    layer.cache.copy_slot(1, 0)
    assert torch.equal(layer.run((layer.inputs[position:], position, StateSpan(0)))[0], expected[position:])


def test_rows_that_the_state_has_passed_are_zero(layer):
    expected = layer.all_at_once()
    layer.run((layer.inputs[:20], 0, StateSpan(0)))
    (out,) = layer.run((layer.inputs[18:25], 18, StateSpan(0)))
    assert not out[:2].any()
    assert torch.equal(out[2:], expected[20:25])


@pytest.mark.parametrize(
    ("start", "state"), [(0, StateSpan(3)), (0, StateSpan(0, snapshot_slot=-1)), (40, StateSpan(0))], ids=str
)
def test_an_index_outside_the_cache_raises(cpu, start, state):
    layer = Layer(cpu, SHAPES[0])
    with pytest.raises(IndexError):
        layer.run((layer.inputs[:1], start, state))
