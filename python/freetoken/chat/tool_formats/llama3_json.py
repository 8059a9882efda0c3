"""Llama 3.1 to 3.3: a reply that is `{"name": ..., "parameters": {...}}`, or several with semicolons between."""

from collections.abc import Sequence

from freetoken.chat.history import one_call_per_message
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
        """Llama's templates take one call in a message."""
        return one_call_per_message(messages)

    def locate_call(self, rendered: str, tool_name: str) -> str:
        """The call must start the assistant's turn, whose header ends with an empty line."""
        start = rendered.find(f'\n\n{{"name": "{tool_name}", "parameters"')
        return rendered[start:] if start >= 0 else ""


FORMATS = [Llama()]
