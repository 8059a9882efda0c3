"""What `LLM` returns."""

from dataclasses import dataclass, field
from typing import Any

from freetoken.message import TextMsg
from freetoken.protocol.openai import OpenAICompletionBase
from freetoken.protocol.usage import timings, total_usage


@dataclass(frozen=True)
class Completion:
    """One choice of one prompt. Its dictionaries have the same keys as in the HTTP API."""

    text: str
    token_ids: list[int]
    finish_reason: str  # "stop", "length" or "tool_calls"; or "error", with `error`
    usage: dict[str, Any] = field(repr=False)
    timings: dict[str, float] = field(repr=False)
    logprobs: dict[str, Any] | None = field(repr=False)
    message: dict[str, Any] | None = field(repr=False)  # from `chat` only; has reasoning_content and tool_calls
    error: str | None = None


def build_completion(body: OpenAICompletionBase, reply: TextMsg, token_ids: list[int], error: str | None) -> Completion:
    assert reply.usage
    choice = body.format_choice(reply)
    return Completion(
        text=reply.text,
        token_ids=token_ids[: reply.usage.completion_tokens],  # the last step may have run past a stop string
        finish_reason="error" if error else str(reply.finish_reason),
        usage=total_usage([reply.usage], 1),
        timings=timings([reply.usage], 1),
        logprobs=choice["logprobs"],
        message=choice.get("message"),
        error=error,
    )
