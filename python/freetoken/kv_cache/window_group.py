"""The cache group of layers with a sliding window, which give up their pages as the window leaves them behind."""

from freetoken.kv_cache import PAGE_SIZE
from freetoken.kv_cache.allocator import Allocator
from freetoken.kv_cache.sequence import Sequence, pages_for

_PLACEHOLDER_PAGE = 0  # in a page table, before the window: attention masks whatever it reads there


def window_pages_for(window: int, max_tokens_ahead: int) -> int:
    """The most pages that one sequence holds: the window before its last page boundary, and all that follows."""
    return pages_for(window - 1) + pages_for(PAGE_SIZE - 1 + max_tokens_ahead)


class WindowGroup:
    """A page that a sequence has left behind stays in the prefix cache, but is the first to be evicted.

    Those in the window of a checkpoint, or of the sequence's end, wait their turn like any other page.
    """

    def __init__(self, num_pages: int, window: int, max_tokens_ahead: int) -> None:
        """Steps in flight and the next one compute at most `max_tokens_ahead` of a sequence's tokens."""
        self.allocator = Allocator(num_pages)
        self._window = window
        self._max_tokens_ahead = max_tokens_ahead

    def longest_hit(self, sequence: Sequence, max_pages: int) -> int:
        num_hit_pages = max_pages
        for index in reversed(range(max_pages)):
            if index < self._first_page(num_hit_pages * PAGE_SIZE):
                break
            if self.allocator.find(sequence.page_hash(index)) is None:
                num_hit_pages = index
        return num_hit_pages

    def can_admit(self, sequence: Sequence, num_hit_pages: int) -> bool:
        """Only with room for its whole prefill, so that it does not start only to be preempted."""
        hits = self._find(sequence, num_hit_pages)
        max_new_pages = window_pages_for(self._window, self._max_tokens_ahead) - len(hits)
        return self.allocator.can_hold(hits, min(pages_for(len(sequence.token_ids)) - num_hit_pages, max_new_pages))

    def admit(self, sequence: Sequence, num_hit_pages: int) -> None:
        hits = self._find(sequence, num_hit_pages)
        for page in hits:
            self.allocator.share(page)
        sequence.first_window_page = num_hit_pages - len(hits)
        sequence.window_pages = [_PLACEHOLDER_PAGE] * sequence.first_window_page + hits

    def can_grow(self, sequence: Sequence, num_tokens: int) -> bool:
        return self._num_missing_pages(sequence, num_tokens) <= self.allocator.num_free_pages

    def grow(self, sequence: Sequence, num_tokens: int) -> None:
        for _ in range(self._num_missing_pages(sequence, num_tokens)):
            sequence.window_pages.append(self.allocator.allocate())

    def commit(self, sequence: Sequence, new_full_pages: range, num_pages_to_keep: int) -> None:
        pages = sequence.window_pages
        for index in new_full_pages:
            self.allocator.remember(sequence.page_hash(index), pages[index])
        while len(pages) > num_pages_to_keep:
            self.allocator.release(pages.pop())

        # A hit ends at a page boundary, so the window is kept for the last one.
        first_page = self._first_page(sequence.num_computed_tokens // PAGE_SIZE * PAGE_SIZE)
        for index in range(sequence.first_window_page, first_page):
            is_wanted = any(self._first_page(each) <= index < each // PAGE_SIZE for each in sequence.checkpoints)
            self.allocator.release(pages[index], evict_first=not is_wanted)
            pages[index] = _PLACEHOLDER_PAGE
        sequence.first_window_page = first_page

    def release(self, sequence: Sequence) -> None:
        for page in reversed(sequence.window_pages[sequence.first_window_page :]):
            self.allocator.release(page)
        sequence.window_pages = []
        sequence.first_window_page = 0

    def _first_page(self, position: int) -> int:
        """The index of the first page that the token at this position attends to."""
        return max(position + 1 - self._window, 0) // PAGE_SIZE

    def _find(self, sequence: Sequence, num_hit_pages: int) -> list[int]:
        indices = range(self._first_page(num_hit_pages * PAGE_SIZE), num_hit_pages)
        return [page for index in indices if (page := self.allocator.find(sequence.page_hash(index))) is not None]

    def _num_missing_pages(self, sequence: Sequence, num_tokens: int) -> int:
        num_tokens = min(num_tokens, sequence.num_computed_tokens + self._max_tokens_ahead)
        return pages_for(num_tokens) - len(sequence.window_pages)
