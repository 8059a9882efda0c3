"""Deadlines for clients, of which uvicorn has none once a request has begun, and limits on their framing."""

import asyncio
import contextlib
import re
import socket
from itertools import chain
from typing import Any, ClassVar

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from freetoken.runtime import limits

_PIPELINED = 64
_UPGRADE = re.compile(rb"\r\nupgrade:[^\r]*", re.IGNORECASE)


class _Connection(HttpToolsProtocol):
    timeout_s: ClassVar[float]
    _sending: asyncio.TimerHandle | None = None  # runs while the client owes us a request
    _reading: asyncio.TimerHandle | None = None  # runs while the client has not taken what we wrote
    _in_body = False
    _framing = 0  # bytes of headers or trailers under way

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._cycles: list[RequestResponseCycle] = []
        transport.set_write_buffer_limits(0)
        # The system's buffers hold megabytes before we see a pause, and a machine that has vanished closes nothing.
        with contextlib.suppress(AttributeError, OSError):
            milliseconds = int(self.timeout_s * 1000)
            transport.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)
        self._await_request()

    def connection_lost(self, exc: Exception | None) -> None:
        for timer in (self._sending, self._reading):
            if timer:
                timer.cancel()
        for cycle in self._cycles:  # uvicorn tells only the last of pipelined requests
            cycle.disconnected = cycle.disconnected or not cycle.response_complete
            cycle.message_event.set()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if not self._in_body:
            data = _without_upgrade(data)
        if not self._sending and (self.cycle is None or self.cycle.response_complete):
            self._await_request()
        self._framing += len(data)
        super().data_received(data)
        if self._framing > limits.HEADER_BYTES:
            self.send_400_response(f"The headers are longer than {limits.HEADER_BYTES} bytes.")

    def on_headers_complete(self) -> None:
        if len(self.pipeline) == _PIPELINED or sum(map(len, chain(*self.headers))) > limits.HEADER_BYTES:
            raise ValueError  # which the parser makes a 400
        super().on_headers_complete()
        self._in_body, self._framing = True, 0
        self._cycles = [cycle for cycle in (*self._cycles, self.cycle) if not cycle.response_complete]
        if not self._sending:
            self._await_request()
        if self.pipeline:
            self.flow.resume_reading()  # or we would not see the client leave

    def on_body(self, body: bytes) -> None:
        super().on_body(body)
        self._framing = 0

    def on_message_complete(self) -> None:
        super().on_message_complete()
        if self._sending:
            self._sending.cancel()
        self._sending, self._in_body, self._framing = None, False, 0
        if self.cycle.response_complete:  # it was refused early, and uvicorn no longer times the idle connection
            self._await_request()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._await_reading(None)

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._reading:
            self._reading.cancel()

    def _await_request(self) -> None:
        self._sending = self.loop.call_later(self.timeout_s, self.transport.abort)

    def _await_reading(self, before: int | None) -> None:
        if (unread := self.transport.get_write_buffer_size()) == before:
            self.transport.abort()
        else:
            self._reading = self.loop.call_later(self.timeout_s, self._await_reading, unread)


def _without_upgrade(data: bytes) -> bytes:
    """Java's client offers HTTP/2 with every request, and the parser would then skip the body."""
    head, end, rest = data.partition(b"\r\n\r\n")
    return _UPGRADE.sub(b"", head) + end + rest


def protocol_with(timeout_s: float) -> type[asyncio.Protocol]:
    """A client has so long to send a whole request, and may stop reading for so long."""
    return type("Connection", (_Connection,), {"timeout_s": timeout_s})
