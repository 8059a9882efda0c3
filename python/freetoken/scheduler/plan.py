"""The plain data that passes between the scheduler and the executor: a `StepPlan` out, and a `StepOutput` back.

On a GPU steps overlap: a step is scheduled while the one before it is still in flight, and its tokens are unknown.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from freetoken.kv_cache.sequence import CacheGroupName, TokenSpan
from freetoken.message import ErrorMsg, Logprobs

# Stands in a span for the last token that the step in flight will yield. Such a span's `start` is a lower bound. The
# executor has both true values on the device, so this one reaches no model and no logits processor.
UNSEEN_TOKEN = -1


@dataclass(slots=True)
class ScheduledRequest:
    """One request's part in a step."""

    uid: int
    # The known tokens to compute: the main sequence's, and under classifier-free guidance the unconditional one's.
    # A sequence with none has no span. With `should_sample`, each span's last row has logits.
    spans: list[TokenSpan]
    num_scored_tokens: int  # rows of the main span, before that one, whose logits give prompt logprobs
    should_sample: bool  # whether the spans reach the last known token; if not, this is a chunk of a prefill
    is_decode: bool  # whether all that it computes is the last token of an output already begun
    num_remaining_tokens: int  # before the output reaches its limit, if the step in flight yields all that it can
    max_draft_tokens: int = 0  # the executor may append so many drafts to each span: the pages have room for them
    num_draft_tokens: int = 0  # how many it did append; an executor that overlaps steps sets this as it queues the step
    was_left_out: bool = False  # such an executor sets this too, if it had seen the request end by then


class PageCopy(NamedTuple):
    source: int
    target: int
    group: CacheGroupName = "full"  # in the "state" group, a page is a slot


@dataclass(slots=True)
class StepPlan:
    """The executor acts on the fields in the order in which they stand here."""

    preempted_uids: list[int] = field(default_factory=list)  # their keys and values are gone
    page_copies: list[PageCopy] = field(default_factory=list)
    requests: list[ScheduledRequest] = field(default_factory=list)
    num_spare_rows: int = 0  # what is left of the token budget, for all drafts together


@dataclass(slots=True)
class RequestStepOutput:
    """What a step gave one request. A decode step gives no token at all if the grammar's mask came too late."""

    token_ids: list[int] = field(default_factory=list)  # the accepted drafts, then one token of the target's own
    hit_stop_token: bool = False  # whether the last of them ends the output
    logprobs: list[Logprobs] = field(default_factory=list)  # for each of them, if asked for
    prompt_logprobs: list[Logprobs] = field(default_factory=list)  # for each scored row
    draft_sources: list[str] = field(default_factory=list)  # the drafter of each draft token that was verified

    @property
    def num_accepted(self) -> int:
        return max(len(self.token_ids) - 1, 0)


@dataclass(slots=True)
class StepOutput:
    plan: StepPlan  # that this is the output of
    requests: list[RequestStepOutput | ErrorMsg]  # in the order of the plan's; an error ends that request alone
    num_drafter_failures: int = 0  # since the engine started
    gpu_seconds: float = 0.0  # that a GPU spent on the step
