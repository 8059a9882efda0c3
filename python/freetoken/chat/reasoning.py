"""Separating a model's reasoning from its answer."""

from freetoken.chat.reasoning_formats.base import ReasoningFormat
from freetoken.chat.text_stream import TextStream
from freetoken.message import Part


class ReasoningParser:
    """Drives a format's parser over a streamed reply. It is also the `ReasoningSink` to which that parser reports."""

    def __init__(self, reasoning_format: ReasoningFormat, is_constrained: bool = False) -> None:
        self.is_constrained = is_constrained
        self._in_block = reasoning_format.state == "open"
        self.in_reasoning = self._in_block  # whether any of the last chunk lay within a block, markers included
        self._stream = TextStream()
        self._parts: list[Part] = []
        self._parser = reasoning_format.parse(self._stream, self)

    def feed(self, chunk: str, is_last: bool) -> list[Part]:
        """Return parts of the kinds "reasoning" and "text", in order. None is empty."""
        self.in_reasoning = self._in_block
        self._stream.append(chunk, is_last)
        next(self._parser, None)
        parts = self._parts
        self._parts = []
        return parts

    def begin_reasoning(self) -> None:
        self._in_block = True
        self.in_reasoning = True

    def add_reasoning(self, text: str, /) -> None:
        if text:
            self._parts.append(Part("reasoning", text))

    def end_reasoning(self) -> None:
        self._in_block = False

    def add_answer(self, text: str, /) -> None:
        if text:
            self._parts.append(Part("text", text))
