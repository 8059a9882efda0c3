"""Verification in the engine, against a target whose tokens are scripted."""

import pytest

from tests.support.engine import drafting, scripted_engine
from tests.support.requests import request, run

PROMPT, FIRST, EOS = [10, 11], 12, 6


def verify(cpu, draft, targets, **params):
    """The message of the one step that carries `draft`, and the whole result."""
    speculator = drafting(lambda draft_request: draft if list(draft_request.token_ids) == [*PROMPT, FIRST] else [])
    engine, model = scripted_engine(cpu, [*PROMPT, FIRST, *targets], speculator, eos=[EOS])
    (result,) = run(engine, request(0, PROMPT, **{"max_tokens": 9} | params))
    assert result.steps[0].token_ids == [FIRST]
    assert model.batches[1][0].token_ids == [FIRST, *draft[: result.steps[1].drafted]]
    return result.steps[1], result


@pytest.mark.parametrize(
    ("draft", "accepted", "replacement", "output"),
    [
        ([1, 2, 3], 1, 9, [1, 9]),
        ([1, 2], 0, 8, [8]),
        ([1, 2], 1, 7, [1, 7]),
        ([], 0, 4, [4]),
        ([1], 1, 3, [1, 3]),
        ([5, 2, 8], 2, 1, [5, 2, 1]),
        ([6], 0, 6, [6]),
    ],
)
def test_a_step_emits_the_accepted_tokens_and_then_the_replacement(cpu, draft, accepted, replacement, output):
    # Past the replacement the target agrees with the draft again, which must not count.
    targets = [*draft[:accepted], replacement, *draft[accepted + 1 :]]
    step, result = verify(cpu, draft, targets)
    assert step.token_ids == output
    assert step.drafted == len(draft)
    assert result.accepted == accepted
    assert step.finished == (replacement == EOS)
    assert result.tokens == ([FIRST, EOS] if step.finished else [FIRST, *targets, *[0] * 9][:9])


def test_eos_inside_an_accepted_draft_ends_the_step(cpu):
    step, _ = verify(cpu, [1, EOS, 3], [1, EOS, 3, 4])
    assert (step.token_ids, step.finish_reason) == ([1, EOS], "stop")


def test_ignore_eos_goes_on_but_stop_tokens_still_count(cpu):
    step, _ = verify(cpu, [EOS, 3, 4], [EOS, 3, 4, 5], ignore_eos=True, stop_token_ids=[4])
    assert (step.token_ids, step.finish_reason) == ([EOS, 3, 4], "stop")


def test_drafts_never_pass_max_tokens(cpu):
    step, _ = verify(cpu, [1, 2, 3, 4], [1, 2, 3, 4], max_tokens=3)
    assert (step.token_ids, step.drafted, step.finish_reason) == ([1, 2], 1, "length")


def test_a_stop_beats_length_on_one_token(cpu):
    step, _ = verify(cpu, [1], [1, EOS], max_tokens=3)
    assert (step.token_ids, step.finish_reason) == ([1, EOS], "stop")
