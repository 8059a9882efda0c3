"""What a drafter is. It can be as wrong as it likes: that costs time, and never changes a reply."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol


class Query(NamedTuple):
    uid: int
    tokens: Sequence[int]  # the prompt and the reply so far; for one uid, it only ever grows
    limit: int  # at least 1


class Draft(NamedTuple):
    tokens: list[int]
    chances: list[float]  # that each token is accepted, if those before it are


class Drafter(Protocol):
    def propose(self, queries: list[Query]) -> list[Draft]:
        """A draft for each query, no longer than its limit and perhaps empty."""

    def observe(self, uid: int, verified: int, accepted: int) -> None:
        """Of the last draft for `uid`, the first `verified` tokens went to the target, which kept `accepted`."""

    def forget(self, uid: int) -> None:
        """The request has ended."""
