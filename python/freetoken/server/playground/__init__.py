"""GET /: a page on which to watch the speculation. Its files lie beside this one, and hold no secrets."""

from collections.abc import Awaitable, Callable
from importlib.resources import files

from fastapi import FastAPI, Response

FILES = {
    "/": ("index.html", "text/html"),
    "/playground/style.css": ("style.css", "text/css"),
    "/playground/page.js": ("page.js", "text/javascript"),
    "/playground/reply.js": ("reply.js", "text/javascript"),
    "/playground/api.js": ("api.js", "text/javascript"),
}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def add_playground(app: FastAPI) -> None:
    for path, (name, media_type) in FILES.items():
        app.add_api_route(path, _serving(name, media_type), methods=["GET", "HEAD"], include_in_schema=False)


def _serving(name: str, media_type: str) -> Callable[[], Awaitable[Response]]:
    content = files(__name__).joinpath(name).read_bytes()

    async def serve() -> Response:
        return Response(content, headers=_HEADERS, media_type=media_type)

    return serve
