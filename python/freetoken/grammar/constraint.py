"""Turning a request's structured-output constraint into an llguidance grammar."""

import json

from llguidance import LLMatcher, grammar_from

from freetoken.grammar.lark import JSON_LAYOUT
from freetoken.message import Constraint


def constraint_to_grammar(constraint: Constraint) -> str:
    """Return either Lark source or llguidance's JSON form of a grammar, which starts with a brace."""
    if constraint.kind != "json":
        return grammar_from(constraint.kind, constraint.text)
    schema = json.loads(constraint.text)
    sets_own_layout = isinstance(schema, dict) and "x-guidance" in schema
    defaults = None if sets_own_layout else JSON_LAYOUT
    return LLMatcher.grammar_from_json_schema(constraint.text, defaults=defaults)  # type: ignore[arg-type]
