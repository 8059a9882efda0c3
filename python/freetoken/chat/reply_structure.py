"""What a reply consists of: perhaps thinking, and then an answer or tool calls. And one grammar for all that."""

import json
from collections.abc import Mapping
from typing import NamedTuple

from llguidance import LLMatcher, grammar_from

from freetoken.chat.reasoning import Thinking
from freetoken.chat.tool_calls import Calling
from freetoken.grammar.lark import JSON_LAYOUT, Lark
from freetoken.message import Constraint

_ANSWER = "answer"


class Outline(NamedTuple):
    thinking: Thinking | None = None
    calling: Calling | None = None
    constraint: Constraint | None = None  # on the answer

    @property
    def markers(self) -> list[str]:
        thinking = [self.thinking.start, self.thinking.end] if self.thinking else []
        return thinking + ([self.calling.format.opener, *self.calling.format.markers] if self.calling else [])

    @property
    def constraint_field(self) -> str | None:
        """The request's field to blame, if the reply needs a grammar."""
        return self.constraint.field if self.constraint else "tools" if self.calling and self.calling.enforced else None

    def to_grammar(self, special_ids: Mapping[str, int]) -> str:
        return grammar_of(self, special_ids)


def translate(constraint: Constraint) -> str:
    if constraint.kind != "json":
        return grammar_from(constraint.kind, constraint.text)
    schema = json.loads(constraint.text)
    own_layout = isinstance(schema, dict) and "x-guidance" in schema
    return LLMatcher.grammar_from_json_schema(constraint.text, defaults=None if own_layout else JSON_LAYOUT)  # type: ignore[arg-type]


def grammar_of(outline: Outline, special_ids: Mapping[str, int]) -> str:
    """Thinking is part of the grammar, as free text, so the scheduler finds its end in the committed tokens."""
    thinking, calling, constraint = outline
    if constraint and not thinking and not calling:
        return translate(constraint)
    lark = Lark(special_ids)
    reply = _calls_or_answer(lark, calling, constraint is not None) if calling else f"@{_ANSWER}"
    if thinking:
        thought = rf"{lark.through(thinking.end)} /\n{{1,2}}/?"
        reply = f"{thought} {reply}" if thinking.opened else f"({lark.marker(thinking.start)} {thought})? {reply}"
    grammars = [{"lark_grammar": lark.finish(reply)}]
    if constraint and not (calling and calling.required):
        answer = translate(constraint)
        grammars += json.loads(answer)["grammars"] if answer.startswith("{") else [{"lark_grammar": answer}]
        grammars[1]["name"] = _ANSWER
    return json.dumps({"grammars": grammars})


def _calls_or_answer(lark: Lark, calling: Calling, constrained: bool) -> str:
    opener, calls = calling.format.opener, calling.format.grammar(lark, calling.tools, calling.parallel)
    opened = f"{lark.marker(opener)} {calls}" if opener else calls
    if calling.required:
        return opened
    if constrained:
        return lark.either([opened, f"@{_ANSWER}"])
    if not opener:
        return lark.either([calls, r"/\s*[^{\s](?s:.*)/"])
    return lark.either([f"{lark.through(opener)} {calls}", lark.without(opener)])
