from itertools import pairwise
from typing import NamedTuple

import pytest
import torch
from torch.testing import assert_close

from freetoken.kernels.interface import (
    CONV_SIZE,
    RING_SIZE,
    DeltaNetShape,
    DeltaNetWeights,
    ForwardBatch,
    RecurrentCache,
)
from freetoken.kv_cache.sequence import StateSpan
from tests.support.device import DEVICE, HAS_GPU, int32_tensor, nans, randn

pytestmark = pytest.mark.gpu

QWEN3_5_SHAPE = DeltaNetShape(16, 32, 128, 128)
SHAPE = QWEN3_5_SHAPE if HAS_GPU else DeltaNetShape(1, 1, 6, 5)  # the interpreter runs one program at a time
SEQ_LEN = RING_SIZE + 6
NUM_SLOTS = 4
COMMIT_NOTHING = -(1 << 30)


class Span(NamedTuple):
    inputs: torch.Tensor
    start: int
    state: StateSpan = StateSpan()


class Layer:
    """Random weights, and the inputs of one sequence."""

    def __init__(self, shape):
        self.shape = shape
        decay_rates = randn(shape.num_value_heads).sigmoid() / 10  # so that a state remembers the whole sequence
        self.weights = DeltaNetWeights(randn(CONV_SIZE, shape.conv_width), decay_rates, randn(shape.num_value_heads))
        self.inputs = randn(SEQ_LEN, shape.input_width)

    def new_cache(self):
        """Full of garbage, as a slot is when a sequence gets it."""
        cache = RecurrentCache.allocate(NUM_SLOTS, self.shape, DEVICE)
        cache.states.fill_(torch.nan)
        cache.ring.fill_(torch.nan)
        cache.positions.fill_(7)
        return cache

    def span(self, start, end, **state):
        return Span(self.inputs[start:end], start, StateSpan(**state))

    def run(self, kernels, cache, *spans, num_padding_rows=0):
        """The state table has the spans in reverse, and an unused row. The inputs are a slice of wider rows."""
        padding = [-1] * num_padding_rows
        positions = int32_tensor([span.start + row for span in spans for row in range(len(span.inputs))] + padding)
        sequences = int32_tensor([len(spans) - i for i, span in enumerate(spans) for _ in span.inputs] + padding)
        state_table = int32_tensor([StateSpan(NUM_SLOTS - 1), *(span.state for span in reversed(spans))])
        batch = ForwardBatch(torch.zeros_like(positions), positions, sequences, state_table[:, :1])
        inputs = nans(len(positions), self.shape.input_width + 16)[:, :-16]
        inputs[: len(positions) - num_padding_rows] = torch.cat([span.inputs for span in spans])
        out = nans(len(positions), self.shape.num_value_heads * self.shape.value_dim)
        kernels.gated_delta_rule(inputs, self.weights, batch, state_table, cache, out)
        return out


@pytest.fixture(scope="module")
def layer():
    torch.manual_seed(0)
    return Layer(SHAPE)


@pytest.fixture(scope="module")
def expected(triton, layer):
    return layer.run(triton, layer.new_cache(), layer.span(0, SEQ_LEN))


def assert_is_untouched(cache, slot):
    assert cache.states[slot].isnan().all()
    assert cache.ring[slot].isnan().all()
    assert cache.positions[slot] == 7


@pytest.mark.parametrize(
    "shape", [DeltaNetShape(1, 1, 1, 1), DeltaNetShape(2, 4, 12, 20), DeltaNetShape(1, 1, 128, 40)], ids=str
)
def test_outputs_and_caches_match_the_reference(triton, reference, shape):
    layer = Layer(shape)
    layer.inputs[1, -1] = 200  # beyond the range of exp, in the decay's softplus

    def two_steps(kernels):
        cache = layer.new_cache()
        first = layer.run(kernels, cache, layer.span(0, 4, slot=2, num_committed_rows=3))
        second = layer.run(kernels, cache, layer.span(4, 6, slot=2, snapshot_position=5, snapshot_slot=1))
        # Only the convolution's inputs matter in a snapshot's ring.
        return first, second, cache.states, cache.positions, cache.ring[2], cache.ring[1, :, : shape.conv_width]

    assert_close(two_steps(triton), two_steps(reference), atol=1e-5, rtol=1e-4, equal_nan=True)


def test_a_sequence_longer_than_the_ring_matches_the_reference(reference, layer, expected):
    assert_close(expected, layer.run(reference, layer.new_cache(), layer.span(0, SEQ_LEN)), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("cuts", [range(1, SEQ_LEN), (2, 5, 21), (RING_SIZE + 2,)], ids=str)
def test_no_cutting_into_batches_changes_a_bit(triton, layer, expected, cuts):
    cache = layer.new_cache()
    outputs = [layer.run(triton, cache, layer.span(start, end)) for start, end in pairwise([0, *cuts, SEQ_LEN])]
    assert torch.equal(torch.cat(outputs), expected)


def test_other_sequences_and_padding_rows_change_no_bit(triton, layer, expected):
    cache = layer.new_cache()
    overflowed = Span(nans(2, SHAPE.input_width), 0, StateSpan(slot=0))
    out = layer.run(triton, cache, layer.span(0, 5, slot=2), overflowed, layer.span(0, 1, slot=1), num_padding_rows=3)
    assert torch.equal(out[:5], expected[:5])
    assert out[5:7].isnan().all()
    assert torch.equal(out[7], expected[0])
    assert out[8:].eq(0).all()

    # The last span takes over the slot that holds NaN.
    out = layer.run(triton, cache, layer.span(1, 4, slot=1), layer.span(5, 6, slot=2), layer.span(0, 2, slot=0))
    assert torch.equal(out, expected[[1, 2, 3, 5, 0, 1]])
    assert_is_untouched(cache, 3)


def test_a_span_is_found_across_and_after_the_first_block_of_rows(triton, layer, expected):
    """The stored state has passed the first span, so that its many rows cost the interpreter nothing."""
    cache = layer.new_cache()
    cache.positions[0] = 1000
    passed = Span(randn(254, SHAPE.input_width), 1, StateSpan(slot=0))
    out = layer.run(triton, cache, passed, layer.span(0, 4, slot=1), layer.span(0, 2, slot=2), num_padding_rows=1)
    assert out[:254].eq(0).all()
    assert torch.equal(out[254:-1], expected[[0, 1, 2, 3, 0, 1]])


def test_a_batch_of_padding_alone_leaves_the_cache_alone(triton, layer):
    """Such a batch is the warm-up of a capture, and a self-draft's runs on its target's cache."""
    cache = layer.new_cache()
    assert layer.run(triton, cache, layer.span(0, 0), num_padding_rows=2).eq(0).all()
    for slot in range(NUM_SLOTS):
        assert_is_untouched(cache, slot)


def test_rejected_drafts_change_no_bit(triton, layer, expected):
    """As in decoding, a step stores the state as it is before its first row. The last steps wrap around the ring."""
    cache = layer.new_cache()
    start = RING_SIZE - 7
    layer.run(triton, cache, layer.span(0, start))
    for num_accepted in (0, 3, 1, 2, 0):
        end = start + 1 + num_accepted
        inputs = torch.cat([layer.inputs[start:end], nans(3 - num_accepted, SHAPE.input_width)])
        out = layer.run(triton, cache, Span(inputs, start, StateSpan(num_committed_rows=0)))
        assert torch.equal(out[: end - start], expected[start:end])
        assert cache.positions[0] == start
        start = end


def test_a_state_catches_up_from_as_far_behind_as_the_ring_reaches(triton, layer, expected):
    cache = layer.new_cache()
    layer.run(triton, cache, layer.span(0, 4))
    state = cache.states[0].clone()
    end = 4 + RING_SIZE - (CONV_SIZE - 1)
    assert torch.equal(layer.run(triton, cache, layer.span(4, end, num_committed_rows=COMMIT_NOTHING)), expected[4:end])
    assert torch.equal(cache.states[0], state)

    assert torch.equal(layer.run(triton, cache, layer.span(end, end + 2, num_committed_rows=-2)), expected[end:][:2])
    assert cache.positions[0] == end - 2
    assert torch.equal(layer.run(triton, cache, layer.span(end + 2, SEQ_LEN)), expected[end + 2 :])


def test_rows_that_the_state_has_passed_give_zeros_and_do_not_move_it_back(triton, layer, expected):
    cache = layer.new_cache()
    layer.run(triton, cache, layer.span(0, 6))
    out = layer.run(triton, cache, layer.span(4, 8, num_committed_rows=1))
    assert out[:2].eq(0).all()
    assert torch.equal(out[2:], expected[6:8])
    assert cache.positions[0] == 6


@pytest.mark.parametrize(
    ("position", "end"),
    [(2, 7), (5, 7), (7, 7), (6, SEQ_LEN)],
    ids=["while catching up", "with history in the ring", "at the last row", "before the ring is overwritten"],
)
def test_a_sequence_goes_on_from_a_snapshot_with_the_same_bits(triton, layer, expected, position, end):
    cache = layer.new_cache()
    layer.run(triton, cache, layer.span(0, 4, num_committed_rows=1))
    layer.run(triton, cache, layer.span(4, end, snapshot_position=position, snapshot_slot=2))
    cache.copy_slot(2, 1)
    assert torch.equal(layer.run(triton, cache, layer.span(position, 10, slot=1)), expected[position:10])


@pytest.mark.parametrize("position", [3, 4, 7])
def test_no_snapshot_is_taken_at_a_position_that_the_state_does_not_pass(triton, layer, position):
    cache = layer.new_cache()
    layer.run(triton, cache, layer.span(0, 4))
    layer.run(triton, cache, layer.span(4, 6, snapshot_position=position, snapshot_slot=2))
    assert_is_untouched(cache, 2)
