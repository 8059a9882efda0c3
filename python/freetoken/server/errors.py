"""Turning exceptions into HTTP error responses."""

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from freetoken.errors import RequestError
from freetoken.protocol.base import GenerationRequest
from freetoken.protocol.body import Json
from freetoken.protocol.registry import GENERATION_APIS

INTERNAL_ERROR = RequestError("internal error; the server's log has the details", status=500)
CLIENT_DISCONNECTED = RequestError("the client has gone", status=499)  # nginx's status for this

_HEADERS_BY_STATUS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


def add_error_handlers(app: FastAPI) -> None:
    for exception_type in (RequestError, HTTPException, ClientDisconnect):
        app.add_exception_handler(exception_type, _handle_exception)


def error_response(path: str, error: RequestError) -> JSONResponse:
    return JSONResponse(_format_error(path, error), error.status, _HEADERS_BY_STATUS.get(error.status))


def _format_error(path: str, error: RequestError) -> Json:
    """Use the error format of the API that `path` falls under, or else the default format."""
    for api in GENERATION_APIS:
        if path.removeprefix("/v1").startswith(api.path.removeprefix("/v1")):
            return api.format_error(error)
    return GenerationRequest.format_error(error)


async def _handle_exception(request: Request, error: Exception) -> JSONResponse:
    path = request.scope["path"]
    if isinstance(error, RequestError):
        return error_response(path, error)
    if isinstance(error, HTTPException):  # the router's 404 or 405
        message = f"{error.detail}: {request.method} {path}"
        response = error_response(path, RequestError(message, status=error.status_code))
        response.headers.update(error.headers or {})
        return response
    return error_response(path, CLIENT_DISCONNECTED)
