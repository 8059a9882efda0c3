"""Qwen3-Coder and Qwen3.5: `<function=name><parameter=key>value</parameter></function>`, within Hermes' tags.

A value is written as bare text, so only the tool's schema can tell the string "12" from the number 12.
"""

import json
from collections.abc import Sequence
from typing import Any

from freetoken.chat.text_stream import ParseError, Parsing, TextSink, TextStream
from freetoken.chat.tool_formats.base import ToolCallSink
from freetoken.chat.tool_formats.hermes import Hermes
from freetoken.chat.tool_formats.json_call import PYTHON_LITERALS, json_string, parse_json
from freetoken.grammar.lark import LarkBuilder
from freetoken.grammar.schema import (
    Schema,
    allowed_types,
    alternatives,
    enumerated_values,
    json_type,
    properties_of,
    self_contained,
)
from freetoken.message import Tool

_PARAMETER_END = "</parameter>"


class QwenXml(Hermes):
    name = "qwen3_xml"

    def _parse_body(self, stream: TextStream, sink: ToolCallSink) -> Parsing[None]:
        yield from stream.skip()
        name = yield from _read_opening_tag(stream, "function")
        root = json.loads(sink.begin_call(name).parameters)
        properties: Schema = {}
        for alternative in alternatives(root, root):
            properties.update(properties_of(alternative))

        sink.add_arguments("{")
        separator = ""
        yield from stream.skip()
        while not (yield from stream.accept("</function>")):
            key = yield from _read_opening_tag(stream, "parameter")
            sink.add_arguments(f"{separator}{json_string(key)}: ")
            types = allowed_types(properties.get(key), root)
            yield from stream.accept("\n")  # one newline at each end of a value is layout
            if types == {"string"}:
                yield from _stream_string_value(stream, sink.add_arguments)
            else:
                text = yield from _read_value(stream)
                sink.add_arguments(_value_to_json(text, types))
            yield from stream.skip()
            separator = ", "
        sink.add_arguments("}")

    def _body_grammar(self, lark: LarkBuilder, tools: Sequence[Tool]) -> str:
        calls = []
        for tool in tools:
            opening_tag = lark.literal(f"<function={tool.name}>\n")
            calls.append(f"{opening_tag} {_function_body_grammar(lark, tool)}")
        return lark.one_of(calls)


FORMATS = [QwenXml()]


# Parsing.


def _read_opening_tag(stream: TextStream, tag: str) -> Parsing[str]:
    """Read `<tag=name>`, and return the name."""
    chunks: list[str] = []
    yield from stream.expect(f"<{tag}=")
    yield from stream.read_until(">", chunks.append)
    yield from stream.expect(">")
    return "".join(chunks)


def _stream_string_value(stream: TextStream, sink: TextSink) -> Parsing[None]:
    """Pass a value on as a JSON string while it arrives. A newline is held back, in case it is the last character."""
    held = ""

    def add_chunk(chunk: str) -> None:
        nonlocal held
        text = held + chunk
        held = "\n" if text.endswith("\n") else ""
        sink(json_string(text.removesuffix("\n"))[1:-1])

    sink('"')
    yield from stream.read_until(_PARAMETER_END, add_chunk)
    yield from stream.expect(_PARAMETER_END)
    sink('"')


def _read_value(stream: TextStream) -> Parsing[str]:
    chunks: list[str] = []
    yield from stream.read_until(_PARAMETER_END, chunks.append)
    yield from stream.expect(_PARAMETER_END)
    return "".join(chunks).removesuffix("\n")


def _value_to_json(text: str, types: set[str]) -> str:
    """Text that parses as JSON is taken as that, unless the schema allows a string but not the parsed type."""
    literal = PYTHON_LITERALS.get(text.strip(), text.strip())
    try:
        parsed_type = json_type(parse_json(literal))
    except ParseError:
        return json_string(text)
    fits_other_type = parsed_type in types - {"string"} or (parsed_type == "integer" and "number" in types)
    if fits_other_type or "string" not in types:
        return literal
    return json_string(text)


# The grammar.


def _function_body_grammar(lark: LarkBuilder, tool: Tool) -> str:
    """A tool's parameters, and the tag that closes the function."""
    root = json.loads(tool.parameters)
    parameter_lists = [_parameters_grammar(lark, schema, root, tool.strict) for schema in alternatives(root, root)]
    if not parameter_lists:
        parameter_lists = [_free_parameters_grammar(lark)]
    return lark.one_of(f'{parameters} "</function>"' for parameters in parameter_lists)


def _parameters_grammar(lark: LarkBuilder, schema: Schema, root: Schema, strict: bool) -> str:
    """The properties of an object's schema, in the order in which it lists them."""
    required = schema.get("required")
    if not isinstance(required, list):
        required = []
    expressions = []
    for key, value_schema in properties_of(schema).items():
        opening_tag = lark.literal(f"<parameter={key}>\n")
        parameter = f"{opening_tag} {_value_grammar(lark, value_schema, root, strict)}"
        expressions.append(parameter if key in required else f"({parameter})?")
    # As in the JSON formats, a schema that lists properties allows no others by default.
    allows_others = schema.get("additionalProperties", "properties" not in schema)
    if allows_others is not False:
        expressions.append(_free_parameters_grammar(lark))
    return " ".join(expressions)


def _value_grammar(lark: LarkBuilder, schema: Any, root: Schema, strict: bool) -> str:
    """A parameter's value, and its closing tag."""
    closing_tag = f"\n{_PARAMETER_END}\n"
    enumerations = [enumerated_values(alternative) or [] for alternative in alternatives(schema, root)]
    if enumerations and all(enumerations):
        choices = []
        for values in enumerations:
            for value in values:
                text = value if isinstance(value, str) else json.dumps(value)
                choices.append(lark.literal(text + closing_tag))
        return lark.one_of(choices)

    types = allowed_types(schema, root)
    if not types or "string" in types:
        return f'{lark.text_through(_PARAMETER_END)} "\\n"'
    return f"{lark.json(self_contained(schema, root), strict)} {lark.literal(closing_tag)}"


def _free_parameters_grammar(lark: LarkBuilder) -> str:
    """Any number of parameters, with any names and values."""
    return rf'(/<parameter=[^>\n]+>\n/ {lark.text_through(_PARAMETER_END)} "\n")*'
