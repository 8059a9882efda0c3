"""Qwen3-Coder and Qwen3.5: `<function=name><parameter=key>value</parameter></function>`, within Hermes' tags.

A value is bare text, so only the function's schema can say whether it is a string.
"""

import contextlib
import json
from collections.abc import Iterator, Sequence
from typing import Any

from freetoken.message import Tool
from freetoken.tokenizer.cursor import Cursor, Malformed, Reading, Sink
from freetoken.tokenizer.formats.format import Calls
from freetoken.tokenizer.formats.hermes import Hermes
from freetoken.tokenizer.formats.json_call import parse
from freetoken.tokenizer.lark import Lark

_END = "</parameter>"
_PYTHONS = {"True": "true", "False": "false", "None": "null"}  # as templates replay them
_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}


class QwenXml(Hermes):
    name = "qwen3_xml"

    def _read_inside(self, cursor: Cursor, calls: Calls) -> Reading[None]:
        yield from cursor.skip()
        root = json.loads(calls.begin((yield from _read_tag(cursor, "function"))).parameters)
        calls.add("{")
        separator = ""
        yield from cursor.skip()
        while not (yield from cursor.accept("</function>")):
            key = yield from _read_tag(cursor, "parameter")
            calls.add(f"{separator}{_quoted(key)}: ")
            yield from _read_parameter(cursor, _types(_properties(root).get(key), root), calls.add)
            yield from cursor.skip()
            separator = ", "
        calls.add("}")

    def _inside(self, lark: Lark, tools: Sequence[Tool]) -> str:
        functions = (" ".join([lark.text(f"<function={tool.name}>\n"), *_parameters(lark, tool)]) for tool in tools)
        return f'{lark.either(functions)} "</function>"'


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
        kind = _TYPES.get(type(parse(literal)), "null")
        if "string" not in types or kind in types - {"string"} or (kind == "integer" and "number" in types):
            return literal
    return _quoted(text)


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _parameters(lark: Lark, tool: Tool) -> Iterator[str]:
    root, end = json.loads(tool.parameters), f"\n{_END}\n"
    required, shared = root.get("required"), {key: root[key] for key in ("$defs", "definitions") if key in root}
    for key, schema in _properties(root).items():
        options = [each.get("enum", [each["const"]] if "const" in each else None) for each in _branches(schema, root)]
        if options and all(isinstance(each, list) and each and set(map(type, each)) == {str} for each in options):
            value = lark.either(lark.text(option + end) for each in options for option in each or ())
        elif not (types := _types(schema, root)) or "string" in types:
            value = f'{lark.through(_END)} "\\n"'
        else:
            value = f"{lark.json(shared | schema, tool.strict)} {lark.text(end)}"
        parameter = lark.text(f"<parameter={key}>\n") + f" {value}"
        yield parameter if isinstance(required, list) and key in required else f"({parameter})?"


def _properties(root: dict[str, Any]) -> dict[str, Any]:
    return properties if isinstance(properties := root.get("properties"), dict) else {}


def _branches(schema: Any, root: dict[str, Any]) -> list[dict[str, Any]]:
    """The alternatives that a schema comes to, through references to the root's definitions."""
    branches, pending, followed = [], [schema], set()
    while pending:
        match pending.pop():
            case {"$ref": str(reference)} if reference.count("/") == 2 and reference not in followed:
                followed.add(reference)
                _, table, name = reference.split("/")
                pending.append(root[table].get(name) if isinstance(root.get(table), dict) else None)
            case {"anyOf": list(options)} | {"oneOf": list(options)} | {"allOf": list(options)}:
                pending += options
            case dict(branch):
                branches.append(branch)
    return branches


def _types(schema: Any, root: dict[str, Any]) -> set[str]:
    """Empty if the schema does not say."""
    types: set[str] = set()
    for branch in _branches(schema, root):
        match branch:
            case {"type": str(name)}:
                types.add(name)
            case {"type": list(names)}:
                types.update(map(str, names))
            case {"enum": list(values)}:
                types.update(_TYPES.get(type(value), "null") for value in values)
            case {"const": value}:
                types.add(_TYPES.get(type(value), "null"))
    return types
