"""`resolve_inputs`, `store_drafts` and `accept`, and the copies to and from the device."""

import numpy as np
import pytest
import torch

from freetoken.kernels.step import COUNT_UNIT, SamplingRow
from freetoken.settings import MAX_DRAFT_TOKENS
from tests.support.step_inputs import Slot, all_rows, make_table, upload

pytestmark = pytest.mark.gpu
VOCAB_SIZE = 100


@pytest.fixture(params=["triton", "step_reference"])
def kernels(request):
    """The expected values here are written out, so they test the reference too."""
    return request.getfixturevalue(request.param)


def accept(kernels, slots, sampled_ids):
    """The number of tokens that each slot gained, and the table afterwards."""
    table = make_table(kernels, slots, VOCAB_SIZE)
    row_starts = upload(kernels, np.cumsum([0, *(1 + len(slot.drafts) for slot in slots)]))
    num_new_tokens = kernels.accept(table, upload(kernels, all_rows(slots)), upload(kernels, sampled_ids), row_starts)
    return num_new_tokens.tolist(), table


def committed_ids(table):
    return [ids[:length] for ids, length in zip(table.token_ids.tolist(), table.num_tokens.tolist(), strict=True)]


def test_inputs_are_resolved_from_the_slots_last_token(kernels):
    slots = [Slot(prompt=(10, 11), output=(12,), drafts=(13, 99)), Slot(prompt=(20,))]
    # (slot, offset or token id, position), and what the last two become. The draft model has 50 tokens.
    cases = [
        ((0, -1, -1), (11, 1)),
        ((0, 0, 0), (12, 2)),
        ((0, 1, 1), (13, 3)),
        ((0, 2, 2), (0, 4)),
        ((1, 0, 5), (20, 5)),
        ((-1, 49, 7), (49, 7)),
        ((-1, 50, 8), (0, 8)),
    ] * 20  # more rows than one program takes
    inputs = upload(kernels, np.array([row for row, _ in cases] + [(1, 77, -1)]).T.copy())
    kernels.resolve_inputs(make_table(kernels, slots, VOCAB_SIZE), *inputs[:, :-1], vocab_size=50)
    assert inputs[1:].T.tolist() == [list(resolved) for _, resolved in cases] + [[77, -1]]


def test_drafts_are_stored_after_their_rows_input_and_nowhere_else(kernels):
    slots = [Slot(prompt=(1,) * (1 + index % 3)) for index in range(70)]
    table = make_table(kernels, slots, VOCAB_SIZE)
    expected = table.token_ids.tolist()
    rows = [SamplingRow(slot, offset, 0) for slot in reversed(range(1, len(slots))) for offset in (0, 2)]
    draft_ids = range(-1, len(rows) - 1)
    for row, draft_id in zip(rows, draft_ids, strict=True):
        expected[row.slot][len(slots[row.slot].prompt) + row.offset] = max(draft_id, 0)

    kernels.store_drafts(table, upload(kernels, rows), upload(kernels, draft_ids))
    assert table.token_ids.tolist() == expected
    assert committed_ids(table) == [list(slot.prompt) for slot in slots]


def test_tokens_are_accepted_up_to_the_first_that_differs_from_its_draft(kernels):
    # (drafts, sampled tokens, the tokens gained)
    cases = [
        ((), [5], [5]),
        ((5, 6, 7), [5, 6, 7, 8], [5, 6, 7, 8]),
        ((5, 6, 7), [9, 6, 7, 8], [9]),
        ((5, 6, 7), [5, 9, 7, 8], [5, 9]),
        ((5, 5, 5), [5, 5, 5, 5], [5, 5, 5, 5]),
        ((5, 0, 7), [5, -1, 7, 8], [5, 0]),  # an invalid row matches no draft, though it is stored as 0
        ((5, 6), [9, -1, -1], [9]),
        ((3,) * MAX_DRAFT_TOKENS, [3] * MAX_DRAFT_TOKENS + [4], [3] * MAX_DRAFT_TOKENS + [4]),
    ]
    slots = [Slot(prompt=(1, 2), output=(5,), drafts=drafts) for drafts, _, _ in cases]
    num_new_tokens, table = accept(kernels, slots, [token for _, sampled, _ in cases for token in sampled])
    assert num_new_tokens == [len(gained) for _, _, gained in cases]
    assert committed_ids(table) == [[1, 2, 5, *gained] for _, _, gained in cases]

    as_if_prefilled = make_table(
        kernels, [Slot(prompt=(1, 2), output=(5, *gained)) for *_, gained in cases], VOCAB_SIZE
    )
    assert torch.equal(table.token_stats, as_if_prefilled.token_stats)
    assert table.token_stats[4, 5] == 5 * COUNT_UNIT


def test_a_request_that_fills_its_slot_leaves_the_next_one_alone(kernels):
    max_model_len = make_table(kernels, [Slot()], VOCAB_SIZE).token_ids.shape[1]
    prompt = (1,) * (max_model_len - 2)
    _, table = accept(kernels, [Slot(prompt=prompt, drafts=(5,)), Slot(prompt=(2, 3))], [5, 6, 7])
    assert committed_ids(table) == [[*prompt, 5, 6], [2, 3, 7]]


def test_a_copy_takes_its_data_when_it_is_queued(kernels):
    """On a GPU this shows that no pinned buffer is handed out again while a copy still needs it."""
    array = np.zeros((300, 1000), np.int32)
    waits = []
    for value in range(20):
        array[:] = value
        tensor = kernels.upload(array[:, :900])
        waits.append(kernels.download(tensor, tensor[:0]))
        tensor.fill_(-1)
    for value, wait in enumerate(waits):
        full, empty = wait()
        assert np.array_equal(full, np.full((300, 900), value))
        assert empty.size == 0
