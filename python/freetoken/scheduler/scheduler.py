"""Continuous batching. There are no prefill and decode phases: a step spends a budget of rows on tokens that are
known but not yet computed, oldest request first, and what is left on drafts."""

import contextlib
import logging
import math
import time
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile
from typing import Protocol

from torch import Tensor

from freetoken.engine.model_runner import Span
from freetoken.kernels.interface import SampledToken
from freetoken.kv_cache import PAGE_SIZE
from freetoken.kv_cache.page_pool import PagePool, Sequence
from freetoken.message import DetokenizeMsg, ErrorMsg, GenerateMsg, Message, Totals
from freetoken.runtime.logs import failure, log_failure
from freetoken.sampling.batch import pick_lines
from freetoken.sampling.sampler import SamplingSetup
from freetoken.scheduler.plan import Work
from freetoken.scheduler.request import Request
from freetoken.scheduler.stats import count_step
from freetoken.speculative.cost_model import Load
from freetoken.speculative.speculator import Speculator

log = logging.getLogger(__name__)


class Model(Protocol):
    """The part of `Runner` that scheduling needs."""

    def __call__(self, spans: list[Span]) -> list[Tensor]: ...

    def copy_page(self, source: int, target: int) -> None: ...


@dataclass(frozen=True)
class Limits:
    context: int  # tokens in one sequence; they must fit in the pages, so the oldest request can always finish
    pages: int
    requests: int  # running at once
    rows: int  # in one step

    @property
    def guided(self) -> int:
        """Tokens that are sure to fit in a sequence and its twin together, which each may end part way into a page."""
        return (self.pages - 1) * PAGE_SIZE if self.rows > 1 else 0

    def room(self, msg: GenerateMsg) -> int:
        """For a request's reply."""
        room = self.context - max(len(msg.prompt_ids), len(msg.negative_ids))
        return min(room, (self.guided - len(msg.prompt_ids) - len(msg.negative_ids)) // 2) if msg.negative_ids else room


class Scheduler:
    def __init__(self, model: Model, sampling: SamplingSetup, limits: Limits, pool: PagePool | None = None) -> None:
        self.limits = limits
        self.pool = pool or PagePool(limits.pages)
        self.running: list[Request] = []  # both oldest first
        self.waiting: OrderedDict[int, Request] = OrderedDict()  # by uid
        self.totals = Totals()
        self.speculator: Speculator | None = None
        self.sampling = sampling
        self._model = model
        self._requests: dict[int, Request] = {}

    @property
    def busy(self) -> bool:
        return bool(self._requests)

    def add(self, msg: GenerateMsg) -> list[Message]:
        """The request must be valid, and within the limits. Returns its terminal message if it fails at once."""
        try:
            self._requests[msg.uid] = Request(msg, self.sampling, self.limits.room(msg))
        except Exception as error:
            return [failure(msg.uid, msg.request_id, error)]
        self.waiting[msg.uid] = self._requests[msg.uid]
        return []

    def expire(self, queued_before: float) -> list[Message]:
        """Refuse the requests that have waited since then and never begun."""
        fresh = (each for each in self.waiting.values() if each.admitted_at is None and each.queued_at < math.inf)
        expired = list(takewhile(lambda each: each.queued_at < queued_before, fresh))
        for request in expired:
            self._remove(request)
        return [ErrorMsg.waited(request.uid) for request in expired]

    def abort(self, uid: int) -> list[Message]:
        """The request's terminal message, unless it has had one already."""
        if uid not in self._requests:
            return []
        self._remove(self._requests[uid])
        return [DetokenizeMsg(uid, [], finished=True, finish_reason="abort")]

    def step(self) -> list[Message]:
        if not (batch := self._schedule()):
            time.sleep(0.001)  # every request is waiting for its grammar
            return []
        self._add_drafts(batch)
        picks = self._forward(batch)
        now = time.monotonic()
        return [msg for work, own in zip(batch, picks, strict=True) if (msg := self._update(work, own, now))]

    def _forward(self, batch: list[Work]) -> list[Iterator[SampledToken]]:
        by_work = [work.spans() for work in batch]
        spans = [span for each in by_work for span in each]
        # Prompt rows need no logits, so timing them would make drafts look cheap.
        timed = self.speculator if all(work.decodes for work in batch) else None
        with timed.planner.cost.timing(Load.of(spans)) if timed else contextlib.nullcontext():
            logits = iter(self._model(spans))
            for work, each in zip(batch, by_work, strict=True):
                work.logits = [next(logits) for _ in each]
            return pick_lines(self.sampling.kernels, [work.line() for work in batch])

    def _schedule(self) -> list[Work]:
        batch: list[Work] = []
        budget = self.limits.rows
        while budget and (len(batch) < len(self.running) or self._admit()):
            request = self.running[len(batch)]
            if all(self.pool.grow(sequence, len(sequence.tokens)) for sequence in request.sequences):
                batch.append(Work(request, budget))
                budget -= sum(batch[-1].rows)
            else:
                self._preempt()
        return [work for work in batch if any(work.rows)]

    def _admit(self) -> bool:
        if not self.waiting or len(self.running) == self.limits.requests:
            return False
        request = next(iter(self.waiting.values()))
        sharing = self.running if self.pool.shares and not request.unscored else []
        others = [sequence for each in sharing for sequence in each.sequences]
        if any(other.is_prefilling(sequence) for other in others for sequence in request.sequences):
            return False
        skippable = request.unscored.start if request.unscored else None
        if not (self.pool.admit(request.sequence, skippable) and all(map(self.pool.admit, request.sequences[1:]))):
            self._release(request)
            return False
        for sequence in request.sequences:
            self._fork(sequence, others)
        self.running.append(self.waiting.pop(request.uid))
        if request.admitted_at is None:
            request.admitted_at, request.cached_tokens = time.monotonic(), request.sequence.computed
        return True

    def _fork(self, sequence: Sequence, others: list[Sequence]) -> None:
        """Full pages come from the prefix cache. Copy the rest of a prompt from a sequence that has computed it.

        With the wait in `_admit`, this is how the choices of one prompt get by with one prefill.
        """
        last = len(sequence.tokens) - 1  # it must run, for its logits
        if 0 < last - sequence.computed < PAGE_SIZE:
            for other in others:
                if other.computed >= last and other.begins_with(sequence):
                    self._model.copy_page(other.pages[last // PAGE_SIZE], sequence.pages[last // PAGE_SIZE])
                    self.pool.advance(sequence, last - sequence.computed)
                    return

    def _preempt(self) -> None:
        """The youngest request gives up its pages. It keeps its tokens, and will compute them again."""
        request = self.running.pop()
        self._release(request)
        self.waiting[request.uid] = request
        self.waiting.move_to_end(request.uid, last=False)
        self.totals.preemptions += 1

    def _add_drafts(self, batch: list[Work]) -> None:
        """Drafts take only rows and pages that nothing else needs. A reply's first token comes without any."""
        if self.speculator is None:
            return
        load = Load.of(span for work in batch for span in work.spans())
        drafts: dict[int, list[int]] = {}
        with self._surviving_the_drafter():
            queries = [work.request.as_query() for work in batch if work.decodes]
            drafts = self.speculator.draft(queries, load, self.limits.rows - load.rows)
        for work in batch:
            work.draft = drafts.get(work.request.uid, [])
            for sequence in work.request.sequences if work.draft else ():
                del work.draft[self.pool.room(sequence) - len(sequence.tokens) :]
                self.pool.grow(sequence, len(sequence.tokens) + len(work.draft))
            work.drafters = self.speculator.sources(work.request.uid)[: len(work.draft)] if work.draft else []

    @contextlib.contextmanager
    def _surviving_the_drafter(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.totals.drafter_failures = count = self.totals.drafter_failures + 1
            if count.bit_count() == 1:  # ever more seldom
                log_failure(log, f"A drafter failed (failure {count}), and the step goes on without drafts", error)

    def _update(self, work: Work, picks: Iterator[SampledToken], now: float) -> Message | None:
        request, msg = work.request, None
        if not request.reply:
            self.totals.prefilled += sum(work.rows)
        try:
            if work.scored:
                request.score_prompt(work.logits[0][: work.scored])
            if work.samples:
                msg = request.verify(work.draft, picks, work.logits[0][work.scored :], now)
        except Exception as error:
            self._remove(request)
            return failure(request.uid, request.request_id, error)

        accepted = len(msg.token_ids[1:]) if msg else 0
        for sequence, rows in zip(request.sequences, work.rows, strict=True):
            self.pool.advance(sequence, rows + accepted)
        if msg and msg.token_ids:
            msg.drafters = work.drafters[:accepted]
            count_step(self.totals, work.drafters, accepted)
        if request.finish_reason:
            self._remove(request)
        return msg

    def _release(self, request: Request) -> None:
        for sequence in request.sequences:
            self.pool.release(sequence)

    def _remove(self, request: Request) -> None:
        del self._requests[request.uid]
        if not self.waiting.pop(request.uid, None):
            self.running.remove(request)
        self._release(request)
        if self.speculator:
            with self._surviving_the_drafter():
                self.speculator.forget(request.uid)
