"""Hermes, Qwen2.5, Qwen3 and SmolLM3: `<tool_call>{"name": ..., "arguments": {...}}</tool_call>`."""

from collections.abc import Sequence

from freetoken.chat.text_stream import Parsing, TextStream
from freetoken.chat.tool_formats.base import ToolCallFormat, ToolCallSink
from freetoken.chat.tool_formats.json_call import json_call_grammar, parse_json_call
from freetoken.grammar.lark import LarkBuilder
from freetoken.message import Tool

START_TAG = "<tool_call>"
END_TAG = "</tool_call>"


class Hermes(ToolCallFormat):
    name = "hermes"
    start_marker = START_TAG
    other_markers = (END_TAG,)

    def parse(self, stream: TextStream, sink: ToolCallSink) -> Parsing[None]:
        yield from self._parse_body(stream, sink)
        yield from stream.skip()
        if (yield from stream.peek()):  # a model may end its turn instead of writing the end tag
            yield from stream.expect(END_TAG)
        sink.end_call()

    def grammar(self, lark: LarkBuilder, tools: Sequence[Tool], parallel: bool) -> str:
        call = rf'"\n" {self._body_grammar(lark, tools)} "\n" {lark.marker(END_TAG)}'
        if parallel:
            return rf'{call} ("\n" {lark.marker(START_TAG)} {call})*'
        return call

    # The body is what lies between the tags. A format with the same tags overrides these two methods.

    def _parse_body(self, stream: TextStream, sink: ToolCallSink) -> Parsing[None]:
        yield from parse_json_call(stream, sink)

    def _body_grammar(self, lark: LarkBuilder, tools: Sequence[Tool]) -> str:
        return json_call_grammar(lark, tools, "arguments") + ' "}"'


FORMATS = [Hermes()]
