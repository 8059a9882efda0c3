"""Makes a step's drafts: asks the cheap drafters, runs the draft model while that pays, and cuts each to length."""

from collections.abc import Sequence
from typing import NamedTuple

from freetoken.speculative.calibration import Calibration
from freetoken.speculative.cost_model import CostModel, Workload
from freetoken.speculative.draft import Draft
from freetoken.speculative.drafter import CheapDrafter, DraftRequest, DraftToken
from freetoken.speculative.model_drafter import ModelDrafter
from freetoken.speculative.planner import Planner, StepPlanner


class Proposal(NamedTuple):
    """The draft tokens to verify for one request."""

    token_ids: list[int]
    sources: list[str]  # the drafter of each

    @classmethod
    def of(cls, tokens: list[DraftToken]) -> "Proposal":
        return cls([token.token for token in tokens], [token.source for token in tokens])

    def check_token_ids(self, vocab_size: int) -> None:
        """A kernel would read outside the embedding for any other id."""
        if self.token_ids and not 0 <= min(self.token_ids) <= max(self.token_ids) < vocab_size:
            raise ValueError("a draft token is not in the vocabulary")


class Speculator:
    def __init__(
        self,
        drafters: Sequence[CheapDrafter],
        target_cost: CostModel,
        model_drafter: ModelDrafter | None = None,
        fixed_length: int | None = None,
    ) -> None:
        """`fixed_length` is `--draft-tokens`, which a request may override. None leaves lengths to the planner."""
        self.planner = Planner(target_cost)
        self.model_drafter = model_drafter
        self._drafters = drafters
        self._fixed_length = fixed_length
        self._calibration = Calibration()
        self._last_drafts: dict[int, Draft] = {}  # by uid, until their outcome has been learnt from

    def propose(self, requests: list[DraftRequest], workload: Workload, num_spare_rows: int) -> dict[int, Proposal]:
        """Drafts by uid, in `num_spare_rows` rows at most, for a step that has this `workload` without them."""
        while self._last_drafts:
            self._learn_from_last_draft(next(iter(self._last_drafts)))
        if not requests:
            return {}

        decode_workload = Workload.total(
            Workload.of_rows(len(request.token_ids), request.rows_per_token) for request in requests
        )
        step = self.planner.begin_step(len(requests), decode_workload, workload)
        fixed_length_requests = [request for request in requests if self._fixed_length_of(request)]
        if step.is_saturated():
            requests = fixed_length_requests

        drafts = self._begin_drafts(requests)
        if self.model_drafter:
            self._run_draft_model(self.model_drafter, drafts, step, num_spare_rows)
        proposals = self._cut_drafts(drafts, step, num_spare_rows)
        if not fixed_length_requests:  # their tokens and time are not in its figures, so it would give a wrong rate
            self.planner.end_step(step)
        return proposals

    def preempt(self, uid: int) -> None:
        """The request has lost its pages in the target's KV cache, so it gives up the draft model's too."""
        if self.model_drafter:
            self.model_drafter.preempt(uid)

    def free(self, uid: int) -> None:
        """The request has finished."""
        if self.model_drafter:  # first, so that no other drafter's exception can leak its pages
            self.model_drafter.free(uid)
        if uid in self._last_drafts:
            self._learn_from_last_draft(uid)
        self._calibration.free(uid)
        for drafter in self._drafters:
            drafter.free(uid)

    def _learn_from_last_draft(self, uid: int) -> None:
        self._last_drafts.pop(uid).update_calibration()

    def _fixed_length_of(self, request: DraftRequest) -> int | None:
        return self._fixed_length if request.fixed_length is None else request.fixed_length

    def _begin_drafts(self, requests: list[DraftRequest]) -> list[Draft]:
        """Each starts with the tokens that its grammar forces and a tail from the cheap drafters."""
        for request in requests:
            fixed_length = self._fixed_length_of(request)
            max_length = request.max_draft_tokens
            if fixed_length is not None:
                max_length = min(max_length, fixed_length)
            if max_length > 0:
                draft = Draft(request, max_length, fixed_length is not None, self._drafters, self._calibration)
                self._last_drafts[request.uid] = draft
        return list(self._last_drafts.values())

    def _run_draft_model(
        self, model: ModelDrafter, drafts: list[Draft], step: StepPlanner, num_spare_rows: int
    ) -> None:
        """Run batched passes. A draft that the planner leaves out of one pass takes no part in the later ones."""
        for draft in drafts:
            model.begin_step(draft)
        active = drafts
        while True:
            drafted = Workload.total(draft.verification_workload(len(draft.stem)) for draft in drafts)
            if drafted.num_rows >= num_spare_rows:
                return
            active = [draft for draft in active if model.can_extend(draft)]
            planned = [draft for draft in active if not draft.has_fixed_length]
            estimates = [model.estimate_pass(draft, self.planner.speedup) for draft in planned]
            selected = [planned[index] for index in step.select_for_pass(estimates, drafted, model.cost)]
            active = [draft for draft in active if draft.has_fixed_length] + selected
            if not active:
                if model.cost.is_stale:  # time a one-row pass, in case the model is cheaper than it looks
                    model.run_pass(planned[:1], max_rows=1)
                return
            model.run_pass(active)

    def _cut_drafts(self, drafts: list[Draft], step: StepPlanner, num_spare_rows: int) -> dict[int, Proposal]:
        """Drafts of fixed length get their rows first. The planner shares out the rest."""
        proposals = {}
        fixed_workload = Workload()
        for draft in drafts:
            if draft.has_fixed_length:
                max_length = (num_spare_rows - fixed_workload.num_rows) // draft.request.rows_per_token
                tokens = draft.tokens[:max_length]
                proposals[draft.request.uid] = Proposal.of(tokens)
                fixed_workload = fixed_workload.plus(draft.verification_workload(len(tokens)))

        planned = [draft for draft in drafts if not draft.has_fixed_length]
        lengths = step.choose_lengths(
            [[token.acceptance_prob for token in draft.tokens] for draft in planned],
            [draft.verification_workload(1) for draft in planned],
            fixed_workload,
            num_spare_rows - fixed_workload.num_rows,
        )
        for draft, length in zip(planned, lengths, strict=True):
            proposals[draft.request.uid] = Proposal.of(draft.tokens[:length])
        return proposals
