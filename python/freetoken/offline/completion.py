"""What `LLM` returns."""

from dataclasses import dataclass, field
from typing import Any

from freetoken.message import TextMsg
from freetoken.protocol.openai import ChoicesAdapter
from freetoken.protocol.usage import timings, total_usage


@dataclass(frozen=True)
class Completion:
    """One choice of one prompt. Its dictionaries are spelled as in the HTTP API."""

    text: str
    token_ids: list[int]
    finish_reason: str  # "stop", "length" or "tool_calls"; or "error", with `error`
    usage: dict[str, Any] = field(repr=False)
    timings: dict[str, float] = field(repr=False)
    logprobs: dict[str, Any] | None = field(repr=False)
    message: dict[str, Any] | None = field(repr=False)  # of a chat, with its reasoning_content and tool_calls
    error: str | None = None


def completion_of(body: ChoicesAdapter, reply: TextMsg, token_ids: list[int], error: str | None) -> Completion:
    assert reply.usage
    choice = body.choice(reply)
    return Completion(
        reply.text,
        token_ids[: reply.usage.completion_tokens],  # a step may have gone on past a stop string
        "error" if error else str(reply.finish_reason),
        total_usage([reply.usage], 1),
        timings([reply.usage], 1),
        choice["logprobs"],
        choice.get("message"),
        error,
    )
