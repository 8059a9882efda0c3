"""Grouping a reply's incremental parts into content blocks: reasoning, text and tool calls."""

import uuid
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from freetoken.message import Part


@dataclass
class ContentBlock:
    kind: str  # "reasoning", "text" or "call"
    index: int  # position among all of the reply's blocks
    call_index: int  # position among the reply's tool calls
    name: str = ""  # the called function
    id: str = field(default_factory=lambda: uuid.uuid4().hex[:24])
    deltas: list[str] = field(default_factory=list)
    retracted: bool = False  # a call that turned out not to parse; its raw text follows in a text block

    @property
    def text(self) -> str:
        """The text so far. For a tool call, this is the JSON of its arguments."""
        return "".join(self.deltas)

    @property
    def last_delta(self) -> str:
        return self.deltas[-1]


BlockEvent: TypeAlias = Literal["start", "delta", "stop"]


class ContentBlocks:
    """The content blocks of one choice, built incrementally."""

    def __init__(self) -> None:
        self.blocks: list[ContentBlock] = []
        self._num_calls = 0

    @classmethod
    def from_parts(cls, parts: Iterable[Part]) -> list[ContentBlock]:
        """The blocks of a complete reply, without its retracted calls."""
        events = cls().add(parts, finished=True)
        return [block for event, block in events if event == "stop" and not block.retracted]

    def add(self, parts: Iterable[Part], finished: bool) -> Iterator[tuple[BlockEvent, ContentBlock]]:
        """Add parts lazily, so that each event sees its block as it was at that moment.

        A block is empty at "start", has the new text in `last_delta` at "delta", and is complete at "stop".
        """
        for kind, text in parts:
            if kind == "retraction":
                self.blocks[-1].retracted = True
            elif kind == "call":
                yield from self._start_block(kind, name=text)
                self._num_calls += 1
            else:
                extends_last_block = kind == "arguments" or (self.blocks and self.blocks[-1].kind == kind)
                if not extends_last_block:
                    yield from self._start_block(kind)
                self.blocks[-1].deltas.append(text)
                yield "delta", self.blocks[-1]
        if finished and self.blocks:
            yield "stop", self.blocks[-1]

    def _start_block(self, kind: str, name: str = "") -> Iterator[tuple[BlockEvent, ContentBlock]]:
        if self.blocks:
            yield "stop", self.blocks[-1]
        block = ContentBlock(kind, index=len(self.blocks), call_index=self._num_calls, name=name)
        self.blocks.append(block)
        yield "start", block
