"""Qwen3-Coder and Qwen3.5: `<function=name><parameter=key>value</parameter></function>`, within Hermes' tags.

A value is bare text, so only the function's schema can say whether it is a string.
"""

import contextlib
import json
from collections.abc import Iterator, Sequence
from typing import Any

from freetoken.chat.text_stream import Cursor, Malformed, Reading, Sink
from freetoken.chat.tool_formats.base import Calls
from freetoken.chat.tool_formats.hermes import Hermes
from freetoken.chat.tool_formats.json_call import parse
from freetoken.grammar.lark import Lark
from freetoken.grammar.schema import Schema, branches, listed_values, properties_of, standing_alone, type_of, types_of
from freetoken.message import Tool

_END = "</parameter>"
_PYTHONS = {"True": "true", "False": "false", "None": "null"}  # as templates replay them


class QwenXml(Hermes):
    name = "qwen3_xml"

    def _read_inside(self, cursor: Cursor, calls: Calls) -> Reading[None]:
        yield from cursor.skip()
        root = json.loads(calls.begin((yield from _read_tag(cursor, "function"))).parameters)
        properties = {key: each for form in branches(root, root) for key, each in properties_of(form).items()}
        calls.add("{")
        separator = ""
        yield from cursor.skip()
        while not (yield from cursor.accept("</function>")):
            key = yield from _read_tag(cursor, "parameter")
            calls.add(f"{separator}{_quoted(key)}: ")
            yield from _read_parameter(cursor, types_of(properties.get(key), root), calls.add)
            yield from cursor.skip()
            separator = ", "
        calls.add("}")

    def _inside(self, lark: Lark, tools: Sequence[Tool]) -> str:
        return lark.either(lark.text(f"<function={tool.name}>\n") + f" {_parameters(lark, tool)}" for tool in tools)


def _read_tag(cursor: Cursor, kind: str) -> Reading[str]:
    name: list[str] = []
    yield from cursor.expect(f"<{kind}=")
    yield from cursor.until(">", name.append)
    yield from cursor.expect(">")
    return "".join(name)


def _read_parameter(cursor: Cursor, types: set[str], sink: Sink) -> Reading[None]:
    """A string goes on as it comes. One newline at each end is only layout."""
    held, streams = [""], types == {"string"}

    def add(text: str) -> None:
        held.append(text)
        if streams:
            text = "".join(held)
            held[:] = ["\n"] * text.endswith("\n")
            sink(_quoted(text.removesuffix("\n"))[1:-1])

    yield from cursor.accept("\n")
    sink('"' * streams)
    yield from cursor.until(_END, add)
    yield from cursor.expect(_END)
    sink('"' if streams else _as_json("".join(held).removesuffix("\n"), types))


def _as_json(text: str, types: set[str]) -> str:
    literal = _PYTHONS.get(text.strip(), text.strip())
    with contextlib.suppress(Malformed):
        kind = type_of(parse(literal))
        if "string" not in types or kind in types - {"string"} or (kind == "integer" and "number" in types):
            return literal
    return _quoted(text)


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _parameters(lark: Lark, tool: Tool) -> str:
    root = json.loads(tool.parameters)
    forms = [" ".join(_of_object(lark, form, root, tool.strict)) + ' "</function>"' for form in branches(root, root)]
    return lark.either(forms or [f'{_any_parameters(lark)} "</function>"'])


def _of_object(lark: Lark, form: Schema, root: Schema, strict: bool) -> Iterator[str]:
    required = form["required"] if isinstance(form.get("required"), list) else []
    for key, schema in properties_of(form).items():
        parameter = lark.text(f"<parameter={key}>\n") + f" {_value(lark, schema, root, strict)}"
        yield parameter if key in required else f"({parameter})?"
    if form.get("additionalProperties", "properties" not in form) is not False:
        yield _any_parameters(lark)


def _value(lark: Lark, schema: Any, root: Schema, strict: bool) -> str:
    end, lists = f"\n{_END}\n", list(map(listed_values, branches(schema, root)))
    if lists and all(lists):
        values = (value for each in lists for value in each or ())
        return lark.either(lark.text((each if isinstance(each, str) else json.dumps(each)) + end) for each in values)
    if not (types := types_of(schema, root)) or "string" in types:
        return f'{lark.through(_END)} "\\n"'
    return f"{lark.json(standing_alone(schema, root), strict)} {lark.text(end)}"


def _any_parameters(lark: Lark) -> str:
    return rf'(/<parameter=[^>\n]+>\n/ {lark.through(_END)} "\n")*'
