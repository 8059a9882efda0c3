"""Who holds which page of the KV cache, and which pages can be found again by their contents."""

import hashlib
from array import array
from collections import Counter, OrderedDict
from dataclasses import dataclass, field

from freetoken.kv_cache import PAGE_SIZE


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


@dataclass(eq=False)
class Sequence:
    """Tokens, and the pages that hold the keys and values of the first `computed` of them."""

    tokens: list[int]
    salt: str = ""
    computed: int = 0
    pages: list[int] = field(default_factory=list)
    published: int = 0  # pages already offered to the prefix cache
    _digests: list[bytes] = field(default_factory=list)

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    def begins_with(self, other: "Sequence") -> bool:
        return self.salt == other.salt and self.tokens[: len(other.tokens)] == other.tokens

    def is_prefilling(self, other: "Sequence") -> bool:
        """Whether this is about to compute what `other` could then share: its whole prompt, or a page of it."""
        page = self.computed // PAGE_SIZE
        if page < (min(len(self.tokens), len(other.tokens)) - 1) // PAGE_SIZE:
            return self.digest(page) == other.digest(page)
        return self.computed < len(other.tokens) - 1 and self.begins_with(other)

    def digest(self, page: int) -> bytes:
        """Names the salt and every token up to the end of a full page. It is too long for a client to collide."""
        while (index := len(self._digests)) <= page:
            before = self._digests[-1] if index else hashlib.sha256(b"salt " + self.salt.encode()).digest()
            tokens = array("i", self.tokens[index * PAGE_SIZE : (index + 1) * PAGE_SIZE])
            self._digests.append(hashlib.sha256(b"page " + before + tokens.tobytes()).digest())
        return self._digests[page]


class PagePool:
    """Every page is held by sequences, or is idle but still cached, or is blank."""

    shares = True

    def __init__(self, size: int) -> None:
        self.size = size
        self._holders: Counter[int] = Counter()
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._blank = list(reversed(range(size)))  # a stack, so that memory once touched is used again first
        self._by_digest: dict[bytes, int] = {}
        self._digest_of: dict[int, bytes] = {}

    @property
    def held(self) -> int:
        return len(self._holders)

    @property
    def cached(self) -> int:
        return len(self._idle)

    @property
    def available(self) -> int:
        return self.size - self.held

    def admit(self, sequence: Sequence, skippable: int | None = None) -> bool:
        """Give a sequence pages for all its tokens, starting from the longest cached prefix, or else do nothing.

        At most `skippable` tokens are taken from the cache; by default all but the last, whose logits are needed.
        """
        hits = []
        for index in range((len(sequence.tokens) - 1 if skippable is None else skippable) // PAGE_SIZE):
            if (page := self._by_digest.get(sequence.digest(index))) is None:
                break
            hits.append(page)
        if pages_for(len(sequence.tokens)) - sum(page in self._holders for page in hits) > self.available:
            return False
        for page in hits:
            self._idle.pop(page, None)
        self._holders.update(hits)
        sequence.pages, sequence.published, sequence.computed = hits, len(hits), len(hits) * PAGE_SIZE
        return self.grow(sequence, len(sequence.tokens))

    def room(self, sequence: Sequence) -> int:
        """The most tokens that a sequence could grow to."""
        return (len(sequence.pages) + self.available) * PAGE_SIZE

    def grow(self, sequence: Sequence, tokens: int) -> bool:
        """Give a sequence pages for `tokens` tokens, or else do nothing."""
        if tokens > self.room(sequence):
            return False
        while len(sequence.pages) < pages_for(tokens):
            page = self._blank.pop() if self._blank else self._evict()
            self._holders[page] = 1
            sequence.pages.append(page)
        return True

    def advance(self, sequence: Sequence, rows: int) -> None:
        """Count `rows` more tokens as computed, share the pages that they fill, and take back those past the end.

        Only rows of committed tokens may be counted: a rejected draft's keys lie in the slots after them.
        """
        sequence.computed += rows
        for index in range(sequence.published, sequence.computed // PAGE_SIZE) if self.shares else ():
            page, digest = sequence.pages[index], sequence.digest(index)
            if self._by_digest.setdefault(digest, page) == page:
                self._digest_of[page] = digest
        sequence.published = sequence.computed // PAGE_SIZE
        self._shrink(sequence, pages_for(len(sequence.tokens)))

    def release(self, sequence: Sequence) -> None:
        self._shrink(sequence, 0)
        sequence.computed = sequence.published = 0

    def check_empty(self) -> None:
        if (
            self._holders
            or len(self._blank) + len(self._idle) != self.size
            or self._idle.keys() != self._digest_of.keys()
        ):
            raise AssertionError(f"KV pages leaked: {self.held} held, {self.cached} cached, {len(self._blank)} blank")

    def _shrink(self, sequence: Sequence, pages: int) -> None:
        while len(sequence.pages) > pages:  # from the end, so that a prefix outlives what follows it
            page = sequence.pages.pop()
            self._holders[page] -= 1
            if not self._holders[page]:
                del self._holders[page]
                if page in self._digest_of:
                    self._idle[page] = None
                else:
                    self._blank.append(page)

    def _evict(self) -> int:
        page, _ = self._idle.popitem(last=False)
        del self._by_digest[self._digest_of.pop(page)]
        return page
