"""Structured output, through llguidance."""

import threading
import time
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from torch import Tensor

from freetoken.errors import RequestError

_PATIENCE_S = 0.01  # for one mask; most take about a millisecond
_THREADS = 64  # started as needed, and enough that slow grammars do not queue quick ones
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
        self, start: Callable[[], LLMatcher], threads: ThreadPoolExecutor, size: int, device: torch.device
    ) -> None:
        self._threads = threads
        self._size = size
        self._device = device
        self._submit(start)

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

        self._submit(consume)

    def _submit(self, move: Callable[[], LLMatcher]) -> None:
        self._deadline = time.monotonic() + _PATIENCE_S
        self._state: Future[_State] = self._threads.submit(lambda: self._look_ahead(move()))

    def _look_ahead(self, matcher: LLMatcher) -> _State:
        # The same calls with drafts on and off, so that llguidance's limits on work are met at the same token.
        bits, forced = np.frombuffer(matcher.compute_bitmask(), np.uint8), matcher.compute_ff_tokens()
        if matcher.is_error():
            raise RequestError(f"the grammar cannot go on: {matcher.get_error().strip()}", code="grammar_failed")
        barred = np.unpackbits(~bits, count=self._size, bitorder="little").view(bool)
        return _State(matcher, torch.from_numpy(barred).to(self._device), forced)


class Grammars:
    """Starts grammars for one model. Its vocabulary is indexed when the first is asked for."""

    def __init__(self, folder: Path, vocab_size: int, eos_token_ids: Collection[int], device: torch.device) -> None:
        self._path = folder / "tokenizer.json"
        self._vocab_size = vocab_size
        self._eos_token_ids = sorted(eos_token_ids)
        self._device = device
        self._threads = ThreadPoolExecutor(_THREADS, "grammar")
        self._lock = threading.Lock()
        self._tokenizer: LLTokenizer | None = None

    @property
    def available(self) -> bool:
        return self._path.exists() and bool(self._eos_token_ids)

    def start(self, grammar: str) -> Grammar:
        return Grammar(lambda: self._compile(grammar), self._threads, self._vocab_size, self._device)

    def _compile(self, grammar: str) -> LLMatcher:
        with self._lock:
            self._tokenizer = self._tokenizer or LLTokenizer(
                self._path.read_text(encoding="utf-8"), self._vocab_size, self._eos_token_ids
            )
        return LLMatcher(self._tokenizer, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
