"""Assertions on the kernels that draft heads need, which the tests of every back end share."""

import math
from itertools import pairwise

import torch
from torch.testing import assert_close

from freetoken.kernels.interface import ForwardBatch
from freetoken.kv_cache import PAGE_SIZE
from tests.support.kernels import int32


def batch_of(spans, page_table, num_padding_rows=0):
    """`spans` maps each sequence to its rows' positions."""
    padding = [-1] * num_padding_rows
    positions = int32([position for span in spans.values() for position in span] + padding).to(page_table.device)
    sequences = int32([sequence for sequence, span in spans.items() for _ in span] + padding).to(page_table.device)
    return ForwardBatch(torch.zeros_like(positions), positions, sequences, page_table)


def shuffled_page_table(num_sequences, num_pages, device):
    return torch.randperm(num_sequences * num_pages, dtype=torch.int32).view(num_sequences, num_pages).to(device)


def assert_copies_between_slices(kernels, width, source_dtype=torch.float32, target_dtype=torch.float32):
    x = torch.randn(19, width + 3).to(kernels.device, source_dtype)
    out = torch.randn(19, width + 7).to(kernels.device, target_dtype)
    replay = kernels.capture(lambda: kernels.copy(x[:, 1:-2], out[:, 5:-2]))
    x.normal_()
    expected = out.clone()
    expected[:, 5:-2] = x[:, 1:-2]
    replay()
    assert torch.equal(out, expected)


def assert_caches_hidden_states(kernels, reference, width):
    device = kernels.device
    page_table = shuffled_page_table(8, 3, device)
    # A prompt, drafts accepted in part, up to a page's end, past it and up to just before it, and none that count.
    spans = {5: range(37), 0: range(3, 8), 2: range(13, 18), 1: range(14, 19), 4: range(13, 18), 3: range(20, 22)}
    lengths = int32([99, 5, 18, 16, 20, 15, 37]).to(device)[1:]  # unaligned, and shorter than the page table
    kept = [(5, 15), (5, 31), (5, 36), (0, 4), (2, 15), (1, 15), (1, 17), (4, 14)]
    batch = batch_of(spans, page_table, num_padding_rows=2)
    hidden = torch.randn(len(batch.positions), width).to(device)
    stale = torch.randn(page_table.numel(), width).to(device)

    expected = stale.clone()
    rows = list(zip(batch.sequences.tolist(), batch.positions.tolist(), strict=True))
    for sequence, position in kept:
        expected[page_table[sequence, position // PAGE_SIZE]] = hidden[rows.index((sequence, position))]
    for backend in (kernels, reference):
        page_states = stale.clone()
        backend.cache_hidden_states(hidden, batch, lengths, page_states)
        assert torch.equal(page_states, expected)


def assert_finds_previous_hidden_states(kernels, reference, width):
    """Whatever the chunks, a row gets the state of the position before it. Each chunk ends in two rejected rows."""
    device = kernels.device
    page_table = shuffled_page_table(2, 3, device)
    states = torch.randn(2, 40, width).to(device)
    expected = torch.cat([torch.zeros_like(states[:, :1]), states[:, :-1]], dim=1)
    for backend in (kernels, reference):
        page_states = torch.full((page_table.numel(), width), torch.nan, device=device)
        for start, end in pairwise([0, 1, 15, 16, 17, 35, 38]):
            batch = batch_of(dict.fromkeys((1, 0), range(start, end + 2)), page_table, num_padding_rows=2)
            hidden = torch.randn(len(batch.positions), width).to(device)
            out = torch.full_like(hidden, torch.nan)
            hidden[:-2].unflatten(0, (2, -1))[:, :-2] = states[:, start:end].flip(0)
            backend.previous_hidden_states(hidden, batch, page_states, out)
            backend.cache_hidden_states(hidden, batch, int32([end] * 3).to(device), page_states)
            assert torch.equal(out[:-2].unflatten(0, (2, -1))[:, :-1], expected[:, start : end + 1].flip(0))
            assert out[-2:].eq(0).all()


class HeadAttentionCase:
    """Two sequences whose keys and values are cached with no query heads, and a query for each position."""

    def __init__(self, num_heads, num_kv_heads, head_dim, dtype, seq_len, device):
        self.page_table = shuffled_page_table(2, math.ceil(seq_len / PAGE_SIZE), device)
        self.cache_shape = (self.page_table.numel(), num_kv_heads, head_dim, dtype)
        self.keys_and_values = torch.randn(2, seq_len, 2 * num_kv_heads * head_dim).to(device)
        self.queries = torch.randn(2, seq_len, num_heads * head_dim).to(device)
        angles = torch.randn(seq_len, head_dim // 2).to(device)
        self.cos_sin = torch.cat([angles.cos(), angles.sin()], dim=1)
        self.scale = head_dim**-0.5

    def cache(self, kernels, with_queries=False):
        batch = batch_of(dict.fromkeys((0, 1), range(len(self.cos_sin))), self.page_table)
        parts = [self.queries, self.keys_and_values] if with_queries else [self.keys_and_values]
        cache = kernels.new_kv_layer(*self.cache_shape)
        kernels.rope_and_cache(torch.cat(parts, dim=2).flatten(0, 1), self.cos_sin, batch, cache)
        return cache

    def attend(self, kernels, cache, spans, rows=None, **options):
        """`rows` maps each sequence to the queries that its rows have. By default they are those of its positions."""
        queries = torch.cat([self.queries[sequence, list(span)] for sequence, span in (rows or spans).items()])
        num_rows = len(queries)
        num_padding_rows = kernels.padded_num_rows(num_rows) - num_rows
        queries = torch.cat([queries, queries[:num_padding_rows]])
        out = torch.full_like(queries, torch.nan)
        batch = batch_of(spans, self.page_table, num_padding_rows)
        kernels.attention(queries, batch, cache, self.scale, out, **options)
        return out[:num_rows]


def assert_caches_without_queries(kernels, case):
    spans = {1: range(len(case.cos_sin) - 3, len(case.cos_sin)), 0: range(2)}
    without_queries = case.attend(kernels, case.cache(kernels), spans)
    assert torch.equal(without_queries, case.attend(kernels, case.cache(kernels, with_queries=True), spans))
    assert without_queries.abs().amax(1).gt(0).all()


def assert_skips_the_first_key(kernels, reference, case, window, tolerance):
    """In one batch and in several, with the same bits. The key that is skipped is NaN in the second sequence."""
    seq_len = len(case.cos_sin)
    options = {"window": window, "skips_first_key": True}
    spans = {0: range(seq_len), 1: range(1, 5)}
    expected = case.attend(reference, case.cache(reference), spans, **options)
    case.keys_and_values[1, 0] = torch.nan
    cache = case.cache(kernels)

    in_one_batch = case.attend(kernels, cache, spans, **options)
    assert_close(in_one_batch, expected, atol=tolerance, rtol=0)
    for start, end in [(0, 1), (0, 3), (1, 2), (seq_len - 2, seq_len)]:
        assert torch.equal(case.attend(kernels, cache, {0: range(start, end)}, **options), in_one_batch[start:end])


def assert_a_window_may_end_before_its_row(kernels, reference, case, block_size, window, tolerance):
    """Rows that share a position, with windows that slide in one sequence and stay in the other."""
    last_position = len(case.cos_sin) - 1
    first_position = last_position + 1 - block_size
    spans = dict.fromkeys((1, 0), (last_position,) * block_size)
    rows = dict.fromkeys(spans, range(block_size))
    ends = [*range(first_position, last_position + 1), *[first_position - 1] * block_size]

    def attend(each):
        padding = [-2] * (each.padded_num_rows(len(ends)) - len(ends))
        window_ends = torch.tensor(ends + padding, dtype=torch.int32, device=each.device)
        return case.attend(each, case.cache(each), spans, rows, window=window, window_ends=window_ends)

    out = attend(kernels)
    assert_close(out, attend(reference), atol=tolerance, rtol=0)
    # That is a wider window from the row's own position.
    cache = case.cache(kernels)
    assert torch.equal(out[0], case.attend(kernels, cache, spans, rows, window=window + block_size - 1)[0])
    assert torch.equal(
        out[block_size:], case.attend(kernels, cache, spans, rows, window=window + block_size)[block_size:]
    )


def assert_rows_may_share_a_position(kernels, reference, case, block_size, window, tolerance):
    """A block's rows get the bits that each would get alone."""
    last_position = len(case.cos_sin) - 1
    spans = {1: [last_position] * block_size, 0: [block_size - 1] * block_size}
    rows = dict.fromkeys(spans, range(block_size))
    cache = case.cache(kernels)
    in_one_batch = case.attend(kernels, cache, spans, rows, window=window)
    expected = case.attend(reference, case.cache(reference), spans, rows, window=window)
    assert_close(in_one_batch, expected, atol=tolerance, rtol=0)
    for row in (0, block_size - 1):
        alone = case.attend(kernels, cache, {1: [last_position]}, {1: [row]}, window=window)
        assert torch.equal(alone[0], in_one_batch[row])
