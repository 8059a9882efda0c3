"""The structure of a reply: perhaps reasoning, and then an answer or tool calls. One grammar covers all of it."""

import json
from collections.abc import Mapping
from typing import NamedTuple

from freetoken.chat.reasoning import ReasoningMarkers
from freetoken.chat.tool_calls import ToolCallConfig
from freetoken.grammar.constraint import constraint_to_grammar
from freetoken.grammar.lark import LarkBuilder
from freetoken.message import Constraint

_ANSWER_GRAMMAR = "answer"  # the name of the constraint's own grammar, which Lark refers to as @answer
_TEXT_NOT_STARTING_WITH_BRACE = r"/\s*[^{\s](?s:.*)/"


class ReplyStructure(NamedTuple):
    """Both the output parser and the grammar are made from this, so they agree. It is a `trial.GrammarSource`."""

    reasoning: ReasoningMarkers | None = None  # None if the reply cannot have reasoning
    tool_calls: ToolCallConfig | None = None  # None if it cannot call tools
    constraint: Constraint | None = None  # structured output, which applies to the answer alone

    @property
    def markers(self) -> list[str]:
        """The strings that the parsers look for, each of which may be a special token."""
        markers = []
        if self.reasoning:
            markers += [self.reasoning.start, self.reasoning.end]
        if self.tool_calls:
            markers += [self.tool_calls.format.start_marker, *self.tool_calls.format.other_markers]
        return markers

    @property
    def constraint_field(self) -> str | None:
        """The request field that asks for a grammar, or None if the reply needs none."""
        if self.constraint:
            return self.constraint.field
        if self.tool_calls and self.tool_calls.enforced:
            return "tools"
        return None

    def to_grammar(self, special_ids: Mapping[str, int]) -> str:
        """Reasoning is free text within the grammar, so the committed tokens alone say where the constraint starts."""
        if self.constraint and not self.reasoning and not self.tool_calls:
            return constraint_to_grammar(self.constraint)

        lark = LarkBuilder(special_ids)
        if self.tool_calls:
            reply = _calls_or_answer_grammar(lark, self.tool_calls, has_constraint=self.constraint is not None)
        else:
            reply = f"@{_ANSWER_GRAMMAR}"
        if self.reasoning:
            reply = f"{_reasoning_grammar(lark, self.reasoning)} {reply}"
        grammars = [{"lark_grammar": lark.build(reply)}]

        tool_call_required = self.tool_calls is not None and self.tool_calls.required
        if self.constraint and not tool_call_required:
            answer = constraint_to_grammar(self.constraint)
            answer_grammars = json.loads(answer)["grammars"] if answer.startswith("{") else [{"lark_grammar": answer}]
            answer_grammars[0]["name"] = _ANSWER_GRAMMAR
            grammars += answer_grammars
        return json.dumps({"grammars": grammars})


def _reasoning_grammar(lark: LarkBuilder, markers: ReasoningMarkers) -> str:
    rest_of_block = rf"{lark.text_through(markers.end)} /\n{{1,2}}/?"
    if markers.opened:
        return rest_of_block
    return f"({lark.marker(markers.start)} {rest_of_block})?"


def _calls_or_answer_grammar(lark: LarkBuilder, config: ToolCallConfig, has_constraint: bool) -> str:
    start_marker = config.format.start_marker
    after_marker = config.format.grammar(lark, config.tools, config.parallel)
    calls = f"{lark.marker(start_marker)} {after_marker}" if start_marker else after_marker
    if config.required:
        return calls
    if has_constraint:
        return lark.one_of([calls, f"@{_ANSWER_GRAMMAR}"])
    # The answer is free text, but whatever the parser would take for a call must be a valid one.
    if not start_marker:
        return lark.one_of([calls, _TEXT_NOT_STARTING_WITH_BRACE])
    return lark.one_of([f"{lark.text_through(start_marker)} {after_marker}", lark.text_without(start_marker)])
