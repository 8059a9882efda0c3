"""Llama 3.1 to 3.3: a reply that is `{"name": ..., "parameters": {...}}`, or several with semicolons between."""

from collections.abc import Sequence

from freetoken.chat.text_stream import Parsing, TextStream
from freetoken.chat.tool_formats.base import ChatMessage, ToolCallFormat, ToolCallSink
from freetoken.chat.tool_formats.json_call import json_call_grammar, parse_json_call
from freetoken.grammar.lark import LarkBuilder
from freetoken.message import Tool


class Llama(ToolCallFormat):
    name = "llama3_json"
    start_marker = ""

    def parse(self, stream: TextStream, sink: ToolCallSink) -> Parsing[None]:
        yield from parse_json_call(stream, sink)
        sink.end_call()
        yield from stream.accept(";")

    def grammar(self, lark: LarkBuilder, tools: Sequence[Tool], parallel: bool) -> str:
        call = json_call_grammar(lark, tools, "parameters") + ' "}"'
        if parallel:
            return f'{call} ("; " {call})*'
        return call

    def adapt_history(self, messages: list[ChatMessage]) -> list[ChatMessage]:
        """Llama's templates take one call in a message, so each call gets its own, followed by its result."""
        adapted: list[ChatMessage] = []
        unanswered: dict[str, ChatMessage] = {}  # by call id
        for message in messages:
            if message["role"] != "tool":
                adapted.extend(unanswered.values())
                unanswered = {}
                for index, call in enumerate(message.get("tool_calls", ())):
                    unanswered[call["id"] or str(index)] = message | {"tool_calls": [call]}
            elif unanswered:
                call_id = message["tool_call_id"]
                if call_id not in unanswered:  # then results are taken to be in the order of their calls
                    call_id = next(iter(unanswered))
                adapted.append(unanswered.pop(call_id))
            if "tool_calls" not in message:
                adapted.append(message)
        adapted.extend(unanswered.values())
        return adapted

    def locate_call(self, rendered: str, tool_name: str) -> str:
        """The call must start the assistant's turn, whose header ends with an empty line."""
        start = rendered.find(f'\n\n{{"name": "{tool_name}", "parameters"')
        return rendered[start:] if start >= 0 else ""


FORMATS = [Llama()]
