"""Verification: the one place where tokens are committed, with or without a draft."""

from collections.abc import Callable, Sequence


def walk(draft: Sequence[int], commit: Callable[[int], int], must_pause: Callable[[], bool]) -> list[int]:
    """Returns the drafts that were accepted, and then one token of the target's own.

    `commit(row)` samples from that row of the step's logits, exactly as plain decoding would, and adds the token
    to the reply. Row i + 1 was computed as if draft i had been chosen, so the walk goes on only if it was.
    A draft thus decides how far a step gets, and never which token comes next; so may `must_pause`.
    """
    tokens = [commit(0)]
    for row, guess in enumerate(draft, start=1):
        if tokens[-1] != guess or must_pause():
            break
        tokens.append(commit(row))
    return tokens
