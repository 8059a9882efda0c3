"""The engine as the HTTP handlers see it: one kind of request in, one stream of events out."""

import asyncio
import itertools
from collections.abc import AsyncIterator, Awaitable, Callable

from msgspec.structs import replace

from freetoken.errors import RequestError
from freetoken.message import (
    AbortMsg,
    AcceptedMsg,
    ConvertedMsg,
    ConvertMsg,
    ErrorMsg,
    Message,
    ReadyMsg,
    TextMsg,
    TokenizeMsg,
)

_Events = asyncio.Queue[AcceptedMsg | TextMsg | ConvertedMsg | ErrorMsg]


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
            elif isinstance(msg, AcceptedMsg | TextMsg | ConvertedMsg | ErrorMsg) and msg.uid in self._open:
                self._open[msg.uid].put_nowait(msg)
                if isinstance(msg, ConvertedMsg | ErrorMsg) or (isinstance(msg, TextMsg) and msg.finish_reason):
                    del self._open[msg.uid]

    def close(self, reason: str) -> None:
        """End every open request with an error, and refuse new ones."""
        self._closed = reason
        self._abort(list(self._open), reason, 503)

    def check_health(self) -> None:
        if self._closed or not self.ready.done():
            raise RequestError(self._closed or "the model is still loading", status=503)

    async def generate(
        self, request: TokenizeMsg, client_gone: Callable[[], Awaitable[None]]
    ) -> tuple[AcceptedMsg, AsyncIterator[TextMsg]]:
        """Returns once the request is accepted, so that a refusal is raised before any header is sent.

        In the events, `uid` is the number of the choice. Choices still running are aborted when `client_gone`
        returns, whether or not anyone is reading the events.
        """
        uids, events = [next(self._uids) for _ in range(request.choices)], _Events()
        self._send([replace(request, uid=uids[0])])
        self._open |= dict.fromkeys(uids, events)

        watcher = asyncio.ensure_future(client_gone())
        self._watchers.add(watcher)
        watcher.add_done_callback(self._watchers.discard)
        watcher.add_done_callback(lambda _: self._abort(uids, "the client has gone", 499))

        accepted = await _next(events)
        assert isinstance(accepted, AcceptedMsg)
        return accepted, _texts(events, uids)

    async def convert(self, request: ConvertMsg) -> ConvertedMsg:
        uid, events = next(self._uids), _Events()
        self._send([replace(request, uid=uid)])
        self._open[uid] = events
        converted = await _next(events)
        assert isinstance(converted, ConvertedMsg)
        return converted

    def _abort(self, uids: list[int], reason: str, status: int) -> None:
        running = [uid for uid in uids if uid in self._open]
        self._send([AbortMsg(uid) for uid in running])
        self.deliver([ErrorMsg(uid, reason, status=status) for uid in running])


async def _next(events: _Events) -> AcceptedMsg | TextMsg | ConvertedMsg:
    event = await events.get()
    if isinstance(event, ErrorMsg):
        raise RequestError(event.message, event.param, event.code, event.status)
    return event


async def _texts(events: _Events, uids: list[int]) -> AsyncIterator[TextMsg]:
    running = len(uids)
    while running and isinstance(event := await _next(events), TextMsg):
        running -= event.finish_reason is not None
        yield replace(event, uid=event.uid - uids[0])
