"""Reference-counted pages that a prefix cache can find again by a hash. Each cache group has an allocator."""

from collections import Counter, OrderedDict
from collections.abc import Iterator


class Allocator:
    """Every page is in one of three states.

    - Used: one or more sequences hold it. Only full pages are ever shared.
    - Evictable: nobody holds it, but the prefix cache can still find it.
    - Empty: it holds nothing of value.
    """

    def __init__(self, num_pages: int) -> None:
        self.num_pages = num_pages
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
        return self.num_pages - len(self._ref_counts)

    @property
    def has_empty_page(self) -> bool:
        return bool(self._empty)

    def is_evictable(self, page: int) -> bool:
        return page in self._evictable

    def evictable_hashes(self) -> Iterator[bytes]:
        """Least recently used first."""
        return (self._hash_by_page[page] for page in self._evictable)

    def can_hold(self, cached_pages: list[int], num_new_pages: int) -> bool:
        """Whether one more sequence could share these pages and allocate so many others."""
        return sum(page not in self._ref_counts for page in cached_pages) + num_new_pages <= self.num_free_pages

    def allocate(self) -> int:
        if not self._empty:
            self.forget(next(self.evictable_hashes()))
        page = self._empty.pop()
        self._ref_counts[page] = 1
        return page

    def share(self, page: int) -> None:
        self._evictable.pop(page, None)
        self._ref_counts[page] += 1

    def release(self, page: int, evict_first: bool = False) -> None:
        self._ref_counts[page] -= 1
        if self._ref_counts[page] > 0:
            return
        self._ref_counts.pop(page)
        if page not in self._hash_by_page:
            self._empty.append(page)
            return
        self._evictable[page] = None
        if evict_first:
            self._evictable.move_to_end(page, last=False)

    def find(self, page_hash: bytes) -> int | None:
        return self._page_by_hash.get(page_hash)

    def remember(self, page_hash: bytes, page: int) -> bool:
        """Returns False if the prefix cache has that hash already, from a sequence that computed the same first."""
        if page_hash in self._page_by_hash:
            return False
        self._page_by_hash[page_hash] = page
        self._hash_by_page[page] = page_hash
        return True

    def forget(self, page_hash: bytes) -> None:
        """Evict a page that nobody holds."""
        page = self._page_by_hash.pop(page_hash)
        del self._hash_by_page[page]
        del self._evictable[page]
        self._empty.append(page)

    def assert_no_leaks(self) -> None:
        """Call this when no sequence holds pages."""
        all_accounted_for = len(self._empty) + len(self._evictable) == self.num_pages
        if self._ref_counts or not all_accounted_for or self._evictable.keys() != self._hash_by_page.keys():
            raise AssertionError(
                f"KV pages leaked: {self.num_used_pages} used, {self.num_evictable_pages} evictable, "
                f"{len(self._empty)} empty"
            )
