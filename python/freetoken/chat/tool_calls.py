"""Finding the tool calls in an answer. Whatever is not a good call stays text."""

from collections.abc import Sequence
from typing import NamedTuple

from freetoken.chat.text_stream import Cursor, Malformed, Reading, Trimmed
from freetoken.chat.tool_formats.base import Format
from freetoken.chat.tool_formats.json_call import parse
from freetoken.message import Part, Tool

# A client cannot be made to forget a call that it has begun to receive. So unless a grammar vouches for a call, it is
# held back until it has ended well, or until its arguments have this many characters and are worth watching.
_HELD_BACK = 256


class Calling(NamedTuple):
    """What a reply may call, and how."""

    format: Format
    tools: Sequence[Tool]
    parallel: bool = True
    required: bool = False
    enforced: bool = False  # by a grammar


class CallParser:
    def __init__(self, calling: Calling) -> None:
        self.count = 0  # of good calls
        self._calling = calling
        self._tools = {tool.name: tool for tool in calling.tools}
        self._cursor = Cursor()
        self._parts: list[Part] = []
        self._text = Trimmed(self._say)  # space beside a call is only layout
        self._reading = self._read()
        self._name = ""  # this and the next three are of the call under way
        self._arguments: list[str] = []
        self._length = 0
        self._sent = False

    @property
    def done(self) -> bool:
        """Whether the reply has made the one call that it may."""
        return self.count > 0 and not self._calling.parallel

    def feed(self, piece: str, last: bool) -> list[Part]:
        self._cursor.add(piece, last)
        next(self._reading, None)
        parts, self._parts = self._parts, []
        return parts

    def begin(self, name: str) -> Tool:
        if name not in self._tools:
            raise Malformed
        self._name = name
        return self._tools[name]

    def add(self, arguments: str, /) -> None:
        self._arguments.append(arguments)
        self._length += len(arguments)
        if self._sent:
            self._parts.append(Part("arguments", arguments))
        elif self._calling.enforced or self._length > _HELD_BACK:
            self._send()

    def end(self) -> None:
        parse("".join(self._arguments), dict)
        if not self._sent:
            self._send()
        self.count += 1
        self._text.release()
        self._forget_call()
        if self.done:
            raise _Done

    def _send(self) -> None:
        self._parts += [Part("call", self._name), Part("arguments", "".join(self._arguments))]
        self._sent = True

    def _forget_call(self) -> None:
        self._arguments, self._length, self._sent = [], 0, False
        self._cursor.taken.clear()

    def _say(self, text: str) -> None:
        self._parts.append(Part("text", text))

    def _read(self) -> Reading[None]:
        cursor, opener = self._cursor, self._calling.format.opener
        while (yield from self._find_call()):
            cursor.taken.clear()
            try:
                yield from cursor.expect(opener)
                yield from self._calling.format.read(cursor, self)
                yield from cursor.skip()
            except Malformed:
                self._parts += [Part("retraction", "")] * self._sent
                self._text("".join(cursor.taken))
                self._forget_call()
                if not opener:
                    break
            except _Done:
                return
        yield from cursor.rest(self._text)
        self._say(self._text.release())

    def _find_call(self) -> Reading[bool]:
        if opener := self._calling.format.opener:
            return (yield from self._cursor.until(opener, self._text))
        self._text((yield from self._cursor.skip()))
        return (yield from self._cursor.peek()) == "{"


class _Done(Exception):
    pass
