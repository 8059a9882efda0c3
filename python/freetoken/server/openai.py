"""What OpenAI's two generation routes have in common: the envelope and the event stream."""

import time
import uuid
from abc import abstractmethod
from collections import defaultdict
from collections.abc import AsyncIterator
from typing import Any, ClassVar, TypeAlias

import msgspec
from fastapi.responses import Response, StreamingResponse

from freetoken.errors import RequestError
from freetoken.message import SamplingDefaults, TextMsg, TokenizeMsg, TokenLogprob, Usage
from freetoken.server.errors import error_body
from freetoken.server.fields import GenerationBody
from freetoken.server.usage import timings, total_usage

Json: TypeAlias = dict[str, Any]


class Adapter(GenerationBody):
    """A route's request, which also knows how that route spells a choice."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    opening: ClassVar[Json | None] = None  # how each choice of a stream opens, before any text

    @abstractmethod
    def to_engine(self, defaults: SamplingDefaults) -> TokenizeMsg: ...

    @abstractmethod
    def choice(self, text: str, logprobs: list[TokenLogprob]) -> Json: ...


def token_text(token: TokenLogprob) -> str:
    """OpenAI escapes a token that is not whole characters, which also keeps such tokens distinct as keys."""
    try:
        return token.raw.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token.raw)


async def respond(body: Adapter, events: AsyncIterator[TextMsg], choice_count: int, model: str) -> Response:
    envelope = {
        "id": f"{body.id_prefix}-{uuid.uuid4().hex}",
        "object": body.chunk_object if body.stream else body.whole_object,
        "created": int(time.time()),
        "model": model,
    }
    if body.stream:
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        return StreamingResponse(
            _stream(body, events, envelope, choice_count), headers=headers, media_type="text/event-stream"
        )

    parts: defaultdict[int, list[TextMsg]] = defaultdict(list)
    async for event in events:
        parts[event.uid].append(event)
    choices, usages = [], []
    for index, each in sorted(parts.items()):
        choice = body.choice("".join(part.text for part in each), [entry for part in each for entry in part.logprobs])
        choices.append(_numbered(index, choice, each[-1].finish_reason))
        usages += [part.usage for part in each if part.usage]
    reply = {"choices": choices, "usage": total_usage(usages, body.n), "timings": timings(usages, body.n)}
    return Response(msgspec.json.encode(envelope | reply), media_type="application/json")


async def _stream(body: Adapter, events: AsyncIterator[TextMsg], envelope: Json, choices: int) -> AsyncIterator[bytes]:
    include_usage = body.stream_options.include_usage
    if include_usage:
        envelope = envelope | {"usage": None}
    if body.opening:
        for index in range(choices):
            yield _event(envelope | {"choices": [_numbered(index, body.opening, None)]})
    ended: dict[int, Usage] = {}
    try:
        async for event in events:
            choice = _numbered(event.uid, body.choice(event.text, event.logprobs), event.finish_reason)
            chunk = envelope | {"choices": [choice]}
            if event.usage:
                ended[event.uid] = event.usage
            if len(ended) == choices:
                usages = [ended[index] for index in range(choices)]
                if include_usage:
                    yield _event(chunk)
                    chunk = envelope | {"choices": [], "usage": total_usage(usages, body.n)}
                yield _event(chunk | {"timings": timings(usages, body.n)})
            elif event.text or event.logprobs or event.finish_reason:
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


def _numbered(index: int, choice: Json, finish_reason: str | None) -> Json:
    return {"index": index, **choice, "finish_reason": finish_reason}
