"""Continuous batching with chunked prefill.

There are no prefill and decode phases. A step spends its budget on tokens that are known but not yet computed, as
`sharing.py` says. `slots.py` decides which requests are running.

On a GPU a step is scheduled before the output of the one before it is known. A decoding request then gets pages for the
most tokens that the step in flight can yield. Pages may be freed and reused while a step in flight still writes to
them, since the device runs steps in order.
"""

import math
import time
from collections.abc import Callable
from itertools import takewhile

from freetoken.kv_cache.page_pool import PagePool
from freetoken.kv_cache.state_group import StateGroup
from freetoken.kv_cache.window_group import WindowGroup
from freetoken.message import DetokenizeMsg, ErrorMsg, FinishReason, GenerateMsg, Totals
from freetoken.scheduler.config import SchedulerConfig
from freetoken.scheduler.plan import RequestStepOutput, ScheduledRequest, StepOutput, StepPlan
from freetoken.scheduler.request import Request
from freetoken.scheduler.sharing import StepSharer
from freetoken.scheduler.slots import Slots
from freetoken.scheduler.stats import count_tokens
from freetoken.scheduler.step_budget import StepBudget, StepTimer


class Scheduler:
    def __init__(self, config: SchedulerConfig) -> None:
        self.config = config
        windows = None
        if config.sliding_window:
            windows = WindowGroup(config.num_window_pages, config.sliding_window, config.max_tokens_ahead)
        states = StateGroup(config.num_state_slots) if config.num_state_slots else None
        self.pool = PagePool(config.num_pages, config.enable_prefix_caching, windows, states)
        self.step_timer: StepTimer | None = None  # a batch has none, since nobody waits for any one of its replies
        self.totals = Totals()
        self._slots = Slots(config, self.pool)

        self.requests: dict[int, Request] = {}  # every unfinished request, by uid; each is in one of these three
        self.running = self._slots.running
        self.waiting = self._slots.waiting
        self.paused: dict[int, Request] = {}  # by uid; they hold no slot and no pages
        self._pausing: dict[int, Request] = {}  # to be paused once they have no step in flight
        self._unstarted: dict[int, Request] = {}  # first choices, oldest first, until any choice has had rows

    def add_request(self, msg: GenerateMsg) -> None:
        """The tokenizer has checked that the request is valid and fits the limits."""
        request = Request(msg, self.config.max_output_tokens(msg))
        self.requests[request.uid] = request
        if request.uid == request.parent_uid:  # the other choices may only be waiting for their siblings
            self._unstarted[request.uid] = request
        if self.step_timer is None:
            # A batch runs in order. Choices that run together share their prompt's pages, so more of them fit.
            request.parent_uid = request.uid
        self.waiting.add(request)

    def remove_request(self, uid: int) -> None:
        request = self.requests.pop(uid)
        self._unstarted.pop(uid, None)
        self._pausing.pop(uid, None)
        if uid in self.waiting:
            self.waiting.remove(request)
        elif self.paused.pop(uid, None) is None:
            self._slots.release(request)

    def set_paused(self, uid: int, is_paused: bool) -> None:
        """A paused request is preempted in a later `schedule`. Its pages stay in the prefix cache until needed."""
        self._pausing.pop(uid, None)
        if is_paused and uid not in self.paused:
            self._pausing[uid] = self.requests[uid]
        elif not is_paused and uid in self.paused:
            self.waiting.put_back(self.paused.pop(uid))

    def find_timed_out(self, arrived_before: float) -> list[int]:
        """The uids of requests that have waited since then and have never run."""
        expired = takewhile(lambda request: request.arrival_time < arrived_before, self._unstarted.values())
        return [request.uid for request in expired]

    def schedule(self, wait_for_grammar_mask: Callable[[int], bool], num_lookahead_tokens: int) -> StepPlan:
        """Plan one step, with pages for `num_lookahead_tokens` drafts unless a request fixes its own number.

        `wait_for_grammar_mask(uid)` may block for a few milliseconds. If it returns False, the mask is still being
        computed, and the request does not sample in this step.
        """
        plan = StepPlan()
        self._set_aside_paused(plan)
        num_paused = len(plan.preempted_uids)
        self._slots.grow_running(plan)
        self._slots.admit_waiting(plan, keeps_order=self.step_timer is None)
        if self.step_timer:
            self._slots.lend_a_slot(plan)
        self.totals.preemptions += len(plan.preempted_uids) - num_paused

        is_shared = self._slots.is_shared
        max_work = self.step_timer.max_work(is_shared) if self.step_timer else math.inf
        budget = StepBudget(self.config.max_num_batched_tokens, max_work)
        sharer = StepSharer(budget, wait_for_grammar_mask, self.pool.states)
        runnable = [
            request for request in self.running if not request.may_have_ended and request.uid not in self._pausing
        ]
        plan.num_spare_rows = sharer.share(runnable, is_shared)
        plan.requests = [sharer.scheduled[request.uid] for request in runnable if request.uid in sharer.scheduled]

        for scheduled in plan.requests:
            request = self.requests[scheduled.uid]
            if request.start_time is None:
                request.start_time = time.monotonic()
                request.num_cached_tokens = request.sequence.num_computed_tokens
                self._unstarted.pop(request.parent_uid, None)
            num_wanted = num_lookahead_tokens if request.fixed_draft_length is None else request.fixed_draft_length
            if num_wanted and scheduled.is_decode:
                scheduled.max_draft_tokens = self._reserve_lookahead(request, num_wanted, plan.num_spare_rows)
            request.in_flight.append(scheduled)
            for span in scheduled.spans:
                request.sequences[span.owner[1]].num_in_flight_tokens += len(span.token_ids)
        return plan

    def update(self, output: StepOutput) -> list[DetokenizeMsg | ErrorMsg]:
        """Take in what the executor made of the oldest plan in flight. Returns the messages for the tokenizer."""
        now = time.monotonic()
        self.totals.drafter_failures = output.num_drafter_failures
        self.totals.gpu_busy_seconds += output.gpu_seconds
        messages: list[DetokenizeMsg | ErrorMsg] = []
        outcomes = []
        for scheduled, request_output in zip(output.plan.requests, output.requests, strict=True):
            request = self.requests.get(scheduled.uid)
            if request is None or not request.in_flight or request.in_flight[0] is not scheduled:
                continue  # it ended while the step was in flight, and its uid may even be another request's by now
            del request.in_flight[0]
            if request.num_output_tokens == 0:
                self.totals.prefilled += sum(len(span.token_ids) for span in scheduled.spans)
            if isinstance(request_output, ErrorMsg):
                self.remove_request(request.uid)
                messages.append(request_output)
                continue
            self._advance(request, scheduled, request_output)
            outcomes.append((tuple(request_output.draft_sources), len(request_output.token_ids)))
            if request_output.token_ids or (scheduled.should_sample and request.max_tokens == 0):
                msg = _output_message(request, request_output, now)
                messages.append(msg)
                if msg.finished:
                    self._end_reply(request)
                    self.remove_request(request.uid)
        count_tokens(self.totals, outcomes)
        return messages

    def _set_aside_paused(self, plan: StepPlan) -> None:
        for request in [each for each in self._pausing.values() if not each.in_flight]:
            self.paused[request.uid] = self._pausing.pop(request.uid)
            if request.uid in self.waiting:
                self.waiting.remove(request)
            else:
                self._slots.release(request)
                plan.preempted_uids.append(request.uid)

    def _reserve_lookahead(self, request: Request, num_wanted: int, num_spare_rows: int) -> int:
        """Add pages for draft tokens, and return how many tokens they allow. It preempts nothing for them."""
        max_unseen_tokens = request.max_unseen_tokens
        max_draft_tokens = min(
            num_wanted,
            self.config.num_lookahead_tokens,
            num_spare_rows // len(request.sequences),
            request.num_remaining_tokens - max_unseen_tokens - 1,  # a step always adds one token of the target's own
        )
        for sequence in request.sequences:
            num_tokens = len(sequence.token_ids) + max_unseen_tokens
            max_draft_tokens = min(max_draft_tokens, self.pool.capacity(sequence) - num_tokens)
            self.pool.grow(sequence, num_tokens + max_draft_tokens)
        return max_draft_tokens

    def _advance(self, request: Request, scheduled: ScheduledRequest, output: RequestStepOutput) -> None:
        request.prompt_logprobs += output.prompt_logprobs
        for sequence in request.sequences:
            sequence.token_ids += output.token_ids
        if request.uid in self.waiting:  # preempted while the step was in flight: it keeps the tokens, and has no pages
            return
        next_step = request.in_flight[0] if request.in_flight else None
        for span in scheduled.spans:
            sequence = request.sequences[span.owner[1]]
            sequence.num_in_flight_tokens -= len(span.token_ids)
            if self.pool.states:
                self.pool.states.end_span(sequence, span.state, start=sequence.num_computed_tokens)
            # A decode step computes one token for each that it yields: its input, and the drafts that it accepts.
            num_computed = len(output.token_ids) if scheduled.is_decode else len(span.token_ids)
            self.pool.mark_computed(sequence, num_computed, next_step.num_draft_tokens if next_step else 0)

    def _end_reply(self, request: Request) -> None:
        if self.pool.states is None or request.uid in self.waiting:
            return
        next_spans = {
            span.owner[1]: span.state
            for scheduled in request.in_flight
            if not scheduled.was_left_out
            for span in scheduled.spans
        }
        for index, sequence in enumerate(request.sequences):
            self.pool.states.end_reply(sequence, next_spans.get(index))


def _output_message(request: Request, output: RequestStepOutput, now: float) -> DetokenizeMsg:
    """For a request whose new tokens have been appended."""
    assert request.start_time is not None
    finish_reason: FinishReason | None = None
    if output.hit_stop_token:
        finish_reason = "stop"
    elif request.num_remaining_tokens == 0:
        finish_reason = "length"
    is_first_message = request.num_output_tokens == len(output.token_ids)
    return DetokenizeMsg(
        request.uid,
        output.token_ids,
        finished=finish_reason is not None,
        finish_reason=finish_reason,
        logprobs=output.logprobs,
        prompt_logprobs=request.prompt_logprobs if is_first_message else [],
        drafted=len(output.draft_sources),
        cached_tokens=request.num_cached_tokens,
        started_at=request.start_time,
        step_ended_at=now,
        accepted_sources=output.draft_sources[: output.num_accepted],
    )
