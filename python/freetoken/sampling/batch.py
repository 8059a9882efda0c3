"""Taking tokens from the rows of a pass: one by one as a walk reaches them, or on a GPU all at once."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from freetoken.kernels.interface import Kernels, RowToSample, SampledToken


class Line(NamedTuple):
    """One request's rows. Each choice is made, when it is read, as if the draft before it had been accepted."""

    choices: Iterable[RowToSample] = ()
    stateful: bool = False  # a choice cannot be made until the token before it is committed


def pick_lines(kernels: Kernels, lines: Sequence[Line]) -> list[Iterator[SampledToken]]:
    """Waits for an asynchronous device exactly once; only a stateful line waits again, as it is read.

    Choices are pure functions, so those that are made ahead and never reached leave no trace.
    """
    lazily: list[Iterator[SampledToken]] = [(kernels.sample([choice])[0] for choice in line.choices) for line in lines]
    if not kernels.asynchronous:
        return lazily
    ahead = [_make(() if line.stateful else line.choices) for line in lines]
    picks = iter(kernels.sample([choice for choices, _ in ahead for choice in choices]))
    return [
        later if line.stateful else _replay(list(islice(picks, len(choices))), failure)
        for line, (choices, failure), later in zip(lines, ahead, lazily, strict=True)
    ]


def _make(choices: Iterable[RowToSample]) -> tuple[list[RowToSample], Exception | None]:
    made: list[RowToSample] = []
    try:
        for choice in choices:
            made.append(choice)
    except Exception as failure:  # it is one request's, and only if its walk gets that far
        return made, failure
    return made, None


def _replay(picks: list[SampledToken], failure: Exception | None) -> Iterator[SampledToken]:
    yield from picks
    if failure:
        raise failure
