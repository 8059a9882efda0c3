"""Enforcing grammars while decoding. Token masks are computed on background threads, one for each grammar."""

import threading
import time
from collections.abc import Callable, Container
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
from llguidance import LLMatcher
from numpy.typing import NDArray

from freetoken.errors import RequestError
from freetoken.grammar.matcher import GrammarTokenizer, matcher_error, new_matcher

T = TypeVar("T")

_MAX_WAIT_S = 0.01  # for a mask, before a step goes on without its request; most take about a millisecond
_STACK_BYTES = 128 << 20  # far more than the stack on which the trial compile succeeded
_NUM_CACHED_GRAMMARS = 16
_MASK_TIME_UPDATE_RATE = 0.1


class _GrammarWorker:
    """One compiled grammar and the thread that computes its masks, shared by the requests that use it.

    A slow grammar thus queues behind itself alone, and takes one core at most however many requests use it.
    """

    def __init__(self, grammar_tokenizer: GrammarTokenizer, grammar: str) -> None:
        self._thread = ThreadPoolExecutor(1, "grammar")  # it ends when this object is collected
        self._last_job: Future[Any] | None = None
        self._wait_deadline = 0.0
        self.mask_seconds = 0.0
        default_stack_size = threading.stack_size(_STACK_BYTES)  # the first job starts the thread
        try:
            self.initial_matcher = self.submit(lambda: new_matcher(grammar_tokenizer.load(), grammar))
        finally:
            threading.stack_size(default_stack_size)

    def submit(self, job: Callable[[], T]) -> Future[T]:
        # Jobs that join a backlog share its deadline, so a step waits once for a grammar and not once per request.
        if self._last_job is None or self._last_job.done():
            self._wait_deadline = time.monotonic() + _MAX_WAIT_S
        future = self._thread.submit(job)
        self._last_job = future
        return future

    def wait_briefly(self, future: Future[Any]) -> bool:
        if future.done():
            return True
        timeout = max(0, self._wait_deadline - time.monotonic())
        return bool(wait([future], timeout).done)


class _NextToken(NamedTuple):
    """What the grammar says about the token after those that its matcher has consumed."""

    matcher: LLMatcher
    mask: NDArray[np.uint8]  # a bit for each token, lowest first, which is set if the token is allowed
    forced_ids: list[int]


class GrammarState:
    """One request's position in its grammar. It is told each output token and no draft, so it never rolls back."""

    def __init__(self, get_worker: Callable[[], _GrammarWorker], vocab_size: int) -> None:
        self._get_worker = get_worker
        self._vocab_size = vocab_size

    def wait_for_mask(self) -> bool:
        """Whether the mask is ready after a brief wait. A failure counts as ready, and `mask` raises it."""
        return self._worker.wait_briefly(self._next)

    @property
    def mask_seconds(self) -> float:
        """A moving average of the time that a mask of this grammar takes."""
        return self._worker.mask_seconds

    def has_mask(self) -> bool:
        return self._next.done() and not self._next.exception()

    def mask(self) -> NDArray[np.uint8]:
        return self._next.result().mask

    def banned_tokens(self) -> NDArray[np.bool_]:
        return np.unpackbits(~self.mask(), count=self._vocab_size, bitorder="little").view(bool)

    def forced_ids(self) -> list[int]:
        """The tokens that must come next, or none if the mask is not ready."""
        return self._next.result().forced_ids if self.has_mask() else []

    def advance(self, token: int) -> None:
        current = self._next  # the worker has ended that job by the time that it runs this one
        self._next = self._worker.submit(lambda: self._consume(current.result().matcher, token))

    def begin_draft_masks(
        self, draft_ids: list[int], stop_ids: Container[int]
    ) -> Callable[[], list[NDArray[np.uint8]]]:
        """Start on the mask after each draft token, with a copy of the matcher. The result waits briefly for them.

        They end at a stop token, or where the grammar bans a token or fails. If the output does get as far as a
        failure, the request's own matcher meets it there.
        """
        if not draft_ids:
            return lambda: []
        current = self._next
        masks: list[NDArray[np.uint8]] = []

        def compute_masks() -> None:
            matcher = current.result().matcher.deep_copy()
            mask = current.result().mask
            for token in draft_ids:
                if token in stop_ids or not mask[token // 8] >> (token % 8) & 1:
                    return
                mask = self._consume(matcher, token).mask
                masks.append(mask)

        job = self._worker.submit(compute_masks)

        def masks_so_far() -> list[NDArray[np.uint8]]:
            self._worker.wait_briefly(job)
            return masks.copy()

        return masks_so_far

    # These two start work when they are first read, so that a waiting request costs nothing.

    @cached_property
    def _worker(self) -> _GrammarWorker:
        return self._get_worker()

    @cached_property
    def _next(self) -> Future[_NextToken]:
        initial_matcher = self._worker.initial_matcher
        return self._worker.submit(lambda: self._compute_mask(initial_matcher.result().deep_copy()))

    def _consume(self, matcher: LLMatcher, token: int) -> _NextToken:
        start = time.monotonic()
        matcher.consume_token(token)
        next_token = self._compute_mask(matcher)
        self._worker.mask_seconds += _MASK_TIME_UPDATE_RATE * (time.monotonic() - start - self._worker.mask_seconds)
        return next_token

    def _compute_mask(self, matcher: LLMatcher) -> _NextToken:
        # Both calls are made with drafts on or off, so that llguidance's limits on work are met at the same token.
        mask = np.frombuffer(matcher.compute_bitmask(), np.uint8)[: (self._vocab_size + 7) // 8]
        forced_ids = matcher.compute_ff_tokens()
        if matcher.is_error():
            raise RequestError(f"the grammar cannot go on: {matcher_error(matcher)}", code="grammar_failed")
        return _NextToken(matcher, mask, forced_ids)


class GrammarCache:
    """Keeps the most recently used grammars of one model compiled."""

    def __init__(self, grammar_tokenizer: GrammarTokenizer) -> None:
        self._vocab_size = grammar_tokenizer.vocab_size
        self._worker_for = lru_cache(_NUM_CACHED_GRAMMARS)(partial(_GrammarWorker, grammar_tokenizer))

    def new_state(self, grammar: str) -> GrammarState:
        return GrammarState(partial(self._worker_for, grammar), self._vocab_size)
