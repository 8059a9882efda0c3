"""The cache group of layers with full attention, which keep the keys and values of every token."""

from freetoken.kv_cache.allocator import Allocator
from freetoken.kv_cache.sequence import Sequence, pages_for


class FullGroup:
    """Every model has this group, since it rations the context. Without such layers, its pages take no memory."""

    def __init__(self, num_pages: int) -> None:
        self.allocator = Allocator(num_pages)

    def longest_hit(self, sequence: Sequence, max_pages: int) -> int:
        return len(self._find(sequence, max_pages))

    def can_admit(self, sequence: Sequence, num_hit_pages: int) -> bool:
        num_new_pages = pages_for(len(sequence.token_ids)) - num_hit_pages
        return self.allocator.can_hold(self._find(sequence, num_hit_pages), num_new_pages)

    def admit(self, sequence: Sequence, num_hit_pages: int) -> None:
        sequence.pages = self._find(sequence, num_hit_pages)
        for page in sequence.pages:
            self.allocator.share(page)

    def can_grow(self, sequence: Sequence, num_tokens: int) -> bool:
        return pages_for(num_tokens) - len(sequence.pages) <= self.allocator.num_free_pages

    def grow(self, sequence: Sequence, num_tokens: int) -> None:
        for _ in range(pages_for(num_tokens) - len(sequence.pages)):
            sequence.pages.append(self.allocator.allocate())

    def commit(self, sequence: Sequence, new_full_pages: range, num_pages_to_keep: int) -> None:
        for index in new_full_pages:
            self.allocator.remember(sequence.page_hash(index), sequence.pages[index])
        # The last page is freed first, so it is also evicted first, and a prefix outlives what follows it.
        while len(sequence.pages) > num_pages_to_keep:
            self.allocator.release(sequence.pages.pop())

    def release(self, sequence: Sequence) -> None:
        self.commit(sequence, range(0), 0)

    def _find(self, sequence: Sequence, max_pages: int) -> list[int]:
        pages = []
        for index in range(max_pages):
            page = self.allocator.find(sequence.page_hash(index))
            if page is None:
                break
            pages.append(page)
        return pages
