"""Sending a generation to the client, as one JSON body or as server-sent events."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator
from functools import partial

import msgspec
from fastapi.responses import Response, StreamingResponse

from freetoken.errors import RequestError
from freetoken.message import TextMsg
from freetoken.protocol.base import Adapter, Generation
from freetoken.protocol.body import Json
from freetoken.server.errors import INTERNAL

_KEEP_ALIVE_S = 2.0


async def respond(body: Adapter, generation: Generation) -> Response:
    if body.stream:
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        return StreamingResponse(_stream(body, generation), headers=headers, media_type="text/event-stream")
    pieces: defaultdict[int, list[TextMsg]] = defaultdict(list)
    async for event in generation.events:
        pieces[event.uid].append(event)
    choices = [TextMsg.joined(each) for _, each in sorted(pieces.items())]
    spell = partial(body.whole, generation, choices)
    is_large = sum(len(choice.logprobs) for choice in choices) > 1000
    return json_response(await asyncio.to_thread(spell) if is_large else spell())


def json_response(reply: object) -> Response:
    """FastAPI's own encoder can take seconds."""
    return Response(msgspec.json.encode(reply), media_type="application/json")


async def _stream(body: Adapter, generation: Generation) -> AsyncIterator[bytes]:
    events = body.events(generation)
    upcoming = asyncio.ensure_future(anext(events, None))
    try:
        while True:
            while not (await asyncio.wait([upcoming], timeout=_KEEP_ALIVE_S))[0]:
                yield b": keep-alive\n\n"  # proxies and clients give up on a silent stream
            if (event := upcoming.result()) is None:
                return
            yield _encode(*event)
            upcoming = asyncio.ensure_future(anext(events, None))
    except RequestError as error:
        yield _encode(*body.failure(error))
    except Exception:
        yield _encode(*body.failure(INTERNAL))
        raise
    finally:
        if not upcoming.cancel() and not upcoming.cancelled():
            upcoming.exception()  # seen, or else asyncio logs it


def _encode(name: str | None, data: Json | str) -> bytes:
    text = data.encode() if isinstance(data, str) else msgspec.json.encode(data)
    # Clients that split lines by Unicode's rules would break an event at these, which JSON leaves bare.
    for char in "\x85\u2028\u2029":
        text = text.replace(char.encode(), b"\\u%04x" % ord(char))
    return (b"event: %b\n" % name.encode() if name else b"") + b"data: %b\n\n" % text
