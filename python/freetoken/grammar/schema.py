"""Looking into the JSON schemas of tools, which are whatever a client's library wrote."""

from typing import Any

Schema = dict[str, Any]

_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_ON_VALUES = {"pattern", "format", "multipleOf", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}


def type_of(value: object) -> str:
    return _TYPES.get(type(value), "null")


def branches(schema: Any, root: Schema) -> list[Schema]:
    """The alternatives that a schema comes to, through references within its root."""
    found, pending, followed = [], [schema], set()
    while pending:
        match pending.pop():
            case {"$ref": str(reference)} if reference not in followed:
                followed.add(reference)
                pending.append(_follow(reference, root))
            case {"anyOf": list(options)} | {"oneOf": list(options)} | {"allOf": list(options)} as whole if (
                "properties" not in whole
            ):
                pending += reversed(options)
            case dict(branch):
                found.append(branch)
    return found


def properties_of(schema: Schema) -> Schema:
    return properties if isinstance(properties := schema.get("properties"), dict) else {}


def listed_values(branch: Schema) -> list[Any] | None:
    """None unless it allows only those."""
    match branch:
        case {"enum": list(values)}:
            return values
        case {"const": value}:
            return [value]
    return [None] if branch.get("type") == "null" else None


def types_of(schema: Any, root: Schema) -> set[str]:
    """Empty if the schema does not say."""
    types: set[str] = set()
    for branch in branches(schema, root):
        given = branch.get("type") or list(map(type_of, listed_values(branch) or ()))
        types.update(map(str, given if isinstance(given, list) else [given]))
    return types


def standing_alone(schema: Schema, root: Schema) -> Schema:
    """A part of `root`, with references that still lead where they did."""

    def moved(node: Any) -> Any:
        if isinstance(node, list):
            return list(map(moved, node))
        if not isinstance(node, dict):
            return node
        inner = {key: moved(value) for key, value in node.items() if key not in ("$id", "$schema")}
        return inner | {"$ref": f"#/$defs/root{ref[1:]}"} if (ref := str(node.get("$ref"))).startswith("#") else inner

    return schema if (alone := moved(schema)) == schema else alone | {"$defs": {"root": moved(root)}}


def loosened(node: Any) -> Any:
    """Only the structure: without bounds and patterns, or keywords that are null."""
    if isinstance(node, list):
        return list(map(loosened, node))
    if not isinstance(node, dict):
        return node
    # A property may have a keyword's name, but then its value is a schema.
    return {
        key: loosened(value)
        for key, value in node.items()
        if isinstance(value, dict) or key == "const" or (key not in _ON_VALUES and value is not None)
    }


def _follow(reference: str, root: Schema) -> Any:
    node: Any = root
    for step in reference.split("/")[1:]:
        node = node.get(step) if isinstance(node, dict) else None
    return node
