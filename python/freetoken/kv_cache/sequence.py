"""A sequence of tokens with its pages of the KV cache, and the part of it that one forward pass computes."""

import hashlib
from array import array
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias

from freetoken.kv_cache import PAGE_SIZE

# Layers are grouped by what they keep: the keys and values of all tokens, those of a window, or a recurrent state.
CacheGroupName: TypeAlias = Literal["full", "window", "state"]


def pages_for(num_tokens: int) -> int:
    return (num_tokens + PAGE_SIZE - 1) // PAGE_SIZE


@dataclass(slots=True)
class RecurrentState:
    """What `StateGroup` knows of a sequence."""

    slot: int | None = None
    position: int = 0  # the tokens that the stored state has taken in, or at admission can catch up to
    source_slot: int | None = None  # of the snapshot from which it was admitted
    leaves_anchors: bool = False  # whether the snapshots of its prompt are anchors
    reply_snapshot_position: int = 0
    pending_snapshot_slots: list[int] = field(default_factory=list)  # that steps in flight may write


class StateSpan(NamedTuple):
    """What a forward pass does with one sequence's recurrent state."""

    slot: int = 0
    # The state is stored as it is after so many of the span's rows, which may be negative. It never moves back.
    num_committed_rows: int = 1 << 30
    snapshot_position: int = 0  # if not 0, and the state passes this position, it is copied there
    snapshot_slot: int = 0


@dataclass(eq=False)
class Sequence:
    """Tokens, and the pages that hold the keys and values of the first `num_computed_tokens` of them."""

    token_ids: list[int]
    cache_salt: str = ""
    num_computed_tokens: int = 0
    num_in_flight_tokens: int = 0  # the known tokens after those, which a step has been given to compute
    pages: list[int] = field(default_factory=list)
    num_cached_pages: int = 0  # leading pages that have been offered to the prefix cache
    # For the other cache groups.
    window_pages: list[int] = field(default_factory=list)  # a page table too, with placeholders before the window
    first_window_page: int = 0  # the index of the first entry that is not one
    state: RecurrentState = field(default_factory=RecurrentState)
    checkpoints: list[int] = field(default_factory=list)  # in order: the lengths at which a later hit is likely
    _page_hashes: list[bytes] = field(default_factory=list)

    @property
    def num_pending_tokens(self) -> int:
        """Tokens that are known but not yet scheduled: the rest of a prompt, or the last sampled token."""
        return len(self.token_ids) - self.num_computed_tokens - self.num_in_flight_tokens

    def starts_with(self, other: "Sequence") -> bool:
        return self.cache_salt == other.cache_salt and self.token_ids[: len(other.token_ids)] == other.token_ids

    def is_prefilling_prefix_of(self, other: "Sequence") -> bool:
        """Whether this sequence is about to compute what `other` could then share: a page, or its whole prompt."""
        next_page = self.num_computed_tokens // PAGE_SIZE
        # A sequence always computes its own last token, so that one cannot be shared.
        num_shareable_pages = (min(len(self.token_ids), len(other.token_ids)) - 1) // PAGE_SIZE
        if next_page < num_shareable_pages:
            return self.page_hash(next_page) == other.page_hash(next_page)
        return self.num_computed_tokens < len(other.token_ids) - 1 and self.starts_with(other)

    def page_hash(self, page_index: int) -> bytes:
        """The prefix cache's key for a full page: a chained hash of the salt and every token up to the page's end.

        It is SHA-256 so that a client cannot craft a collision and read another client's keys and values.
        """
        while len(self._page_hashes) <= page_index:
            if self._page_hashes:
                parent_hash = self._page_hashes[-1]
            else:
                parent_hash = hashlib.sha256(b"salt " + self.cache_salt.encode()).digest()
            start = len(self._page_hashes) * PAGE_SIZE
            page_tokens = array("i", self.token_ids[start : start + PAGE_SIZE])
            self._page_hashes.append(hashlib.sha256(b"page " + parent_hash + page_tokens.tobytes()).digest())
        return self._page_hashes[page_index]


class TokenSpan(NamedTuple):
    """Consecutive tokens of one sequence to run through a model. Its earlier tokens are in the KV cache already."""

    token_ids: list[int]
    start: int  # the position of the first token
    pages: list[int]  # the whole sequence's page table
    num_logits: int  # how many of the last tokens need logits
    # The request's uid and the sequence's index in it, for a model runner whose cache is not paged.
    owner: tuple[int, int] = (-1, 0)
    window_pages: list[int] | None = None  # the page table of layers with a window; if empty, they use `pages` too
    state: StateSpan = StateSpan()


class RelativeSpan(NamedTuple):
    """Consecutive tokens that only the device may know yet, named by their offset from their request's last token."""

    slot: int  # in the device's `RequestTable`
    first_offset: int
    num_rows: int
    num_logits: int
    position_shift: int  # for the unconditional sequence of guidance: how much longer its prompt is than the slot's
    pages: list[int]
    window_pages: list[int] | None = None
    state: StateSpan = StateSpan()
