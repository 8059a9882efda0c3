"""Lookup: find where the last few tokens stood before, and guess that the same will follow."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain, takewhile

from freetoken.speculative.drafter import Guess, Query
from freetoken.speculative.suffix_index import LONGEST, Match, SuffixIndex

_BETWEEN_REPLIES = -1


def _guess(match: Match, source: str) -> Guess:
    strength = match.length * min(match.votes, 3) / (1 + match.contested)
    length_class = match.length if match.length < 4 else 1 + match.length.bit_length()
    return Guess(match.token, strength / (strength + 3), source, (length_class, min(match.votes, 3), match.contested))


class RequestLookup:
    """In the request's own prompt and reply."""

    def __init__(self) -> None:
        self._indexes: defaultdict[int, SuffixIndex] = defaultdict(SuffixIndex)

    def guess(self, query: Query, draft: list[int]) -> Iterator[Guess]:
        index = self._indexes[query.uid]
        index.extend(query.tokens[index.size :])
        return (_guess(match, "lookup") for match in index.continuation(query.tokens[-LONGEST:] + draft))

    def forget(self, uid: int) -> None:
        self._indexes.pop(uid, None)


class ReplyLookup:
    """In the latest replies that had the same `cache_salt`, `capacity` tokens at most over all salts.

    An index cannot drop text, so there are two generations of them. When the young one is full, the old one goes.
    """

    def __init__(self, capacity: int = 65536) -> None:
        self._half = capacity // 2
        self._young: dict[bytes, SuffixIndex] = {}
        self._old: dict[bytes, SuffixIndex] = {}
        self._young_size = 0
        self._open: dict[int, tuple[bytes, Query]] = {}

    def guess(self, query: Query, draft: list[int]) -> Iterator[Guess]:
        if query.uid not in self._open:  # a digest, because a salt can be of any size
            self._open[query.uid] = hashlib.sha256(query.sequence.salt.encode()).digest(), query
        tenant, context = self._open[query.uid][0], query.tokens[-LONGEST:] + draft
        lines = [each[tenant].continuation(context) for each in (self._young, self._old) if tenant in each]
        if found := [(first, line) for line in lines if (first := next(line, None))]:
            first, rest = max(found, key=lambda pair: pair[0].length)
            for match in takewhile(lambda match: match.token != _BETWEEN_REPLIES, chain([first], rest)):
                yield _guess(match, "replies")

    def forget(self, uid: int) -> None:
        if uid not in self._open:
            return
        tenant, query = self._open.pop(uid)
        reply = [*query.tokens[query.prompt_length :], _BETWEEN_REPLIES][-self._half :]
        if self._young_size + len(reply) > self._half:
            self._old, self._young, self._young_size = self._young, {}, 0
        self._young.setdefault(tenant, SuffixIndex()).extend(reply)
        self._young_size += len(reply)
