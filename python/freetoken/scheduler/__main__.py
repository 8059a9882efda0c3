"""The scheduler process."""

import gc
import logging
import time
from pathlib import Path

from freetoken.child import run_child
from freetoken.message import AbortMsg, GenerateMsg
from freetoken.settings import EngineSettings
from freetoken.transport import Inbox, Outbox

log = logging.getLogger("freetoken.scheduler")


def serve(settings: EngineSettings, sockets: Path) -> None:
    gc.disable()  # torch's import makes many objects and little garbage; walking them again and again is slow
    from freetoken.scheduler.build import build_scheduler
    from freetoken.scheduler.status import INTERVAL_S, Status

    inbox, tokenizer = Inbox(sockets, "scheduler"), Outbox(sockets, "tokenizer")
    scheduler, ready = build_scheduler(settings)
    status = Status(scheduler.totals, scheduler.pool)
    gc.freeze()
    gc.enable()
    tokenizer.send([ready])

    while True:
        for msg in inbox.receive(wait=not scheduler.busy):
            match msg:
                case GenerateMsg():
                    scheduler.add(msg)
                case AbortMsg():
                    tokenizer.send(scheduler.abort(msg.uid))
        if scheduler.busy:
            start = time.monotonic()
            tokenizer.send(scheduler.step())
            status.busy_s += time.monotonic() - start
        if status.busy_s >= INTERVAL_S or (status.busy_s and not scheduler.busy):
            log.info("%s", status.line(len(scheduler.running), len(scheduler.waiting)))
        if not scheduler.busy:
            scheduler.pool.check_empty()


if __name__ == "__main__":
    run_child(serve)
