"""Lingering close: makes sure that a client receives a response that was sent before its body was read."""

import asyncio
import contextlib

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_LINGER_S = 2.0


class LingeringCloseMiddleware:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST":
            return await self._app(scope, receive, send)

        headers = Headers(scope=scope)
        started_reading = False
        has_unread_body = True

        async def tracked_receive() -> Message:
            nonlocal started_reading, has_unread_body
            message = await receive()
            started_reading = True
            has_unread_body = message.get("more_body", False)
            return message

        async def drain_body() -> None:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_LINGER_S):
                    while has_unread_body:
                        await tracked_receive()

        async def lingering_send(message: Message) -> None:
            if message["type"] == "http.response.start" and has_unread_body:
                if "expect" in headers and not started_reading:
                    # Without a "100 Continue" the client never sends its body. If the connection stayed open, its
                    # next request would be parsed as that body.
                    MutableHeaders(scope=message)["connection"] = "close"
                elif scope["http_version"] == "1.0" or headers.get("connection", "").lower() == "close":
                    # Closing a socket with unread data resets the connection, and the client loses the response.
                    await drain_body()
            await send(message)

        await self._app(scope, tracked_receive, lingering_send)
