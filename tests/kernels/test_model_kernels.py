"""The C++ model kernels with floating-point weights. The `native` fixture runs a test on each instruction set."""

from itertools import pairwise

import pytest
import torch
from torch.testing import assert_close

from freetoken.kernels import _native
from freetoken.kernels.cpu import CpuKernels
from freetoken.kernels.interface import EXPERT_ALIGN, NO_WINDOW, ForwardBatch
from freetoken.kernels.weight_formats import INT4, INT8
from freetoken.kv_cache import PAGE_SIZE
from tests.support.kernels import (
    POINTWISE,
    assert_experts_are_right,
    assert_pointwise_is_right,
    assert_routes_ties_and_nan,
    each_dtype,
    int32,
    run_matmul,
)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def forward_batch(positions, sequences, page_table):
    positions = int32(positions)
    return ForwardBatch(torch.zeros_like(positions), positions, int32(sequences), int32(page_table))


def test_cpp_and_python_agree_on_the_layout_constants():
    assert _native.PAGE_SIZE == PAGE_SIZE
    assert _native.EXPERT_ALIGN == EXPERT_ALIGN


@each_dtype
@pytest.mark.parametrize(
    ("num_rows", "num_outputs", "num_inputs"), [(1, 1, 1), (3, 33, 31), (13, 100, 65), (110, 70, 960)]
)
def test_matmul_matches_float64(native, dtype, num_rows, num_outputs, num_inputs):
    x = torch.randn(num_rows, num_inputs)
    weights = torch.randn(num_outputs, num_inputs).to(dtype)
    rounded_x = x.bfloat16() if dtype == torch.bfloat16 else x
    expected = (rounded_x.double() @ weights.double().T).float()
    matrix = native.pack(*weights.split(7))
    assert_close(run_matmul(native, x, matrix, num_outputs), expected, atol=3e-4, rtol=0)

    residual = torch.randn(num_rows, num_outputs)
    out = residual.clone()
    native.matmul(x, matrix, out, accumulate=True)
    assert_close(out, residual + expected, atol=3e-4, rtol=0)


@each_dtype
def test_matmul_is_invariant_to_the_batch_and_the_thread_count(native, dtype):
    x = torch.randn(210, 333)
    weights = torch.randn(150, 333).to(dtype)
    matrix = native.pack(weights)
    row_by_row = torch.cat([run_matmul(native, row[None], matrix, 150) for row in x])
    for num_rows in [*range(2, 28), 97, 210]:
        assert torch.equal(run_matmul(native, x[-num_rows:], matrix, 150), row_by_row[-num_rows:])
    for num_threads in (1, 3, 7):
        other = CpuKernels(num_threads, native.name.removeprefix("cpu-"))
        assert torch.equal(run_matmul(other, x, other.pack(weights), 150), row_by_row)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_embed_reads_back_every_16_bit_value(native, dtype):
    table = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).reshape(128, 512)
    out = torch.empty(128, 512)
    native.embed(int32(reversed(range(128))), native.pack(table), out)
    assert_close(out, table.flip(0).float(), atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("width", [1, 15, 72, 961])
@pytest.mark.parametrize("name", POINTWISE)
def test_pointwise_kernels_match_the_reference_and_are_batch_invariant(native, reference, name, width):
    assert_pointwise_is_right(native, reference, name, num_rows=19, width=width)


@pytest.mark.parametrize(
    ("dtype", "weight_format"), [(torch.float32, None), (torch.float16, INT8), (torch.bfloat16, INT4)], ids=str
)
@pytest.mark.parametrize(
    ("num_rows", "num_experts", "top_k", "renormalize"), [(1, 1, 1, True), (70, 5, 2, True), (9, 33, 8, False)]
)
def test_moe_matches_the_reference_and_is_batch_invariant(
    native, reference, dtype, weight_format, num_rows, num_experts, top_k, renormalize
):
    assert_experts_are_right(native, reference, dtype, weight_format, num_rows, num_experts, top_k, renormalize)


def test_every_row_is_routed_to_distinct_experts(native):
    assert_routes_ties_and_nan(native)


class AttentionCase:
    """Two sequences in shuffled pages. The cache starts out full of NaN, so using a stale slot spoils the result."""

    SEQ_LEN = 150
    PAGES_PER_SEQUENCE = 10
    CAPACITY = PAGES_PER_SEQUENCE * PAGE_SIZE

    def __init__(self, num_heads, num_kv_heads, head_dim, dtype):
        self.cache_shape = (2 * self.PAGES_PER_SEQUENCE, num_kv_heads, head_dim, dtype)
        self.out_width = num_heads * head_dim
        self.qkv_width = (num_heads + 2 * num_kv_heads) * head_dim
        self.qkv = torch.randn(2, self.SEQ_LEN, self.qkv_width)
        angles = torch.randn(self.CAPACITY, head_dim // 2)
        self.cos_sin = torch.cat([angles.cos(), angles.sin()], dim=1)
        self.page_table = torch.randperm(2 * self.PAGES_PER_SEQUENCE).reshape(2, -1).tolist()

    def batch(self, start, end):
        """Positions [start, end) of both sequences."""
        positions = list(range(start, end))
        sequences = [0] * len(positions) + [1] * len(positions)
        return forward_batch(positions + positions, sequences, self.page_table)

    def run(self, kernels, window, chunk_boundaries=()):
        """Returns [2, SEQ_LEN, out_width]."""
        cache = kernels.new_kv_layer(*self.cache_shape)
        nans = torch.full((2 * self.CAPACITY, self.qkv_width), torch.nan)
        kernels.rope_and_cache(nans, self.cos_sin, self.batch(0, self.CAPACITY), cache)
        chunks = []
        for start, end in pairwise([0, *chunk_boundaries, self.SEQ_LEN]):
            batch = self.batch(start, end)
            qkv = self.qkv[:, start:end].flatten(0, 1).clone()
            out = torch.empty(len(qkv), self.out_width)
            kernels.rope_and_cache(qkv, self.cos_sin, batch, cache)
            kernels.attention(qkv, batch, cache, 0.2, out, window)
            chunks.append(out.unflatten(0, (2, -1)))
        return torch.cat(chunks, dim=1)


def assert_attention_is_right(native, reference, case, window):
    prefilled = case.run(native, window)
    assert_close(prefilled, case.run(reference, window), atol=2e-5, rtol=0)
    decoded = case.run(native, window, chunk_boundaries=range(1, case.SEQ_LEN))
    assert torch.equal(decoded, prefilled)
    chunked = case.run(native, window, chunk_boundaries=[5, 16, 17, 63, 68, 129])
    assert torch.equal(chunked, prefilled)


@each_dtype
@pytest.mark.parametrize(
    ("num_heads", "num_kv_heads", "head_dim"), [(1, 1, 2), (6, 2, 12), (15, 5, 64), (7, 1, 100), (2, 2, 128)]
)
def test_attention_matches_the_reference_and_is_invariant_to_chunking(
    native, reference, dtype, num_heads, num_kv_heads, head_dim
):
    case = AttentionCase(num_heads, num_kv_heads, head_dim, dtype)
    assert_attention_is_right(native, reference, case, NO_WINDOW)


@pytest.mark.parametrize("window", [1, 2, 5, 16, 37, 100])
@pytest.mark.parametrize(("num_heads", "num_kv_heads", "head_dim"), [(1, 1, 2), (6, 2, 12), (7, 1, 100)])
def test_sliding_window_attention_matches_the_reference_and_is_invariant_to_chunking(
    native, reference, window, num_heads, num_kv_heads, head_dim
):
    case = AttentionCase(num_heads, num_kv_heads, head_dim, torch.bfloat16)
    assert_attention_is_right(native, reference, case, window)


@each_dtype
def test_the_kv_cache_rounds_values_as_torch_does(native, dtype):
    near_float16_overflow = [65504, 65519.9, 65520, 1e6]
    near_float16_subnormals = [0.0, 2**-14, 2**-24, 2**-25, 1.5 * 2**-24]
    ties = [1 + 2**-11, 1 + 2**-8, 1 + 3 * 2**-8]
    edge_cases = torch.tensor(near_float16_overflow + near_float16_subnormals + ties)
    values = torch.cat([edge_cases, torch.randn(500) * torch.logspace(-9, 5, 500)])

    # With a single key, attention returns the cached value itself.
    head_dim = len(values)
    qkv = torch.cat([torch.zeros(2 * head_dim), values])[None]
    batch = forward_batch(positions=[0], sequences=[0], page_table=[[0]])
    cache = native.new_kv_layer(1, 1, head_dim, dtype)
    out = torch.empty(1, head_dim)
    native.rope_and_cache(qkv, torch.ones(1, head_dim), batch, cache)
    native.attention(qkv, batch, cache, 1.0, out)
    assert torch.equal(out[0], values.to(dtype).float())


def test_copy_page_copies_keys_and_values_from_source_to_target(kernels):
    cache = kernels.new_kv_layer(3, 2, 10, torch.bfloat16)
    qkv = torch.randn(PAGE_SIZE, 60)

    def batch_in_page(page):
        return forward_batch(range(PAGE_SIZE), [0] * PAGE_SIZE, [[page]])

    def attend(page):
        out = torch.empty(PAGE_SIZE, 20)
        kernels.attention(qkv, batch_in_page(page), cache, 1.0, out)
        return out

    kernels.rope_and_cache(qkv, torch.ones(PAGE_SIZE, 10), batch_in_page(2), cache)
    expected = attend(2)
    kernels.copy_page(cache, source=2, target=1)
    assert torch.equal(attend(1), expected)
    assert torch.equal(attend(2), expected)


def test_a_replay_reads_the_current_contents_of_its_inputs(kernels):
    x = torch.zeros(2, 8)
    out = torch.zeros(2, 8)
    identity = kernels.pack(torch.eye(8))
    replay = kernels.capture(lambda: kernels.matmul(x, identity, out, accumulate=True))
    for value in (1, 10):
        x.fill_(value)
        replay()
    assert out.eq(11).all()


def test_mismatched_shapes_raise(cpu):
    with pytest.raises(ValueError, match="shapes differ"):
        cpu.matmul(torch.zeros(2, 8), cpu.pack(torch.eye(8)), torch.zeros(1, 8))
    with pytest.raises(ValueError, match="shapes differ"):
        cpu.matmul(torch.zeros(2, 7), cpu.pack(torch.eye(8)), torch.zeros(2, 8))


def test_a_non_contiguous_tensor_raises_instead_of_being_copied(cpu):
    with pytest.raises(TypeError):
        cpu.matmul(torch.zeros(8, 2).T, cpu.pack(torch.eye(8)), torch.zeros(2, 8))
    with pytest.raises(ValueError, match="contiguous"):  # an output may be a slice of columns, and no more
        cpu.matmul(torch.zeros(2, 8), cpu.pack(torch.eye(8)), torch.zeros(8, 2).T)


@pytest.mark.parametrize("token", [-1, 8])
def test_a_token_outside_the_vocabulary_raises(cpu, token):
    with pytest.raises(IndexError, match="vocabulary"):
        cpu.embed(int32([token]), cpu.pack(torch.eye(8)), torch.zeros(1, 8))


@pytest.mark.parametrize("expert", [-1, 1])
def test_an_invalid_expert_id_raises(cpu, expert):
    one_expert = cpu.pack(torch.ones(EXPERT_ALIGN, 8))
    cpu.moe_matmul(torch.zeros(1, 8), one_expert, int32([[0]]), torch.zeros(1, 8))
    with pytest.raises(IndexError):
        cpu.moe_matmul(torch.zeros(1, 8), one_expert, int32([[expert]]), torch.zeros(1, 8))


@pytest.mark.parametrize(
    ("position", "sequence", "page"), [(0, 0, 2), (0, 0, -1), (PAGE_SIZE, 0, 0), (-1, 0, 0), (0, 1, 0), (0, -1, 0)]
)
def test_a_row_outside_the_page_table_or_the_cache_raises(cpu, position, sequence, page):
    cache = cpu.new_kv_layer(2, 1, 8, torch.float32)
    batch = forward_batch([position], [sequence], [[page]])
    with pytest.raises(IndexError, match="outside"):
        cpu.rope_and_cache(torch.zeros(1, 24), torch.ones(32, 8), batch, cache)
    with pytest.raises(IndexError, match="outside"):
        cpu.attention(torch.zeros(1, 24), batch, cache, 1.0, torch.zeros(1, 8))


def test_a_position_past_the_rope_table_raises(cpu):
    cache = cpu.new_kv_layer(1, 1, 8, torch.float32)
    batch = forward_batch(positions=[4], sequences=[0], page_table=[[0]])
    with pytest.raises(IndexError, match="past the context"):
        cpu.rope_and_cache(torch.zeros(1, 24), torch.ones(4, 8), batch, cache)
