"""The outermost middleware: it gives each request an id, logs it, counts it, and catches unexpected exceptions."""

import logging
import re
import time
import uuid

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from freetoken.runtime.logs import log_exception
from freetoken.server.engine_client import OpenRequest
from freetoken.server.errors import INTERNAL_ERROR, error_response
from freetoken.server.metrics import Metrics

log = logging.getLogger(__name__)

_VALID_REQUEST_ID = re.compile(r"[A-Za-z0-9_.:-]{1,128}")


class RequestLogMiddleware:
    """The only client input that reaches the log is a well-formed X-Request-Id. Even the path is left out."""

    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app = app
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)

        start_time = time.monotonic()
        request_id = Headers(scope=scope).get("x-request-id", "")
        if not _VALID_REQUEST_ID.fullmatch(request_id):
            request_id = uuid.uuid4().hex
        state = scope.setdefault("state", {})  # the handlers see this as `request.state`
        state["request_id"] = request_id
        status = 0  # until the response starts

        async def send_with_request_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                headers = MutableHeaders(scope=message)
                headers["x-request-id"] = request_id  # OpenAI's clients read this one
                headers["request-id"] = request_id  # Anthropic's clients read this one
            await send(message)

        try:
            await self._app(scope, receive, send_with_request_id)
        except Exception as error:
            log_exception(log, f"Request {request_id} failed", error)
            if not status:
                response = error_response(scope["path"], INTERNAL_ERROR)
                await response(scope, receive, send_with_request_id)

        self._metrics.record_http_response(status)
        if scope["method"] == "POST" or status in (401, 403):
            route = getattr(scope.get("route"), "path", "-")  # no route is set if none matched
            elapsed_s = time.monotonic() - start_time
            outcome = _describe_outcome(state.get("engine_state"))
            log.info("Request %s: %s %d in %.2f s%s", request_id, route, status, elapsed_s, outcome)


def _describe_outcome(state: OpenRequest | None) -> str:
    """The end of a request's log line. It leaves out the error message, which may quote the request."""
    if state is None:
        return ""
    if state.client_disconnected:
        return ", cut off"
    if state.error:
        return f", failed with {state.error.status}"
    if not state.finished_choices:
        return ""
    num_tokens = sum(usage.completion_tokens for usage in state.finished_choices.values())
    return f", {num_tokens} tokens"
