"""One step on an asynchronous back end, from queueing its forward pass to reading its output."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from freetoken.engine.async_request_state import AsyncRequestState
from freetoken.engine.model_runner import AsyncModelRunner
from freetoken.errors import logits_not_finite
from freetoken.kv_cache.sequence import RelativeSpan
from freetoken.message import ErrorMsg, Logprobs
from freetoken.runtime.logs import error_msg_for
from freetoken.sampling.device_sampler import DeviceSampler, RequestRows, SampledRows
from freetoken.scheduler.plan import RequestStepOutput, ScheduledRequest, StepPlan
from freetoken.speculative.async_speculator import QueuedDrafts
from freetoken.speculative.proposal import NO_PROPOSAL, Proposal

_Masks: TypeAlias = list[NDArray[np.uint8]]


@dataclass(slots=True)
class _Entry:
    """A scheduled request on its way through the step."""

    scheduled: ScheduledRequest
    state: AsyncRequestState
    proposal: Proposal
    error: Exception | None = None
    # In the logits: the first row to sample from, for each of its sequences, and the first row that scores its prompt.
    logits_rows: tuple[int, ...] = ()
    first_scored_row: int = 0
    # In the results: its index among the requests that sample, and its first logprobs of each kind.
    sampling_index: int | None = None
    first_logprob: int = 0
    first_prompt_logprob: int = 0


class AsyncStep:
    """The constructor queues the forward pass, `queue_sampling` the rest, and `wait` and `outputs` read the results."""

    def __init__(
        self,
        plan: StepPlan,
        states: list[AsyncRequestState],
        drafts: QueuedDrafts,
        runner: AsyncModelRunner,
        sampler: DeviceSampler,
    ) -> None:
        self.plan = plan
        self.states = states
        self.drafts = drafts
        self._runner = runner
        self._sampler = sampler
        self._kernels = kernels = sampler.kernels
        self._entries = [
            _Entry(scheduled, state, drafts.proposals.get(scheduled.uid, NO_PROPOSAL))
            for scheduled, state in zip(plan.requests, states, strict=True)
        ]
        self._results: dict[str, Tensor] = {}
        self._row_starts: list[int] = []
        self._download_results: Callable[[], list[NDArray[Any]]] | None = None

        # Token masks need a draft model's tokens on the host. They are copied out while the target's pass runs.
        self._download_drafts: Callable[[], list[NDArray[Any]]] | None = None
        if (passes := drafts.passes) and any(
            state.uid in passes.lengths and state.masks_depend_on_draft(passes.lengths[state.uid]) for state in states
        ):
            self._download_drafts = kernels.download(*passes.token_ids)
        run_forward = self._prepare_forward(runner)
        self._forward_start = kernels.record_event()
        self._logits = run_forward() if run_forward else None
        self._forward_end = kernels.record_event()

    def queue_sampling(self, waiting: AbstractContextManager[None]) -> None:
        """Call this once the step before has been read, since token masks depend on its tokens.

        Anything that may block runs within `waiting`, so that the caller can time it.
        """
        logits, self._logits = self._logits, None
        sampling = [entry for entry in self._entries if _samples(entry)]
        with_grammar = [entry for entry in sampling if entry.state.grammar]
        with waiting:
            draft_ids = self._known_draft_ids(sampling)
            masks_by_uid = self._grammar_masks(with_grammar, draft_ids)

        requests: list[RequestRows] = []
        masks: _Masks = []
        for entry in sampling:
            own_masks = masks_by_uid.get(entry.state.uid, [])
            num_rows = len(own_masks) if entry.state.grammar else 1 + len(entry.proposal.sources)
            if entry.state.controls.thinking and num_rows:
                num_rows, own_masks = _limit_thinking(entry, draft_ids[entry.state.uid], num_rows, own_masks)
            mask_row = len(masks) if own_masks else -1
            masks += own_masks
            if num_rows:
                assert entry.state.slot is not None
                entry.sampling_index = len(requests)
                entry.state.max_unseen_tokens = num_rows
                main_row, unconditional_row, *_ = *entry.logits_rows, -1
                requests.append(RequestRows(num_rows, entry.state.slot, 0, main_row, unconditional_row, mask_row))

        self._sampling_start = self._kernels.record_event()
        if logits is not None:
            if requests:
                sampled = self._sampler.sample(logits, requests, masks)
                self._row_starts = sampled.row_starts.tolist()
                self._results = {"token_ids": sampled.token_ids, "num_new_tokens": self._sampler.accept(sampled)}
                self._queue_logprobs(logits, sampled)
            self._queue_prompt_logprobs(logits)
            self._runner.mark_computed()
        self._sampling_end = self._kernels.record_event()
        self._download_results = self._kernels.download(*self._results.values())

    def wait(self) -> list[NDArray[Any]]:
        assert self._download_results, "the step's sampling has not been queued"
        return self._download_results()

    @property
    def target_seconds(self) -> float:
        """The device's time for the target's pass and the sampling. The step must have been waited for."""
        forward_seconds = self._forward_end.seconds_since(self._forward_start)
        return forward_seconds + self._sampling_end.seconds_since(self._sampling_start)

    def outputs(self, arrays: list[NDArray[Any]]) -> list[RequestStepOutput | ErrorMsg]:
        """From what `wait` returned. Whatever has gone wrong for a request fails that request alone."""
        results = {name: array.tolist() for name, array in zip(self._results, arrays, strict=True)}
        outputs: list[RequestStepOutput | ErrorMsg] = []
        for entry in self._entries:
            state = entry.state
            state.max_unseen_tokens = 0  # the next step's are counted when its sampling is queued
            try:
                outputs.append(self._request_output(entry, results))
            except Exception as error:
                state.has_ended = True
                outputs.append(error_msg_for(state.uid, state.request_id, error))
        return outputs

    def _prepare_forward(self, runner: AsyncModelRunner) -> Callable[[], Tensor] | None:
        """A decoding request's tokens and positions come from its slot, whether or not the host knows them yet."""
        for entry in self._entries:
            entry.scheduled.was_left_out = entry.state.has_ended
        entries = [entry for entry in self._entries if not entry.scheduled.was_left_out]
        relative_spans = []
        num_logits = 0
        for entry in entries:
            scheduled = entry.scheduled
            if scheduled.is_decode:
                assert entry.state.slot is not None
                scheduled.num_draft_tokens = len(entry.proposal.sources)
                num_rows = 1 + scheduled.num_draft_tokens
                for span, shift in zip(scheduled.spans, entry.state.position_shifts, strict=True):
                    cache = (span.pages, span.window_pages, span.state)
                    relative_spans.append(RelativeSpan(entry.state.slot, 0, num_rows, num_rows, shift, *cache))
                    entry.logits_rows += (num_logits,)
                    num_logits += num_rows
        spans = []
        for entry in entries:
            if not entry.scheduled.is_decode:
                entry.first_scored_row = num_logits
                for span in entry.scheduled.spans:
                    spans.append(span)
                    num_logits += span.num_logits
                    entry.logits_rows += (num_logits - 1,)
        return runner.prepare(relative_spans, spans) if entries else None

    def _known_draft_ids(self, entries: list[_Entry]) -> dict[int, list[int]]:
        """By uid. A draft model's tokens are known only if they were copied out."""
        draft_ids = {entry.state.uid: entry.proposal.token_ids for entry in entries}
        if self._download_drafts and self.drafts.passes:
            ids_by_pass = [array.clip(0).tolist() for array in self._download_drafts()]  # as they were stored
            for index, (uid, length) in enumerate(self.drafts.passes.lengths.items()):
                draft_ids[uid] = [pass_ids[index] for pass_ids in ids_by_pass[:length]]
        return draft_ids

    def _grammar_masks(self, entries: list[_Entry], draft_ids: dict[int, list[int]]) -> dict[int, _Masks]:
        """By uid, a mask for each row that can be sampled. A slow grammar gets fewer, or none, and delays no other."""
        draft_masks = {}
        for entry in entries:
            state = entry.state
            assert state.grammar
            draft_masks[state.uid] = state.grammar.begin_draft_masks(draft_ids[state.uid], state.controls.stop_ids)

        masks: dict[int, _Masks] = {}
        for entry in entries:
            state = entry.state
            assert state.grammar
            masks[state.uid] = []
            if state.grammar.wait_for_mask():
                try:
                    masks[state.uid] = [state.grammar.mask(), *draft_masks[state.uid]()]
                except Exception as error:
                    entry.error = error
        return masks

    def _queue_logprobs(self, logits: Tensor, sampled: SampledRows) -> None:
        """For every row that a request samples, since the host does not know yet which will be accepted."""
        indices: list[int] = []
        num_top = 0
        for entry in self._entries:
            if entry.sampling_index is not None and entry.state.params.logprobs is not None:
                entry.first_logprob = len(indices)
                indices += range(*self._row_starts[entry.sampling_index : entry.sampling_index + 2])
                num_top = max(num_top, entry.state.params.logprobs)
        if indices:
            _, _, logits_rows, _, _ = sampled.rows.T
            queries = self._kernels.upload(np.stack([logits_rows[indices], indices], axis=1, dtype=np.int32))
            values, top_ids = self._kernels.logprobs(logits, queries, sampled.token_ids, min(num_top, logits.shape[1]))
            self._results |= {"logprobs": values, "top_ids": top_ids}

    def _queue_prompt_logprobs(self, logits: Tensor) -> None:
        """Each scored row scores the prompt's token after it."""
        rows: list[int] = []
        token_ids: list[int] = []
        num_top = 0
        for entry in self._entries:
            num_scored = entry.scheduled.num_scored_tokens
            if num_scored and not entry.state.has_ended:
                span = entry.scheduled.spans[0]
                first_token = span.start + len(span.token_ids) - span.num_logits + 1
                entry.first_prompt_logprob = len(rows)
                rows += range(entry.first_scored_row, entry.first_scored_row + num_scored)
                token_ids += entry.state.token_ids[first_token : first_token + num_scored]
                num_top = max(num_top, entry.state.params.logprobs or 0)
        if rows:
            upload = self._kernels.upload
            queries = upload(np.stack([rows, range(len(rows))], axis=1, dtype=np.int32))
            prompt_ids = upload(np.array(token_ids, np.int32))
            values, top_ids = self._kernels.logprobs(logits, queries, prompt_ids, min(num_top, logits.shape[1]))
            self._results |= {"prompt_logprobs": values, "prompt_top_ids": top_ids}

    def _request_output(self, entry: _Entry, results: dict[str, list[Any]]) -> RequestStepOutput:
        state = entry.state
        output = RequestStepOutput()
        if state.has_ended:
            return output
        num_top = state.params.logprobs
        if num_scored := entry.scheduled.num_scored_tokens:
            scored = slice(entry.first_prompt_logprob, entry.first_prompt_logprob + num_scored)
            values = results["prompt_logprobs"][scored]
            if any(math.isnan(chosen) for chosen, *_ in values):
                raise logits_not_finite()
            output.prompt_logprobs = _to_logprobs(values, results["prompt_top_ids"][scored], num_top)
        if entry.error:
            raise entry.error
        if entry.sampling_index is not None:
            start = self._row_starts[entry.sampling_index]
            num_new_tokens = results["num_new_tokens"][entry.sampling_index]
            output.token_ids = state.append(results["token_ids"][start : start + num_new_tokens])
            output.hit_stop_token = state.has_ended
            output.draft_sources = entry.proposal.sources
            if num_top is not None:
                new = slice(entry.first_logprob, entry.first_logprob + len(output.token_ids))
                output.logprobs = _to_logprobs(results["logprobs"][new], results["top_ids"][new], num_top)
        return output


def _samples(entry: _Entry) -> bool:
    return entry.scheduled.should_sample and not entry.state.has_ended and entry.state.params.max_tokens != 0


def _limit_thinking(entry: _Entry, draft_ids: list[int], num_rows: int, grammar_masks: _Masks) -> tuple[int, _Masks]:
    """The rows to sample and their masks. A step stops short of a token that the budget forces, or has that alone."""
    thinking = entry.state.controls.thinking
    assert thinking
    try:
        if not thinking.wait_for_mask():
            return 0, []
        if num_free := thinking.num_free_tokens(draft_ids):
            return min(num_rows, num_free), grammar_masks[:num_free]
        return 1, [thinking.mask(grammar_masks[0] if grammar_masks else None)]
    except Exception as error:
        entry.error = error
        return 0, []


def _to_logprobs(values: list[list[float]], top_ids: list[list[int]], num_top: int | None) -> list[Logprobs]:
    """A row of `values` is the chosen token's logprob and then the best tokens', of which a batch may have more."""
    if num_top is None:
        return []
    return [
        Logprobs(row_values[0], list(zip(row_ids[:num_top], row_values[1:], strict=False)))
        for row_values, row_ids in zip(values, top_ids, strict=True)
    ]
