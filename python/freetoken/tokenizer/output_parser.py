"""From a reply's text to its parts. Thinking comes off first, so stop strings and calls count only in the answer."""

from collections.abc import Iterable, Sequence
from itertools import groupby

from freetoken.chat.reasoning import ReasoningParser, Thinking
from freetoken.chat.tool_calls import Calling, CallParser
from freetoken.message import Part
from freetoken.tokenizer.stop import StopScanner


class Splitter:
    def __init__(
        self, stop: Sequence[str] = (), thinking: Thinking | None = None, calling: Calling | None = None
    ) -> None:
        self.stops = StopScanner(stop)
        self.thought = False  # whether any of the last piece lay within the thinking
        self._reasoning = ReasoningParser(thinking) if thinking else None
        self._calls = CallParser(calling) if calling else None

    @property
    def ended(self) -> bool:
        """Nothing more may be fed."""
        return self.stops.found is not None or bool(self._calls and self._calls.done)

    @property
    def called(self) -> bool:
        return bool(self._calls and self._calls.count)

    def feed(self, piece: str, last: bool, armed: bool) -> list[Part]:
        thought = ""
        if self._reasoning:
            thought, piece, self.thought = self._reasoning.feed(piece, last)
        piece = self.stops.feed(piece, last, armed)
        answer = self._calls.feed(piece, last or self.ended) if self._calls else [Part("text", piece)]
        return [Part("reasoning", thought), *answer]


def joined(parts: Iterable[Part]) -> list[Part]:
    """Without empty ones, and with neighbours of a kind as one. Calls never are neighbours: arguments follow each."""
    runs = groupby((part for part in parts if part.text or part.kind == "retraction"), lambda part: part.kind)
    return [Part(kind, "".join(part.text for part in run)) for kind, run in runs]
