"""Inspecting the JSON schemas of tools. Nothing has validated them, so any keyword may hold any value."""

from typing import Any

Schema = dict[str, Any]

_JSON_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_VALUE_CONSTRAINTS = {"pattern", "format", "multipleOf", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}


def json_type(value: object) -> str:
    return _JSON_TYPES.get(type(value), "null")


def alternatives(schema: Any, root: Schema) -> list[Schema]:
    """Flatten a schema into its alternatives, in order, by following `$ref` within `root` and opening combinators.

    `allOf` is treated like `anyOf`, which is exact for its common use as a wrapper around one `$ref`.
    """
    found = []
    stack = [schema]
    followed_refs = set()
    while stack:
        node = stack.pop()
        match node:
            case {"$ref": str(ref)} if ref not in followed_refs:
                followed_refs.add(ref)
                stack.append(_resolve_ref(ref, root))
            case {"anyOf": list(options)} | {"oneOf": list(options)} | {"allOf": list(options)} if (
                "properties" not in node
            ):
                stack.extend(reversed(options))
            case dict():
                found.append(node)
    return found


def properties_of(schema: Schema) -> Schema:
    properties = schema.get("properties")
    return properties if isinstance(properties, dict) else {}


def enumerated_values(schema: Schema) -> list[Any] | None:
    """All the values that a schema allows, or None if it does not list them."""
    match schema:
        case {"enum": list(values)}:
            return values
        case {"const": value}:
            return [value]
        case {"type": "null"}:
            return [None]
    return None


def allowed_types(schema: Any, root: Schema) -> set[str]:
    """The JSON types that a schema allows. The set is empty if the schema does not say."""
    types: set[str] = set()
    for alternative in alternatives(schema, root):
        declared = alternative.get("type")
        if not declared:
            types.update(json_type(value) for value in enumerated_values(alternative) or ())
        elif isinstance(declared, list):
            types.update(str(name) for name in declared)
        else:
            types.add(str(declared))
    return types


def self_contained(schema: Schema, root: Schema) -> Schema:
    """Make a part of `root` usable alone. If it has references, `root` is embedded and they point into that copy."""
    rebased = _rebase_refs(schema)
    if rebased == schema:
        return schema
    return {**rebased, "$defs": {"root": _rebase_refs(root)}}


def without_value_constraints(node: Any) -> Any:
    """Keep a schema's structure, and drop its numeric bounds, patterns, formats and any keyword that is null."""
    if isinstance(node, list):
        return [without_value_constraints(item) for item in node]
    if not isinstance(node, dict):
        return node
    kept = {}
    for key, value in node.items():
        is_subschema = isinstance(value, dict)  # a property may be named "pattern", but then its value is a schema
        is_dropped = key in _VALUE_CONSTRAINTS or (value is None and key != "const")
        if is_subschema or not is_dropped:
            kept[key] = without_value_constraints(value)
    return kept


def _rebase_refs(node: Any) -> Any:
    """Point local references at "#/$defs/root". `$id` and `$schema` are dropped, as they would start a new document."""
    if isinstance(node, list):
        return [_rebase_refs(item) for item in node]
    if not isinstance(node, dict):
        return node
    rebased = {key: _rebase_refs(value) for key, value in node.items() if key not in ("$id", "$schema")}
    ref = node.get("$ref")
    if isinstance(ref, str) and ref.startswith("#"):
        rebased["$ref"] = f"#/$defs/root{ref[1:]}"
    return rebased


def _resolve_ref(ref: str, root: Schema) -> Any:
    """The node at a reference such as "#/$defs/Unit", or None if there is none."""
    node: Any = root
    for key in ref.split("/")[1:]:
        node = node.get(key) if isinstance(node, dict) else None
    return node
