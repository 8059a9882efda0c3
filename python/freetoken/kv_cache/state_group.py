"""The cache group of recurrent layers: a slot for each running sequence's state, and snapshots in the other slots.

A state cannot be cut back to a shorter prefix, so the prefix cache can serve only the lengths that have a snapshot.
One is taken at each of a prompt's checkpoints, and at a reply's latest page boundary, where it replaces the last.
"""

from collections import Counter

from freetoken.kv_cache import PAGE_SIZE
from freetoken.kv_cache.allocator import Allocator
from freetoken.kv_cache.sequence import Sequence, StateSpan


class StateGroup:
    """Snapshots are evicted least recently used first, and a hit counts as a use of the anchors before it too.

    An anchor is a snapshot of a prompt that ends with a user's message. Some chat templates drop all thinking since
    that message when the next one comes, so it may be needed again after many tool calls.

    Those at running sequences' checkpoints make way for no other snapshot, and only as a last resort for a sequence.
    """

    def __init__(self, num_slots: int) -> None:
        self.allocator = Allocator(num_slots)
        self._is_anchor = [False] * num_slots  # by slot, for as long as it holds a snapshot
        self._wanted_hashes: Counter[bytes] = Counter()  # of running sequences' checkpoints

    def longest_hit(self, sequence: Sequence, max_pages: int) -> int:
        lengths = range(max_pages, 0, -1)
        return next((length for length in lengths if self._find(sequence, length * PAGE_SIZE) is not None), 0)

    def can_admit(self, sequence: Sequence, num_hit_pages: int) -> bool:
        return self.allocator.num_free_pages > 0

    def admit(self, sequence: Sequence, num_hit_pages: int) -> None:
        """The caller must copy `sequence.state.source_slot`, if there is one, to the sequence's slot."""
        state = sequence.state
        state.position = num_hit_pages * PAGE_SIZE
        state.source_slot = self._find(sequence, state.position) if num_hit_pages else None
        state.reply_snapshot_position = 0
        slots = [self._find(sequence, length * PAGE_SIZE) for length in range(1, num_hit_pages + 1)]
        for slot in (state.source_slot, *(slot for slot in slots if slot is not None and self._is_anchor[slot])):
            self._touch(slot)
        self._wanted_hashes.update(_hash(sequence, position) for position in sequence.checkpoints)
        self._empty_a_slot()
        state.slot = self.allocator.allocate()  # if it evicts the source, that has the right state already

    def can_grow(self, sequence: Sequence, num_tokens: int) -> bool:
        return True

    def grow(self, sequence: Sequence, num_tokens: int) -> None:
        pass

    def commit(self, sequence: Sequence, new_full_pages: range, num_pages_to_keep: int) -> None:
        """A state has no pages. `end_span` does this group's work after a step."""

    def release(self, sequence: Sequence) -> None:
        state = sequence.state
        if state.slot is not None:
            self.allocator.release(state.slot)
            state.slot = None
            self._wanted_hashes -= Counter(_hash(sequence, position) for position in sequence.checkpoints)
            for position in sequence.checkpoints:  # its next turn is yet to come, however long ago it began
                self._touch(self._find(sequence, position))
        while state.pending_snapshot_slots:
            self.allocator.release(state.pending_snapshot_slots.pop())

    def max_span_end(self, sequence: Sequence, start: int) -> int:
        """A span takes one snapshot at most, so a prefill's chunk must end before a second checkpoint."""
        later = [position for position in sequence.checkpoints if position > start]
        return later[1] - 1 if len(later) > 1 else len(sequence.token_ids)

    def begin_prefill_span(self, sequence: Sequence, start: int, end: int) -> StateSpan:
        position = next((each for each in sequence.checkpoints if start < each <= end), 0)
        return self._span(sequence, end - start, position)

    def begin_decode_span(self, sequence: Sequence, max_start: int, min_state_position: int) -> StateSpan:
        """A decode step stores the state as it is before its first row, which may have to run again.

        While a step is in flight, the host knows only bounds for that row's position and for the state's. So the
        state may not pass the snapshot's position after all, and `end_span` then drops it.
        """
        position = max_start // PAGE_SIZE * PAGE_SIZE
        return self._span(sequence, 0, position if position > min_state_position else 0)

    def end_span(self, sequence: Sequence, span: StateSpan, start: int) -> None:
        """Once a span has run. `start` is the true position of its first row."""
        state = sequence.state
        earlier_position, state.position = state.position, start + span.num_committed_rows
        if not span.snapshot_position:
            return
        slot = span.snapshot_slot
        state.pending_snapshot_slots.remove(slot)
        was_taken = earlier_position < span.snapshot_position <= state.position
        if was_taken:
            self._remember(sequence, span.snapshot_position, slot, is_from_reply=span.num_committed_rows == 0)
        self.allocator.release(slot)

    def end_reply(self, sequence: Sequence, next_span: StateSpan | None) -> None:
        """A last step that accepted drafts may have crossed a page boundary, which its stored state has yet to pass.

        `next_span` is that of a step in flight, which takes the snapshot. Without one, the sequence's own slot becomes
        the snapshot: its ring holds the inputs up to the boundary, and whoever goes on from there catches up on them.
        """
        state = sequence.state
        assert state.slot is not None
        boundary = sequence.num_computed_tokens // PAGE_SIZE * PAGE_SIZE
        if next_span is not None:
            self.end_span(sequence, next_span, start=sequence.num_computed_tokens)
        elif boundary > state.position:
            self._remember(sequence, boundary, state.slot, is_from_reply=True)

    def _remember(self, sequence: Sequence, position: int, slot: int, is_from_reply: bool) -> None:
        if self.allocator.remember(_hash(sequence, position), slot):
            self._is_anchor[slot] = sequence.state.leaves_anchors and not is_from_reply
            if is_from_reply:
                self._forget_reply_snapshot(sequence)
                sequence.state.reply_snapshot_position = position

    def _span(self, sequence: Sequence, num_committed_rows: int, snapshot_position: int) -> StateSpan:
        state = sequence.state
        assert state.slot is not None
        if snapshot_position and not self.allocator.has_empty_page:
            self._forget_reply_snapshot(sequence)
        if not snapshot_position or not self._empty_a_slot():
            return StateSpan(state.slot, num_committed_rows)
        state.pending_snapshot_slots.append(self.allocator.allocate())
        return StateSpan(state.slot, num_committed_rows, snapshot_position, state.pending_snapshot_slots[-1])

    def _empty_a_slot(self) -> bool:
        """If none is empty, evict a snapshot that no running sequence wants. Returns whether one is empty now."""
        if not self.allocator.has_empty_page:
            unwanted = next(
                (each for each in self.allocator.evictable_hashes() if each not in self._wanted_hashes), None
            )
            if unwanted is not None:
                self.allocator.forget(unwanted)
        return self.allocator.has_empty_page

    def _touch(self, slot: int | None) -> None:
        """Make a snapshot the most recently used."""
        if slot is not None:
            self.allocator.share(slot)
            self.allocator.release(slot)

    def _forget_reply_snapshot(self, sequence: Sequence) -> None:
        position = sequence.state.reply_snapshot_position
        slot = self._find(sequence, position) if position else None
        # If it was evicted, a sequence with the same tokens may have ended there since, and still hold its slot.
        if slot is not None and self.allocator.is_evictable(slot):
            self.allocator.forget(_hash(sequence, position))

    def _find(self, sequence: Sequence, position: int) -> int | None:
        return self.allocator.find(_hash(sequence, position))


def _hash(sequence: Sequence, position: int) -> bytes:
    return sequence.page_hash(position // PAGE_SIZE - 1)
