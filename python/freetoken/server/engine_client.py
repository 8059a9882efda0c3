"""The engine as the HTTP handlers see it: one kind of request in, one stream of events out."""

import asyncio
import itertools
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field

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
    StatsMsg,
    TextMsg,
    TokenizeMsg,
    Usage,
)
from freetoken.runtime.limits import ALL_CHOICES, HELD_BYTES
from freetoken.server.metrics import Metrics

_Event = AcceptedMsg | TextMsg | ConvertedMsg | ErrorMsg


@dataclass
class Ticket:
    """One request, whose choices have the uids from `uid` on."""

    uid: int
    request: TokenizeMsg | ConvertMsg
    arrived_at: float = field(default_factory=time.monotonic)
    ended: dict[int, Usage] = field(default_factory=dict)  # by choice
    error: ErrorMsg | None = None
    held_bytes: int = 0
    deadline: asyncio.TimerHandle | None = None  # for the tokenizer; the scheduler keeps its own
    queue: asyncio.Queue[_Event] = field(default_factory=asyncio.Queue)

    @property
    def choices(self) -> int:
        return self.request.choices if isinstance(self.request, TokenizeMsg) else 1

    async def next_event(self) -> _Event:
        """An error is raised. The first says whether it was accepted, so await that before any header is sent."""
        if isinstance(event := await self.queue.get(), ErrorMsg):
            raise RequestError(event.message, event.param, event.code, event.status)
        return event

    async def texts(self) -> AsyncIterator[TextMsg]:
        """In these, `uid` is the number of the choice."""
        running = self.choices
        while running and isinstance(event := await self.next_event(), TextMsg):
            running -= event.finish_reason is not None
            yield replace(event, uid=event.uid - self.uid)

    def __str__(self) -> str:
        """For the log, and so without the error's message, which may quote the request."""
        if self.error:
            return ", cut off" if self.error.status == 499 else f", failed with {self.error.status}"
        return f", {sum(each.completion_tokens for each in self.ended.values())} tokens" if self.ended else ""


class Engine:
    def __init__(
        self, send: Callable[[list[Message]], None], metrics: Metrics, workers: int, capacity: int, queue_s: float
    ) -> None:
        self.ready: asyncio.Future[ReadyMsg] = asyncio.get_running_loop().create_future()
        self.metrics = metrics
        self._send = send
        self._loading = workers
        self._capacity = capacity
        self._queue_s = queue_s
        self._held_bytes = 0  # by accepted requests, and by bodies on their way in
        self._uids = itertools.count(step=ALL_CHOICES)
        self._open: dict[int, Ticket] = {}
        self._refusal: str | None = None

    @property
    def open_requests(self) -> int:
        return len(self._open)

    def check_health(self) -> None:
        if self._refusal or not self.ready.done():
            raise RequestError(self._refusal or "the model is still loading", status=503)

    def check_room(self) -> None:
        self.check_health()
        if len(self._open) >= self._capacity:
            raise RequestError("the server's queue is full; try again shortly", code="queue_full", status=429)

    def hold(self, size: int) -> None:
        """Count so much more memory as taken, or less."""
        self._held_bytes += size

    def check_memory(self) -> None:
        """For a large request. Small ones are always taken, so that a greedy client cannot shut them out."""
        if self._held_bytes > HELD_BYTES:
            raise RequestError(
                "the server holds too many large requests; try again shortly", code="queue_full", status=429
            )

    def submit(self, request: TokenizeMsg | ConvertMsg) -> Ticket:
        self.check_room()
        ticket = Ticket(next(self._uids), request)
        if ticket.choices > 1:
            self.check_memory()
        expiry: list[Message] = [ErrorMsg.waited(ticket.uid)]
        ticket.deadline = asyncio.get_running_loop().call_later(self._queue_s, self.deliver, expiry)
        self._send([replace(request, uid=ticket.uid)])
        self._open[ticket.uid] = ticket
        return ticket

    def abandon(self, ticket: Ticket) -> None:
        """Stop whatever is left of it."""
        self.deliver([ErrorMsg(ticket.uid, "the client has gone", status=499)])

    def refuse(self, reason: str) -> None:
        """All new requests."""
        self._refusal = reason

    def close(self, reason: str) -> None:
        """End every open request with an error, and refuse new ones."""
        self.refuse(reason)
        self.deliver([ErrorMsg(uid, reason, status=503) for uid in self._open])

    def deliver(self, messages: list[Message]) -> None:
        for msg in messages:
            if isinstance(msg, StatsMsg):
                self.metrics.stats = msg
            elif isinstance(msg, ReadyMsg):
                self._loading -= 1
                if not self._loading:
                    self.ready.set_result(msg)
            elif isinstance(msg, _Event) and (ticket := self._open.get(msg.uid - msg.uid % ALL_CHOICES)):
                self._advance(ticket, msg)
            elif isinstance(msg, TextMsg) and msg.usage:
                self.metrics.count_cut_off(msg.usage)

    def _advance(self, ticket: Ticket, event: _Event) -> None:
        ticket.queue.put_nowait(event)
        if ticket.deadline:
            ticket.deadline.cancel()
        if isinstance(event, AcceptedMsg):
            ticket.held_bytes = event.held_bytes
            self.hold(event.held_bytes)
        if isinstance(event, TextMsg) and event.usage:
            ticket.ended[event.uid - ticket.uid] = event.usage
        if isinstance(event, ErrorMsg):
            ticket.error = event
            self._send([AbortMsg(ticket.uid + each) for each in range(ticket.choices) if each not in ticket.ended])
        if isinstance(event, ErrorMsg | ConvertedMsg) or len(ticket.ended) == ticket.choices:
            del self._open[ticket.uid]
            self.hold(-ticket.held_bytes)
            self._count(ticket)

    def _count(self, ticket: Ticket) -> None:
        if not isinstance(ticket.request, TokenizeMsg):
            return
        usages = [usage for _, usage in sorted(ticket.ended.items())]
        if ticket.error:
            self.metrics.count_request("cut_off" if ticket.error.status == 499 else "failed")
            for usage in usages:
                self.metrics.count_cut_off(usage)
        else:
            self.metrics.count_request("completed")
            self.metrics.count_completed(usages, ticket.request.n, ticket.arrived_at)
