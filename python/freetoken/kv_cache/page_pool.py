"""The allocator for pages of the KV cache, and the prefix cache that finds full pages again by their contents."""

from collections import Counter, OrderedDict

from freetoken.kv_cache import PAGE_SIZE
from freetoken.kv_cache.sequence import Sequence, pages_for


class PagePool:
    """Every page is in one of three states.

    - Used: one or more sequences hold it. Only full pages are ever shared.
    - Evictable: nobody holds it, but the prefix cache can still find it.
    - Empty: it holds nothing of value.
    """

    def __init__(self, num_pages: int, enable_prefix_caching: bool = True) -> None:
        self.num_pages = num_pages
        self.enable_prefix_caching = enable_prefix_caching
        self._ref_counts: Counter[int] = Counter()
        self._evictable: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._empty = list(reversed(range(num_pages)))  # a stack, so that memory once touched is reused first
        self._page_by_hash: dict[bytes, int] = {}
        self._hash_by_page: dict[int, bytes] = {}

    @property
    def num_used_pages(self) -> int:
        return len(self._ref_counts)

    @property
    def num_evictable_pages(self) -> int:
        return len(self._evictable)

    @property
    def num_free_pages(self) -> int:
        """Pages that are empty or evictable."""
        return self.num_pages - self.num_used_pages

    def admit(self, sequence: Sequence, max_cached_tokens: int | None = None) -> bool:
        """Give a sequence its longest cached prefix and pages for its other tokens. On failure nothing changes.

        By default the prefix may cover all but the last token, whose logits are needed.
        """
        if max_cached_tokens is None:
            max_cached_tokens = len(sequence.token_ids) - 1
        hits = self._find_cached_prefix(sequence, max_cached_tokens // PAGE_SIZE)
        num_hits_in_use = sum(page in self._ref_counts for page in hits)
        if pages_for(len(sequence.token_ids)) - num_hits_in_use > self.num_free_pages:
            return False
        for page in hits:
            self._evictable.pop(page, None)
            self._ref_counts[page] += 1
        sequence.pages = hits
        sequence.num_cached_pages = len(hits)
        sequence.num_computed_tokens = len(hits) * PAGE_SIZE
        return self.grow(sequence, len(sequence.token_ids))

    def capacity(self, sequence: Sequence) -> int:
        """The number of tokens that a sequence could grow to if it took every free page."""
        return (len(sequence.pages) + self.num_free_pages) * PAGE_SIZE

    def grow(self, sequence: Sequence, num_tokens: int) -> bool:
        """Give a sequence pages for `num_tokens` tokens in all. On failure nothing changes."""
        if num_tokens <= len(sequence.pages) * PAGE_SIZE:
            return True
        if num_tokens > self.capacity(sequence):
            return False
        for _ in range(pages_for(num_tokens) - len(sequence.pages)):
            page = self._empty.pop() if self._empty else self._evict()
            self._ref_counts[page] = 1
            sequence.pages.append(page)
        return True

    def mark_computed(self, sequence: Sequence, num_tokens: int, num_lookahead_tokens: int = 0) -> None:
        """Count `num_tokens` more tokens as computed, and cache the pages that they fill.

        Lookahead pages are freed, but for those of `num_lookahead_tokens`, which a step in flight is writing.

        Rejected draft tokens are never counted. Their keys and values lie in the slots after the computed tokens,
        where a later step overwrites them, so a rejection needs no rollback.
        """
        sequence.num_computed_tokens += num_tokens
        if self.enable_prefix_caching:
            self._cache_full_pages(sequence)
        self._shrink(sequence, pages_for(len(sequence.token_ids) + num_lookahead_tokens))

    def free(self, sequence: Sequence) -> None:
        self._shrink(sequence, 0)
        sequence.num_computed_tokens = 0
        sequence.num_in_flight_tokens = 0
        sequence.num_cached_pages = 0

    def assert_no_leaks(self) -> None:
        """Call this when no sequence holds pages."""
        all_accounted_for = len(self._empty) + len(self._evictable) == self.num_pages
        if self._ref_counts or not all_accounted_for or self._evictable.keys() != self._hash_by_page.keys():
            raise AssertionError(
                f"KV pages leaked: {self.num_used_pages} used, {self.num_evictable_pages} evictable, "
                f"{len(self._empty)} empty"
            )

    def _find_cached_prefix(self, sequence: Sequence, max_pages: int) -> list[int]:
        hits = []
        for page_index in range(max_pages):
            page = self._page_by_hash.get(sequence.page_hash(page_index))
            if page is None:
                break
            hits.append(page)
        return hits

    def _cache_full_pages(self, sequence: Sequence) -> None:
        num_full_pages = sequence.num_computed_tokens // PAGE_SIZE
        for page_index in range(sequence.num_cached_pages, num_full_pages):
            page_hash = sequence.page_hash(page_index)
            if page_hash not in self._page_by_hash:  # another sequence may have computed the same page first
                page = sequence.pages[page_index]
                self._page_by_hash[page_hash] = page
                self._hash_by_page[page] = page_hash
        sequence.num_cached_pages = num_full_pages

    def _shrink(self, sequence: Sequence, num_pages: int) -> None:
        # The last page is freed first, so it is also evicted first, and a prefix outlives what follows it.
        while len(sequence.pages) > num_pages:
            page = sequence.pages.pop()
            self._ref_counts[page] -= 1
            if self._ref_counts[page] > 0:
                continue
            self._ref_counts.pop(page)
            if page in self._hash_by_page:
                self._evictable[page] = None
            else:
                self._empty.append(page)

    def _evict(self) -> int:
        page, _ = self._evictable.popitem(last=False)
        del self._page_by_hash[self._hash_by_page.pop(page)]
        return page
