"""What the three chat APIs have in common: turns, tools, and the choice among them."""

import json
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import AfterValidator, AliasChoices, Field

from freetoken.errors import RequestError
from freetoken.message import Chat, Tool
from freetoken.protocol.body import Body, Json
from freetoken.protocol.structured import check_schema_size


def _check_name(name: str) -> str:
    if not 0 < len(name) <= 256 or not name.isprintable() or set(name) & set(' "\\<>[]'):
        raise ValueError("must be 1 to 256 characters, with no space, quote, backslash or bracket")
    return name


class Function(Body):
    name: Annotated[str, AfterValidator(_check_name)]
    description: str = ""
    parameters: dict[str, Any] = Field({}, validation_alias=AliasChoices("parameters", "input_schema"))
    strict: bool = False

    def as_tool(self) -> Tool:
        schema = {"parameters": json.dumps(self.parameters)} if self.parameters else {}
        return Tool(self.name, self.description, strict=self.strict, **schema)


class Choosing(NamedTuple):
    """A `tool_choice`."""

    mode: Literal["none", "auto", "required"] = "auto"
    among: list[str] | None = None  # None: all
    parallel: bool = True


def turn(role: str, content: str = "", **extras: Any) -> Json:
    """A message as chat templates know it."""
    role = {"developer": "system", "function": "tool"}.get(role, role)
    return {"role": role, "content": content} | {name: value for name, value in extras.items() if value}


def call(call_id: str, name: str, arguments: str | Json) -> Json:
    text = arguments if isinstance(arguments, str) else json.dumps(arguments)
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": text}}


def with_whole_turns(turns: Iterable[Json]) -> list[Json]:
    """For APIs that list an assistant's thinking, text and calls one by one."""
    whole: list[Json] = []
    for role, group in groupby(turns, lambda each: each["role"]):
        run = list(group)
        texts = {
            key: "\n".join(filter(None, (each.get(key) for each in run))) for key in ("content", "reasoning_content")
        }
        calls = [one for each in run for one in each.get("tool_calls", ())]
        whole += [turn(role, **texts, tool_calls=calls)] if role == "assistant" else run
    return whole


class ConversationFields(Body):
    chat_template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None

    def conversation(
        self,
        field: str,
        turns: list[Json],
        functions: Sequence[Function],
        choosing: Choosing,
        effort: object,
        thinks: bool | None = None,
    ) -> Chat:
        tools = [function.as_tool() for function in functions]
        check_schema_size("tools", sum(len(tool.name + tool.description + tool.parameters) for tool in tools))
        _check_choice([tool.name for tool in tools], choosing)
        effort, ending = effort if isinstance(effort, str) else None, self._ending(turns[-1])  # a hint cannot be wrong
        if ending == "prefill" and not turns[-1]["content"] and len(turns) > 1:
            turns, ending = turns[:-1], "new turn"
        return Chat(
            _with_named_results(turns),
            field,
            ending,
            [] if choosing.mode == "none" else tools,
            choosing.among,
            choosing.mode == "required",
            choosing.parallel,
            json.dumps(self.chat_template_kwargs),
            effort,
            effort != "none" if effort and thinks is None else thinks,
        )

    def _ending(self, last: Json) -> Literal["new turn", "prefill", "closed"]:
        prefillable = last["role"] == "assistant" and "tool_calls" not in last
        if self.continue_final_message and (self.add_generation_prompt or not prefillable):
            message = "continue_final_message: needs a last message of the assistant's, and no add_generation_prompt"
            raise RequestError(message, "continue_final_message")
        if prefillable and not self.add_generation_prompt and self.continue_final_message is not False:
            return "prefill"
        return "closed" if self.add_generation_prompt is False else "new turn"


def _check_choice(names: list[str], choosing: Choosing) -> None:
    if len(set(names)) < len(names):
        raise RequestError("tools: two have the same name", "tools")
    if unknown := set(choosing.among or ()).difference(names):
        raise RequestError(f"tool_choice: {min(unknown)!r} is not among the tools", "tool_choice")
    if choosing.mode == "required" and not (names if choosing.among is None else choosing.among):
        raise RequestError("tool_choice: a call is required, but there are no tools", "tool_choice")


def _with_named_results(turns: list[Json]) -> list[Json]:
    """Some templates want a result to have its function's name, and others its call's id."""
    names = {each["id"]: each["function"]["name"] for message in turns for each in message.get("tool_calls", ())}
    return [
        {"tool_call_id": "", "name": names.get(each.get("tool_call_id"), "")} | each if each["role"] == "tool" else each
        for each in turns
    ]
