"""Runs the scheduler's plan on the device: draft, one forward pass of the target, then sample and verify."""

import contextlib
import logging
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Protocol

from torch import Tensor

from freetoken.engine.request_state import RequestState
from freetoken.kernels.interface import SampledToken
from freetoken.kv_cache.sequence import TokenSpan
from freetoken.message import ErrorMsg, GenerateMsg
from freetoken.runtime.logs import error_msg_for, log_exception
from freetoken.sampling.batch import RequestRows, sample_batch
from freetoken.sampling.sampler import SamplingContext
from freetoken.scheduler.plan import RequestStepOutput, ScheduledRequest, StepOutput, StepPlan
from freetoken.speculative.cost_model import Workload
from freetoken.speculative.speculator import Proposal, Speculator

log = logging.getLogger(__name__)


class TargetRunner(Protocol):
    """A `ModelRunner`, or a `TransformersRunner` for a model that our decoder cannot run."""

    vocab_size: int

    def forward(self, spans: list[TokenSpan]) -> list[Tensor]:
        """Returns `[span.num_logits, vocab_size]` for each span."""

    def copy_page(self, source: int, target: int) -> None: ...

    def free(self, uid: int) -> None:
        """Drop whatever is kept for a request outside the pages."""


@dataclass(slots=True)
class _BatchEntry:
    """A scheduled request on its way through a step."""

    scheduled: ScheduledRequest
    state: RequestState
    proposal: Proposal
    prompt_logits: Tensor | None = None  # [num_scored_tokens, vocab_size]
    sampling_logits: list[Tensor] = field(default_factory=list)  # [1 + draft tokens, vocab_size] for each sequence


class Executor:
    def __init__(self, runner: TargetRunner, sampling: SamplingContext, speculator: Speculator | None = None) -> None:
        self.runner = runner
        self.sampling = sampling
        self.speculator = speculator
        self._requests: dict[int, RequestState] = {}
        self._num_drafter_failures = 0

    def add_request(self, msg: GenerateMsg) -> None:
        self._requests[msg.uid] = RequestState(msg, self.sampling)

    def remove_request(self, uid: int) -> None:
        del self._requests[uid]
        self.runner.free(uid)
        if self.speculator:
            with self._tolerate_drafter_failure():
                self.speculator.free(uid)

    def wait_for_grammar_mask(self, uid: int) -> bool:
        return self._requests[uid].wait_for_grammar_mask()

    def execute(self, plan: StepPlan) -> StepOutput:
        for uid in plan.preempted_uids:
            self._preempt(uid)
        for source, target in plan.page_copies:
            self.runner.copy_page(source, target)
        if not plan.requests:
            return StepOutput([], self._num_drafter_failures)

        drafts = self._propose_drafts(plan)
        batch = [
            _BatchEntry(scheduled, self._requests[scheduled.uid], drafts.get(scheduled.uid) or Proposal([], []))
            for scheduled in plan.requests
        ]
        sampled = self._forward_and_sample(batch)
        outputs = [_verify(entry, tokens) for entry, tokens in zip(batch, sampled, strict=True)]
        return StepOutput(outputs, self._num_drafter_failures)

    def _preempt(self, uid: int) -> None:
        self.runner.free(uid)
        if self.speculator:
            with self._tolerate_drafter_failure():
                self.speculator.preempt(uid)

    def _propose_drafts(self, plan: StepPlan) -> dict[int, Proposal]:
        """Only decoding requests get drafts, so that no draft delays a request's first token."""
        if self.speculator is None:
            return {}
        with self._tolerate_drafter_failure():
            requests = [
                self._requests[scheduled.uid].draft_request(scheduled)
                for scheduled in plan.requests
                if scheduled.is_decode
            ]
            workload = Workload.of_spans(span for scheduled in plan.requests for span in scheduled.spans)
            proposals = self.speculator.propose(requests, workload, plan.num_spare_rows)
            for proposal in proposals.values():
                proposal.check_token_ids(self.runner.vocab_size)
            return proposals
        return {}

    def _forward_and_sample(self, batch: list[_BatchEntry]) -> list[Iterator[SampledToken]]:
        """On a CPU the iterators are lazy, so a row is sampled only when `_verify` reads it."""
        spans = [_append_draft(span, entry.proposal.token_ids) for entry in batch for span in entry.scheduled.spans]
        with self._time_step(batch, spans):
            logits = iter(self.runner.forward(spans))
            rows = []
            for entry in batch:
                entry.sampling_logits = [next(logits) for _ in entry.scheduled.spans]
                num_scored = entry.scheduled.num_scored_tokens
                if num_scored:
                    entry.prompt_logits = entry.sampling_logits[0][:num_scored]
                    entry.sampling_logits[0] = entry.sampling_logits[0][num_scored:]
                if entry.scheduled.should_sample:
                    rows.append(entry.state.rows_to_sample(entry.proposal.token_ids, entry.sampling_logits))
                else:
                    rows.append(RequestRows())
            return sample_batch(self.sampling.kernels, rows)

    def _time_step(self, batch: list[_BatchEntry], spans: list[TokenSpan]) -> contextlib.AbstractContextManager[None]:
        """Only decode steps train the cost model: prefill rows skip the LM head, and would make drafts look cheap."""
        if self.speculator and all(entry.scheduled.is_decode for entry in batch):
            return self.speculator.planner.target_cost.measure(Workload.of_spans(spans))
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def _tolerate_drafter_failure(self) -> Iterator[None]:
        """Drafts only affect speed, so a drafter's exception fails no request."""
        try:
            yield
        except Exception as error:
            self._num_drafter_failures += 1
            count = self._num_drafter_failures
            if count.bit_count() == 1:  # failures 1, 2, 4, 8, ..., so that a broken drafter cannot flood the log
                log_exception(log, f"A drafter failed (failure {count}), and the step goes on without drafts", error)


def _append_draft(span: TokenSpan, draft_ids: list[int]) -> TokenSpan:
    if not draft_ids:
        return span
    return span._replace(token_ids=span.token_ids + draft_ids, num_logits=span.num_logits + len(draft_ids))


def _verify(entry: _BatchEntry, sampled: Iterator[SampledToken]) -> RequestStepOutput | ErrorMsg:
    """Turn one request's logits into its output. Whatever goes wrong here fails that request alone."""
    state = entry.state
    output = RequestStepOutput(draft_sources=entry.proposal.sources)
    try:
        if entry.prompt_logits is not None:
            output.prompt_logprobs = state.score_prompt(entry.prompt_logits)
        if entry.scheduled.should_sample:
            output.token_ids = state.verify(entry.proposal.token_ids, sampled)
            output.hit_stop_token = state.hit_stop_token
            output.logprobs = state.logprobs(entry.sampling_logits[0], output.token_ids)
    except Exception as error:
        return error_msg_for(state.uid, state.request_id, error)
    return output
