"""Decides the draft rows of a step: asks the drafter, then the planner."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from freetoken.settings import MAX_DRAFT_TOKENS
from freetoken.speculative.drafter import Drafter, Query
from freetoken.speculative.planner import StepCost, plan


class Candidate(NamedTuple):
    """A request that could take drafts in this step."""

    uid: int
    tokens: Sequence[int]
    room: int  # drafts that fit before its reply must end
    length: int | None  # fixed by the request


@dataclass(frozen=True)
class Speculator:
    drafter: Drafter
    cost: StepCost
    length: int | None = None  # fixed for requests that do not say; None asks the planner

    def draft(self, candidates: list[Candidate], rows: int, spare_rows: int) -> dict[int, list[int]]:
        """Drafts by uid, of `spare_rows` tokens at most, for a step that has `rows` rows without them."""
        queries, fixed = [], set()
        for uid, tokens, room, length in candidates:
            length = self.length if length is None else length
            if limit := min(room, spare_rows, MAX_DRAFT_TOKENS if length is None else length):
                queries.append(Query(uid, tokens, limit))
            if length is not None:
                fixed.add(uid)
        drafts = {query.uid: draft for query, draft in zip(queries, self.drafter.propose(queries), strict=True)}

        chosen = {}
        for uid in [uid for uid in drafts if uid in fixed]:
            chosen[uid] = drafts.pop(uid).tokens[:spare_rows]
            rows += len(chosen[uid])
            spare_rows -= len(chosen[uid])
        lengths = plan([draft.chances for draft in drafts.values()], rows, spare_rows, self.cost)
        return chosen | {uid: drafts[uid].tokens[:length] for uid, length in zip(drafts, lengths, strict=True)}
