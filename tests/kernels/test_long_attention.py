"""The C++ attention kernels on sequences that pass several chunks of keys and more than one slab of pages."""

import pytest
import torch
from torch.testing import assert_close

from freetoken.kernels.cpu import CpuKernels
from freetoken.kernels.interface import NO_WINDOW
from tests.support.attention import PagedSequence

KV_CHUNK = 256  # kKvChunk in kv_cache.h
SEQ_LEN = 3 * KV_CHUNK + 20

each_kv_dtype = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.int8], ids=str)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="module")
def pools(native):
    """One thread never splits a group of queries, and three split every group of a small batch."""
    return [CpuKernels(num_threads, native.name.removeprefix("cpu-")) for num_threads in (1, 3)]


@each_kv_dtype
@pytest.mark.parametrize(
    ("num_heads", "num_kv_heads", "head_dim", "window", "has_sinks"),
    [(2, 2, 64, NO_WINDOW, False), (5, 1, 20, NO_WINDOW, True), (3, 1, 16, 3, False), (2, 1, 16, KV_CHUNK + 7, True)],
)
def test_a_row_gets_the_same_bits_however_its_chunks_are_shared(
    pools, reference, dtype, num_heads, num_kv_heads, head_dim, window, has_sinks
):
    sequence = PagedSequence(num_heads, num_kv_heads, head_dim, dtype, SEQ_LEN, window, has_sinks)
    prefilled = sequence.run(pools[0])
    assert_close(prefilled, sequence.run(reference), atol=2e-5, rtol=0)

    # Steps of a few rows that end at, start at and straddle a boundary of the chunks, or that of a window's start.
    boundaries = [KV_CHUNK - 1, KV_CHUNK, KV_CHUNK + 1, KV_CHUNK + 4]
    boundaries += [2 * KV_CHUNK - 3, 2 * KV_CHUNK + 4, 2 * KV_CHUNK + 9, 3 * KV_CHUNK - 9, SEQ_LEN - 1]
    for kernels in pools:
        assert torch.equal(sequence.run(kernels, boundaries), prefilled)


@each_kv_dtype
@pytest.mark.parametrize("column", [8, 16], ids=["key", "value"])
@pytest.mark.parametrize("position", [0, KV_CHUNK + 5, 3 * KV_CHUNK])
def test_a_nan_in_any_chunk_survives_the_merges(pools, dtype, column, position):
    sequence = PagedSequence(1, 1, 8, dtype, 3 * KV_CHUNK + 1)
    sequence.qkv[position, column] = torch.nan
    for kernels in pools:
        has_nan = sequence.run(kernels, [3 * KV_CHUNK]).isnan().any(1)
        assert torch.equal(has_nan, torch.arange(len(has_nan)) >= position)


def test_chunks_whose_scores_are_far_apart_merge_without_overflow(pools, reference):
    sequence = PagedSequence(1, 1, 8, torch.float32, SEQ_LEN)
    sequence.qkv[KV_CHUNK : 2 * KV_CHUNK, 8:16] *= 200
    for kernels in pools:
        assert_close(sequence.run(kernels, [SEQ_LEN - 1]), sequence.run(reference), atol=1e-3, rtol=0)


@each_kv_dtype
def test_pages_are_copied_between_a_whole_slab_and_the_last(kernels, dtype):
    sequence = PagedSequence(2, 2, 10, dtype, SEQ_LEN, window=20)
    cache = sequence.stale_cache(kernels)
    sequence.page_table[0, :2] = torch.tensor([3, sequence.num_pages - 1])
    sequence.attend(kernels, cache, 0, 20)
    expected = sequence.attend(kernels, cache, 19, 20)
    for index, target in enumerate([sequence.num_pages - 2, 4]):
        kernels.copy_page(cache, int(sequence.page_table[0, index]), target)
        sequence.page_table[0, index] = target
    assert torch.equal(sequence.attend(kernels, cache, 19, 20), expected)
