"""Rewriting a conversation for a chat template that cannot take it as it is."""

import json
from itertools import groupby, pairwise

from freetoken.chat.tool_formats.base import Message
from freetoken.chat.tool_formats.hermes import CLOSE, OPEN

_INSTRUCTIONS = f"""\
You can call these functions:
<tools>
{{tools}}
</tools>

To call one, write this, and then wait for its result:
{OPEN}
{{{{"name": "the function's name", "arguments": {{{{"a parameter": "its value"}}}}}}}}
{CLOSE}"""


def describing(tools: list[Message], messages: list[Message]) -> list[Message]:
    """With the tools in the system prompt, to be called in Hermes' format."""
    text = _INSTRUCTIONS.format(tools="\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools))
    first, *rest = messages
    if first["role"] == "system":
        return [first | {"content": f"{first['content']}\n\n{text}"}, *rest]
    return [{"role": "system", "content": text}, *messages]


def calls_as_text(messages: list[Message]) -> list[Message]:
    """Calls become what the assistant wrote, and their results what the user did."""
    rewritten: list[Message] = []
    for is_result, group in groupby(messages, lambda message: message["role"] == "tool"):
        if is_result:
            results = (f"<tool_response>\n{message['content']}\n</tool_response>" for message in group)
            rewritten.append({"role": "user", "content": "\n".join(results)})
        else:
            rewritten += map(_with_calls_as_text, group)
    return rewritten


def _with_calls_as_text(message: Message) -> Message:
    message = message.copy()
    calls = [json.dumps(call["function"], ensure_ascii=False) for call in message.pop("tool_calls", ())]
    lines = [message["content"], *(f"{OPEN}\n{call}\n{CLOSE}" for call in calls)]
    return message | {"content": "\n".join(filter(None, lines))}


def alternating(messages: list[Message], with_system: bool) -> list[Message]:
    """One system message at most, which comes first; then the user, and nobody twice in a row."""
    system = [message for message in messages if message["role"] == "system"]
    turns = [message for message in messages if message["role"] != "system"]
    if not turns or turns[0]["role"] != "user":
        turns.insert(0, {"role": "user", "content": ""})
    ordered = [message | {"role": "system" if with_system else "user"} for message in system] + turns
    merged: list[Message] = []
    for role, group in groupby(ordered, lambda message: message["role"]):
        run = list(group)
        merged += run if role == "tool" else [_merge(run)]
    return merged


def acknowledging(messages: list[Message]) -> list[Message]:
    """For templates in which only the assistant may speak after a tool."""
    spaced = messages[:1]
    for before, message in pairwise(messages):
        interrupts = (before["role"], message["role"]) == ("tool", "user")
        spaced += [{"role": "assistant", "content": "OK."}, message] if interrupts else [message]
    return spaced


def _merge(messages: list[Message]) -> Message:
    calls = [call for message in messages for call in message.get("tool_calls", ())]
    content = "\n\n".join(message["content"] for message in messages if message["content"])
    return messages[-1] | {"content": content} | ({"tool_calls": calls} if calls else {})
