"""What each route does."""

import asyncio
import time
from collections.abc import Callable

import msgspec
from fastapi import Request, Response
from prometheus_client import CONTENT_TYPE_LATEST

from freetoken.errors import RequestError
from freetoken.message import AcceptedMsg, ConvertedMsg, ConvertMsg, TokenizeMsg
from freetoken.protocol.anthropic import MessagesFields
from freetoken.protocol.base import Adapter, Generation
from freetoken.protocol.body import B, Json, parse_body
from freetoken.protocol.tokenize import DetokenizeBody, TokenizeBody
from freetoken.runtime import limits
from freetoken.server.engine_client import Engine, Ticket
from freetoken.server.replies import json_response, respond

_SMALL_BODY = 1 << 16  # a larger one is checked on a thread, so that streams go on meanwhile


class Handlers:
    def __init__(self, engine: Engine, model: str, any_model_name: bool) -> None:
        self._engine = engine
        self._model = model
        self._any_model_name = any_model_name
        self._created = int(time.time())
        self._watchers: set[asyncio.Task[None]] = set()

    async def generate(self, adapter: type[Adapter], request: Request) -> Response:
        body, ticket = await self._submit(request, adapter, self._generation)
        accepted = await ticket.next_event()
        assert isinstance(accepted, AcceptedMsg)
        return await respond(body, Generation(self._model, ticket.choices, accepted.prompt_tokens, ticket.texts()))

    async def render(self, adapter: type[Adapter], request: Request) -> Response:
        body, converted = await self._convert(request, adapter, lambda b: ConvertMsg(0, self._generation(b).prompts))
        return json_response(body.rendered(converted.token_ids))

    async def count_tokens(self, request: Request) -> Json:
        _, converted = await self._convert(request, MessagesFields, lambda body: ConvertMsg(0, [body.chat()]))
        return {"input_tokens": len(converted.token_ids[0])}

    async def tokenize(self, request: Request) -> Response:
        _, converted = await self._convert(request, TokenizeBody, TokenizeBody.to_engine)
        ids, context = converted.token_ids[0], self._engine.ready.result().max_model_len
        return json_response({"tokens": ids, "count": len(ids), "max_model_len": context})

    async def detokenize(self, request: Request) -> Json:
        _, converted = await self._convert(request, DetokenizeBody, DetokenizeBody.to_engine)
        return {"prompt": converted.texts[0], "content": converted.texts[0]}

    async def metrics(self) -> Response:
        return Response(self._engine.metrics.render(), media_type=CONTENT_TYPE_LATEST)

    async def health(self) -> Json:
        self._engine.check_health()
        return {"status": "ok"}

    async def models(self) -> Json:
        return {"object": "list", "data": [self._card()]}

    async def model(self, model: str) -> Json:
        self._check_model(model)
        return self._card()

    def _card(self) -> Json:
        ready = self._engine.ready
        context = ready.result().max_model_len if ready.done() else None
        names = {"id": self._model, "object": "model", "created": self._created, "owned_by": "freetoken"}
        return names | {"max_model_len": context, "context_length": context}

    def _generation(self, body: Adapter) -> TokenizeMsg:
        return body.to_engine(self._engine.ready.result().defaults)

    async def _convert(
        self, request: Request, kind: type[B], to_engine: Callable[[B], ConvertMsg]
    ) -> tuple[B, ConvertedMsg]:
        body, ticket = await self._submit(request, kind, to_engine)
        converted = await ticket.next_event()
        assert isinstance(converted, ConvertedMsg)
        return body, converted

    async def _submit(
        self, request: Request, kind: type[B], to_engine: Callable[[B], TokenizeMsg | ConvertMsg]
    ) -> tuple[B, Ticket]:
        held = 0

        def check(raw: bytes) -> tuple[B, TokenizeMsg | ConvertMsg]:
            body = parse_body(raw, kind)
            self._check_model(getattr(body, "model", None))
            return body, to_engine(body)

        def hold(size: int) -> None:
            nonlocal held
            self._engine.hold(size - held)
            if (held := size) >= _SMALL_BODY:
                self._engine.check_memory()

        self._engine.check_room()
        try:
            raw = await read_body(request, hold)
            body, msg = check(raw) if len(raw) < _SMALL_BODY else await asyncio.to_thread(check, raw)
        finally:
            hold(0)
        request.state.ticket = ticket = self._engine.submit(msgspec.structs.replace(msg, request_id=request.state.id))
        watcher = asyncio.create_task(self._abandon_when_gone(request, ticket))
        self._watchers.add(watcher)
        watcher.add_done_callback(self._watchers.discard)
        return body, ticket

    async def _abandon_when_gone(self, request: Request, ticket: Ticket) -> None:
        """The end of the response counts as a disconnect too."""
        while (await request.receive())["type"] != "http.disconnect":
            pass
        self._engine.abandon(ticket)

    def _check_model(self, name: str | None) -> None:
        if not self._any_model_name and name not in (None, self._model):
            raise RequestError(
                f"model: {name!r} is not served here; {self._model!r} is", "model", "model_not_found", 404
            )


async def read_body(request: Request, hold: Callable[[int], None]) -> bytes:
    """Its size is checked first by what it claims, and then as it comes. `hold` is told the size so far."""
    pieces, size, claimed = [], 0, int(request.headers.get("content-length", 0))
    if claimed <= limits.BODY_BYTES:
        async for piece in request.stream():
            pieces.append(piece)
            if (size := size + len(piece)) > limits.BODY_BYTES:
                break
            hold(size)
    if max(size, claimed) > limits.BODY_BYTES:
        raise RequestError(
            f"the body is larger than {limits.BODY_BYTES >> 20} MiB", code="request_too_large", status=413
        )
    return b"".join(pieces)
