"""Parsers and grammars for the formats that write a call, or its arguments, as JSON."""

import json
from collections.abc import Sequence
from typing import Any

import msgspec

from freetoken.chat.text_stream import WHITESPACE, ParseError, Parsing, TextSink, TextStream
from freetoken.chat.tool_formats.base import ToolCallSink
from freetoken.grammar.lark import LarkBuilder
from freetoken.message import Tool

_CALL_KEYS = ("name", "arguments", "type", "id")
_VALUE_DELIMITERS = WHITESPACE + ",}]"
# Chat templates render earlier calls with Python's spellings, and models copy those.
PYTHON_LITERALS = {"True": "true", "False": "false", "None": "null"}


def json_string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def parse_json(text: str, expected_type: Any = Any) -> Any:
    try:
        return msgspec.json.decode(text, type=expected_type)
    except (msgspec.DecodeError, RecursionError):
        raise ParseError from None


def stream_json_value(stream: TextStream, sink: TextSink) -> Parsing[None]:
    """Pass one JSON value on to `sink`. This finds where the value ends, and does not validate it.

    Models often write a raw newline within a string, so control characters there are escaped on the way.
    """
    depth = 0
    in_string = False
    while True:
        char = yield from stream.read_char()
        if in_string and char < " ":
            sink(json.dumps(char)[1:-1])
        else:
            sink(char)

        if char == '"':
            in_string = not in_string
        elif in_string:
            if char == "\\":
                escaped_char = yield from stream.read_char()
                sink(escaped_char)
        elif char in "{[":
            depth += 1
        elif char in "}]":
            depth -= 1

        if in_string or depth > 0:
            continue
        if char in '"}]':
            return
        # A number, true, false or null ends only at what follows it.
        next_char = yield from stream.peek()
        if not next_char or next_char in _VALUE_DELIMITERS:
            return


def parse_json_call(stream: TextStream, sink: ToolCallSink) -> Parsing[None]:
    """Parse an object with a name and arguments, in either order. The caller must then call `sink.end_call`."""
    values: dict[str, str] = {}  # as JSON text
    arguments_streamed = False
    yield from stream.skip()
    yield from stream.expect("{")
    while True:
        key = yield from _read_key(stream)
        if key == "parameters":
            key = "arguments"
        if key in values or key not in _CALL_KEYS:
            raise ParseError
        yield from stream.expect(":")
        yield from stream.skip()

        # The arguments can be streamed only if the name has come first.
        if key == "arguments" and "name" in values and (yield from stream.peek()) == "{":
            values[key] = ""
            arguments_streamed = True
            sink.begin_call(parse_json(values["name"], str))
            yield from stream_json_value(stream, sink.add_arguments)
        else:
            values[key] = yield from _read_json_value(stream)
        yield from stream.skip()
        if not (yield from stream.accept(",")):
            break
    yield from stream.expect("}")

    if not arguments_streamed:
        sink.begin_call(parse_json(values.get("name", ""), str))
        arguments = values.get("arguments", "{}")
        if arguments.startswith('"'):  # an object encoded as a string, as in OpenAI's API
            arguments = parse_json(arguments, str)
        sink.add_arguments(arguments)


def _read_key(stream: TextStream) -> Parsing[str]:
    yield from stream.skip()
    if (yield from stream.peek()) != '"':
        raise ParseError
    text = yield from _read_json_value(stream)
    yield from stream.skip()
    key: str = parse_json(text, str)
    return key


def _read_json_value(stream: TextStream) -> Parsing[str]:
    chunks: list[str] = []
    yield from stream_json_value(stream, chunks.append)
    return "".join(chunks)


def arguments_grammar(lark: LarkBuilder, tool: Tool) -> str:
    """A tool's arguments. Unlike in plain JSON Schema, `additionalProperties` is false by default."""
    schema = {"type": "object"} | json.loads(tool.parameters)
    has_properties_elsewhere = any(keyword in schema for keyword in ("$ref", "allOf", "anyOf", "oneOf"))
    if "properties" in schema and not has_properties_elsewhere:
        schema = {"additionalProperties": False} | schema
    return lark.json(schema, tool.strict)


def json_call_grammar(lark: LarkBuilder, tools: Sequence[Tool], arguments_key: str) -> str:
    """A call of one of the tools, without its closing brace."""
    calls = []
    for tool in tools:
        # The fixed text is split as the grammar of a JSON schema would split it. llguidance's lexer is greedy, so one
        # long literal would rule out a structured answer that starts with the same characters.
        lexemes = ["{", '"name"', ": ", f'"{tool.name}"', ", ", f'"{arguments_key}"', ": "]
        prefix = " ".join(lark.literal(lexeme) for lexeme in lexemes)
        calls.append(f"{prefix} {arguments_grammar(lark, tool)}")
    return lark.one_of(calls)
