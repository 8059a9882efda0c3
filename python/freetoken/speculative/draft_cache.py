"""Where a draft model keeps its keys and values: in the target's pages, or in pages of its own."""

from collections.abc import Iterable
from typing import Protocol

from freetoken.kv_cache.page_pool import PagePool, Sequence
from freetoken.speculative.drafter import Query


def shared_length(first: Iterable[int], second: Iterable[int]) -> int:
    length = 0
    for a, b in zip(first, second, strict=False):
        if a != b:
            break
        length += 1
    return length


class DraftCache(Protocol):
    pool: PagePool

    def resume(self, query: Query, written: list[int]) -> Sequence | None:
        """The sequence to draft on, if there is room. The last step put `written` after its computed tokens."""

    def forget(self, uid: int) -> None: ...


class TargetsCache:
    """For a copy of the target, which reads the target's own keys and so never has to catch up.

    It writes only past what the target has computed, and the target writes those slots again before it reads them.
    """

    def __init__(self, pool: PagePool) -> None:
        self.pool = pool

    def resume(self, query: Query, written: list[int]) -> Sequence:
        return query.sequence

    def forget(self, uid: int) -> None:
        pass


class OwnCache:
    """For another model. It has a prefix cache too, and keeps the keys of drafts that were accepted."""

    def __init__(self, pool: PagePool) -> None:
        self.pool = pool
        self._sequences: dict[int, Sequence] = {}

    def resume(self, query: Query, written: list[int]) -> Sequence | None:
        if sequence := self._sequences.get(query.uid):
            self.pool.advance(sequence, shared_length(written, sequence.tokens[sequence.computed : -1]))
        elif self.pool.admit(sequence := Sequence(query.tokens, query.sequence.salt)):
            self._sequences[query.uid] = sequence
        return self._sequences.get(query.uid)

    def forget(self, uid: int) -> None:
        if sequence := self._sequences.pop(uid, None):
            self.pool.release(sequence)
