"""The C++ kernels on an int8 KV cache. The `native` fixture runs a test on each instruction set."""

import pytest
import torch
from torch.testing import assert_close

from freetoken.kernels import _native
from freetoken.kernels.hadamard import hadamard_size, hadamard_transform
from freetoken.kernels.interface import NO_WINDOW, kv_bytes_per_head
from freetoken.kv_cache import PAGE_SIZE
from tests.support.attention import PagedSequence


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("head_dim", [2, 12, 64, 96])
def test_the_hadamard_transform_spreads_a_channel_over_its_block_and_keeps_products(head_dim):
    matrix = hadamard_transform(torch.eye(head_dim))
    size = hadamard_size(head_dim)
    assert torch.equal(matrix.abs(), torch.block_diag(*[torch.ones(size, size)] * (head_dim // size)))
    assert torch.equal(matrix @ matrix.T, size * torch.eye(head_dim))


@pytest.mark.parametrize("dtype", [torch.int8, torch.float16], ids=str)
def test_the_cache_takes_the_memory_that_is_planned_for_it(dtype):
    num_bytes = _native.KvLayer.num_bytes(_native.Dtype[str(dtype).removeprefix("torch.")], 37, 5, 64)
    assert num_bytes == 37 * PAGE_SIZE * 2 * 5 * kv_bytes_per_head(64, dtype)


@pytest.mark.parametrize(
    ("num_heads", "num_kv_heads", "head_dim", "window", "has_sinks"),
    [
        (1, 1, 2, NO_WINDOW, False),
        (6, 2, 12, 5, True),
        (3, 1, 64, NO_WINDOW, True),
        (7, 1, 100, 37, False),
        (2, 2, 128, NO_WINDOW, False),
        (2, 1, 256, 16, False),
    ],
)
def test_attention_matches_the_reference_and_is_invariant_to_chunking(
    native, reference, num_heads, num_kv_heads, head_dim, window, has_sinks
):
    sequence = PagedSequence(num_heads, num_kv_heads, head_dim, torch.int8, 100, window, has_sinks)
    prefilled = sequence.run(native)
    assert_close(prefilled, sequence.run(reference), atol=2e-5, rtol=0)
    assert torch.equal(sequence.run(native, chunk_boundaries=range(1, 100)), prefilled)
    assert torch.equal(sequence.run(native, chunk_boundaries=[2, 5, 9, 14, 20, 27, 63, 68]), prefilled)


def test_a_value_is_rounded_to_nearest_even_with_a_scale_of_its_own(native):
    sequence = PagedSequence(1, 1, 6, torch.int8, seq_len=4, window=1)  # so each row's output is its own value
    ties = torch.tensor([-127, 0.5, 1.5, -2.5, 3.49, 126.5])
    sequence.qkv[:, -6:] = torch.stack([ties, ties * 2**20, ties * 0, ties * 1e-40])
    rounded = torch.tensor([-127.0, 0, 2, -2, 3, 126])
    assert torch.equal(sequence.run(native), torch.stack([rounded, rounded * 2**20, rounded * 0, rounded * 0]))


def test_an_outlier_channel_of_the_keys_does_not_drown_the_others(native, reference):
    """Such a channel comes from a bias, as in Qwen2. Rounding these keys as they are gives an error of 14%."""
    sequence = PagedSequence(1, 1, 128, torch.int8, seq_len=100)
    sequence.cos_sin[:] = torch.tensor([1.0, 0.0]).repeat_interleave(64)  # as RoPE's slowest channels nearly are
    sequence.qkv[:, 128 + 63] += 60
    rounded = sequence.run(native)
    sequence.dtype = torch.float32
    exact = sequence.run(reference)
    assert 0.001 < (rounded - exact).norm() / exact.norm() < 0.03


@pytest.mark.parametrize("bad_number", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("column", [12 + 5, 24 + 11], ids=["key", "value"])
def test_a_number_that_is_not_finite_reaches_just_the_rows_that_attend_to_it(kernels, reference, column, bad_number):
    sequence = PagedSequence(1, 1, 12, torch.int8, seq_len=40, window=10)
    # torch's attention lets a masked NaN through, so the reference is given one row at a time.
    chunk_boundaries = range(1, 40) if kernels is reference else ()
    expected = sequence.run(kernels, chunk_boundaries)
    expected[20:30] = torch.nan
    sequence.qkv[20, column] = bad_number
    assert_close(sequence.run(kernels, chunk_boundaries), expected, atol=0, rtol=0, equal_nan=True)
