"""The routes. Each under /v1 is also served without it."""

from functools import partial
from typing import Any

from fastapi import FastAPI
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import PlainTextResponse

from freetoken import __version__
from freetoken.protocol.anthropic import MessagesBody, MessagesFields
from freetoken.protocol.base import Adapter
from freetoken.protocol.body import Body, Json
from freetoken.protocol.chat import ChatBody
from freetoken.protocol.completions import CompletionBody
from freetoken.protocol.responses import ResponsesBody
from freetoken.protocol.tokenize import DetokenizeBody, TokenizeBody
from freetoken.server.access import Access
from freetoken.server.engine_client import Engine
from freetoken.server.errors import add_error_handlers
from freetoken.server.handlers import Handlers
from freetoken.server.lingering import Lingering
from freetoken.server.openapi import ARRAY, OBJECT, STREAM, Document
from freetoken.server.playground import add_playground
from freetoken.server.request_log import Tracing
from freetoken.settings import ServerSettings

_HELLO = {"messages": [{"role": "user", "content": "Name three rivers."}]}
_APIS: list[tuple[str, type[Adapter], str, Json]] = [
    ("/v1/chat/completions", ChatBody, "OpenAI's chat completions", _HELLO | {"max_tokens": 64}),
    ("/v1/completions", CompletionBody, "OpenAI's text completions", {"prompt": "Three rivers:"}),
    ("/v1/responses", ResponsesBody, "OpenAI's responses, stateless", {"input": "Hello!", "max_output_tokens": 64}),
    ("/v1/messages", MessagesBody, "Anthropic's messages", _HELLO | {"max_tokens": 64}),
]


def create_app(engine: Engine, model: str, settings: ServerSettings, loopback: bool) -> FastAPI:
    about = "A null is the same as a field left out, and unknown fields are ignored. Routes also work without /v1."
    app = FastAPI(title="freetoken", version=__version__, description=about, redoc_url=None)
    add_error_handlers(app)
    app.add_middleware(Access, settings, loopback)
    if settings.allowed_origins:
        everything = {"allow_methods": ["*"], "allow_headers": ["*"], "expose_headers": ["*"]}
        app.add_middleware(CORSMiddleware, allow_origins=settings.allowed_origins, **everything)  # type: ignore[arg-type]
    app.add_middleware(Lingering)
    app.add_middleware(Tracing, engine.metrics)  # the last is the outermost
    handlers, document = Handlers(engine, model, not settings.served_model_name), Document(app)

    def route(
        path: str,
        handler: Any,
        summary: str,
        body: type[Body] | None = None,
        example: Json | None = None,
        reply: Json = OBJECT,
    ) -> None:
        add = partial(app.add_api_route, endpoint=handler, methods=["POST" if body else "GET"], response_model=None)
        extra = document.operation(body, example, reply)
        add(path, summary=summary, description=" ", operation_id=path, openapi_extra=extra)
        add(path.removeprefix("/v1") if path.startswith("/v1") else f"/v1{path}", include_in_schema=False)

    for path, adapter, summary, example in _APIS:
        route(path, partial(handlers.generate, adapter), summary, adapter, example, OBJECT | STREAM)
        ids = ARRAY if adapter is CompletionBody else OBJECT
        route(f"{path}/render", partial(handlers.render, adapter), "The prompt's token ids", adapter, example, ids)
    route("/v1/messages/count_tokens", handlers.count_tokens, "The length of a prompt", MessagesFields, _HELLO)
    route("/tokenize", handlers.tokenize, "Text or a conversation to token ids", TokenizeBody, {"prompt": "Hello!"})
    route("/detokenize", handlers.detokenize, "Token ids to text", DetokenizeBody, {"tokens": [100, 200]})
    route("/v1/models", handlers.models, "The one model served")
    route("/v1/models/{model:path}", handlers.model, "The same, by name")
    route("/health", handlers.health, "Whether the server is serving")
    app.add_api_route("/health", handlers.health, methods=["HEAD"], response_model=None, include_in_schema=False)
    app.add_api_route("/metrics", handlers.metrics, summary="For Prometheus", response_class=PlainTextResponse)
    add_playground(app)
    return app
