"""The KV cache's bookkeeping: it admits, grows and frees a sequence in all of a model's cache groups at once."""

from freetoken.kv_cache import PAGE_SIZE
from freetoken.kv_cache.full_group import FullGroup
from freetoken.kv_cache.group import CacheGroup
from freetoken.kv_cache.sequence import Sequence, pages_for
from freetoken.kv_cache.state_group import StateGroup
from freetoken.kv_cache.window_group import WindowGroup

# A chat's prompt ends with a few tokens that open the reply, and that the next turn's prompt may spell in another way.
_GENERATION_PROMPT_TOKENS = 8


class PagePool:
    """Its counts of pages are those of the group with full attention."""

    def __init__(
        self,
        num_pages: int,
        enable_prefix_caching: bool = True,
        windows: WindowGroup | None = None,
        states: StateGroup | None = None,
    ) -> None:
        self.num_pages = num_pages
        self.enable_prefix_caching = enable_prefix_caching
        self.windows = windows
        self.states = states
        self._full = FullGroup(num_pages)
        self._groups: list[CacheGroup] = [group for group in (self._full, windows, states) if group]

    @property
    def num_used_pages(self) -> int:
        return self._full.allocator.num_used_pages

    @property
    def num_evictable_pages(self) -> int:
        return self._full.allocator.num_evictable_pages

    @property
    def num_free_pages(self) -> int:
        """Pages that are empty or evictable."""
        return self._full.allocator.num_free_pages

    @property
    def usage(self) -> float:
        """The share that is in use of whichever group is fullest."""
        return max(group.allocator.num_used_pages / group.allocator.num_pages for group in self._groups)

    def admit(self, sequence: Sequence, max_cached_tokens: int | None = None) -> bool:
        """Give a sequence its longest cached prefix and room for its other tokens. On failure nothing changes.

        By default the prefix may cover all but the last token, whose logits are needed.
        """
        if max_cached_tokens is None:
            max_cached_tokens = len(sequence.token_ids) - 1
        num_shared_pages = self._full.longest_hit(sequence, max_cached_tokens // PAGE_SIZE)
        num_hit_pages = self._longest_common_hit(sequence, num_shared_pages)
        if not all(group.can_admit(sequence, num_hit_pages) for group in self._groups):
            return False

        # Later prompts are likely to part from this one where an earlier one did, or before its generation prompt.
        num_settled_pages = (len(sequence.token_ids) - _GENERATION_PROMPT_TOKENS) // PAGE_SIZE
        lengths = sorted({num_shared_pages, num_settled_pages}) if self.enable_prefix_caching else []
        sequence.checkpoints = [length * PAGE_SIZE for length in lengths if length >= max(num_hit_pages, 1)]
        for group in self._groups:
            group.admit(sequence, num_hit_pages)
        sequence.num_cached_pages = num_hit_pages
        sequence.num_computed_tokens = num_hit_pages * PAGE_SIZE
        return self.grow(sequence, len(sequence.token_ids))

    def capacity(self, sequence: Sequence) -> int:
        """The number of tokens that a decoding sequence could grow to if it took every free page."""
        num_pages = len(sequence.pages) + self.num_free_pages
        if self.windows:
            num_pages = min(num_pages, len(sequence.window_pages) + self.windows.allocator.num_free_pages)
        return num_pages * PAGE_SIZE

    def grow(self, sequence: Sequence, num_tokens: int) -> bool:
        """Give a sequence room for `num_tokens` tokens in all. On failure nothing changes."""
        num_pages = len(sequence.window_pages if self.windows else sequence.pages)  # a window's are never more
        if num_tokens <= num_pages * PAGE_SIZE:
            return True
        if not all(group.can_grow(sequence, num_tokens) for group in self._groups):
            return False
        for group in self._groups:
            group.grow(sequence, num_tokens)
        return True

    def mark_computed(self, sequence: Sequence, num_tokens: int, num_lookahead_tokens: int = 0) -> None:
        """Count `num_tokens` more tokens as computed, and cache the pages that they fill.

        Lookahead pages are freed, but for those of `num_lookahead_tokens`, which a step in flight is writing.

        Rejected draft tokens are never counted. Their keys and values lie in the slots after the computed tokens,
        where a later step overwrites them, so a rejection needs no rollback.
        """
        sequence.num_computed_tokens += num_tokens
        num_full_pages = sequence.num_computed_tokens // PAGE_SIZE if self.enable_prefix_caching else 0
        new_full_pages = range(sequence.num_cached_pages, num_full_pages)
        sequence.num_cached_pages = num_full_pages
        num_pages_to_keep = pages_for(len(sequence.token_ids) + num_lookahead_tokens)
        for group in self._groups:
            group.commit(sequence, new_full_pages, num_pages_to_keep)

    def free(self, sequence: Sequence) -> None:
        for group in self._groups:
            group.release(sequence)
        sequence.num_computed_tokens = 0
        sequence.num_in_flight_tokens = 0
        sequence.num_cached_pages = 0

    def assert_no_leaks(self) -> None:
        """Call this when no sequence holds pages."""
        for group in self._groups:
            group.allocator.assert_no_leaks()

    def _longest_common_hit(self, sequence: Sequence, num_pages: int) -> int:
        """Windows and snapshots serve only certain lengths, so this is not the least of the groups' longest hits."""
        while True:
            shorter = min((group.longest_hit(sequence, num_pages) for group in self._groups[1:]), default=num_pages)
            if shorter == num_pages:
                return num_pages
            num_pages = shorter
