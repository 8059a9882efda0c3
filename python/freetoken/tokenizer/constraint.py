"""From a request's schema, regex, choices or grammar to a checked llguidance grammar."""

from llguidance import LLMatcher, grammar_from

from freetoken.errors import RequestError
from freetoken.message import Constraint


def compile_constraint(constraint: Constraint) -> str:
    try:
        if constraint.kind == "json":
            # One layout: a model cannot then run on in whitespace, and most punctuation is forced, so drafted.
            grammar = LLMatcher.grammar_from_json_schema(
                constraint.text, defaults={"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
            )
        else:
            grammar = grammar_from(constraint.kind, constraint.text)
        problem = LLMatcher.validate_grammar(grammar)
    except ValueError as error:
        problem = str(error)
    if problem:
        raise RequestError(f"{constraint.field}: {problem.strip()}", constraint.field)
    return grammar
