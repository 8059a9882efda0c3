"""What a drafter is. It can be as wrong as it likes: that costs time, and never changes a reply."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor

from freetoken.kernels.interface import RowToSample
from freetoken.kv_cache.page_pool import Sequence


@dataclass(frozen=True)
class Query:
    """A request that could take drafts in this step."""

    uid: int
    sequence: Sequence  # the target's; for one uid, its tokens only ever grow
    prompt_length: int
    room: int  # drafts that fit before the reply must end
    choice: Callable[[Tensor, list[int]], RowToSample]  # from these logits, after this draft
    temperature: float = 1.0  # that its leads have been divided by
    length: int | None = None  # fixed by the request
    width: int = 1  # rows that each token takes
    stop_ids: Collection[int] = ()
    forced: tuple[int, ...] = ()  # what its grammar says must come next
    prediction: tuple[int, ...] = ()  # what its client expects the reply to be

    @property
    def tokens(self) -> list[int]:
        return self.sequence.tokens


class Guess(NamedTuple):
    token: int
    chance: float  # that it is accepted, if those before it are; a rough figure will do, as it is calibrated
    source: str = ""
    evidence: tuple[int, ...] = ()  # guesses that agree in this and in source are calibrated together


class Drafter(Protocol):
    """One that costs next to nothing. A model costs enough to need planning, and is a `ModelDrafter`."""

    def guess(self, query: Query, draft: list[int]) -> Iterable[Guess]:
        """What follows the request's tokens and `draft`. It is read only as far as is useful, and may be endless."""

    def forget(self, uid: int) -> None:
        """The request has ended."""
