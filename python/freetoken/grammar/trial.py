"""Making sure that a reply's grammar compiles and can start."""

import json
import os
import resource
import signal
import tempfile
from collections.abc import Mapping
from functools import lru_cache
from typing import IO

from llguidance import LLTokenizer

from freetoken.chat.outline import Outline, grammar_of
from freetoken.errors import RequestError
from freetoken.grammar.matchers import Matchers, new_matcher, problem_with

_CPU_LIMIT_S = 3
_WALL_LIMIT_S = 60
_TOO_MUCH = "too large or too deeply nested to compile"


class ConstraintChecker:
    """Tries each new constraint in a forked process, as far as its first mask.

    A few kilobytes of chained rules overflow llguidance's native stack, which no exception handler survives.
    """

    def __init__(self, matchers: Matchers, added_tokens: Mapping[str, int]) -> None:
        self._added = added_tokens
        self._matchers = matchers
        self.grammar_for = lru_cache(256)(self._grammar_for)

    def _grammar_for(self, outline: Outline) -> str:
        tokenizer = self._matchers.load()
        ids = {marker: self._added[marker] for marker in outline.markers if marker in self._added}
        special = {marker: token for marker, token in ids.items() if tokenizer.is_special_token(token)}
        with tempfile.TemporaryFile("w+") as report:
            if not (trial := os.fork()):
                try:
                    _try(outline, special, tokenizer, report)
                    os._exit(0)
                finally:
                    os._exit(1)
            _, failed = os.waitpid(trial, 0)
            report.seek(0)
            grammar, problem = ("", _TOO_MUCH) if failed else json.load(report)
        if problem:
            raise RequestError(f"{outline.constrained_by}: {problem}", outline.constrained_by)
        return str(grammar)


def _try(outline: Outline, special_ids: Mapping[str, int], tokenizer: LLTokenizer, report: IO[str]) -> None:
    signal.alarm(_WALL_LIMIT_S)
    resource.setrlimit(resource.RLIMIT_CPU, (_CPU_LIMIT_S, _CPU_LIMIT_S))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.nice(5)
    try:
        grammar = grammar_of(outline, special_ids)
        matcher = new_matcher(tokenizer, grammar)
        matcher.compute_bitmask()
        problem = problem_with(matcher)
    except (ValueError, RecursionError) as error:
        grammar, problem = "", str(error)
    json.dump([grammar, problem], report)
    report.flush()
