"""What a format of tool calls provides."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Protocol

from freetoken.chat.text_stream import Cursor, Reading
from freetoken.grammar.lark import Lark
from freetoken.message import Tool

Message = dict[str, Any]


class Calls(Protocol):
    """What a format tells of each call, in this order. The first and last raise Malformed if the call is no good."""

    def begin(self, name: str) -> Tool: ...

    def add(self, arguments: str, /) -> None:
        """More of a JSON object."""

    def end(self) -> None: ...


class Format(ABC):
    name: str  # for --tool-call-parser
    opener: str  # if empty, a call is a reply that begins with a brace
    markers: tuple[str, ...] = ()  # others that may be special tokens, which give no text unless they are listed

    @abstractmethod
    def read(self, cursor: Cursor, calls: Calls) -> Reading[None]:
        """What follows an opener."""

    @abstractmethod
    def grammar(self, lark: Lark, tools: Sequence[Tool], parallel: bool) -> str:
        """What follows the first opener, to the end of the reply."""

    def replay(self, messages: list[Message]) -> list[Message]:
        """A history of calls as this format's templates insist on having it."""
        return messages
