"""N-gram lookup: find where the last few tokens occurred before, and propose what followed them there."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain

from freetoken.speculative.drafter import DraftRequest, DraftToken
from freetoken.speculative.suffix_index import MAX_MATCH_LENGTH, Match, SuffixIndex

_SEPARATOR = -1  # between replies in an index


def _draft_token(match: Match, source: str) -> DraftToken:
    """A long, frequent and unambiguous match is likelier to be right. Calibration refines this first estimate."""
    frequency_class = min(match.frequency, 3)
    length_class = match.length if match.length < 4 else 1 + match.length.bit_length()
    strength = match.length * frequency_class / (2 if match.is_ambiguous else 1)
    return DraftToken(
        match.token, strength / (strength + 3), source, (length_class, frequency_class, match.is_ambiguous)
    )


class RequestLookup:
    """Looks in the request's own prompt and output, like vLLM's n-gram proposer."""

    def __init__(self) -> None:
        self._indexes: defaultdict[int, SuffixIndex] = defaultdict(SuffixIndex)

    def propose(self, request: DraftRequest, draft_ids: list[int]) -> Iterator[DraftToken]:
        index = self._indexes[request.uid]
        index.extend(request.token_ids[index.num_tokens :])
        context = request.token_ids[-MAX_MATCH_LENGTH:] + draft_ids
        return (_draft_token(match, "lookup") for match in index.continuation(context))

    def free(self, uid: int) -> None:
        self._indexes.pop(uid, None)


class ReplyLookup:
    """Looks in the latest finished replies with the same `cache_salt`. It keeps `capacity` tokens over all salts.

    An index does not drop text, so there are two generations of indexes. When the new one is full, the old one goes.
    """

    def __init__(self, capacity: int = 65536) -> None:
        self._generation_capacity = capacity // 2
        self._new: dict[bytes, SuffixIndex] = {}  # by the hash of the salt, which itself can be of any size
        self._old: dict[bytes, SuffixIndex] = {}
        self._num_new_tokens = 0
        self._unfinished: dict[int, tuple[bytes, DraftRequest]] = {}  # by uid

    def propose(self, request: DraftRequest, draft_ids: list[int]) -> Iterator[DraftToken]:
        if request.uid not in self._unfinished:
            self._unfinished[request.uid] = (hashlib.sha256(request.cache_salt.encode()).digest(), request)
        salt_hash, _ = self._unfinished[request.uid]
        context = request.token_ids[-MAX_MATCH_LENGTH:] + draft_ids
        for match in self._longest_continuation(salt_hash, context):
            if match.token == _SEPARATOR:
                return
            yield _draft_token(match, "replies")

    def free(self, uid: int) -> None:
        """Index the finished request's reply."""
        if uid not in self._unfinished:
            return
        salt_hash, request = self._unfinished.pop(uid)
        reply = [*request.token_ids[request.num_prompt_tokens :], _SEPARATOR]
        reply = reply[-self._generation_capacity :]
        if self._num_new_tokens + len(reply) > self._generation_capacity:
            self._old = self._new
            self._new = {}
            self._num_new_tokens = 0
        self._new.setdefault(salt_hash, SuffixIndex()).extend(reply)
        self._num_new_tokens += len(reply)

    def _longest_continuation(self, salt_hash: bytes, context: list[int]) -> Iterator[Match]:
        """From the generation in which `context` has the longer match; of equals, the new one."""
        best: Iterator[Match] = iter(())
        best_length = 0
        for generation in (self._new, self._old):
            if salt_hash not in generation:
                continue
            matches = generation[salt_hash].continuation(context)
            first = next(matches, None)
            if first is not None and first.length > best_length:
                best = chain([first], matches)
                best_length = first.length
        return best
