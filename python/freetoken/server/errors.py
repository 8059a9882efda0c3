"""Errors in the shape that clients understand."""

from typing import Any

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from freetoken.errors import RequestError

_ANTHROPIC_KINDS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


def error_body(error: RequestError) -> dict[str, Any]:
    kind = "invalid_request_error" if error.status < 500 else "server_error"
    return {"error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}}


def anthropic_error_body(error: RequestError) -> dict[str, Any]:
    kind = _ANTHROPIC_KINDS.get(error.status, "invalid_request_error" if error.status < 500 else "api_error")
    return {"type": "error", "error": error_body(error)["error"] | {"type": kind}}


def add_error_handlers(app: FastAPI) -> None:
    for kind in (RequestError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _respond)


async def _respond(request: Request, error: Exception) -> JSONResponse:
    headers = None
    if isinstance(error, HTTPException):
        headers = error.headers
        error = RequestError(f"{error.detail}: {request.method} {request.url.path}", status=error.status_code)
    elif isinstance(error, ClientDisconnect):
        error = RequestError("the client has gone", status=499)
    elif not isinstance(error, RequestError):
        error = RequestError("internal error; the server's log has the details", status=500)
    spell = anthropic_error_body if request.url.path.removeprefix("/v1").startswith("/messages") else error_body
    return JSONResponse(spell(error), error.status, headers)
