"""Continuous batching. There are no prefill and decode phases: a step spends a budget of rows on tokens that are
known but not yet computed, oldest request first, and what is left on drafts."""

import logging
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor

from freetoken.kernels.interface import Kernels
from freetoken.message import DetokenizeMsg, ErrorMsg, GenerateMsg, Message
from freetoken.models.runner import Span
from freetoken.scheduler.pages import PagePool
from freetoken.scheduler.request import Request
from freetoken.scheduler.status import Totals
from freetoken.speculative.speculator import Candidate, Speculator

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Limits:
    context: int  # tokens in one sequence; they must fit in the pages, so the oldest request can always finish
    pages: int
    requests: int  # running at once
    rows: int  # in one step


@dataclass
class Work:
    """One request's part in a step."""

    request: Request
    rows: int  # of known tokens
    draft: list[int] = field(default_factory=list)

    @property
    def samples(self) -> bool:
        return self.rows == self.request.sequence.pending

    def span(self) -> Span:
        sequence = self.request.sequence
        known = sequence.tokens[sequence.computed : sequence.computed + self.rows]
        return Span(known + self.draft, sequence.computed, sequence.pages, self.samples + len(self.draft))


class Scheduler:
    def __init__(
        self,
        model: Callable[[list[Span]], list[Tensor]],
        kernels: Kernels,
        limits: Limits,
        eos_token_ids: frozenset[int],
        speculator: Speculator | None,
    ) -> None:
        self.limits = limits
        self.pool = PagePool(limits.pages)
        self.running: list[Request] = []  # both oldest first
        self.waiting: deque[Request] = deque()
        self.totals = Totals()
        self.speculator = speculator
        self._model = model
        self._kernels = kernels
        self._eos_token_ids = eos_token_ids
        self._requests: dict[int, Request] = {}

    @property
    def busy(self) -> bool:
        return bool(self._requests)

    def add(self, msg: GenerateMsg) -> None:
        """The prompt must be valid, and shorter than the context."""
        self._requests[msg.uid] = Request(msg, self._kernels, self.limits.context, self._eos_token_ids)
        self.waiting.append(self._requests[msg.uid])

    def abort(self, uid: int) -> list[Message]:
        """The request's terminal message, unless it has had one already."""
        if uid not in self._requests:
            return []
        self._remove(self._requests[uid])
        return [DetokenizeMsg(uid, [], finished=True, finish_reason="abort")]

    def step(self) -> list[Message]:
        batch = self._schedule()
        self._add_drafts(batch)
        logits = self._model([work.span() for work in batch])
        now = time.monotonic()
        return [msg for work, rows in zip(batch, logits, strict=True) if (msg := self._update(work, rows, now))]

    def _schedule(self) -> list[Work]:
        batch: list[Work] = []
        budget = self.limits.rows
        while budget and (len(batch) < len(self.running) or self._admit()):
            request = self.running[len(batch)]
            if self.pool.grow(request.sequence, len(request.sequence.tokens)):
                batch.append(Work(request, min(request.sequence.pending, budget)))
                budget -= batch[-1].rows
            else:
                self._preempt()
        return batch

    def _admit(self) -> bool:
        if (
            not self.waiting
            or len(self.running) == self.limits.requests
            or not self.pool.admit(self.waiting[0].sequence)
        ):
            return False
        request = self.waiting.popleft()
        self.running.append(request)
        if request.admitted_at is None:
            request.admitted_at, request.cached_tokens = time.monotonic(), request.sequence.computed
        return True

    def _preempt(self) -> None:
        """The youngest request gives up its pages. It keeps its tokens, and will compute them again."""
        request = self.running.pop()
        self.pool.release(request.sequence)
        self.waiting.appendleft(request)
        self.totals.preemptions += 1

    def _add_drafts(self, batch: list[Work]) -> None:
        """Drafts take only rows and pages that nothing else needs. A reply's first token comes without any."""
        if self.speculator is None:
            return
        candidates = [
            Candidate(request.uid, request.sequence.tokens, request.tokens_left - 1, request.params.speculation)
            for request in (work.request for work in batch)
            if request.reply and request.sequence.pending == 1
        ]
        rows = sum(work.rows for work in batch)
        drafts = self.speculator.draft(candidates, rows, self.limits.rows - rows)
        for work in batch:
            if draft := drafts.get(work.request.uid):
                sequence = work.request.sequence
                work.draft = draft[: self.pool.room(sequence) - len(sequence.tokens)]
                self.pool.grow(sequence, len(sequence.tokens) + len(work.draft))

    def _update(self, work: Work, logits: Tensor, now: float) -> Message | None:
        request = work.request
        if not request.reply:
            self.totals.prefilled += work.rows
        if not work.samples:
            self.pool.advance(request.sequence, work.rows)
            return None
        try:
            msg = request.verify(work.draft, logits, now)
        except Exception as error:
            log.exception("request %d failed while sampling", request.uid)
            self._remove(request)
            return ErrorMsg.of(request.uid, error)

        accepted = len(msg.token_ids) - 1
        self.pool.advance(request.sequence, work.rows + accepted)
        self.totals.count_step(len(work.draft), accepted)
        if work.draft and self.speculator:
            self.speculator.drafter.observe(request.uid, len(work.draft), accepted)
        if msg.finished:
            self._remove(request)
        return msg

    def _remove(self, request: Request) -> None:
        del self._requests[request.uid]
        (self.running if request.sequence.pages else self.waiting).remove(request)
        self.pool.release(request.sequence)
        if self.speculator:
            self.speculator.drafter.forget(request.uid)
