"""The Triton kernels that draft heads need."""

import pytest
import torch

from freetoken.kernels.cuda import attention
from freetoken.kernels.interface import NO_WINDOW
from tests.support.device import DEVICE, DTYPES
from tests.support.head_kernels import (
    HeadAttentionCase,
    assert_a_window_may_end_before_its_row,
    assert_caches_hidden_states,
    assert_caches_without_queries,
    assert_copies_between_slices,
    assert_finds_previous_hidden_states,
    assert_rows_may_share_a_position,
    assert_skips_the_first_key,
)

pytestmark = pytest.mark.gpu
TOLERANCES = {torch.float32: 1e-4, torch.int8: 1e-3}
each_cache_and_window = pytest.mark.parametrize(
    ("dtype", "window"), [(torch.float32, NO_WINDOW), (torch.float32, 3), (torch.int8, 7)], ids=str
)


@pytest.fixture(autouse=True)
def larger_batches_loop_over_their_splits(monkeypatch):
    monkeypatch.setattr(attention, "MAX_ROWS_FOR_PARALLEL_SPLITS", 8)


def attention_case(dtype):
    return HeadAttentionCase(2, 1, 16, dtype, seq_len=20, device=DEVICE)


@pytest.mark.parametrize(
    ("width", "source_dtype", "target_dtype"),
    [(1, torch.float32, torch.float32), (1030, torch.float32, DTYPES[-1]), (72, DTYPES[-1], torch.float32)],
    ids=str,
)
def test_copy_takes_slices_of_columns_and_operands(triton, width, source_dtype, target_dtype):
    assert_copies_between_slices(triton, width, source_dtype, target_dtype)


def test_each_page_keeps_the_state_of_its_last_computed_token(triton, reference):
    assert_caches_hidden_states(triton, reference, width=1030)


def test_previous_hidden_states_are_invariant_to_chunking(triton, reference):
    assert_finds_previous_hidden_states(triton, reference, width=1030)


@pytest.mark.parametrize("dtype", [DTYPES[-1], torch.int8], ids=str)
def test_keys_and_values_are_cached_without_queries(triton, dtype):
    assert_caches_without_queries(triton, HeadAttentionCase(2, 2, 16, dtype, seq_len=5, device=DEVICE))


@each_cache_and_window
def test_attention_can_skip_the_first_key(triton, reference, dtype, window):
    assert_skips_the_first_key(triton, reference, attention_case(dtype), window, TOLERANCES[dtype])


@each_cache_and_window
@pytest.mark.parametrize("block_size", [3, 18], ids=["decode tile", "prefill tile"])
def test_the_rows_of_a_block_may_share_a_position(triton, reference, dtype, window, block_size):
    assert_rows_may_share_a_position(triton, reference, attention_case(dtype), block_size, window, TOLERANCES[dtype])


@pytest.mark.parametrize("block_size", [3, 18], ids=["decode tile", "prefill tile"])
def test_a_window_may_end_before_its_row(triton, reference, block_size):
    case = HeadAttentionCase(2, 1, 16, torch.float32, seq_len=80, device=DEVICE)
    assert_a_window_may_end_before_its_row(triton, reference, case, block_size, 14, TOLERANCES[torch.float32])
