"""Separating a model's reasoning from its answer."""

from typing import NamedTuple

from freetoken.chat.text_stream import Parsing, RstripSink, TextStream


class ReasoningMarkers(NamedTuple):
    start: str
    end: str
    # Whether the prompt has already opened the block. If not, the model may open it at the very start of its reply.
    opened: bool = False


_THINK = ReasoningMarkers("<think>", "</think>")

# By the value of --reasoning-parser, in the order in which "auto" tries them. The last two are vLLM's names.
REASONING_MARKERS = {
    "think": _THINK,
    "mistral": ReasoningMarkers("[THINK]", "[/THINK]"),
    "qwen3": _THINK,
    "deepseek_r1": _THINK,
}


class ReasoningDelta(NamedTuple):
    reasoning: str
    answer: str
    in_reasoning: bool  # whether any of the chunk lay within the block, markers included


class ReasoningParser:
    """Splits a streamed reply. The markers, and the newlines next to them, are in neither part."""

    def __init__(self, markers: ReasoningMarkers) -> None:
        self._markers = markers
        self._in_block = markers.opened
        self._chunk_in_block = markers.opened
        self._stream = TextStream()
        self._reasoning: list[str] = []
        self._answer: list[str] = []
        self._parser = self._parse()

    def feed(self, chunk: str, is_last: bool) -> ReasoningDelta:
        self._chunk_in_block = self._in_block
        self._stream.append(chunk, is_last)
        next(self._parser, None)
        delta = ReasoningDelta("".join(self._reasoning), "".join(self._answer), self._chunk_in_block)
        self._reasoning.clear()
        self._answer.clear()
        return delta

    def _parse(self) -> Parsing[None]:
        stream = self._stream
        markers = self._markers
        leading_space = yield from stream.skip("" if markers.opened else " \n")
        has_start_marker = yield from stream.accept(markers.start)  # a model may repeat the one in its prompt
        if has_start_marker or markers.opened:
            self._in_block = True
            self._chunk_in_block = True
            yield from stream.skip("\n")
            yield from stream.read_until(markers.end, RstripSink(self._reasoning.append, "\n"))
            yield from stream.accept(markers.end)
            self._in_block = False
            yield from stream.skip("\n")
        else:
            self._answer.append(leading_space)
        yield from stream.read_rest(self._answer.append)
