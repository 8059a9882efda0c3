"""OpenAI's `tool_choice`, in the spellings of chat completions and of responses."""

from typing import Annotated, Any

from pydantic import PlainValidator

from freetoken.protocol.body import Json
from freetoken.protocol.conversation import Choosing

_FORMS = 'must be "none", "auto", "required", a function by name, or allowed_tools'


def _name(choice: Any) -> str:
    match choice:
        case {"function": {"name": str(name)}} | {"type": "function", "name": str(name)}:
            return name
    raise ValueError(_FORMS)


def _read(choice: Any) -> Choosing:
    match choice:
        case "none" | "auto" | "required":
            return Choosing(choice)
        case "any":  # Mistral's
            return Choosing("required")
        case {"type": "none" | "auto" | "required" | "any" as kind}:
            return _read(kind)
        case {"type": "allowed_tools"}:
            match choice.get("allowed_tools", choice):
                case {"mode": "auto" | "required" as mode, "tools": list(tools)}:
                    return Choosing(mode, list(map(_name, tools)))
    return Choosing("required", [_name(choice)], parallel=False)


ToolChoice = Annotated[Choosing, PlainValidator(_read, json_schema_input_type=str | Json)]


def limited(choice: Choosing | None, parallel: bool) -> Choosing:
    choice = choice or Choosing()
    return choice._replace(parallel=choice.parallel and parallel)
