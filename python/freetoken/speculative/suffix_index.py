"""What has followed each run of tokens in a growing text, and how often."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

LONGEST = 32  # tokens in a match. With this limit, adding or matching a token takes amortised constant time.

_ROOT, _NOWHERE = 0, -1


class Match(NamedTuple):
    length: int
    votes: int  # how often `token` followed
    contested: bool  # whether another token did too
    token: int


class SuffixIndex:
    """A suffix automaton. Each state stands for the runs that end at one set of positions in the text."""

    def __init__(self) -> None:
        self.size = 0
        self._edges: list[dict[int, int]] = [{}]
        self._link = [_NOWHERE]  # to the state of the longest suffix that ends in more places
        self._length = [0]  # of the state's longest run
        self._count = [0]  # its occurrences; kept up only for states that a match can reach
        self._favourite = [0]  # its most frequent follower; of equals, the latest
        self._last = _ROOT  # the state of the whole text
        self._end = (_ROOT, 0)  # the state and length of its last LONGEST tokens

    def extend(self, tokens: Iterable[int]) -> None:
        for token in tokens:
            self._append(token)
            self._vote(token)
            self.size += 1

    def continuation(self, context: Sequence[int]) -> Iterator[Match]:
        """The favourite after the longest suffix of `context` that anything has followed, and so on from there."""
        state, length = _ROOT, 0
        for token in context[-LONGEST:]:
            state, length = self._follow(state, length, token)
        while True:
            while state != _ROOT and not self._edges[state]:
                state = self._link[state]
                length = self._length[state]
            if state == _ROOT:
                return
            edges, token = self._edges[state], self._favourite[state]
            yield Match(length, self._count[edges[token]], len(edges) > 1, token)
            state, length = self._follow(state, length, token)

    def _follow(self, state: int, length: int, token: int) -> tuple[int, int]:
        """From a match to the longest one that ends in `token`."""
        while token not in self._edges[state]:
            if state == _ROOT:
                return _ROOT, 0
            state = self._link[state]
            length = self._length[state]
        length = min(length + 1, LONGEST)
        return self._holder(self._edges[state][token], length), length

    def _holder(self, state: int, length: int) -> int:
        """The state that holds the last `length` tokens of this one."""
        while state != _ROOT and self._length[self._link[state]] >= length:
            state = self._link[state]
        return state

    def _append(self, token: int) -> None:
        edges, link, length = self._edges, self._link, self._length
        state = self._last
        self._last = self._new_state({}, _ROOT, length[state] + 1, 0, 0)
        while state != _NOWHERE and token not in edges[state]:
            edges[state][token] = self._last
            state = link[state]
        if state == _NOWHERE:
            return
        old = link[self._last] = edges[state][token]
        if length[old] > length[state] + 1:  # only its shorter runs end here, so they get a state of their own
            new = self._new_state(
                edges[old].copy(), link[old], length[state] + 1, self._count[old], self._favourite[old]
            )
            link[old] = link[self._last] = new
            while state != _NOWHERE and edges[state][token] == old:
                edges[state][token] = new
                state = link[state]

    def _vote(self, token: int) -> None:
        """Count `token` after each suffix of the text before it."""
        edges, count = self._edges, self._count
        state, length = self._end
        state = self._holder(state, length)
        self._end = self._follow(state, length, token)
        longer = edges[state][token]
        while longer != _NOWHERE:
            count[longer] += 1
            longer = self._link[longer]
        while state != _ROOT:
            followers = edges[state]
            if len(followers) == 1 or count[followers[token]] >= count[followers[self._favourite[state]]]:
                self._favourite[state] = token
            state = self._link[state]

    def _new_state(self, edges: dict[int, int], link: int, length: int, count: int, favourite: int) -> int:
        self._edges.append(edges)
        self._link.append(link)
        self._length.append(length)
        self._count.append(count)
        self._favourite.append(favourite)
        return len(self._edges) - 1
