"""What a chat template can do, and how its model thinks and calls tools, found by trying the template out."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from freetoken.chat.reasoning import THINKING, Thinking
from freetoken.chat.tool_calls import Calling, CallParser
from freetoken.chat.tool_formats import FORMATS
from freetoken.chat.tool_formats.base import Format, Message
from freetoken.errors import StartupError
from freetoken.message import Tool

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_HERMES = FORMATS[0]
_ALIASES = {"qwen3": "think", "deepseek_r1": "think", "qwen3_coder": "qwen3_xml"}  # vLLM's names

_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}, "required": []}
_TOOLS = [{"type": "function", "function": {"name": "probe", "description": "DESCRIBED", "parameters": _PARAMETERS}}]
_CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "probe", "arguments": {"key": "CALLED"}}}
_ASK, _ANSWER = {"role": "user", "content": "ASKED"}, {"role": "assistant", "content": "ANSWERED"}
_TELL, _REMIND = {"role": "system", "content": "TOLD"}, {"role": "system", "content": "REMINDED"}
_ROUND_TRIP: list[Message] = [
    _ASK,
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "content": "RETURNED", "tool_call_id": _CALL["id"], "name": "probe"},
]


@dataclass(frozen=True)
class Dialect:
    thinking: Thinking | None
    format: Format
    describes_tools: bool
    replays_calls: bool
    takes_system: bool
    takes_late_system: bool  # one that is not the first message
    needs_user_last: bool  # or else it drops the system message
    control_tokens: frozenset[str]

    def __str__(self) -> str:
        tools = f"{self.format.name} tool calls" if self.describes_tools else "a generic prompt for tools"
        return f"{tools}, reasoning in {self.thinking.start}" if self.thinking else tools


def find_dialect(tokenizer: "PreTrainedTokenizerBase", reasoning: str = "auto", tool_calls: str = "auto") -> Dialect:
    def render(*messages: Message, **options: Any) -> str:
        try:
            return str(tokenizer.apply_chat_template(list(messages), tokenize=False, **options))
        except Exception:  # a template may refuse anything, in any way
            return ""

    source = str(tokenizer.chat_template)
    offer, round_trip = render(_ASK, tools=_TOOLS), render(*_ROUND_TRIP, tools=_TOOLS)
    thinking = THINKING.get(_ALIASES.get(reasoning, reasoning))
    if reasoning == "auto":
        thinking = next((each for each in THINKING.values() if each.start in source or each.end in source), None)

    named = [each for each in FORMATS if tool_calls in ("auto", each.name) or _ALIASES.get(tool_calls) == each.name]
    replayed = round_trip.rpartition("ASKED")[2]
    found = next((each for each in named if _reads(each, replayed)), None if tool_calls == "auto" else named[0])
    describes = "DESCRIBED" in offer and (found is not None or (_HERMES.opener in offer and '"arguments"' in offer))
    if not describes and tool_calls not in ("auto", _HERMES.name):
        raise StartupError(f"--tool-call-parser {tool_calls} needs a chat template that describes tools to the model")

    plain = render(_TELL, _ASK, _ANSWER, _ASK, add_generation_prompt=True)
    frame = plain + render(_ASK, _ANSWER, _ASK, add_generation_prompt=True) + round_trip
    added = {token.content: token.special for token in tokenizer.added_tokens_decoder.values()}
    control = {
        *tokenizer.all_special_tokens,
        *(text for text in added if added[text] or (text.strip() and text in frame)),
    }
    return Dialect(
        thinking,
        found if found and describes else _HERMES,
        describes,
        replays_calls=describes and found is not None and "CALLED" in replayed and "RETURNED" in replayed,
        takes_system="TOLD" in plain,
        takes_late_system="TOLD" in (late := render(_TELL, _ASK, _ANSWER, _REMIND, _ASK)) and "REMINDED" in late,
        needs_user_last="TOLD" not in render(_TELL, _ASK, _ANSWER),
        control_tokens=frozenset(control - set(thinking[:2] if thinking else ())),  # clients replay and prefill those
    )


def _reads(candidate: Format, text: str) -> bool:
    """Whether it finds the call that the template wrote. One with no opener must be all of the assistant's turn."""
    if not candidate.opener:
        text = text[text.find('\n\n{"name": "probe", "parameters"') :]
    parser = CallParser(Calling(candidate, [Tool("probe")]))
    arguments = [part.text for part in parser.feed(text, last=True) if part.kind == "arguments"]
    return parser.count > 0 and "CALLED" in "".join(arguments)
