"""Every request's id, in its reply's headers and in its line of the log."""

import logging
import re
import time
import uuid

from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from freetoken.runtime.logs import log_failure
from freetoken.server.errors import INTERNAL, error_response
from freetoken.server.metrics import Metrics

log = logging.getLogger(__name__)

_FIT_FOR_A_LOG = re.compile(r"[A-Za-z0-9_.:-]{1,128}")


class Tracing:
    """Nothing that a client wrote reaches the log, not even the path, unless it is a well-formed X-Request-Id."""

    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app = app
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        given, start, status = Headers(scope=scope).get("x-request-id", ""), time.monotonic(), 0
        state = scope.setdefault("state", {})
        state["id"] = request_id = given if _FIT_FOR_A_LOG.fullmatch(given) else uuid.uuid4().hex

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                MutableHeaders(scope=message).update({"x-request-id": request_id, "request-id": request_id})
            await send(message)

        try:
            await self._app(scope, receive, send_with_id)
        except Exception as error:
            log_failure(log, f"Request {request_id} failed", error)
            if not status:
                await error_response(Request(scope), INTERNAL)(scope, receive, send_with_id)
        self._metrics.count_response(status)
        if scope["method"] == "POST" or status in (401, 403):
            route, outcome = getattr(scope.get("route"), "path", "-"), state.get("ticket")
            log.info(
                "Request %s: %s %d in %.2f s%s", request_id, route, status, time.monotonic() - start, outcome or ""
            )
