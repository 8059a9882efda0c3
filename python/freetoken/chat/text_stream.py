"""Incremental parsing of a text that is still arriving.

A parser is a generator that yields whenever it needs more text, and calls the methods of `TextStream` with
`yield from`. It is written as if it had the whole text, so its result cannot depend on how the text was chunked:

    def parse_name(stream: TextStream) -> Parsing[str]:
        yield from stream.expect("name=")
        return (yield from stream.read_word(";"))

Whoever drives it calls `stream.append(chunk, is_last)` and then `next(parser, None)` for each chunk.
"""

from collections.abc import Callable, Generator, Sequence
from typing import TypeAlias, TypeVar

T = TypeVar("T")
Parsing: TypeAlias = Generator[None, None, T]  # a parse in progress, whose result is a T
TextSink: TypeAlias = Callable[[str], object]

WHITESPACE = " \t\r\n"


class ParseError(Exception):
    """The text does not have the form that the parser expects."""


class TextStream:
    def __init__(self) -> None:
        self.consumed: list[str] = []  # what was read since the parser last cleared this, to recover from a ParseError
        self._buffer = ""  # arrived, but not yet read
        self._closed = False

    def append(self, chunk: str, is_last: bool) -> None:
        self._buffer += chunk
        self._closed = is_last

    def peek(self) -> Parsing[str]:
        """The next character, without consuming it. It is empty at the end of the text."""
        while not self._buffer and not self._closed:
            yield
        return self._buffer[:1]

    def read_char(self) -> Parsing[str]:
        if not (yield from self.peek()):
            raise ParseError
        return self._consume(1)

    def starts_with(self, literal: str) -> Parsing[bool]:
        """Whether `literal` comes next. Nothing is consumed."""
        while len(self._buffer) < len(literal) and literal.startswith(self._buffer) and not self._closed:
            yield
        return self._buffer.startswith(literal)

    def accept(self, literal: str) -> Parsing[bool]:
        """Consume `literal` if it comes next, and return whether it did."""
        if not (yield from self.starts_with(literal)):
            return False
        self._consume(len(literal))
        return True

    def expect(self, literal: str) -> Parsing[None]:
        if not (yield from self.accept(literal)):
            raise ParseError

    def skip(self, chars: str = WHITESPACE) -> Parsing[str]:
        """Consume a run of `chars`, and return it."""
        skipped: list[str] = []
        while True:
            char = yield from self.peek()
            if not char or char not in chars:
                return "".join(skipped)
            skipped.append(self._consume(1))

    def read_word(self, delimiters: str) -> Parsing[str]:
        """Read up to whitespace, one of the characters in `delimiters`, or the end."""
        word: list[str] = []
        while True:
            char = yield from self.peek()
            if not char or char in WHITESPACE or char in delimiters:
                return "".join(word)
            word.append(self._consume(1))

    def read_until(self, marker: str, sink: TextSink) -> Parsing[bool]:
        """Stream the text before `marker` to `sink`, and return whether the marker came. It is left unconsumed."""
        return bool((yield from self.read_until_any([marker], sink)))

    def read_until_any(self, markers: Sequence[str], sink: TextSink) -> Parsing[str]:
        """Like `read_until`, but return the marker that came first, or "". No marker may contain another."""
        while True:
            matches = [(self._buffer.find(marker), marker) for marker in markers if marker in self._buffer]
            if matches or self._closed:
                position, found = min(matches, default=(len(self._buffer), ""))
                sink(self._consume(position))
                return found
            sink(self._consume(min(self._partial_marker_start(marker) for marker in markers)))
            yield

    def read_rest(self, sink: TextSink) -> Parsing[None]:
        while (yield from self.peek()):
            self.consumed.clear()  # no ParseError can follow, so the text need not be kept
            sink(self._consume(len(self._buffer)))

    def _partial_marker_start(self, marker: str) -> int:
        """The start of the longest tail of the buffer that more text could complete to `marker`."""
        start = max(len(self._buffer) - len(marker) + 1, 0)
        while not marker.startswith(self._buffer[start:]):
            start += 1
        return start

    def _consume(self, num_chars: int) -> str:
        text = self._buffer[:num_chars]
        self._buffer = self._buffer[num_chars:]
        self.consumed.append(text)
        return text


class RstripSink:
    """A streaming `str.rstrip`: trailing `chars` are held back, and reach `sink` only if other text follows them."""

    def __init__(self, sink: TextSink, chars: str = WHITESPACE) -> None:
        self._sink = sink
        self._chars = chars
        self._held: list[str] = []

    def __call__(self, text: str) -> None:
        stripped = text.rstrip(self._chars)
        if stripped:
            self._sink(self.pop_held() + stripped)
        self._held.append(text[len(stripped) :])

    def pop_held(self) -> str:
        held = "".join(self._held)
        self._held.clear()
        return held
