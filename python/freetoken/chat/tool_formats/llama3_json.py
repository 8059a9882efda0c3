"""Llama 3.1 to 3.3: a reply that is `{"name": ..., "parameters": {...}}`, or several with semicolons between."""

from collections.abc import Sequence

from freetoken.chat.text_stream import Cursor, Reading
from freetoken.chat.tool_formats.base import Calls, Format, Message
from freetoken.chat.tool_formats.json_call import call_grammar, read_call
from freetoken.grammar.lark import Lark
from freetoken.message import Tool


class Llama(Format):
    name, opener = "llama3_json", ""

    def read(self, cursor: Cursor, calls: Calls) -> Reading[None]:
        yield from read_call(cursor, calls)
        calls.end()
        yield from cursor.accept(";")

    def grammar(self, lark: Lark, tools: Sequence[Tool], parallel: bool) -> str:
        call = call_grammar(lark, tools, "parameters") + ' "}"'
        return f'{call} ("; " {call})*' if parallel else call

    def replay(self, messages: list[Message]) -> list[Message]:
        """One call in a message, and then its result."""
        replayed: list[Message] = []
        unanswered: dict[str, Message] = {}
        for message in messages:
            if message["role"] != "tool":
                replayed += unanswered.values()
                calls = enumerate(message.get("tool_calls", ()))
                unanswered = {call["id"] or str(index): message | {"tool_calls": [call]} for index, call in calls}
            elif unanswered:
                answered = message["tool_call_id"]
                replayed.append(unanswered.pop(answered if answered in unanswered else next(iter(unanswered))))
            if "tool_calls" not in message:
                replayed.append(message)
        return [*replayed, *unanswered.values()]
