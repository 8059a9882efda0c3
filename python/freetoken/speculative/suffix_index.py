"""A growing text, searched for the token that has most often followed the longest suffix of a context."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

MAX_MATCH_LENGTH = 32
# These bound a search of a text that repeats itself. Of the places where the context's last `_FILTER_LENGTH` tokens
# occur, only the latest `MAX_OCCURRENCES` are compared further.
MAX_OCCURRENCES = 256
_FILTER_LENGTH = 8
_FEW_OCCURRENCES = 32  # comparing so many in full takes no longer than filtering them once more

_TEXT_PADDING = -2
_CONTEXT_PADDING = -3
_DISTANCES = np.arange(1, MAX_MATCH_LENGTH + 2)


class Match(NamedTuple):
    length: int  # of the matched n-gram
    frequency: int  # how often `token` followed it
    is_ambiguous: bool  # whether another token has followed it too
    token: int


class SuffixIndex:
    """The text is a flat array, so adding to it costs a copy and no more.

    A search scans it once for the context's last token. That is linear in its length, as attention is, but takes about
    half a nanosecond a token in varied text, and some tens in a text of one repeated token.
    """

    def __init__(self) -> None:
        # Padding before the text lets a comparison look back from any position. After the text is room to grow.
        self._buffer = np.full(2 * len(_DISTANCES), _TEXT_PADDING, np.int32)
        self._end = len(_DISTANCES)

    @property
    def num_tokens(self) -> int:
        return self._end - len(_DISTANCES)

    def extend(self, token_ids: Sequence[int]) -> None:
        end = self._end + len(token_ids)
        if end > len(self._buffer):
            self._buffer = np.resize(self._buffer, 2 * end)
        self._buffer[self._end : end] = token_ids
        self._end = end

    def continuation(self, context: Sequence[int]) -> Iterator[Match]:
        """The most frequent token after the longest suffix of `context` that anything has followed, and so on."""
        context = list(context[-MAX_MATCH_LENGTH:])
        text = self._buffer.data
        positions, length = self._find_longest_match(context)
        while positions:
            token = text[positions[0]]
            num_matches = len(positions)
            if num_matches > 1:
                # Of equally frequent tokens, `most_common` gives the first that it saw, which is the latest.
                ((token, _),) = Counter(text[position] for position in reversed(positions)).most_common(1)
                positions = [position for position in positions if text[position] == token]
            yield Match(length, len(positions), len(positions) < num_matches, token)

            context.append(token)
            length = min(length + 1, MAX_MATCH_LENGTH)
            positions = [position + 1 for position in positions if position + 1 < self._end]
            if not positions:  # the match has run into the end of the text
                positions, length = self._find_longest_match(context[-MAX_MATCH_LENGTH:])

    def _find_longest_match(self, context: list[int]) -> tuple[list[int], int]:
        """The positions that follow each occurrence of the longest suffix, in order, and that suffix's length."""
        text = self._buffer
        positions = (text[: self._end - 1] == context[-1]).nonzero()[0] + 1 if context else _DISTANCES[:0]
        if len(positions) == 0:
            return [], 0
        for length in range(2, min(_FILTER_LENGTH, len(context)) + 1):
            if len(positions) <= _FEW_OCCURRENCES:
                break
            longer = positions[text[positions - length] == context[-length]]
            if len(longer) == 0:
                return positions[-MAX_OCCURRENCES:].tolist(), length - 1
            positions = longer
        positions = positions[-MAX_OCCURRENCES:]

        # The context is padded to one more than the longest match, so every row has a mismatch for `argmin` to find.
        backwards = context[::-1] + [_CONTEXT_PADDING] * (len(_DISTANCES) - len(context))
        lengths = (text[positions[:, None] - _DISTANCES] == backwards).argmin(axis=1)
        longest = int(lengths.max())
        return positions[lengths == longest].tolist(), longest
