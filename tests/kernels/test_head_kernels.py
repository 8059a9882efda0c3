"""The C++ kernels that draft heads need."""

import pytest
import torch

from freetoken.kernels.interface import NO_WINDOW
from freetoken.kv_cache import PAGE_SIZE
from tests.support.head_kernels import (
    HeadAttentionCase,
    assert_a_window_may_end_before_its_row,
    assert_caches_hidden_states,
    assert_caches_without_queries,
    assert_copies_between_slices,
    assert_finds_previous_hidden_states,
    assert_rows_may_share_a_position,
    assert_skips_the_first_key,
    batch_of,
)
from tests.support.kernels import int32

each_cache_dtype = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8], ids=str)
each_window = pytest.mark.parametrize("window", [NO_WINDOW, 1, 3, 37])
TOLERANCES = {torch.bfloat16: 2e-5, torch.int8: 1e-3}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def attention_case(dtype):
    return HeadAttentionCase(6, 2, 16, dtype, seq_len=300, device="cpu")


@pytest.mark.parametrize("width", [1, 72])
def test_copy_takes_slices_of_columns(cpu, width):
    assert_copies_between_slices(cpu, width)


def test_each_page_keeps_the_state_of_its_last_computed_token(cpu, reference):
    assert_caches_hidden_states(cpu, reference, width=37)


def test_previous_hidden_states_are_invariant_to_chunking(cpu, reference):
    assert_finds_previous_hidden_states(cpu, reference, width=37)


def test_a_replay_of_the_hidden_state_kernels_reads_the_current_batch(cpu):
    batch = batch_of({0: [0]}, int32([[1, 0]]))
    hidden, out, page_states, lengths = torch.zeros(1, 4), torch.zeros(1, 4), torch.zeros(2, 4), int32([0])

    def step():
        cpu.previous_hidden_states(hidden, batch, page_states, out)
        cpu.cache_hidden_states(hidden, batch, lengths, page_states)

    replay = cpu.capture(step)
    for position in range(PAGE_SIZE + 2):
        batch.positions.fill_(position)
        lengths.fill_(position + 1)
        hidden.fill_(position + 1)
        replay()
        assert out.eq(position).all()


@pytest.mark.parametrize(
    ("position", "sequence", "page"), [(1, 0, 2), (1, 0, -1), (PAGE_SIZE + 1, 0, 0), (1, 1, 0)], ids=str
)
def test_a_hidden_state_outside_the_page_table_or_the_cache_raises(cpu, position, sequence, page):
    batch = batch_of({sequence: [position]}, int32([[page]]))
    hidden, page_states = torch.zeros(1, 4), torch.zeros(2, 4)
    with pytest.raises(IndexError, match="outside"):
        cpu.cache_hidden_states(hidden, batch, int32([position + 1] * 2), page_states)
    with pytest.raises(IndexError, match="outside"):
        cpu.previous_hidden_states(hidden, batch, page_states, torch.zeros(1, 4))


def test_a_sequence_without_a_length_raises(cpu):
    with pytest.raises(IndexError, match="no length"):
        cpu.cache_hidden_states(torch.zeros(1, 4), batch_of({1: [0]}, int32([[0], [1]])), int32([1]), torch.zeros(2, 4))


def test_mismatched_widths_raise(cpu):
    batch = batch_of({0: [0]}, int32([[0]]))
    wide, narrow = torch.zeros(1, 5), torch.zeros(1, 4)
    with pytest.raises(ValueError, match="shapes differ"):
        cpu.copy(wide, narrow)
    with pytest.raises(ValueError, match="shapes differ"):
        cpu.cache_hidden_states(wide, batch, int32([1]), narrow)
    with pytest.raises(ValueError, match="shapes differ"):
        cpu.previous_hidden_states(wide, batch, narrow, wide.clone())


@each_cache_dtype
def test_keys_and_values_are_cached_without_queries(cpu, dtype):
    assert_caches_without_queries(cpu, attention_case(dtype))


@each_cache_dtype
@each_window
def test_attention_can_skip_the_first_key(native, reference, dtype, window):
    assert_skips_the_first_key(native, reference, attention_case(dtype), window, TOLERANCES[dtype])


@each_cache_dtype
@each_window
@pytest.mark.parametrize("block_size", [2, 16, 70])
def test_the_rows_of_a_block_may_share_a_position(native, reference, dtype, window, block_size):
    assert_rows_may_share_a_position(native, reference, attention_case(dtype), block_size, window, TOLERANCES[dtype])


@pytest.mark.parametrize("window", [1, 30, 160])
def test_a_window_may_end_before_its_row(cpu, reference, window):
    assert_a_window_may_end_before_its_row(cpu, reference, attention_case(torch.float32), 18, window, 1e-5)


@pytest.mark.parametrize("window_ends", [[5, 7], [5, 4], [-2, 0]], ids=str)
def test_a_window_that_would_leave_its_pages_raises(cpu, window_ends):
    case = attention_case(torch.float32)
    with pytest.raises(IndexError, match="a window ends"):
        case.attend(cpu, case.cache(cpu), {0: [5, 6]}, window=3, window_ends=int32(window_ends))
