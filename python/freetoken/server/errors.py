"""Errors in the shape that clients understand."""

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from freetoken.errors import RequestError
from freetoken.protocol.errors import anthropic_error_body, error_body

INTERNAL = RequestError("internal error; the server's log has the details", status=500)
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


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
