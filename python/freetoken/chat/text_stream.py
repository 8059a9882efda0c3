"""Reading a text that is still arriving.

A parser is a generator that yields whenever it needs more. It reads as if it had the whole text, so what it finds
cannot depend on where the text was cut.
"""

from collections.abc import Callable, Generator
from typing import TypeAlias, TypeVar

T = TypeVar("T")
Reading: TypeAlias = Generator[None, None, T]
Sink: TypeAlias = Callable[[str], object]

SPACE = " \t\r\n"


class Malformed(Exception):
    pass


class Cursor:
    def __init__(self) -> None:
        self.taken: list[str] = []  # since the parser last cleared it
        self._text = ""
        self._ended = False

    def add(self, piece: str, last: bool) -> None:
        self._text += piece
        self._ended = last

    def peek(self) -> Reading[str]:
        """The next character, or nothing at the end."""
        while not self._text and not self._ended:
            yield
        return self._text[:1]

    def take(self) -> Reading[str]:
        if not (yield from self.peek()):
            raise Malformed
        return self._take(1)

    def accept(self, literal: str) -> Reading[bool]:
        while len(self._text) < len(literal) and literal.startswith(self._text) and not self._ended:
            yield
        return self._text.startswith(literal) and self._take(len(literal)) == literal

    def expect(self, literal: str) -> Reading[None]:
        if not (yield from self.accept(literal)):
            raise Malformed

    def skip(self, characters: str = SPACE) -> Reading[str]:
        skipped = []
        while (char := (yield from self.peek())) and char in characters:
            skipped.append(self._take(1))
        return "".join(skipped)

    def word(self, ends: str) -> Reading[str]:
        """Up to a space, or one of the characters in `ends`."""
        word = []
        while (yield from self.peek()) not in SPACE + ends:
            word.append(self._take(1))
        return "".join(word)

    def until(self, marker: str, sink: Sink) -> Reading[bool]:
        """Pass on the text before `marker` as soon as it cannot be part of it. Stops at the marker, if there is one."""
        while (at := self._text.find(marker)) < 0 and not self._ended:
            starts = range(max(len(self._text) - len(marker) + 1, 0), len(self._text) + 1)
            sink(self._take(next(start for start in starts if marker.startswith(self._text[start:]))))
            yield
        sink(self._take(len(self._text) if at < 0 else at))
        return at >= 0

    def rest(self, sink: Sink) -> Reading[None]:
        while (yield from self.peek()):
            self.taken.clear()
            sink(self._take(len(self._text)))

    def _take(self, count: int) -> str:
        taken, self._text = self._text[:count], self._text[count:]
        self.taken.append(taken)
        return taken


class Trimmed:
    """A sink that holds back trailing `characters` until something else follows them."""

    def __init__(self, sink: Sink, characters: str = SPACE) -> None:
        self._sink = sink
        self._characters = characters
        self._held: list[str] = []

    def __call__(self, text: str) -> None:
        if kept := text.rstrip(self._characters):
            self._sink(self.release() + kept)
        self._held.append(text[len(kept) :])

    def release(self) -> str:
        held, self._held = "".join(self._held), []
        return held
