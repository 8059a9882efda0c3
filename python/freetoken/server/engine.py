"""The engine as the HTTP handlers see it: one kind of request in, one stream of events out."""

import asyncio
import itertools
from collections.abc import AsyncIterator, Awaitable, Callable

from freetoken.errors import RequestError
from freetoken.message import (
    AbortMsg,
    AcceptedMsg,
    Chat,
    ErrorMsg,
    Message,
    ReadyMsg,
    SamplingParams,
    TextMsg,
    TokenizeMsg,
)

_Events = asyncio.Queue[AcceptedMsg | TextMsg | ErrorMsg]


class Engine:
    def __init__(self, send: Callable[[list[Message]], None]) -> None:
        self.ready: asyncio.Future[ReadyMsg] = asyncio.get_running_loop().create_future()
        self._send = send
        self._uids = itertools.count()
        self._open: dict[int, _Events] = {}
        self._watchers: set[asyncio.Future[None]] = set()
        self._closed: str | None = None

    def deliver(self, messages: list[Message]) -> None:
        for msg in messages:
            if isinstance(msg, ReadyMsg):
                self.ready.set_result(msg)
            elif isinstance(msg, AcceptedMsg | TextMsg | ErrorMsg) and msg.uid in self._open:
                self._open[msg.uid].put_nowait(msg)
                if isinstance(msg, ErrorMsg) or (isinstance(msg, TextMsg) and msg.finish_reason):
                    del self._open[msg.uid]

    def close(self, reason: str) -> None:
        """End every open request with an error, and refuse new ones."""
        self._closed = reason
        for uid in list(self._open):
            self._abort(uid, reason, 503)

    def check_health(self) -> None:
        if self._closed or not self.ready.done():
            raise RequestError(self._closed or "the model is still loading", status=503)

    async def generate(
        self,
        prompt: str | list[int] | Chat,
        params: SamplingParams,
        stop: list[str],
        client_gone: Callable[[], Awaitable[None]],
    ) -> AsyncIterator[TextMsg]:
        """Returns once the request is accepted, so that a refusal is raised before any header is sent.

        The request is aborted when `client_gone` returns, whether or not anyone is still reading the events.
        """
        self.check_health()
        uid, events = next(self._uids), _Events()
        self._send([TokenizeMsg(uid, prompt, params, stop)])
        self._open[uid] = events

        watcher = asyncio.ensure_future(client_gone())
        self._watchers.add(watcher)
        watcher.add_done_callback(self._watchers.discard)
        watcher.add_done_callback(lambda _: self._abort(uid, "the client has gone", 499))

        await _next(events)
        return _texts(events)

    def _abort(self, uid: int, reason: str, status: int) -> None:
        if uid in self._open:
            self._send([AbortMsg(uid)])
            self.deliver([ErrorMsg(uid, reason, status=status)])


async def _next(events: _Events) -> AcceptedMsg | TextMsg:
    event = await events.get()
    if isinstance(event, ErrorMsg):
        raise RequestError(event.message, event.param, event.code, event.status)
    return event


async def _texts(events: _Events) -> AsyncIterator[TextMsg]:
    while isinstance(event := await _next(events), TextMsg):
        yield event
        if event.finish_reason:
            return
