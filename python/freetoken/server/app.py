"""The routes."""

import time

from fastapi import FastAPI, Request, Response

from freetoken.errors import RequestError
from freetoken.server.body import parse_body
from freetoken.server.chat import ChatBody
from freetoken.server.completions import CompletionBody
from freetoken.server.engine import Engine
from freetoken.server.errors import add_error_handlers
from freetoken.server.openai import Adapter, Json, respond


def create_app(engine: Engine, model: str, any_model_name: bool) -> FastAPI:
    app = FastAPI(title="freetoken", openapi_url=None)
    add_error_handlers(app)
    created = int(time.time())

    async def generate(request: Request, adapter: type[Adapter]) -> Response:
        async def client_gone() -> None:
            while (await request.receive())["type"] != "http.disconnect":
                pass

        body = parse_body(await request.body(), adapter)
        if not any_model_name and body.model not in (None, model):
            raise RequestError(
                f"model: {body.model!r} is not served here; {model!r} is", "model", "model_not_found", 404
            )
        engine.check_health()
        msg = body.to_engine(engine.ready.result().defaults)
        return await respond(body, await engine.generate(msg, client_gone), msg.choices, model)

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Json:
        engine.check_health()
        return {"status": "ok"}

    @app.get("/v1/models")
    async def models() -> Json:
        return {
            "object": "list",
            "data": [{"id": model, "object": "model", "created": created, "owned_by": "freetoken"}],
        }

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return await generate(request, ChatBody)

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return await generate(request, CompletionBody)

    return app
