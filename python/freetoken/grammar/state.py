"""Structured output, through llguidance."""

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from llguidance import LLMatcher
from torch import Tensor

from freetoken.errors import RequestError
from freetoken.grammar.matchers import Matchers, new_matcher, problem_with

T = TypeVar("T")

_PATIENCE_S = 0.01  # most masks take about a millisecond
_STACK_BYTES = 128 << 20  # far more than the stack on which the tokenizer process tried the grammar
_LAST_RESORT = -1e30


class _Lane:
    """One compiled grammar and the thread that makes its masks, shared by the requests that use it.

    A slow grammar thus queues behind itself alone, and takes no more of the processor however many choices it has.
    """

    def __init__(self, matchers: Matchers, grammar: str) -> None:
        self._thread = ThreadPoolExecutor(1, "grammar")  # it ends when the lane is dropped
        self._latest: Future[Any] | None = None
        self._deadline = 0.0
        usual = threading.stack_size(_STACK_BYTES)  # the first job starts the thread
        try:
            self.pristine = self.submit(lambda: new_matcher(matchers.load(), grammar))
        finally:
            threading.stack_size(usual)

    def submit(self, job: Callable[[], T]) -> Future[T]:
        if self._latest is None or self._latest.done():  # a backlog earns no new patience
            self._deadline = time.monotonic() + _PATIENCE_S
        self._latest = future = self._thread.submit(job)
        return future

    def wait_briefly(self, future: Future[Any]) -> bool:
        return future.done() or bool(wait([future], max(0, self._deadline - time.monotonic())).done)


class _State(NamedTuple):
    matcher: LLMatcher
    barred: Tensor  # a bool for each token id
    forced: list[int]


class Grammar:
    """The one processor with state: it is told each committed token, and nothing else.

    The scheduler asks whether the next mask is `ready`, and if not serves other requests meanwhile.
    """

    def __init__(self, open_lane: Callable[[], _Lane], size: int) -> None:
        self._open_lane = open_lane
        self._size = size

    def __call__(self, logits: Tensor, reply: Sequence[int]) -> Tensor:
        barred = self._state.result().barred.to(logits.device, non_blocking=True)
        # The grammar has the last word: if it leaves only EOS, then `min_tokens` gives way.
        return logits.clamp(min=_LAST_RESORT).masked_fill_(barred, -torch.inf)

    def ready(self) -> bool:
        """A failure is ready too, and is raised when the mask is used."""
        return self._lane.wait_briefly(self._state)

    def has_mask(self) -> bool:
        return self._state.done() and not self._state.exception()

    def forced(self) -> list[int]:
        """Tokens that must come next, if the mask is ready."""
        return self._state.result().forced if self.has_mask() else []

    def advance(self, token: int) -> None:
        matcher = self._state.result().matcher

        def consume() -> _State:
            matcher.consume_token(token)
            return self._look_ahead(matcher)

        self._state = self._lane.submit(consume)

    # These two begin when first asked for, so that a request in the queue costs nothing.

    @cached_property
    def _lane(self) -> _Lane:
        return self._open_lane()

    @cached_property
    def _state(self) -> Future[_State]:
        pristine = self._lane.pristine
        return self._lane.submit(lambda: self._look_ahead(pristine.result().deep_copy()))

    def _look_ahead(self, matcher: LLMatcher) -> _State:
        # The same calls with drafts on and off, so that llguidance's limits on work are met at the same token.
        bits, forced = np.frombuffer(matcher.compute_bitmask(), np.uint8), matcher.compute_ff_tokens()
        if matcher.is_error():
            raise RequestError(f"the grammar cannot go on: {problem_with(matcher)}", code="grammar_failed")
        barred = np.unpackbits(~bits, count=self._size, bitorder="little").view(bool)
        return _State(matcher, torch.from_numpy(barred), forced)


class Grammars:
    """Starts grammars for one model, and keeps the last few compiled."""

    def __init__(self, matchers: Matchers) -> None:
        self._size = matchers.vocab_size
        self._lane_for = lru_cache(16)(partial(_Lane, matchers))

    def start(self, grammar: str) -> Grammar:
        return Grammar(partial(self._lane_for, grammar), self._size)
