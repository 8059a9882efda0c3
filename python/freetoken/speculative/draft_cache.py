"""Where a draft model keeps its keys and values: in the target's pages, or in pages of its own."""

from collections.abc import Iterable
from typing import Protocol

from freetoken.kv_cache.page_pool import PagePool
from freetoken.kv_cache.sequence import RecurrentState, Sequence, StateSpan, pages_for
from freetoken.kv_cache.state_group import StateGroup
from freetoken.speculative.drafter import DraftRequest

_COMMIT_NOTHING = -(1 << 30)


def common_prefix_length(first: Iterable[int], second: Iterable[int]) -> int:
    length = 0
    for first_token, second_token in zip(first, second, strict=False):
        if first_token != second_token:
            break
        length += 1
    return length


class DraftCache(Protocol):
    def sequence_for(self, request: DraftRequest) -> Sequence | None:
        """The sequence to draft on, or None if there is no room for it."""

    def state_span(self, sequence: Sequence, num_settled_rows: int) -> StateSpan:
        """For a pass that will never be repeated for its first `num_settled_rows`, which may be negative."""

    def num_missing_tokens(self, request: DraftRequest) -> int:
        """How many of the request's tokens before its last the draft model has yet to compute."""

    def mark_computed(self, sequence: Sequence, num_tokens: int, num_lookahead_tokens: int = 0) -> None:
        """As `PagePool.mark_computed`, for tokens whose keys the draft model has written."""

    def grow(self, sequence: Sequence, num_tokens: int) -> bool:
        """Whether the sequence has, or could be given, pages for `num_tokens` tokens."""

    def free(self, uid: int) -> None:
        """The request has finished or has been preempted."""


class SharedDraftCache:
    """For a quantized copy of the target, which reads the target's own keys and so needs no prefill.

    It writes only to the slots after the target's computed tokens, which the target overwrites before it reads them.
    That goes for the rings of recurrent layers too, and it never stores a state.
    """

    def sequence_for(self, request: DraftRequest) -> Sequence:
        span = request.target_span
        assert span is not None
        return Sequence(
            request.token_ids,
            num_computed_tokens=len(request.token_ids) - 1,
            pages=span.pages,
            window_pages=span.window_pages or [],
            state=RecurrentState(span.state.slot),
        )

    def state_span(self, sequence: Sequence, num_settled_rows: int) -> StateSpan:
        return StateSpan(sequence.state.slot or 0, _COMMIT_NOTHING)

    def num_missing_tokens(self, request: DraftRequest) -> int:
        return 0

    def mark_computed(self, sequence: Sequence, num_tokens: int, num_lookahead_tokens: int = 0) -> None:
        pass

    def grow(self, sequence: Sequence, num_tokens: int) -> bool:
        return pages_for(num_tokens) <= len(sequence.window_pages or sequence.pages)  # the scheduler has reserved them

    def free(self, uid: int) -> None:
        pass


class SeparateDraftCache:
    """For a different model. It has its own prefix cache, and keeps the keys of draft tokens that were accepted."""

    def __init__(self, num_pages: int, num_state_slots: int = 0) -> None:
        """Its windows keep their pages. With recurrent layers it has no prefix cache, and so needs no snapshots."""
        states = StateGroup(num_state_slots) if num_state_slots else None
        self.pool = PagePool(num_pages, enable_prefix_caching=states is None, states=states)
        self._sequences: dict[int, Sequence] = {}

    def sequence_for(self, request: DraftRequest) -> Sequence | None:
        if request.uid in self._sequences:
            return self._sequences[request.uid]
        sequence = Sequence(request.token_ids, request.cache_salt)
        if not self.pool.admit(sequence):
            return None
        self._sequences[request.uid] = sequence
        return sequence

    def state_span(self, sequence: Sequence, num_settled_rows: int) -> StateSpan:
        return StateSpan(sequence.state.slot or 0, num_settled_rows)

    def num_missing_tokens(self, request: DraftRequest) -> int:
        sequence = self._sequences.get(request.uid)
        return len(request.token_ids) - 1 - (sequence.num_computed_tokens if sequence else 0)

    def mark_computed(self, sequence: Sequence, num_tokens: int, num_lookahead_tokens: int = 0) -> None:
        self.pool.mark_computed(sequence, num_tokens, num_lookahead_tokens)

    def grow(self, sequence: Sequence, num_tokens: int) -> bool:
        return self.pool.grow(sequence, num_tokens)

    def free(self, uid: int) -> None:
        if uid in self._sequences:
            self.pool.free(self._sequences.pop(uid))
