"""What OpenAI's two generation routes have in common: the envelope, usage, timings and the event stream."""

import time
import uuid
from abc import abstractmethod
from collections.abc import AsyncIterator
from typing import Any, ClassVar, TypeAlias

import msgspec
from fastapi.responses import Response, StreamingResponse

from freetoken.errors import RequestError
from freetoken.message import Chat, SamplingParams, TextMsg, TokenLogprob, Usage
from freetoken.server.errors import error_body
from freetoken.server.fields import GenerationBody

Json: TypeAlias = dict[str, Any]


class Adapter(GenerationBody):
    """A route's request, which also knows how that route spells a choice."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    opening: ClassVar[Json | None] = None  # a stream's first choice, sent before any text

    @abstractmethod
    def to_engine(self) -> tuple[str | list[int] | Chat, SamplingParams]: ...

    @abstractmethod
    def choice(self, text: str, logprobs: list[TokenLogprob]) -> Json: ...


def token_text(token: TokenLogprob) -> str:
    """OpenAI escapes a token that is not whole characters, which also keeps such tokens distinct as keys."""
    try:
        return token.raw.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token.raw)


async def respond(body: Adapter, events: AsyncIterator[TextMsg], model: str) -> Response:
    envelope = {
        "id": f"{body.id_prefix}-{uuid.uuid4().hex}",
        "object": body.chunk_object if body.stream else body.whole_object,
        "created": int(time.time()),
        "model": model,
    }
    if body.stream:
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        return StreamingResponse(_stream(body, events, envelope), headers=headers, media_type="text/event-stream")

    parts = [event async for event in events]
    last = parts[-1]
    assert last.usage
    choice = body.choice("".join(part.text for part in parts), [entry for part in parts for entry in part.logprobs])
    reply = {"choices": [_numbered(choice, last.finish_reason)], "usage": _usage(last.usage)}
    return Response(msgspec.json.encode(envelope | reply | _timings(last.usage)), media_type="application/json")


async def _stream(body: Adapter, events: AsyncIterator[TextMsg], envelope: Json) -> AsyncIterator[bytes]:
    include_usage = body.stream_options.include_usage
    if include_usage:
        envelope = envelope | {"usage": None}
    if body.opening:
        yield _event(envelope | {"choices": [_numbered(body.opening, None)]})
    try:
        async for event in events:
            chunk = envelope | {"choices": [_numbered(body.choice(event.text, event.logprobs), event.finish_reason)]}
            if event.usage:
                if include_usage:
                    yield _event(chunk)
                    chunk = envelope | {"choices": [], "usage": _usage(event.usage)}
                yield _event(chunk | _timings(event.usage))
            elif event.text or event.logprobs:
                yield _event(chunk)
    except RequestError as error:
        yield _event(error_body(error))
    else:
        yield b"data: [DONE]\n\n"


def _event(data: Json) -> bytes:
    # Clients that split lines by Unicode's rules would break an event at these, which JSON leaves bare.
    text = msgspec.json.encode(data)
    for char in "\x85\u2028\u2029":
        text = text.replace(char.encode(), b"\\u%04x" % ord(char))
    return b"data: %b\n\n" % text


def _numbered(choice: Json, finish_reason: str | None) -> Json:
    return {"index": 0, **choice, "finish_reason": finish_reason}


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }


def _timings(usage: Usage) -> Json:
    """In llama.cpp's spelling, which chat UIs already show."""
    prefilled, decode_s = usage.prompt_tokens - usage.cached_tokens, usage.last_token_s - usage.first_token_s
    return {
        "timings": {
            "cache_n": usage.cached_tokens,
            "prompt_n": prefilled,
            "prompt_ms": usage.first_token_s * 1000,
            "prompt_per_second": prefilled / usage.first_token_s if usage.first_token_s else 0.0,
            "predicted_n": usage.completion_tokens,
            "predicted_ms": decode_s * 1000,
            "predicted_per_second": (usage.completion_tokens - 1) / decode_s if decode_s else 0.0,
            "draft_n": usage.drafted,
            "draft_n_accepted": usage.accepted,
        }
    }
