"""Calls that are written as JSON."""

import json
from collections.abc import Sequence
from typing import Any

import msgspec

from freetoken.chat.text_stream import SPACE, Cursor, Malformed, Reading, Sink
from freetoken.chat.tool_formats.base import Calls
from freetoken.grammar.lark import Lark
from freetoken.message import Tool

_ARGUMENTS = ("arguments", "parameters")


def parse(text: str, shape: Any = Any) -> Any:
    try:
        return msgspec.json.decode(text, type=shape)
    except (msgspec.DecodeError, RecursionError):
        raise Malformed from None


def read_value(cursor: Cursor, sink: Sink) -> Reading[None]:
    """Only finds where it ends. A raw newline in a string, which models often write, is escaped on the way."""
    depth, quoted = 0, False
    while True:
        char = yield from cursor.take()
        sink(json.dumps(char)[1:-1] if quoted and char < " " else char)
        if quoted and char == "\\":
            sink((yield from cursor.take()))
        elif char == '"':
            quoted = not quoted
        elif not quoted:
            depth += (char in "{[") - (char in "}]")
        if not quoted and depth <= 0 and (char in '"}]' or (yield from cursor.peek()) in SPACE + ",}]"):
            return


def read_call(cursor: Cursor, calls: Calls) -> Reading[None]:
    """An object with a name and arguments, in either order. It leaves the call for its caller to end."""
    fields: dict[str, str] = {}
    streamed = False
    yield from cursor.skip()
    yield from cursor.expect("{")
    while not fields or (yield from cursor.accept(",")):
        key = parse((yield from _spaced_value(cursor, starts='"')), str)
        if (key := "arguments" if key in _ARGUMENTS else key) in fields or key not in (
            "name",
            "arguments",
            "type",
            "id",
        ):
            raise Malformed
        yield from cursor.expect(":")
        yield from cursor.skip()
        if key == "arguments" and "name" in fields and (yield from cursor.peek()) == "{":
            fields[key], streamed = "", True
            calls.begin(parse(fields["name"], str))
            yield from read_value(cursor, calls.add)
            yield from cursor.skip()
        else:
            fields[key] = yield from _spaced_value(cursor)
    yield from cursor.expect("}")
    if not streamed:
        arguments = fields.get("arguments", "{}")
        calls.begin(parse(fields.get("name", ""), str))
        calls.add(parse(arguments, str) if arguments.startswith('"') else arguments)


def _spaced_value(cursor: Cursor, starts: str = "") -> Reading[str]:
    pieces: list[str] = []
    yield from cursor.skip()
    if starts and (yield from cursor.peek()) != starts:
        raise Malformed
    yield from read_value(cursor, pieces.append)
    yield from cursor.skip()
    return "".join(pieces)


def arguments_grammar(lark: Lark, tool: Tool) -> str:
    """A function takes no parameters but those that it lists, unless it says so."""
    schema = {"type": "object"} | json.loads(tool.parameters)
    closed = "properties" in schema and not {"$ref", "allOf", "anyOf", "oneOf"} & schema.keys()
    return lark.json({"additionalProperties": False} | schema if closed else schema, tool.strict)


def call_grammar(lark: Lark, tools: Sequence[Tool], arguments_key: str) -> str:
    """Without the closing brace. It has JSON's own lexemes: a longer one would shut out an answer that begins alike."""

    def call(tool: Tool) -> str:
        lexemes = ["{", '"name"', ": ", f'"{tool.name}"', ", ", f'"{arguments_key}"', ": "]
        return " ".join([*map(lark.text, lexemes), arguments_grammar(lark, tool)])

    return lark.either(map(call, tools))
