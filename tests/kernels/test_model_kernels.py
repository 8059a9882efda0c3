from itertools import pairwise

import pytest
import torch
from torch.testing import assert_close

from freetoken.kernels import _native
from freetoken.kernels.cpu import CpuKernels
from freetoken.kernels.interface import EXPERT_ALIGN, NO_WINDOW, ForwardBatch
from freetoken.kv_cache import PAGE_SIZE
from tests.support.kernels import (
    POINTWISE,
    assert_experts_are_right,
    assert_pointwise_is_right,
    assert_routes_ties_and_nan,
)

each_dtype = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def ints(values):
    return torch.tensor(list(values), dtype=torch.int32)


def product(kernels, x, matrix, outputs):
    out = torch.full((len(x), outputs), torch.nan)
    kernels.matmul(x, matrix, out)
    return out


def test_both_sides_agree_on_the_layouts():
    assert (_native.PAGE_SIZE, _native.EXPERT_ALIGN) == (PAGE_SIZE, EXPERT_ALIGN)


@each_dtype
@pytest.mark.parametrize(("rows", "outputs", "inputs"), [(1, 1, 1), (3, 33, 31), (13, 100, 65), (110, 70, 960)])
def test_matmul_matches_float64(native, dtype, rows, outputs, inputs):
    x, weights, start = torch.randn(rows, inputs), torch.randn(outputs, inputs).to(dtype), torch.randn(rows, outputs)
    expected = ((x.bfloat16() if dtype == torch.bfloat16 else x).double() @ weights.double().T).float()
    matrix = native.pack(*weights.split(7))
    assert_close(product(native, x, matrix, outputs), expected, atol=3e-4, rtol=0)
    total = start.clone()
    native.matmul(x, matrix, total, accumulate=True)
    assert_close(total, start + expected, atol=3e-4, rtol=0)


@each_dtype
def test_matmul_gives_a_row_the_same_bits_in_any_batch_and_on_any_threads(native, dtype):
    x, weights = torch.randn(210, 333), torch.randn(150, 333).to(dtype)
    matrix = native.pack(weights)
    alone = torch.cat([product(native, row[None], matrix, 150) for row in x])
    for rows in [*range(2, 28), 97, 210]:
        assert torch.equal(product(native, x[-rows:], matrix, 150), alone[-rows:])
    for threads in (1, 3, 7):
        other = CpuKernels(threads, native.name.removeprefix("cpu-"))
        assert torch.equal(product(other, x, other.pack(weights), 150), alone)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_embed_reads_back_every_16_bit_value(native, dtype):
    table = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).reshape(128, 512)
    out = torch.empty(128, 512)
    native.embed(ints(reversed(range(128))), native.pack(table), out)
    assert_close(out, table.flip(0).float(), atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("width", [1, 15, 72, 961])
@pytest.mark.parametrize("kernel", POINTWISE)
def test_norms_and_activations_match_torch_and_are_row_invariant(native, reference, kernel, width):
    assert_pointwise_is_right(native, reference, kernel, 19, width)


@pytest.mark.parametrize(("dtype", "bits"), [(torch.float32, None), (torch.float16, 8), (torch.bfloat16, 4)], ids=str)
@pytest.mark.parametrize(
    ("rows", "total", "taken", "normalize"), [(1, 1, 1, True), (70, 5, 2, True), (9, 33, 8, False)]
)
def test_experts_match_torch_and_are_row_invariant(native, reference, dtype, bits, rows, total, taken, normalize):
    assert_experts_are_right(native, reference, dtype, bits, rows, total, taken, normalize)


def test_any_row_chooses_distinct_experts(native):
    assert_routes_ties_and_nan(native)


class Attention:
    """Two sequences in shuffled pages of a cache that starts out full of NaN."""

    length = 150

    def __init__(self, heads, kv_heads, head_dim, dtype):
        self.shape, self.width = (20, kv_heads, head_dim, dtype), heads * head_dim
        self.qkv = torch.randn(2, self.length, (heads + 2 * kv_heads) * head_dim)
        angles = torch.randn(160, head_dim // 2)
        self.rotations = torch.cat([angles.cos(), angles.sin()], 1)
        self.pages = torch.randperm(20, dtype=torch.int32).reshape(2, 10)

    def batch(self, start, end):
        positions = ints([*range(start, end)] * 2)
        return ForwardBatch(positions, positions, ints([0] * (end - start) + [1] * (end - start)), self.pages)

    def __call__(self, kernels, cuts, window=NO_WINDOW):
        cache, outs = kernels.new_kv_layer(*self.shape), []
        kernels.rope_and_cache(
            torch.full((320, self.qkv.shape[2]), torch.nan), self.rotations, self.batch(0, 160), cache
        )
        for start, end in pairwise([0, *cuts, self.length]):
            qkv, out = self.qkv[:, start:end].flatten(0, 1).clone(), torch.empty(2 * (end - start), self.width)
            kernels.rope_and_cache(qkv, self.rotations, self.batch(start, end), cache)
            kernels.attention(qkv, self.batch(start, end), cache, 0.2, out, window)
            outs.append(out.unflatten(0, (2, -1)))
        return torch.cat(outs, 1)


@each_dtype
@pytest.mark.parametrize("shape", [(1, 1, 2), (6, 2, 12), (15, 5, 64), (7, 1, 100), (2, 2, 128)], ids=str)
def test_attention_matches_torch_and_ignores_chunking(native, reference, dtype, shape):
    attention = Attention(*shape, dtype)
    whole = attention(native, [])
    assert_close(whole, attention(reference, []), atol=2e-5, rtol=0)
    assert torch.equal(attention(native, range(1, 150)), whole)
    assert torch.equal(attention(native, [5, 16, 17, 63, 68, 129]), whole)


@pytest.mark.parametrize("window", [1, 2, 5, 16, 37, 100])
@pytest.mark.parametrize("shape", [(1, 1, 2), (6, 2, 12), (7, 1, 100)], ids=str)
def test_so_does_attention_in_a_window(native, reference, shape, window):
    attention = Attention(*shape, torch.bfloat16)
    whole = attention(native, [], window)
    assert_close(whole, attention(reference, [], window), atol=2e-5, rtol=0)
    assert torch.equal(attention(native, range(1, 150), window), whole)
    assert torch.equal(attention(native, [5, 16, 17, 63, 68, 129], window), whole)


@each_dtype
def test_the_cache_rounds_values_as_torch_does(native, dtype):
    edges = [
        0.0,
        65504,
        65519.9,
        65520,
        1e6,
        2**-14,
        2**-24,
        2**-25,
        1.5 * 2**-24,
        1 + 2**-11,
        1 + 2**-8,
        1 + 3 * 2**-8,
    ]
    values = torch.cat([torch.tensor(edges), torch.randn(500) * torch.logspace(-9, 5, 500)])
    qkv, out = torch.cat([torch.zeros(1024), values])[None], torch.empty(1, 512)
    batch, cache = ForwardBatch(*[ints([0])] * 3, ints([0])[None]), native.new_kv_layer(1, 1, 512, dtype)
    native.rope_and_cache(qkv, torch.ones(1, 512), batch, cache)
    native.attention(qkv, batch, cache, 1.0, out)
    assert torch.equal(out[0], values.to(dtype).float())


def test_a_captured_step_reads_its_inputs_anew(kernels):
    x, out, matrix = torch.zeros(2, 8), torch.zeros(2, 8), kernels.pack(torch.eye(8))
    replay = kernels.capture(lambda: kernels.matmul(x, matrix, out, accumulate=True))
    for value in (1, 10):
        x.fill_(value)
        replay()
    assert out.eq(11).all()


def test_bad_shapes_and_indices_raise_instead_of_touching_memory(cpu):
    matrix, cache = cpu.pack(torch.eye(8)), cpu.new_kv_layer(2, 1, 8, torch.float32)
    with pytest.raises(ValueError, match="shapes differ"):
        cpu.matmul(torch.zeros(2, 8), matrix, torch.zeros(1, 8))
    with pytest.raises(TypeError):
        cpu.matmul(torch.zeros(2, 8), matrix, torch.zeros(8, 2).T)
    with pytest.raises(IndexError, match="vocabulary"):
        cpu.embed(ints([8]), matrix, torch.zeros(1, 8))
    with pytest.raises(IndexError):
        cpu.moe_matmul(torch.zeros(1, 8), matrix, ints([1])[None], torch.zeros(1, 8))
    for position, sequence, page in [(0, 0, 2), (16, 0, 0), (-1, 0, 0), (0, 1, 0)]:
        batch = ForwardBatch(ints([0]), ints([position]), ints([sequence]), ints([page])[None])
        with pytest.raises(IndexError, match="outside"):
            cpu.rope_and_cache(torch.zeros(1, 24), torch.ones(32, 8), batch, cache)


def test_a_copied_page_holds_the_same_keys_and_values(kernels):
    cache, qkv, outs = kernels.new_kv_layer(3, 2, 10, torch.bfloat16), torch.randn(16, 60), torch.empty(2, 16, 20)
    batches = [ForwardBatch(ints(range(16)), ints(range(16)), ints([0] * 16), ints([page])[None]) for page in (2, 1)]
    kernels.rope_and_cache(qkv, torch.ones(16, 10), batches[0], cache)
    kernels.copy_page(cache, 2, 1)
    for batch, out in zip(batches, outs, strict=True):
        kernels.attention(qkv, batch, cache, 1.0, out)
    assert torch.equal(*outs)
