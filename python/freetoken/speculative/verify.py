"""Verification on a CPU, with or without a draft. On a GPU, `AsyncKernels.accept` applies the same rule."""

from collections.abc import Callable, Sequence


def verify_draft(draft_ids: Sequence[int], sample_next: Callable[[], int], must_stop: Callable[[], bool]) -> list[int]:
    """Returns the draft tokens that were accepted, and then one token of the target's own.

    `sample_next()` samples from the next row of the step's logits, exactly as plain decoding would, and adds the token
    to the output. Row i + 1 was computed as if draft token i had been sampled, so it is used only if that is so.

    There is no rejection sampling. A draft decides how far a step gets, and never which token comes next. For the same
    reason `must_stop()` may end the step at any row.
    """
    token_ids = [sample_next()]
    for draft_id in draft_ids:
        if token_ids[-1] != draft_id or must_stop():
            break
        token_ids.append(sample_next())
    return token_ids
