"""The interface of a cache group: the bookkeeping for all the layers of a model that keep the same kind of thing."""

from typing import Protocol

from freetoken.kv_cache.allocator import Allocator
from freetoken.kv_cache.sequence import Sequence


class CacheGroup(Protocol):
    allocator: Allocator

    def longest_hit(self, sequence: Sequence, max_pages: int) -> int:
        """The longest prefix, of at most `max_pages` pages, from which its layers could go on."""

    def can_admit(self, sequence: Sequence, num_hit_pages: int) -> bool: ...

    def admit(self, sequence: Sequence, num_hit_pages: int) -> None:
        """Give the sequence what the group has cached for that prefix."""

    def can_grow(self, sequence: Sequence, num_tokens: int) -> bool: ...

    def grow(self, sequence: Sequence, num_tokens: int) -> None:
        """Make room for the next step of a sequence that will have `num_tokens` tokens in all."""

    def commit(self, sequence: Sequence, new_full_pages: range, num_pages_to_keep: int) -> None:
        """After a step: offer the pages that it filled to the prefix cache, and free what is no longer needed."""

    def release(self, sequence: Sequence) -> None: ...
