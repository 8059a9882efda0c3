"""Continuous batching with chunked prefill.

There are no prefill and decode phases. A step spends its token budget on tokens that are known but not yet computed,
oldest request first. The rows and pages that are left over are offered for drafts.

On a GPU a step is scheduled before the output of the one before it is known. A decoding request then gets pages for the
most tokens that the step in flight can yield. Pages may be freed and reused while a step in flight still writes to
them, since the device runs steps in order.
"""

import time
from collections import OrderedDict
from collections.abc import Callable

from freetoken.kv_cache import PAGE_SIZE
from freetoken.kv_cache.page_pool import PagePool
from freetoken.kv_cache.sequence import Sequence
from freetoken.kv_cache.state_group import StateGroup
from freetoken.kv_cache.window_group import WindowGroup
from freetoken.message import DetokenizeMsg, ErrorMsg, FinishReason, GenerateMsg, Totals
from freetoken.scheduler.config import SchedulerConfig
from freetoken.scheduler.plan import PageCopy, RequestStepOutput, ScheduledRequest, StepOutput, StepPlan
from freetoken.scheduler.request import Request
from freetoken.scheduler.spans import schedule_known_tokens, schedule_unseen_token
from freetoken.scheduler.stats import count_tokens


class Scheduler:
    def __init__(self, config: SchedulerConfig) -> None:
        self.config = config
        windows = None
        if config.sliding_window:
            windows = WindowGroup(config.num_window_pages, config.sliding_window, config.max_tokens_ahead)
        states = StateGroup(config.num_state_slots) if config.num_state_slots else None
        self.pool = PagePool(config.num_pages, config.enable_prefix_caching, windows, states)
        self.requests: dict[int, Request] = {}  # every unfinished request, by uid
        self.running: list[Request] = []  # oldest first
        self.waiting: OrderedDict[int, Request] = OrderedDict()  # by uid, oldest first
        self.totals = Totals()

    def add_request(self, msg: GenerateMsg) -> None:
        """The tokenizer has checked that the request is valid and fits the limits."""
        request = Request(msg, self.config.max_output_tokens(msg))
        self.requests[request.uid] = request
        self.waiting[request.uid] = request

    def remove_request(self, uid: int) -> None:
        request = self.requests.pop(uid)
        if uid in self.waiting:
            del self.waiting[uid]
        else:
            self.running.remove(request)
        self._free_pages(request)

    def find_timed_out(self, arrived_before: float) -> list[int]:
        """The uids of requests that have waited since then and have never run."""
        uids = []
        for request in self.waiting.values():
            if request.admission_time is not None or not request.can_time_out:
                continue
            if request.arrival_time >= arrived_before:
                break
            uids.append(request.uid)
        return uids

    def schedule(self, wait_for_grammar_mask: Callable[[int], bool], num_lookahead_tokens: int) -> StepPlan:
        """Plan one step, with pages for `num_lookahead_tokens` drafts unless a request fixes its own number.

        `wait_for_grammar_mask(uid)` may block for a few milliseconds. If it returns False, the mask is still being
        computed, and the request does not sample in this step.
        """
        plan = StepPlan()
        token_budget = self.config.max_num_batched_tokens
        index = 0
        while token_budget > 0:
            if index == len(self.running) and not self._admit_next(plan):
                break
            request = self.running[index]
            max_unseen_tokens = request.max_unseen_tokens
            if max_unseen_tokens and max_unseen_tokens >= request.num_remaining_tokens:
                index += 1  # the step in flight may end it
                continue
            if not self._grow(request, max_unseen_tokens):
                self._preempt_youngest(plan)
                continue
            if max_unseen_tokens:
                scheduled = schedule_unseen_token(request, token_budget, wait_for_grammar_mask, self.pool.states)
            else:
                scheduled = schedule_known_tokens(request, token_budget, wait_for_grammar_mask, self.pool.states)
            if scheduled:
                plan.requests.append(scheduled)
                for span in scheduled.spans:
                    token_budget -= len(span.token_ids)
            index += 1

        plan.num_spare_rows = token_budget
        for scheduled in plan.requests:
            request = self.requests[scheduled.uid]
            num_wanted = num_lookahead_tokens if request.fixed_draft_length is None else request.fixed_draft_length
            if num_wanted and scheduled.is_decode:
                scheduled.max_draft_tokens = self._reserve_lookahead(request, num_wanted, token_budget)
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
                    self.remove_request(request.uid)
        count_tokens(self.totals, outcomes)
        return messages

    def _admit_next(self, plan: StepPlan) -> bool:
        """Move the oldest waiting request to the running ones, if there is a slot and its tokens fit in the pages."""
        if not self.waiting or len(self.running) == self.config.max_num_seqs:
            return False
        request = next(iter(self.waiting.values()))
        if request.in_flight:  # it has just been preempted, and some of its tokens are still to come
            return False

        # Wait rather than compute a prefix that a running request is about to compute. Together with
        # `_fork_last_page`, this lets the choices of one prompt share one prefill.
        donors: list[Sequence] = []
        if self.config.enable_prefix_caching and not request.unscored_positions:
            donors = [sequence for other in self.running for sequence in other.sequences]
        if any(donor.is_prefilling_prefix_of(sequence) for donor in donors for sequence in request.sequences):
            return False

        for sequence in request.sequences:
            needs_scoring = sequence is request.sequence and bool(request.unscored_positions)
            max_cached_tokens = request.unscored_positions.start if needs_scoring else None
            if not self.pool.admit(sequence, max_cached_tokens):
                self._free_pages(request)
                return False
        for sequence in request.sequences:
            state = sequence.state
            if state.slot is None:
                self._fork_last_page(sequence, donors, plan)
            elif state.source_slot is not None and state.source_slot != state.slot:
                plan.page_copies.append(PageCopy(state.source_slot, state.slot, "state"))

        self.running.append(self.waiting.pop(request.uid))
        if request.admission_time is None:
            request.admission_time = time.monotonic()
            request.num_cached_tokens = request.sequence.num_computed_tokens
        return True

    def _fork_last_page(self, sequence: Sequence, donors: list[Sequence], plan: StepPlan) -> None:
        """The prefix cache shares only full pages. Copy the partial last one from a sequence that has computed it.

        This is not for recurrent layers, since the donor's state has moved on.
        """
        last_position = len(sequence.token_ids) - 1  # this token must run, for its logits
        num_missing = last_position - sequence.num_computed_tokens
        if not 0 < num_missing < PAGE_SIZE:
            return
        index = last_position // PAGE_SIZE
        if self.pool.windows and index >= len(sequence.window_pages):
            return
        for donor in donors:
            has_page = donor.num_computed_tokens >= last_position and donor.first_window_page <= index
            if has_page and donor.starts_with(sequence):
                plan.page_copies.append(PageCopy(donor.pages[index], sequence.pages[index]))
                if self.pool.windows:
                    plan.page_copies.append(PageCopy(donor.window_pages[index], sequence.window_pages[index], "window"))
                self.pool.mark_computed(sequence, num_missing)
                return

    def _preempt_youngest(self, plan: StepPlan) -> None:
        """Preemption is by recomputation: the request gives up its pages and keeps its tokens."""
        request = self.running.pop()
        self._free_pages(request)
        self.waiting[request.uid] = request
        self.waiting.move_to_end(request.uid, last=False)
        plan.preempted_uids.append(request.uid)
        self.totals.preemptions += 1

    def _grow(self, request: Request, num_extra_tokens: int) -> bool:
        for sequence in request.sequences:
            if not self.pool.grow(sequence, len(sequence.token_ids) + num_extra_tokens):
                return False
        return True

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

    def _free_pages(self, request: Request) -> None:
        for sequence in request.sequences:
            self.pool.free(sequence)


def _output_message(request: Request, output: RequestStepOutput, now: float) -> DetokenizeMsg:
    """For a request whose new tokens have been appended."""
    assert request.admission_time is not None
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
        started_at=request.admission_time,
        step_ended_at=now,
        accepted_sources=output.draft_sources[: output.num_accepted],
    )
