"""Decides the draft rows of a step: asks the drafter, then the planner."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from freetoken.settings import MAX_DRAFT_TOKENS
from freetoken.speculative.drafter import Draft, Drafter, Query
from freetoken.speculative.planner import StepCost, plan


class Candidate(NamedTuple):
    """A request that could take drafts in this step."""

    uid: int
    tokens: Sequence[int]
    room: int  # drafts that fit before its reply must end
    length: int | None  # fixed by the request
    width: int = 1  # rows that each token takes
    forced: Sequence[int] = ()  # what its grammar says must come next


@dataclass
class Speculator:
    drafter: Drafter
    cost: StepCost
    length: int | None = None  # fixed for requests that do not say; None asks the planner
    _asked: set[int] = field(default_factory=set)  # uids whose latest draft is the drafter's

    def draft(self, candidates: list[Candidate], rows: int, spare_rows: int) -> dict[int, list[int]]:
        """Drafts by uid, of `spare_rows` tokens at most, for a step that has `rows` rows without them."""
        drafts = self._propose(candidates, spare_rows)
        chosen, planned = {}, []
        for each in (each for each in candidates if each.uid in drafts):
            if self._fixed_length(each) is None:
                planned.append(each)
            else:
                chosen[each.uid] = drafts[each.uid].tokens[: spare_rows // each.width]
                rows += len(chosen[each.uid]) * each.width
                spare_rows -= len(chosen[each.uid]) * each.width
        chances, widths = [drafts[each.uid].chances for each in planned], [each.width for each in planned]
        for each, length in zip(planned, plan(chances, widths, rows, spare_rows, self.cost), strict=True):
            chosen[each.uid] = drafts[each.uid].tokens[:length]
        return chosen

    def observe(self, uid: int, verified: int, accepted: int) -> None:
        if uid in self._asked:
            self.drafter.observe(uid, verified, accepted)

    def _fixed_length(self, candidate: Candidate) -> int | None:
        return self.length if candidate.length is None else candidate.length

    def _propose(self, candidates: list[Candidate], spare_rows: int) -> dict[int, Draft]:
        drafts, queries = {}, []
        for each in candidates:
            length = self._fixed_length(each)
            limit = min(each.room, spare_rows // each.width, MAX_DRAFT_TOKENS if length is None else length)
            if forced := list(each.forced[:limit]):
                drafts[each.uid] = Draft(forced, [1.0] * len(forced))
            elif limit:
                queries.append(Query(each.uid, each.tokens, limit))
        self._asked = {query.uid for query in queries}
        return drafts | {query.uid: draft for query, draft in zip(queries, self.drafter.propose(queries), strict=True)}
