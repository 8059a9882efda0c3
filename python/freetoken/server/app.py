"""The routes. Each under /v1 is also served without it."""

import time
from functools import partial
from typing import Any

from fastapi import FastAPI, Request, Response

from freetoken import __version__
from freetoken.errors import RequestError
from freetoken.message import ConvertMsg
from freetoken.server.adapter import Adapter, Generation, respond
from freetoken.server.anthropic import MessagesBody, MessagesFields
from freetoken.server.body import B, Body, Json, parse_body
from freetoken.server.chat import ChatBody
from freetoken.server.completions import CompletionBody
from freetoken.server.engine import Engine
from freetoken.server.errors import add_error_handlers
from freetoken.server.openapi import Document
from freetoken.server.responses import ResponsesBody
from freetoken.server.tokens import DetokenizeBody, TokenizeBody

_HELLO = {"messages": [{"role": "user", "content": "Name three rivers."}]}
_APIS: list[tuple[str, type[Adapter], str, Json]] = [
    ("/v1/chat/completions", ChatBody, "OpenAI's chat completions", _HELLO | {"max_tokens": 64}),
    ("/v1/completions", CompletionBody, "OpenAI's text completions", {"prompt": "Three rivers:"}),
    ("/v1/responses", ResponsesBody, "OpenAI's responses, stateless", {"input": "Hello!", "max_output_tokens": 64}),
    ("/v1/messages", MessagesBody, "Anthropic's messages", _HELLO | {"max_tokens": 64}),
]


class _Handlers:
    def __init__(self, engine: Engine, model: str, any_model_name: bool) -> None:
        self._engine = engine
        self._model = model
        self._any_model_name = any_model_name
        self._created = int(time.time())

    async def generate(self, adapter: type[Adapter], request: Request) -> Response:
        body = await self._read(request, adapter)
        msg = body.to_engine(self._engine.ready.result().defaults)
        accepted, events = await self._engine.generate(msg, partial(_client_gone, request))
        return await respond(body, Generation(self._model, msg.choices, accepted.prompt_tokens, events))

    async def count_tokens(self, request: Request) -> Json:
        body = await self._read(request, MessagesFields)
        return {"input_tokens": len((await self._engine.convert(ConvertMsg(0, body.chat()))).token_ids)}

    async def tokenize(self, request: Request) -> Json:
        ids = (await self._engine.convert((await self._read(request, TokenizeBody)).to_engine())).token_ids
        return {"tokens": ids, "count": len(ids), "max_model_len": self._engine.ready.result().max_model_len}

    async def detokenize(self, request: Request) -> Json:
        text = (await self._engine.convert(ConvertMsg(0, (await self._read(request, DetokenizeBody)).tokens))).text
        return {"prompt": text, "content": text}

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

    async def _read(self, request: Request, kind: type[B]) -> B:
        body = parse_body(await request.body(), kind)
        self._check_model(getattr(body, "model", None))
        self._engine.check_health()
        return body

    def _check_model(self, name: str | None) -> None:
        if not self._any_model_name and name not in (None, self._model):
            raise RequestError(
                f"model: {name!r} is not served here; {self._model!r} is", "model", "model_not_found", 404
            )


async def _client_gone(request: Request) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass


def create_app(engine: Engine, model: str, any_model_name: bool) -> FastAPI:
    about = "A null is the same as a field left out, and unknown fields are ignored. Routes also work without /v1."
    app = FastAPI(title="freetoken", version=__version__, description=about, redoc_url=None)
    add_error_handlers(app)
    handlers, document = _Handlers(engine, model, any_model_name), Document(app)

    def route(
        path: str, handler: Any, summary: str, body: type[Body] | None = None, example: Json | None = None
    ) -> None:
        add = partial(app.add_api_route, endpoint=handler, methods=["POST" if body else "GET"], response_model=None)
        add(path, summary=summary, description=" ", operation_id=path, openapi_extra=document.operation(body, example))
        add(path.removeprefix("/v1") if path.startswith("/v1") else f"/v1{path}", include_in_schema=False)

    for path, adapter, summary, example in _APIS:
        route(path, partial(handlers.generate, adapter), summary, adapter, example)
    route("/v1/messages/count_tokens", handlers.count_tokens, "The length of a prompt", MessagesFields, _HELLO)
    route("/tokenize", handlers.tokenize, "Text or a conversation to token ids", TokenizeBody, {"prompt": "Hello!"})
    route("/detokenize", handlers.detokenize, "Token ids to text", DetokenizeBody, {"tokens": [100, 200]})
    route("/v1/models", handlers.models, "The one model served")
    route("/v1/models/{model:path}", handlers.model, "The same, by name")
    route("/health", handlers.health, "Whether the server is serving")
    app.add_api_route("/health", handlers.health, methods=["HEAD"], response_model=None, include_in_schema=False)
    return app
