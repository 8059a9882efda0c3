import pytest
import torch
from torch.testing import assert_close

from freetoken.kernels.cuda.attention import KV_CHUNK, MAX_ROWS_FOR_PARALLEL_SPLITS, NUM_SPLITS
from freetoken.kernels.interface import NO_WINDOW, ForwardBatch
from freetoken.kernels.reference import ReferenceKernels
from freetoken.kv_cache import PAGE_SIZE
from tests.support.device import DEVICE, each_dtype, int32_tensor, nans, randn

pytestmark = pytest.mark.gpu

TOLERANCE = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 5e-2}
SCALE = 0.2
PADDING_ROW = (-1, -1)


def rows_of(seq, start, end):
    """A row is `(sequence, position)`."""
    return [(seq, position) for position in range(start, end)]


class AttentionInputs:
    """Random queries, keys and values for two sequences, whose pages are shuffled."""

    def __init__(self, num_heads, num_kv_heads, head_dim, dtype, seq_len):
        pages_per_seq = seq_len // PAGE_SIZE + 1
        self.seq_len = seq_len
        self.kv_layer_args = (2 * pages_per_seq, num_kv_heads, head_dim, dtype)
        self.out_width = num_heads * head_dim
        self.qkv = randn(2, seq_len, (num_heads + 2 * num_kv_heads) * head_dim)
        angles = randn(seq_len, head_dim // 2)
        self.cos_sin = torch.cat([angles.cos(), angles.sin()], 1)
        self.page_table = int32_tensor(torch.randperm(2 * pages_per_seq).tolist()).view(2, pages_per_seq)

    def empty_cache(self, kernels):
        return kernels.new_kv_layer(*self.kv_layer_args)

    def full_cache(self, kernels):
        """Every position of both sequences, and NaN in the unused slots. torch fills it faster than the interpreter."""
        reference = ReferenceKernels(DEVICE)
        reference_cache = self.empty_cache(reference).fill_(torch.nan)
        self.rope_and_cache(reference, reference_cache, rows_of(0, 0, self.seq_len) + rows_of(1, 0, self.seq_len))
        if isinstance(kernels, ReferenceKernels):
            return reference_cache
        cache = self.empty_cache(kernels)
        keys, values = reference_cache  # [num_pages, PAGE_SIZE, num_kv_heads, head_dim]
        cache.keys.copy_(keys.transpose(1, 2))
        cache.values.copy_(values.transpose(1, 2))
        return cache

    def rope_and_cache(self, kernels, cache, rows):
        seq_indices = int32_tensor(seq for seq, _ in rows)
        positions = int32_tensor(position for _, position in rows)
        qkv = self.qkv[seq_indices, positions]
        batch = ForwardBatch(torch.zeros_like(positions), positions, seq_indices, self.page_table)
        kernels.rope_and_cache(qkv, self.cos_sin, batch, cache)
        return qkv, batch

    def attend(self, kernels, cache, rows, window=NO_WINDOW):
        qkv, batch = self.rope_and_cache(kernels, cache, rows)
        out = nans(len(rows), self.out_width)
        kernels.attention(qkv, batch, cache, SCALE, out, window)
        return out


def prefill_rows(boundary):
    """Rows 0 to 29 lie before `boundary`. There are enough rows for one program to loop over the splits."""
    rows = rows_of(0, boundary - 30, boundary + MAX_ROWS_FOR_PARALLEL_SPLITS - 20)
    assert len(rows) > MAX_ROWS_FOR_PARALLEL_SPLITS
    return rows


@each_dtype
@pytest.mark.parametrize(("num_heads", "num_kv_heads", "head_dim"), [(1, 1, 2), (6, 2, 12), (7, 1, 100), (4, 1, 128)])
def test_attention_matches_the_reference_from_an_empty_cache(
    triton, reference, dtype, num_heads, num_kv_heads, head_dim
):
    inputs = AttentionInputs(num_heads, num_kv_heads, head_dim, dtype, seq_len=20)

    def two_steps(kernels):
        cache = inputs.empty_cache(kernels)
        first = inputs.attend(kernels, cache, rows_of(0, 0, 14) + rows_of(1, 0, 1))
        second = inputs.attend(kernels, cache, rows_of(1, 1, 2) + rows_of(0, 14, 18))
        return torch.cat([first, second])

    assert_close(two_steps(triton), two_steps(reference), atol=TOLERANCE[dtype], rtol=0)


# Inside the first chunk, at its end, where the splits wrap around, and where some splits hold two chunks.
@pytest.mark.parametrize("boundary", [40, KV_CHUNK, NUM_SPLITS * KV_CHUNK, (NUM_SPLITS + 3) * KV_CHUNK])
@each_dtype
def test_a_row_gets_the_same_bits_in_prefill_decode_and_verification(triton, reference, dtype, boundary):
    inputs = AttentionInputs(3, 1, 16, dtype, seq_len=boundary + MAX_ROWS_FOR_PARALLEL_SPLITS)
    cache = inputs.full_cache(triton)
    rows = prefill_rows(boundary)
    prefill = inputs.attend(triton, cache, rows)
    expected = inputs.attend(reference, inputs.full_cache(reference), rows)
    assert_close(prefill, expected, atol=TOLERANCE[dtype], rtol=0)

    for start, end in [(29, 30), (30, 31), (27, 33)]:
        assert torch.equal(inputs.attend(triton, cache, rows[start:end]), prefill[start:end])

    mixed_batch = [*rows_of(1, boundary, boundary + 19), *rows[28:32], PADDING_ROW]
    assert torch.equal(inputs.attend(triton, cache, mixed_batch)[19:23], prefill[28:32])


@pytest.mark.parametrize(("boundary", "window"), [(40, 1), (KV_CHUNK, 21), ((NUM_SPLITS + 1) * KV_CHUNK, KV_CHUNK + 5)])
def test_sliding_window_attention_is_batch_invariant(triton, reference, boundary, window):
    inputs = AttentionInputs(3, 1, 16, torch.float16, seq_len=boundary + MAX_ROWS_FOR_PARALLEL_SPLITS)
    cache = inputs.full_cache(triton)
    rows = prefill_rows(boundary)
    prefill = inputs.attend(triton, cache, rows, window)
    expected = inputs.attend(reference, inputs.full_cache(reference), rows, window)
    assert_close(prefill, expected, atol=TOLERANCE[torch.float16], rtol=0)

    for start, end in [(29, 30), (50, 51), (32, 38)]:
        assert torch.equal(inputs.attend(triton, cache, rows[start:end], window), prefill[start:end])


def test_padding_rows_leave_the_cache_alone_and_give_zeros(triton):
    inputs = AttentionInputs(2, 1, 16, torch.float16, seq_len=4)
    cache = inputs.empty_cache(triton)
    out = inputs.attend(triton, cache, [PADDING_ROW] * 2)
    assert out.eq(0).all()
    assert cache.keys.eq(0).all()
    assert cache.values.eq(0).all()


@pytest.mark.parametrize("bad_value", [torch.nan, torch.inf, 1e6])
def test_a_draft_token_that_overflows_does_not_corrupt_the_rows_before_it(triton, bad_value):
    inputs = AttentionInputs(2, 1, 16, torch.float16, seq_len=4)
    cache = inputs.empty_cache(triton)
    expected = inputs.attend(triton, cache, rows_of(0, 0, 3))
    inputs.qkv[0, 3] = bad_value
    assert torch.equal(inputs.attend(triton, cache, rows_of(0, 0, 4))[:3], expected)


def test_a_copied_page_holds_the_same_keys_and_values(triton):
    inputs = AttentionInputs(2, 2, 10, torch.float16, seq_len=4)
    cache = inputs.full_cache(triton)
    inputs.qkv[1, 3] = inputs.qkv[0, 3]
    rows = [(0, 3), (1, 3)]
    before = inputs.attend(triton, cache, rows)
    assert not torch.equal(before[1], before[0])

    source, target = inputs.page_table[:, 0].tolist()
    triton.copy_page(cache, source, target)
    after = inputs.attend(triton, cache, rows)
    assert torch.equal(after[0], before[0])
    assert torch.equal(after[1], before[0])
