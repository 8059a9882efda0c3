"""Deadlines for clients, of which uvicorn has none once a request has begun."""

import asyncio
import contextlib
import socket
from collections import deque
from typing import Any, ClassVar

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from freetoken import limits

_PIPELINED = 16


class _Connection(HttpToolsProtocol):
    timeout_s: ClassVar[float]
    _sending: asyncio.TimerHandle | None = None  # runs while the client owes us a request
    _reading: asyncio.TimerHandle | None = None  # runs while the client has not taken what we wrote
    _header_bytes: int | None = 0  # None within a body

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._cycles: deque[RequestResponseCycle] = deque()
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
        begun = self._header_bytes
        super().data_received(data)
        if begun is not None and self._header_bytes is not None and self._sending:
            self._header_bytes += len(data)
            if self._header_bytes > limits.HEADER_BYTES:
                self.send_400_response(f"The headers are longer than {limits.HEADER_BYTES} bytes.")

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._await_request()

    def on_headers_complete(self) -> None:
        super().on_headers_complete()
        self._header_bytes = None
        self._cycles = deque(cycle for cycle in (*self._cycles, self.cycle) if not cycle.response_complete)
        if 0 < len(self.pipeline) <= _PIPELINED:
            self.flow.resume_reading()  # or we would not see the client leave

    def on_message_complete(self) -> None:
        super().on_message_complete()
        if self._sending:
            self._sending.cancel()
        self._sending, self._header_bytes = None, 0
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
        if self._sending:
            self._sending.cancel()
        self._sending = self.loop.call_later(self.timeout_s, self.transport.abort)

    def _await_reading(self, before: int | None) -> None:
        if (unread := self.transport.get_write_buffer_size()) == before:
            self.transport.abort()
        else:
            self._reading = self.loop.call_later(self.timeout_s, self._await_reading, unread)


def protocol_with(timeout_s: float) -> type[asyncio.Protocol]:
    """A client has so long to send a whole request, and may stop reading for so long."""
    return type("Connection", (_Connection,), {"timeout_s": timeout_s})
