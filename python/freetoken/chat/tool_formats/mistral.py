"""Mistral: `[TOOL_CALLS][{"name": ..., "arguments": {...}}]`, and in newer models `[TOOL_CALLS]name[ARGS]{...}`."""

import hashlib
from collections.abc import Sequence

from freetoken.chat.text_stream import Cursor, Reading
from freetoken.chat.tool_formats.base import Calls, Format, Message
from freetoken.chat.tool_formats.json_call import arguments_grammar, call_grammar, read_call, read_value
from freetoken.grammar.lark import Lark
from freetoken.message import Tool

_OPEN, _ID, _ARGS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"


class _Mistral(Format):
    name, opener = "mistral", _OPEN

    def replay(self, messages: list[Message]) -> list[Message]:
        """An id must be nine letters or digits."""

        def short(item: Message, key: str) -> Message:
            return item | {key: hashlib.sha256(item[key].encode()).hexdigest()[:9]}

        def replayed(message: Message) -> Message:
            if calls := message.get("tool_calls"):
                return message | {"tool_calls": [short(call, "id") for call in calls]}
            return short(message, "tool_call_id") if message["role"] == "tool" else message

        return list(map(replayed, messages))


class MistralList(_Mistral):
    def read(self, cursor: Cursor, calls: Calls) -> Reading[None]:
        yield from cursor.skip()
        yield from cursor.expect("[")
        more = True
        while more:
            yield from read_call(cursor, calls)
            calls.end()
            yield from cursor.skip()
            more = yield from cursor.accept(",")
        yield from cursor.accept("]")

    def grammar(self, lark: Lark, tools: Sequence[Tool], parallel: bool) -> str:
        call = call_grammar(lark, tools, "arguments") + r' /(, "id": "[a-zA-Z0-9]{9}")?\}/'
        return rf'/ ?\[/ {call} (", " {call})* "]"' if parallel else rf'/ ?\[/ {call} "]"'


class MistralArgs(_Mistral):
    markers = (_ID, _ARGS)

    def read(self, cursor: Cursor, calls: Calls) -> Reading[None]:
        name = yield from cursor.word("[")
        if (yield from cursor.accept(_ID)):
            yield from cursor.word("[")
        yield from cursor.expect(_ARGS)
        calls.begin(name)
        yield from cursor.skip()
        yield from read_value(cursor, calls.add)
        calls.end()

    def grammar(self, lark: Lark, tools: Sequence[Tool], parallel: bool) -> str:
        between = f"({lark.marker(_ID)} /[a-zA-Z0-9]{{9}}/)? {lark.marker(_ARGS)}"
        call = lark.either(f"{lark.text(tool.name)} {between} {arguments_grammar(lark, tool)}" for tool in tools)
        return f"{call} ({lark.marker(_OPEN)} {call})*" if parallel else call
