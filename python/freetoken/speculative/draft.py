"""One request's draft, as it grows within a step."""

import math
from collections.abc import Iterable, Sequence

from freetoken.speculative.calibration import Calibration
from freetoken.speculative.cost_model import Load
from freetoken.speculative.drafter import Drafter, Guess, Query

_HOPELESS = 0.03  # a token less likely than this to be reached and accepted is not worth reading


class Draft:
    """Tokens that are settled, and after them a tail: the most promising guess of the cheap drafters.

    A pass of a draft model settles some of the tail and one token more, and then the tail is guessed again.
    """

    def __init__(
        self, query: Query, limit: int, fixed: bool, drafters: Sequence[Drafter], calibration: Calibration
    ) -> None:
        self.query = query
        self.limit = limit
        self.fixed = fixed
        self.settled: list[int] = []
        self.reach = 1.0  # the chance that all of those are accepted
        self.tail: list[Guess] = []  # calibrated
        self._chances: list[float] = []
        self._sources: list[str] = []
        self._start = len(query.tokens)
        self._drafters = drafters
        self._calibration = calibration
        self._guessed: list[tuple[list[int], list[Guess]]] = []  # every line of guesses, and the draft that it follows
        self.settle(Guess(token, 1.0, "grammar") for token in query.forced)

    @property
    def open(self) -> bool:
        return len(self.settled) < self.limit

    @property
    def tokens(self) -> list[int]:
        return self.settled + [guess.token for guess in self.tail]

    @property
    def chances(self) -> list[float]:
        return self._chances + [guess.chance for guess in self.tail]

    @property
    def sources(self) -> list[str]:
        return self._sources + [guess.source for guess in self.tail]

    def load(self, tokens: int) -> Load:
        """What verifying so many of its tokens adds to a step."""
        return Load.at(self._start, tokens * self.query.width, keys_shared=True)

    def settle(self, guesses: Iterable[Guess]) -> list[Guess]:
        """Add guesses, and return them calibrated."""
        line, stopped = self._read(guesses, floor=0)
        self.settled = self.settled + [guess.token for guess in line]
        self._chances += [guess.chance for guess in line]
        self._sources += [guess.source for guess in line]
        self.reach = math.prod(self._chances)
        if stopped:
            self.limit = len(self.settled)
        floor = 0 if self.fixed else _HOPELESS
        tails = [self._read(each.guess(self.query, self.settled), floor)[0] for each in self._drafters if self.open]
        self.tail = max(tails, key=_expected_length, default=[])
        return line

    def review(self) -> None:
        """Once the step is over, learn from every guess whose outcome is known, whether or not it was verified."""
        truth, seen = self.query.tokens[self._start :], set()
        for before, line in self._guessed:
            if truth[: len(before)] != before:
                continue
            for offset, guess in zip(range(len(before), len(truth)), line, strict=False):
                if (offset, guess.source) not in seen:
                    seen.add((offset, guess.source))
                    self._calibration.learn(self.query.uid, guess, guess.token == truth[offset])
                if guess.token != truth[offset]:
                    break

    def _read(self, guesses: Iterable[Guess], floor: float) -> tuple[list[Guess], bool]:
        """The guesses, calibrated, and whether they were cut short: by the floor, or by a token that ends the reply."""
        raw: list[Guess] = []
        line: list[Guess] = []
        reach = self.reach
        self._guessed.append((self.settled, raw))
        for _, guess in zip(range(len(self.settled), self.limit), guesses, strict=False):
            raw.append(guess)
            chance = self._calibration.chance(self.query.uid, guess)
            if (reach := reach * chance) < floor or (guess.token in self.query.stop_ids and not self.fixed):
                return line, True
            line.append(Guess(guess.token, chance, guess.source))
        return line, False


def _expected_length(line: list[Guess]) -> float:
    length = 0.0
    for guess in reversed(line):
        length = guess.chance * (1 + length)
    return length
