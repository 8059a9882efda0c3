"""Errors in the shape that clients understand."""

from typing import Any

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from freetoken.errors import RequestError

INTERNAL = RequestError("internal error; the server's log has the details", status=500)
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_ANTHROPIC_KINDS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


def error_body(error: RequestError) -> dict[str, Any]:
    kind = (
        "rate_limit_error" if error.status == 429 else "invalid_request_error" if error.status < 500 else "server_error"
    )
    return {"error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}}


def anthropic_error_body(error: RequestError) -> dict[str, Any]:
    kind = _ANTHROPIC_KINDS.get(error.status, "invalid_request_error" if error.status < 500 else "api_error")
    return {"type": "error", "error": error_body(error)["error"] | {"type": kind}}


def add_error_handlers(app: FastAPI) -> None:
    for kind in (RequestError, HTTPException, ClientDisconnect):
        app.add_exception_handler(kind, _respond)


def error_response(request: Request, error: RequestError) -> JSONResponse:
    spell = anthropic_error_body if request.scope["path"].removeprefix("/v1").startswith("/messages") else error_body
    return JSONResponse(spell(error), error.status, _HEADERS.get(error.status))


async def _respond(request: Request, error: Exception) -> JSONResponse:
    if not isinstance(error, HTTPException):
        gone = RequestError("the client has gone", status=499)
        return error_response(request, error if isinstance(error, RequestError) else gone)
    message = f"{error.detail}: {request.method} {request.scope['path']}"
    response = error_response(request, RequestError(message, status=error.status_code))
    response.headers.update(error.headers or {})
    return response
