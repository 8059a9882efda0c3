"""Hermes, Qwen2.5, Qwen3 and SmolLM3: `<tool_call>{"name": ..., "arguments": {...}}</tool_call>`."""

from collections.abc import Sequence

from freetoken.chat.text_stream import Cursor, Reading
from freetoken.chat.tool_formats.base import Calls, Format
from freetoken.chat.tool_formats.json_call import call_grammar, read_call
from freetoken.grammar.lark import Lark
from freetoken.message import Tool

OPEN, CLOSE = "<tool_call>", "</tool_call>"


class Hermes(Format):
    name, opener, markers = "hermes", OPEN, (CLOSE,)

    def read(self, cursor: Cursor, calls: Calls) -> Reading[None]:
        yield from self._read_inside(cursor, calls)
        yield from cursor.skip()
        if (yield from cursor.peek()):  # a model may end its turn in place of the tag
            yield from cursor.expect(CLOSE)
        calls.end()

    def grammar(self, lark: Lark, tools: Sequence[Tool], parallel: bool) -> str:
        call = rf'"\n" {self._inside(lark, tools)} "\n" {lark.marker(CLOSE)}'
        return rf'{call} ("\n" {lark.marker(OPEN)} {call})*' if parallel else call

    def _read_inside(self, cursor: Cursor, calls: Calls) -> Reading[None]:
        return read_call(cursor, calls)

    def _inside(self, lark: Lark, tools: Sequence[Tool]) -> str:
        return call_grammar(lark, tools, "arguments") + ' "}"'
