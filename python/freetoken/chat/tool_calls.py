"""Extracting tool calls from a streamed answer. Whatever is not a valid call stays text."""

from collections.abc import Sequence
from typing import NamedTuple

from freetoken.chat.text_stream import ParseError, Parsing, RstripSink, TextStream
from freetoken.chat.tool_formats.base import ToolCallFormat
from freetoken.chat.tool_formats.json_call import parse_json
from freetoken.message import Part, Tool

# A client cannot be made to forget a call that it has begun to receive. So unless a grammar guarantees that a call is
# valid, it is buffered until it has parsed, or until its arguments are longer than this and worth streaming.
_MAX_BUFFERED_CHARS = 256


class ToolCallConfig(NamedTuple):
    """Which tools one reply may call, and how."""

    format: ToolCallFormat
    tools: Sequence[Tool]
    parallel: bool = True  # whether it may make more than one call
    required: bool = False  # whether it must make a call
    enforced: bool = False  # whether a grammar constrains the calls


class _CallLimitReached(Exception):
    """Unwinds a format's parser once the reply has made the only call that it may."""


class ToolCallParser:
    """Drives a format's parser over an answer. It is also the `ToolCallSink` to which that parser reports."""

    def __init__(self, config: ToolCallConfig) -> None:
        self.num_calls = 0  # complete and valid ones
        self._config = config
        self._tools = {tool.name: tool for tool in config.tools}
        self._stream = TextStream()
        self._parts: list[Part] = []
        self._text_sink = RstripSink(self._emit_text)  # whitespace before a call is dropped
        self._parser = self._parse()

        # The call that is being parsed.
        self._name = ""
        self._argument_chunks: list[str] = []
        self._num_argument_chars = 0
        self._is_streaming = False

    @property
    def done(self) -> bool:
        """Whether the reply has made the only call that it may."""
        return self.num_calls > 0 and not self._config.parallel

    def feed(self, chunk: str, is_last: bool) -> list[Part]:
        self._stream.append(chunk, is_last)
        next(self._parser, None)
        parts = self._parts
        self._parts = []
        return parts

    def restart(self) -> None:
        """Take more text after the last chunk. The calls so far still count."""
        self._stream = TextStream()
        self._parser = self._parse()

    def begin_call(self, name: str) -> Tool:
        if name not in self._tools:
            raise ParseError
        self._name = name
        return self._tools[name]

    def add_arguments(self, chunk: str, /) -> None:
        self._argument_chunks.append(chunk)
        self._num_argument_chars += len(chunk)
        if self._is_streaming:
            self._parts.append(Part("arguments", chunk))
        elif self._config.enforced or self._num_argument_chars > _MAX_BUFFERED_CHARS:
            self._start_streaming()

    def end_call(self) -> None:
        parse_json("".join(self._argument_chunks), dict)  # raises unless the arguments are a JSON object
        if not self._is_streaming:
            self._start_streaming()
        self.num_calls += 1
        self._text_sink.pop_held()
        self._reset_call()
        if self.done:
            raise _CallLimitReached

    def _start_streaming(self) -> None:
        self._parts.append(Part("call", self._name))
        self._parts.append(Part("arguments", "".join(self._argument_chunks)))
        self._is_streaming = True

    def _reset_call(self) -> None:
        self._argument_chunks = []
        self._num_argument_chars = 0
        self._is_streaming = False
        self._stream.consumed.clear()

    def _emit_text(self, text: str) -> None:
        self._parts.append(Part("text", text))

    def _parse(self) -> Parsing[None]:
        stream = self._stream
        tool_format = self._config.format
        while (yield from self._read_text_before_call()):
            stream.consumed.clear()
            try:
                yield from stream.expect(tool_format.start_marker)
                yield from tool_format.parse(stream, self)
                yield from stream.skip()
            except ParseError:
                if self._is_streaming:
                    self._parts.append(Part("retraction", ""))
                self._text_sink("".join(stream.consumed))
                self._reset_call()
                if not tool_format.start_marker:  # without a marker, no call can follow text
                    break
            except _CallLimitReached:
                return
        yield from stream.read_rest(self._text_sink)
        self._emit_text(self._text_sink.pop_held())

    def _read_text_before_call(self) -> Parsing[bool]:
        """Return whether a call may start where the text ends."""
        start_marker = self._config.format.start_marker
        if start_marker:
            return (yield from self._stream.read_until(start_marker, self._text_sink))
        whitespace = yield from self._stream.skip()
        self._text_sink(whitespace)
        next_char = yield from self._stream.peek()
        return next_char == "{"
