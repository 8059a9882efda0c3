"""From a request's schema, regex, choices or grammar to an llguidance grammar that is known to start."""

import json
import os
import resource
import signal
import tempfile
from functools import lru_cache
from typing import IO

from llguidance import LLMatcher, LLTokenizer, grammar_from

from freetoken.errors import RequestError
from freetoken.matchers import Matchers, new_matcher, problem_with
from freetoken.message import Constraint

_CPU_LIMIT_S = 3
_WALL_LIMIT_S = 60
_TOO_MUCH = "too large or too deeply nested to compile"


def translate(constraint: Constraint) -> str:
    if constraint.kind != "json":
        return grammar_from(constraint.kind, constraint.text)
    schema = json.loads(constraint.text)
    if isinstance(schema, dict) and "x-guidance" in schema:
        return LLMatcher.grammar_from_json_schema(constraint.text)
    # One layout: a model cannot then run on in whitespace, and most punctuation is forced, so drafted.
    return LLMatcher.grammar_from_json_schema(
        constraint.text, defaults={"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
    )


class ConstraintChecker:
    """Tries each new constraint in a forked process, as far as its first mask.

    A few kilobytes of chained rules overflow llguidance's native stack, which no exception handler survives.
    """

    def __init__(self, matchers: Matchers) -> None:
        self._matchers = matchers
        self.grammar_for = lru_cache(256)(self._grammar_for)

    def _grammar_for(self, constraint: Constraint) -> str:
        tokenizer = self._matchers.load()
        with tempfile.TemporaryFile("w+") as report:
            if not (trial := os.fork()):
                try:
                    _try(constraint, tokenizer, report)
                    os._exit(0)
                finally:
                    os._exit(1)
            _, failed = os.waitpid(trial, 0)
            report.seek(0)
            grammar, problem = ("", _TOO_MUCH) if failed else json.load(report)
        if problem:
            raise RequestError(f"{constraint.field}: {problem}", constraint.field)
        return str(grammar)


def _try(constraint: Constraint, tokenizer: LLTokenizer, report: IO[str]) -> None:
    signal.alarm(_WALL_LIMIT_S)
    resource.setrlimit(resource.RLIMIT_CPU, (_CPU_LIMIT_S, _CPU_LIMIT_S))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.nice(5)
    try:
        grammar = translate(constraint)
        matcher = new_matcher(tokenizer, grammar)
        matcher.compute_bitmask()
        problem = problem_with(matcher)
    except (ValueError, RecursionError) as error:
        grammar, problem = "", str(error)
    json.dump([grammar, problem], report)
    report.flush()
