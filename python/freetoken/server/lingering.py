"""Making sure that a refusal which comes before the end of the body reaches the client."""

import asyncio
import contextlib

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_LINGER_S = 2.0


class Lingering:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST":
            return await self._app(scope, receive, send)
        headers, begun, unread = Headers(scope=scope), False, True

        async def receive_body() -> Message:
            nonlocal begun, unread
            message = await receive()
            begun, unread = True, message.get("more_body", False)
            return message

        async def send_after_the_body(message: Message) -> None:
            if message["type"] == "http.response.start" and unread:
                if "expect" in headers and not begun:  # no body will come, and the next request would be taken for it
                    MutableHeaders(scope=message)["connection"] = "close"
                elif scope["http_version"] == "1.0" or headers.get("connection", "").lower() == "close":
                    with contextlib.suppress(TimeoutError):  # closing on unread data would reset the connection
                        async with asyncio.timeout(_LINGER_S):
                            while unread:
                                await receive_body()
            await send(message)

        await self._app(scope, receive_body, send_after_the_body)
