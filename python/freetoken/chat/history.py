"""Rewriting a conversation for a chat template that cannot take it as it is. No function changes its arguments."""

import json
from itertools import groupby, pairwise
from typing import Any

from freetoken.chat.tool_formats.base import ChatMessage
from freetoken.chat.tool_formats.hermes import END_TAG, START_TAG

_TOOL_PROMPT = """\
You can call these functions:
<tools>
{tools}
</tools>

To call one, write this, and then wait for its result:
{start_tag}
{{"name": "the function's name", "arguments": {{"a parameter": "its value"}}}}
{end_tag}"""


def add_tool_prompt(messages: list[ChatMessage], tools: list[dict[str, Any]]) -> list[ChatMessage]:
    """Describe the tools in the system prompt, and ask for calls in Hermes' format."""
    descriptions = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    tool_prompt = _TOOL_PROMPT.format(tools=descriptions, start_tag=START_TAG, end_tag=END_TAG)
    first, *rest = messages
    if first["role"] == "system":
        return [first | {"content": f"{first['content']}\n\n{tool_prompt}"}, *rest]
    return [{"role": "system", "content": tool_prompt}, *messages]


def tool_history_as_text(messages: list[ChatMessage]) -> list[ChatMessage]:
    """Write earlier calls into the assistant's content, and each run of results as one user message."""
    rewritten: list[ChatMessage] = []
    for is_result, group in groupby(messages, key=lambda message: message["role"] == "tool"):
        if is_result:
            results = [f"<tool_response>\n{message['content']}\n</tool_response>" for message in group]
            rewritten.append({"role": "user", "content": "\n".join(results)})
        else:
            rewritten.extend(_calls_as_text(message) for message in group)
    return rewritten


def _calls_as_text(message: ChatMessage) -> ChatMessage:
    rewritten = message.copy()
    lines = [message["content"]] if message["content"] else []
    for call in rewritten.pop("tool_calls", ()):
        lines += [START_TAG, json.dumps(call["function"], ensure_ascii=False), END_TAG]
    rewritten["content"] = "\n".join(lines)
    return rewritten


def alternate_roles(messages: list[ChatMessage], supports_system: bool) -> list[ChatMessage]:
    """Give a conversation the order that strict templates require.

    System messages move to the front, or into the first user message. The user speaks first, and consecutive messages
    of one role are merged, apart from tool results.
    """
    system_role = "system" if supports_system else "user"
    system_messages = [message | {"role": system_role} for message in messages if message["role"] == "system"]
    turns = [message for message in messages if message["role"] != "system"]
    if not turns or turns[0]["role"] != "user":
        turns.insert(0, {"role": "user", "content": ""})

    merged: list[ChatMessage] = []
    for role, group in groupby(system_messages + turns, key=lambda message: message["role"]):
        if role == "tool":
            merged.extend(group)
        else:
            merged.append(_merge(list(group)))
    return merged


def _merge(messages: list[ChatMessage]) -> ChatMessage:
    merged = messages[-1].copy()
    merged["content"] = "\n\n".join(message["content"] for message in messages if message["content"])
    calls = [call for message in messages for call in message.get("tool_calls", ())]
    if calls:
        merged["tool_calls"] = calls
    return merged


def acknowledge_tool_results(messages: list[ChatMessage]) -> list[ChatMessage]:
    """Put an assistant message between a tool result and a user message, which some templates require."""
    rewritten = messages[:1]
    for previous, message in pairwise(messages):
        if previous["role"] == "tool" and message["role"] == "user":
            rewritten.append({"role": "assistant", "content": "OK."})
        rewritten.append(message)
    return rewritten
