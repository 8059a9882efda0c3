"""Structured output, through llguidance."""

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cached_property, lru_cache, partial
from typing import NamedTuple

import numpy as np
import torch
from llguidance import LLMatcher
from torch import Tensor

from freetoken.errors import RequestError
from freetoken.matchers import Matchers, new_matcher, problem_with

_PATIENCE_S = 0.01  # for one mask; most take about a millisecond
_THREADS = 64  # started as needed, and enough that slow grammars do not queue quick ones
_STACK_BYTES = 128 << 20  # far more than the stack on which the tokenizer process tried the grammar
_LAST_RESORT = -1e30


class _State(NamedTuple):
    matcher: LLMatcher
    barred: Tensor  # a bool for each token id
    forced: list[int]


class Grammar:
    """The one processor with state: it is told each committed token, and nothing else.

    Masks are made on other threads. The scheduler asks whether one is `ready`, and if not serves others meanwhile.
    """

    def __init__(
        self, compiled: Callable[[], Future[LLMatcher]], threads: ThreadPoolExecutor, size: int, device: torch.device
    ) -> None:
        self._compiled = compiled
        self._threads = threads
        self._size = size
        self._device = device

    @cached_property
    def _state(self) -> Future[_State]:
        """Begun when first asked for, so that a request in the queue costs nothing."""
        compiled = self._compiled()
        return self._submit(lambda: compiled.result().deep_copy())

    def __call__(self, logits: Tensor, reply: Sequence[int]) -> Tensor:
        # The grammar has the last word: if it leaves only EOS, then `min_tokens` gives way.
        return logits.clamp(min=_LAST_RESORT).masked_fill_(self._state.result().barred, -torch.inf)

    def ready(self) -> bool:
        """Waits a little for the next mask, once. A failure is ready too, and is raised when the mask is used."""
        return self._state.done() or bool(wait([self._state], max(0, self._deadline - time.monotonic())).done)

    def forced(self) -> list[int]:
        """Tokens that must come next, if the mask is ready."""
        return self._state.result().forced if self._state.done() and not self._state.exception() else []

    def advance(self, token: int) -> None:
        matcher = self._state.result().matcher

        def consume() -> LLMatcher:
            matcher.consume_token(token)
            return matcher

        self._state = self._submit(consume)

    def _submit(self, move: Callable[[], LLMatcher]) -> Future[_State]:
        self._deadline = time.monotonic() + _PATIENCE_S
        return self._threads.submit(lambda: self._look_ahead(move()))

    def _look_ahead(self, matcher: LLMatcher) -> _State:
        # The same calls with drafts on and off, so that llguidance's limits on work are met at the same token.
        bits, forced = np.frombuffer(matcher.compute_bitmask(), np.uint8), matcher.compute_ff_tokens()
        if matcher.is_error():
            raise RequestError(f"the grammar cannot go on: {problem_with(matcher)}", code="grammar_failed")
        barred = np.unpackbits(~bits, count=self._size, bitorder="little").view(bool)
        return _State(matcher, torch.from_numpy(barred).to(self._device), forced)


class Grammars:
    """Starts grammars for one model. Choices and requests that have the same one share its compilation."""

    def __init__(self, matchers: Matchers, device: torch.device) -> None:
        threading.stack_size(_STACK_BYTES)
        self._matchers = matchers
        self._device = device
        self._threads = ThreadPoolExecutor(_THREADS, "grammar")
        self._compiled = lru_cache(16)(self._compile)

    def start(self, grammar: str) -> Grammar:
        return Grammar(partial(self._compiled, grammar), self._threads, self._matchers.vocab_size, self._device)

    def _compile(self, grammar: str) -> Future[LLMatcher]:
        return self._threads.submit(lambda: new_matcher(self._matchers.load(), grammar))
