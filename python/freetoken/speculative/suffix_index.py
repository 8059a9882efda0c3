"""An index of a growing text that tells which token has most often followed any n-gram in it."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

MAX_MATCH_LENGTH = 32  # with this limit, adding or matching a token takes amortised constant time

_ROOT = 0
_NO_STATE = -1


class Match(NamedTuple):
    length: int  # of the matched n-gram
    frequency: int  # how often `token` followed it
    is_ambiguous: bool  # whether another token has followed it too
    token: int


class SuffixIndex:
    """A suffix automaton. Each state stands for the n-grams that end at one set of positions in the text.

    States are indices into parallel lists, which take far less memory than an object for each.
    """

    def __init__(self) -> None:
        self.num_tokens = 0
        self._transitions: list[dict[int, int]] = [{}]
        self._suffix_link = [_NO_STATE]  # to the state of the longest suffix that ends at more positions
        self._max_length = [0]  # of the state's longest n-gram
        self._count = [0]  # its occurrences; kept current only for states that a match can reach
        self._best_next_token = [0]  # the most frequent token after it; of equals, the latest
        self._last_state = _ROOT  # of the whole text
        self._end_match = (_ROOT, 0)  # the state and length of the text's last MAX_MATCH_LENGTH tokens

    def extend(self, token_ids: Iterable[int]) -> None:
        for token in token_ids:
            self._add_states(token)
            self._add_counts(token)
            self.num_tokens += 1

    def continuation(self, context: Sequence[int]) -> Iterator[Match]:
        """The most frequent token after the longest suffix of `context` that anything has followed, and so on."""
        state = _ROOT
        length = 0
        for token in context[-MAX_MATCH_LENGTH:]:
            state, length = self._extend_match(state, length, token)
        while True:
            while state != _ROOT and not self._transitions[state]:  # it has only occurred at the text's very end
                state = self._suffix_link[state]
                length = self._max_length[state]
            if state == _ROOT:
                return
            transitions = self._transitions[state]
            token = self._best_next_token[state]
            yield Match(length, self._count[transitions[token]], len(transitions) > 1, token)
            state, length = self._extend_match(state, length, token)

    def _extend_match(self, state: int, length: int, token: int) -> tuple[int, int]:
        """From a match to the state and length of the longest one that ends in `token`."""
        while token not in self._transitions[state]:
            if state == _ROOT:
                return _ROOT, 0
            state = self._suffix_link[state]
            length = self._max_length[state]
        length = min(length + 1, MAX_MATCH_LENGTH)
        return self._state_of_suffix(self._transitions[state][token], length), length

    def _state_of_suffix(self, state: int, length: int) -> int:
        """The state that stands for the last `length` tokens of this one."""
        while state != _ROOT and self._max_length[self._suffix_link[state]] >= length:
            state = self._suffix_link[state]
        return state

    def _add_states(self, token: int) -> None:
        """The standard online construction of a suffix automaton."""
        transitions = self._transitions
        suffix_link = self._suffix_link
        max_length = self._max_length

        state = self._last_state
        new_last = self._new_state({}, _ROOT, max_length[state] + 1, count=0, best_next_token=0)
        self._last_state = new_last
        while state != _NO_STATE and token not in transitions[state]:
            transitions[state][token] = new_last
            state = suffix_link[state]
        if state == _NO_STATE:
            return

        existing = transitions[state][token]
        suffix_link[new_last] = existing
        if max_length[existing] > max_length[state] + 1:
            # Only the shorter n-grams of `existing` end here, so they move to a clone.
            clone = self._new_state(
                transitions[existing].copy(),
                suffix_link[existing],
                max_length[state] + 1,
                self._count[existing],
                self._best_next_token[existing],
            )
            suffix_link[existing] = clone
            suffix_link[new_last] = clone
            while state != _NO_STATE and transitions[state][token] == existing:
                transitions[state][token] = clone
                state = suffix_link[state]

    def _add_counts(self, token: int) -> None:
        """Count `token` after each suffix of the text before it."""
        count = self._count
        state, length = self._end_match
        state = self._state_of_suffix(state, length)  # a clone may have taken that suffix over
        self._end_match = self._extend_match(state, length, token)

        extended = self._transitions[state][token]
        while extended != _NO_STATE:
            count[extended] += 1
            extended = self._suffix_link[extended]
        while state != _ROOT:
            transitions = self._transitions[state]
            if len(transitions) == 1 or count[transitions[token]] >= count[transitions[self._best_next_token[state]]]:
                self._best_next_token[state] = token
            state = self._suffix_link[state]

    def _new_state(
        self, transitions: dict[int, int], suffix_link: int, max_length: int, count: int, best_next_token: int
    ) -> int:
        self._transitions.append(transitions)
        self._suffix_link.append(suffix_link)
        self._max_length.append(max_length)
        self._count.append(count)
        self._best_next_token.append(best_next_token)
        return len(self._transitions) - 1
