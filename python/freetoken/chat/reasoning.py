"""Telling a model's thinking from its answer."""

from typing import NamedTuple

from freetoken.chat.text_stream import Cursor, Reading, Trimmed


class Thinking(NamedTuple):
    start: str
    end: str
    opened: bool = False  # by the prompt; otherwise the model may open the block, as the first thing that it says


THINKING = {"think": Thinking("<think>", "</think>"), "mistral": Thinking("[THINK]", "[/THINK]")}


class ReasoningParser:
    """The markers, and the newlines beside them, belong to neither part."""

    def __init__(self, markers: Thinking) -> None:
        self._thinking = self._within = markers.opened
        self._markers = markers
        self._cursor = Cursor()
        self._thought: list[str] = []
        self._answer: list[str] = []
        self._reading = self._read()

    def feed(self, piece: str, last: bool) -> tuple[str, str, bool]:
        """What it adds to the thinking and to the answer, and whether any of it lay within the block."""
        self._within = self._thinking
        self._cursor.add(piece, last)
        next(self._reading, None)
        thought, answer = "".join(self._thought), "".join(self._answer)
        self._thought.clear()
        self._answer.clear()
        return thought, answer, self._within

    def _read(self) -> Reading[None]:
        cursor, (start, end, _) = self._cursor, self._markers
        space = yield from cursor.skip("" if self._thinking else " \n")
        if (yield from cursor.accept(start)) or self._thinking:
            self._thinking = self._within = True
            yield from cursor.skip("\n")
            yield from cursor.until(end, Trimmed(self._thought.append, "\n"))
            yield from cursor.accept(end)
            self._thinking = False
            yield from cursor.skip("\n")
        else:
            self._answer.append(space)
        yield from cursor.rest(self._answer.append)
