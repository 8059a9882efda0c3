import pytest
import torch
from torch.testing import assert_close

from freetoken.kernels.cuda.attention import SPLITS, SPREAD_ROWS, STRETCH
from freetoken.kernels.interface import NO_WINDOW, ForwardBatch
from freetoken.kernels.reference import ReferenceKernels
from freetoken.kv_cache import PAGE_SIZE
from tests.support.device import DEVICE, blank, each_dtype, ints, random

pytestmark = pytest.mark.gpu
TOLERANCE = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 5e-2}


class Scene:
    """Two sequences in shuffled pages. A row is `(sequence, position)`, and `(-1, -1)` is padding."""

    def __init__(self, heads, kv_heads, head_dim, dtype, length):
        pages = length // PAGE_SIZE + 1
        self.shape, self.width = (2 * pages, kv_heads, head_dim, dtype), heads * head_dim
        self.qkv = random(2, length, (heads + 2 * kv_heads) * head_dim)
        angles = random(length, head_dim // 2)
        self.rotations = torch.cat([angles.cos(), angles.sin()], 1)
        self.pages = ints(torch.randperm(2 * pages).tolist()).view(2, pages)

    def cache(self, kernels):
        """Full, as if by drafts that were right. Torch fills it, which is quicker than the interpreter."""
        twin = ReferenceKernels(DEVICE)
        filled = twin.new_kv_layer(*self.shape).fill_(torch.nan)
        self.store(twin, filled, rows(0, 0, len(self.rotations)) + rows(1, 0, len(self.rotations)))
        if kernels.name == twin.name:
            return filled
        cache = kernels.new_kv_layer(*self.shape)
        for half, content in zip(cache, filled, strict=True):
            half.copy_(content.transpose(1, 2))
        return cache

    def store(self, kernels, cache, rows):
        sequences, positions = map(ints, zip(*rows, strict=True))
        qkv, batch = self.qkv[sequences, positions], ForwardBatch(positions, positions, sequences, self.pages)
        kernels.rope_and_cache(qkv, self.rotations, batch, cache)
        return qkv, batch

    def attend(self, kernels, cache, rows, window=NO_WINDOW):
        out = blank(len(rows), self.width)
        kernels.attention(*self.store(kernels, cache, rows), cache, 0.2, out, window)
        return out


def rows(sequence, first, end):
    return [(sequence, position) for position in range(first, end)]


@each_dtype
@pytest.mark.parametrize("shape", [(1, 1, 2), (6, 2, 12), (7, 1, 100), (4, 1, 128)], ids=str)
def test_attention_matches_torch_from_an_empty_cache(triton, twin, dtype, shape):
    scene, results = Scene(*shape, dtype, length=20), []
    for kernels in (triton, twin):
        cache = kernels.new_kv_layer(*scene.shape)
        steps = [rows(0, 0, 14) + rows(1, 0, 1), rows(1, 1, 2) + rows(0, 14, 18)]
        results.append(torch.cat([scene.attend(kernels, cache, step) for step in steps]))
    assert_close(*results, atol=TOLERANCE[dtype], rtol=0)


@each_dtype
@pytest.mark.parametrize("edge", [40, STRETCH, SPLITS * STRETCH, SPLITS * STRETCH + 3 * STRETCH])
def test_a_row_gets_the_same_bits_in_prefill_decoding_and_verification(triton, twin, dtype, edge):
    scene = Scene(3, 1, 16, dtype, length=edge + SPREAD_ROWS)
    cache, chunk = scene.cache(triton), rows(0, edge - 30, edge + SPREAD_ROWS - 20)
    whole = scene.attend(triton, cache, chunk)
    assert_close(whole, scene.attend(twin, scene.cache(twin), chunk), atol=TOLERANCE[dtype], rtol=0)
    for first, end in [(29, 30), (30, 31), (27, 33)]:
        assert torch.equal(scene.attend(triton, cache, chunk[first:end]), whole[first:end])
    shared = scene.attend(triton, cache, [*rows(1, edge, edge + 19), *chunk[28:32], (-1, -1)])
    assert torch.equal(shared[19:23], whole[28:32])


@pytest.mark.parametrize(("edge", "window"), [(40, 1), (STRETCH, 21), (SPLITS * STRETCH + STRETCH, STRETCH + 5)])
def test_so_does_a_row_with_a_window(triton, twin, edge, window):
    scene = Scene(3, 1, 16, torch.float16, length=edge + SPREAD_ROWS)
    cache, chunk = scene.cache(triton), rows(0, edge - 30, edge + SPREAD_ROWS - 20)
    whole = scene.attend(triton, cache, chunk, window)
    assert_close(whole, scene.attend(twin, scene.cache(twin), chunk, window), atol=TOLERANCE[torch.float16], rtol=0)
    for first, end in [(29, 30), (50, 51), (32, 38)]:
        assert torch.equal(scene.attend(triton, cache, chunk[first:end], window), whole[first:end])


def test_padding_leaves_the_cache_alone_and_gives_zeros(triton):
    scene = Scene(2, 1, 16, torch.float16, length=4)
    cache = triton.new_kv_layer(*scene.shape)
    assert not scene.attend(triton, cache, [(-1, -1)] * 2).any()
    assert not any(half.any() for half in cache)


@pytest.mark.parametrize("poison", [torch.nan, torch.inf, 1e6])
def test_a_draft_that_overflows_does_not_spoil_the_rows_before_it(triton, poison):
    scene = Scene(2, 1, 16, torch.float16, length=4)
    cache = triton.new_kv_layer(*scene.shape)
    expected = scene.attend(triton, cache, rows(0, 0, 3))
    scene.qkv[0, 3] = poison
    assert torch.equal(scene.attend(triton, cache, rows(0, 0, 4))[:3], expected)


def test_a_copied_page_holds_the_same_keys_and_values(triton):
    scene = Scene(2, 2, 10, torch.float16, length=4)
    cache = scene.cache(triton)
    triton.copy_page(cache, *scene.pages[:, 0].tolist())
    scene.qkv[1, 3] = scene.qkv[0, 3]
    assert torch.equal(*scene.attend(triton, cache, [(0, 3), (1, 3)]))
