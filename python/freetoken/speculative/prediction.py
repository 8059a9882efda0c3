"""OpenAI's Predicted Outputs: the client sends a text that it expects the reply to resemble."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from freetoken.speculative.drafter import Guess, Query

_TRUSTED = 4  # tokens that must match in a row before a place is more than a guess


class _Place(NamedTuple):
    """Where a reply stands in its prediction."""

    at: int = 0
    run: int = _TRUSTED  # tokens that have matched on the way here; a reply is expected to start at the start
    anchor: int = 0  # the last place that was trusted
    recent: tuple[int, ...] = ()


class _Prediction:
    def __init__(self, tokens: tuple[int, ...]) -> None:
        self.tokens = tokens
        self.place = _Place()
        self.followed = 0  # tokens of the reply that `place` accounts for
        self._after: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)
        for end in range(1, len(tokens)):
            for length in range(1, min(end, _TRUSTED) + 1):
                self._after[tokens[end - length : end]].append(end)

    def follow(self, place: _Place, tokens: list[int]) -> _Place:
        for token in tokens:
            recent = (*place.recent, token)[-_TRUSTED:]
            run = place.run + 1 if self.tokens[place.at : place.at + 1] == (token,) else 0
            at, run = self._find(recent, run, place.anchor) or (place.at + 1, run)  # else one token replaced another
            place = _Place(at, run, at if run >= _TRUSTED else place.anchor, recent)
        return place

    def _find(self, recent: tuple[int, ...], to_beat: int, anchor: int) -> tuple[int, int] | None:
        """The place and length of a longer match. Edits are mostly small and go forward, so the nearest ahead wins."""
        for length in range(len(recent), to_beat, -1):
            if places := self._after.get(recent[-length:]):
                return places[min(bisect_left(places, anchor), len(places) - 1)], length
        return None


class PredictionDrafter:
    def __init__(self) -> None:
        self._predictions: dict[int, _Prediction] = {}

    def guess(self, query: Query, draft: list[int]) -> Iterator[Guess]:
        if not query.prediction:
            return
        if query.uid not in self._predictions:
            self._predictions[query.uid] = _Prediction(query.prediction)
        prediction = self._predictions[query.uid]
        new = query.tokens[query.prompt_length + prediction.followed :]
        prediction.place = prediction.follow(prediction.place, new)
        prediction.followed += len(new)

        place = prediction.follow(prediction.place, draft)
        for run, at in enumerate(range(place.at, len(prediction.tokens)), start=min(place.run, 32)):
            yield Guess(prediction.tokens[at], (run + 0.3) / (run + 1.5), "prediction", (run.bit_length(),))

    def forget(self, uid: int) -> None:
        self._predictions.pop(uid, None)
