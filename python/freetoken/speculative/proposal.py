"""From drafts to what the target verifies."""

from typing import NamedTuple

from freetoken.speculative.cost_model import Workload
from freetoken.speculative.draft import Draft
from freetoken.speculative.drafter import DraftToken
from freetoken.speculative.planner import StepPlanner


class Proposal(NamedTuple):
    """The draft tokens to verify for one request."""

    token_ids: list[int]  # empty if a draft model leaves them on the device
    sources: list[str]  # the drafter of each

    @classmethod
    def of(cls, tokens: list[DraftToken]) -> "Proposal":
        return cls([token.token for token in tokens], [token.source for token in tokens])

    def check_token_ids(self, vocab_size: int) -> None:
        """A kernel would read outside the embedding for any other id."""
        if self.token_ids and not 0 <= min(self.token_ids) <= max(self.token_ids) < vocab_size:
            raise ValueError("a draft token is not in the vocabulary")


NO_PROPOSAL = Proposal([], [])


def cut_drafts(drafts: list[Draft], step: StepPlanner, num_spare_rows: int) -> dict[int, Proposal]:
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
