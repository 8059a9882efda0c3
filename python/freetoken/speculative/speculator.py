"""Decides the draft rows of a step: gathers guesses, runs the draft model while that pays, and cuts each draft."""

from collections.abc import Sequence

from freetoken.settings import MAX_DRAFT_TOKENS
from freetoken.speculative.calibration import Calibration
from freetoken.speculative.cost_model import Load, StepCost, total
from freetoken.speculative.draft import Draft
from freetoken.speculative.drafter import Drafter, Query
from freetoken.speculative.model_drafter import ModelDrafter
from freetoken.speculative.planner import Plan, Planner


class Speculator:
    def __init__(
        self, drafters: Sequence[Drafter], cost: StepCost, model: ModelDrafter | None = None, length: int | None = None
    ) -> None:
        """`length` is fixed for requests that do not say; None leaves it to the planner."""
        self.planner = Planner(cost)
        self.model = model
        self._drafters = drafters
        self._length = length
        self._calibration = Calibration()
        self._drafts: dict[int, Draft] = {}  # of the last step

    def draft(self, queries: list[Query], load: Load, spare_rows: int) -> dict[int, list[int]]:
        """Drafts by uid, in `spare_rows` rows at most, for a step that has this `load` without them."""
        last, self._drafts = self._drafts, {}
        for draft in last.values():
            draft.review()
        if not queries:
            return {}
        decoding = total(Load.at(len(query.tokens), query.width) for query in queries)
        plan = self.planner.begin(len(queries), decoding, load)
        fixed = [query for query in queries if self._fixed_length(query)]
        if plan.saturated():
            queries = fixed
        self._drafts = {query.uid: new for query in queries if (new := self._begin(query, spare_rows))}
        drafts = list(self._drafts.values())
        if self.model:
            self._run_model(self.model, drafts, plan, spare_rows)
        chosen = self._cut(drafts, plan, spare_rows)
        if not fixed:
            self.planner.record(plan)
        return chosen

    def sources(self, uid: int) -> list[str]:
        """The drafter of each token of this step's draft, and perhaps of more."""
        return self._drafts[uid].sources

    def forget(self, uid: int) -> None:
        if draft := self._drafts.pop(uid, None):
            draft.review()
        self._calibration.forget(uid)
        for drafter in self._drafters:
            drafter.forget(uid)
        if self.model:
            self.model.forget(uid)

    def _fixed_length(self, query: Query) -> int | None:
        return self._length if query.length is None else query.length

    def _begin(self, query: Query, spare_rows: int) -> Draft | None:
        length = self._fixed_length(query)
        limit = min(query.room, spare_rows // query.width, MAX_DRAFT_TOKENS if length is None else length)
        return Draft(query, limit, length is not None, self._drafters, self._calibration) if limit else None

    def _run_model(self, model: ModelDrafter, drafts: list[Draft], plan: Plan, spare_rows: int) -> None:
        for draft in drafts:
            model.begin(draft)
        running = drafts
        while (drafted := total(draft.load(len(draft.settled)) for draft in drafts)).rows < spare_rows:
            running = list(filter(model.can_extend, running))
            bidders = [draft for draft in running if not draft.fixed]
            winners = plan.winners([model.bid(draft, self.planner.gain) for draft in bidders], drafted, model.cost)
            running = [draft for draft in running if draft.fixed] + [bidders[index] for index in winners]
            if not running:
                if model.cost.stale:
                    model.extend(bidders[:1], rows=1)
                return
            model.extend(running)

    def _cut(self, drafts: list[Draft], plan: Plan, spare_rows: int) -> dict[int, list[int]]:
        chosen, fixed = {}, Load()
        for draft in (draft for draft in drafts if draft.fixed):
            chosen[draft.query.uid] = tokens = draft.tokens[: (spare_rows - fixed.rows) // draft.query.width]
            fixed = fixed.plus(draft.load(len(tokens)))
        planned = [draft for draft in drafts if not draft.fixed]
        chances, loads = [draft.chances for draft in planned], [draft.load(1) for draft in planned]
        for draft, length in zip(planned, plan.lengths(chances, loads, fixed, spare_rows - fixed.rows), strict=True):
            chosen[draft.query.uid] = draft.tokens[:length]
        return chosen
