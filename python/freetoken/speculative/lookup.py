"""Prompt lookup: find where the last few tokens stood before, and guess that the same will follow."""

from collections import defaultdict
from collections.abc import Sequence

from freetoken.speculative.drafter import Draft, Query

_KEY_LENGTHS = (8, 4, 3, 2, 1)
_LONGEST = 16  # matches longer than this are trusted alike
_MEMORY = 200  # roughly how many outcomes a hit rate remembers


class _Index:
    """For each short run of one request's tokens, the position after its latest occurrence."""

    def __init__(self) -> None:
        self._after: dict[tuple[int, ...], int] = {}
        self._indexed = 0
        self.matched = 0  # the length of the match that `find` last returned

    def find(self, tokens: Sequence[int]) -> int | None:
        """The position that follows the best earlier match of the end of `tokens`."""
        for end in range(self._indexed, len(tokens)):
            for length in _KEY_LENGTHS:
                if length <= end:
                    self._after[tuple(tokens[end - length : end])] = end
        self._indexed = len(tokens)

        for length in _KEY_LENGTHS:
            if source := self._after.get(tuple(tokens[-length:])):
                self.matched = 0
                while (
                    self.matched < min(source, _LONGEST)
                    and tokens[source - 1 - self.matched] == tokens[-1 - self.matched]
                ):
                    self.matched += 1
                return source
        return None


class LookupDrafter:
    def __init__(self) -> None:
        self._indexes: defaultdict[int, _Index] = defaultdict(_Index)
        # How often the next token has been right after a match of each length, over all requests.
        self._hit_rates = [length / (length + 2) for length in range(_LONGEST + 1)]

    def propose(self, queries: list[Query]) -> list[Draft]:
        return [self._propose(*query) for query in queries]

    def observe(self, uid: int, verified: int, accepted: int) -> None:
        for offset in range(min(verified, accepted + 1)):  # nothing is known past the first miss
            length = min(self._indexes[uid].matched + offset, _LONGEST)
            self._hit_rates[length] += ((offset < accepted) - self._hit_rates[length]) / _MEMORY

    def forget(self, uid: int) -> None:
        self._indexes.pop(uid, None)

    def _propose(self, uid: int, tokens: Sequence[int], limit: int) -> Draft:
        index = self._indexes[uid]
        source = index.find(tokens)
        if source is None:
            return Draft([], [])
        # A copy that reaches the end of the text goes on through its own output, so a cycle repeats.
        period = len(tokens) - source
        return Draft(
            [tokens[source + offset % period] for offset in range(limit)],
            [self._hit_rates[min(index.matched + offset, _LONGEST)] for offset in range(limit)],
        )
