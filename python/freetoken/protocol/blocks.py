"""A reply as a series of blocks: thinking, text and calls."""

import uuid
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from freetoken.message import Part


@dataclass
class Block:
    kind: str  # "reasoning", "text" or "call"
    index: int
    number: int  # among the calls
    name: str = ""  # of the function called
    id: str = field(default_factory=lambda: uuid.uuid4().hex[:24])
    pieces: list[str] = field(default_factory=list)
    retracted: bool = False  # a call that did not parse after all; its text follows

    @property
    def text(self) -> str:
        """For a call, its arguments."""
        return "".join(self.pieces)


Change: TypeAlias = tuple[Literal["open", "delta", "close"], Block]  # a delta is the block's last piece


class Blocks:
    def __init__(self) -> None:
        self.all: list[Block] = []
        self._calls = 0

    @classmethod
    def of(cls, parts: Iterable[Part]) -> list[Block]:
        """For a whole reply, which can do without a retracted call."""
        return [block for change, block in cls().add(parts, last=True) if change == "close" and not block.retracted]

    def add(self, parts: Iterable[Part], last: bool) -> Iterator[Change]:
        for kind, text in parts:
            if kind == "retraction":
                self.all[-1].retracted = True
                continue
            if kind == "call" or (kind != "arguments" and not (self.all and self.all[-1].kind == kind)):
                yield from self._close()
                self.all.append(Block(kind, len(self.all), self._calls, text if kind == "call" else ""))
                self._calls += kind == "call"
                yield "open", self.all[-1]
            if kind != "call":
                self.all[-1].pieces.append(text)
                yield "delta", self.all[-1]
        if last:
            yield from self._close()

    def _close(self) -> Iterator[Change]:
        if self.all:
            yield "close", self.all[-1]
