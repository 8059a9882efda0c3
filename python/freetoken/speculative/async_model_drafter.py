"""Drafting with a model on a GPU. Each pass reads the last one's tokens on the device, so the host never waits."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from freetoken.kernels.step import Event
from freetoken.kv_cache.sequence import RelativeSpan, Sequence, TokenSpan
from freetoken.sampling.device_sampler import DeviceSampler
from freetoken.speculative.cost_model import CostModel, Workload
from freetoken.speculative.draft_cache import DraftCache, SharedDraftCache
from freetoken.speculative.drafter import DraftRequest

# A request's accuracy is its recent rate of accepted tokens, drawn towards that of all requests.
_PRIOR_ACCURACY = 0.8
_PRIOR_WEIGHT = 2  # in tokens, of that against all requests' outcomes
_OVERALL_WEIGHT = 24  # in tokens, of all requests' rate against one's own outcomes
_DECAY = 0.95  # of past outcomes, in each step that has new ones

_MAX_MISSING_TOKENS = 4  # that a first pass computes along the way; more get a pass of their own


@dataclass(slots=True)
class _Outcomes:
    """Draft tokens that verification reached, and those of them that it accepted."""

    num_reached: float = 0.0
    num_accepted: float = 0.0

    def add(self, num_reached: int, num_accepted: int) -> None:
        self.num_reached = _DECAY * self.num_reached + num_reached
        self.num_accepted = _DECAY * self.num_accepted + num_accepted

    def rate(self, prior: float, weight: float) -> float:
        return (self.num_accepted + weight * prior) / (self.num_reached + weight)


@dataclass(slots=True)
class _RequestState:
    outcomes: _Outcomes = field(default_factory=_Outcomes)
    sequence: Sequence | None = None
    lengths_in_flight: list[int] = field(default_factory=list)  # of its drafts whose outcome is unknown, oldest first


class QueuedPasses(NamedTuple):
    """One step's passes."""

    lengths: dict[int, int]  # of the drafts, by uid, longest first
    token_ids: list[Tensor]  # from each pass, for the drafts in that order that are long enough to be in it
    mean_workload: Workload
    start: Event
    end: Event
    catch_up_seconds: float  # an estimate, for all catching up since the last passes


@dataclass
class AsyncModelDrafter:
    launch_forward: Callable[[list[RelativeSpan], list[TokenSpan]], Tensor]  # over the target's vocabulary
    cache: DraftCache
    cost: CostModel
    max_rows: int  # in one pass
    max_model_len: int
    _catch_up_seconds: float = 0.0
    _overall: _Outcomes = field(default_factory=_Outcomes)
    _states: defaultdict[int, _RequestState] = field(default_factory=lambda: defaultdict(_RequestState))

    def accuracies(self, requests: list[DraftRequest]) -> list[float]:
        overall = self._overall.rate(_PRIOR_ACCURACY, _PRIOR_WEIGHT)
        return [self._states[request.uid].outcomes.rate(overall, _OVERALL_WEIGHT) for request in requests]

    def max_length(self, request: DraftRequest) -> int:
        room = self.max_model_len - len(request.token_ids) - request.max_unseen_tokens
        return max(min(request.max_draft_tokens, room), 0)

    def catch_up_seconds(self, request: DraftRequest, speedup: float) -> float:
        """The cost of the tokens that the model has missed, spread over the steps that the request is yet to take."""
        num_missing = self.cache.num_missing_tokens(request)
        if num_missing <= _MAX_MISSING_TOKENS:
            return 0.0
        seconds = self.cost.seconds(Workload.of_rows(len(request.token_ids) // 2, num_missing))
        return seconds * speedup / max(request.expected_remaining_tokens, 1)

    def launch(self, sampler: DeviceSampler, drafts: list[tuple[DraftRequest, int]]) -> QueuedPasses | None:
        """Queue passes for drafts of these lengths. A request that must catch up first may get no draft yet."""
        ready, spans = self._first_spans(sorted(drafts, key=lambda draft: -draft[1]))
        if not ready:
            return None
        start = sampler.kernels.record_event()
        token_ids = []
        num_rows = num_keys = 0
        num_passes = ready[0][1]
        for offset in range(num_passes):
            if offset > 0:
                num_active = sum(length > offset for _, length in ready)
                spans = [self._span(request, offset, num_rows=1) for request, _ in ready[:num_active]]
            logits = self.launch_forward(spans, [])
            token_ids.append(sampler.sample_drafts(logits, [span.slot for span in spans], offset))
            num_rows += len(spans)
            num_keys += sum(len(request.token_ids) for request, _ in ready[: len(spans)])

        for request, length in ready:
            self._states[request.uid].lengths_in_flight.append(length)
        mean_workload = Workload(num_rows // num_passes, num_keys // num_passes, num_keys // num_passes)
        lengths = {request.uid: length for request, length in ready}
        catch_up_seconds, self._catch_up_seconds = self._catch_up_seconds, 0.0
        return QueuedPasses(lengths, token_ids, mean_workload, start, sampler.kernels.record_event(), catch_up_seconds)

    def observe(self, passes: QueuedPasses, num_new_tokens: dict[int, int]) -> None:
        """Learn from a step that has ended, and whose new tokens have been appended to the requests' `token_ids`."""
        self.cost.observe(passes.mean_workload, passes.end.seconds_since(passes.start) / len(passes.token_ids))
        total_reached = total_accepted = 0
        for uid, length in passes.lengths.items():
            state = self._states.get(uid)
            if uid not in num_new_tokens or state is None or state.sequence is None:  # it has ended or been preempted
                continue
            del state.lengths_in_flight[0]
            num_reached = min(num_new_tokens[uid], length)
            num_accepted = max(num_new_tokens[uid] - 1, 0)
            state.outcomes.add(num_reached, num_accepted)
            total_reached += num_reached
            total_accepted += num_accepted

            # The last draft token was the input of no pass, so if it was accepted its keys are missing.
            sequence = state.sequence
            num_valid = len(sequence.token_ids) - (2 if num_accepted == length else 1)
            num_computed = max(num_valid - sequence.num_computed_tokens, 0)
            self.cache.mark_computed(sequence, num_computed, sum(state.lengths_in_flight))
        self._overall.add(total_reached, total_accepted)

    def preempt(self, uid: int) -> None:
        self.cache.free(uid)
        if uid in self._states:
            self._states[uid] = _RequestState(self._states[uid].outcomes)

    def free(self, uid: int) -> None:
        self.cache.free(uid)
        self._states.pop(uid, None)

    def _first_spans(
        self, drafts: list[tuple[DraftRequest, int]]
    ) -> tuple[list[tuple[DraftRequest, int]], list[RelativeSpan]]:
        """The drafts that can be made in this step, and their spans in the first pass. This queues any catching up."""
        ready = []
        spans = []
        catch_up_spans = []
        num_free_rows = num_free_catch_up_rows = self.max_rows
        for request, length in drafts:
            state = self._states[request.uid]
            sequence = state.sequence = self.cache.sequence_for(request)
            num_tokens = len(request.token_ids) + request.max_unseen_tokens + length
            if sequence is None or not self.cache.grow(sequence, num_tokens):
                continue
            num_missing = sequence.num_pending_tokens - 1
            if num_missing > _MAX_MISSING_TOKENS and num_free_catch_up_rows:
                start = sequence.num_computed_tokens
                missing_ids = sequence.token_ids[start : start + min(num_missing, num_free_catch_up_rows)]
                # The first pass may go back over as many tokens as are unseen.
                state_span = self.cache.state_span(sequence, len(missing_ids) - request.max_unseen_tokens)
                catch_up_spans.append(TokenSpan(missing_ids, start, sequence.pages, 0, state=state_span))
                self.cache.mark_computed(sequence, len(missing_ids), request.max_unseen_tokens + length)
                num_free_catch_up_rows -= len(missing_ids)
                num_missing -= len(missing_ids)

            num_rows = self._num_first_rows(request, num_missing)
            if num_missing <= _MAX_MISSING_TOKENS and num_rows <= min(num_free_rows, len(request.token_ids)):
                ready.append((request, length))
                spans.append(self._span(request, 1 - num_rows, num_rows))
                num_free_rows -= num_rows
        if catch_up_spans:
            self.launch_forward([], catch_up_spans)
            self._catch_up_seconds += self.cost.seconds(Workload.of_spans(catch_up_spans))
        return ready, spans

    def _span(self, request: DraftRequest, first_offset: int, num_rows: int) -> RelativeSpan:
        sequence = self._states[request.uid].sequence
        assert sequence is not None
        state_span = self.cache.state_span(sequence, num_settled_rows=-first_offset)
        return RelativeSpan(
            request.slot, first_offset, num_rows, 1, 0, sequence.pages, sequence.window_pages, state_span
        )

    def _num_first_rows(self, request: DraftRequest, num_missing: int) -> int:
        """How many of the last tokens the first pass computes: enough for any outcome of the step in flight.

        If fewer were missing, the keys of the others are written again, with the same values.
        """
        if isinstance(self.cache, SharedDraftCache):  # the target's own pass supplies all keys but the last token's
            return 1
        if self._states[request.uid].lengths_in_flight:
            return 2
        return num_missing + 1 + request.max_unseen_tokens
