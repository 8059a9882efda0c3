"""The scheduler process."""

import logging
import time

from freetoken.message import AbortMsg, GenerateMsg
from freetoken.runtime.child import Post, loading, run_child
from freetoken.runtime.heartbeat import BEAT_S, Heartbeat
from freetoken.runtime.transport import Inbox, Outbox, ToTokenizers
from freetoken.settings import EngineSettings

log = logging.getLogger("freetoken.scheduler")


def serve(settings: EngineSettings, post: Post) -> None:
    with loading("the model"):
        from freetoken.engine.build import build_scheduler
        from freetoken.scheduler.stats import INTERVAL_S, Status

        scheduler, ready = build_scheduler(settings)
    inbox, server = Inbox(post.folder, post.name), Outbox(post.folder, "server")
    tokenizers, heartbeat = ToTokenizers(post.folder, settings.tokenizer_workers), Heartbeat(post.heartbeat)
    status = Status(scheduler.totals, scheduler.pool)
    tokenizers.broadcast(ready)

    while True:
        heartbeat.beat()
        arrived = inbox.receive(wait_s=0 if scheduler.busy else BEAT_S)
        if not arrived and not scheduler.busy:
            continue
        for msg in arrived:
            match msg:
                case GenerateMsg():
                    tokenizers.send(scheduler.add(msg))
                case AbortMsg():
                    tokenizers.send(scheduler.abort(msg.uid))
        server.send(status.stats(len(scheduler.running), len(scheduler.waiting), stepped=False))
        if scheduler.busy:
            start = time.monotonic()
            messages = scheduler.expire(start - settings.queue_timeout) + scheduler.step()
            server.send(status.stats(len(scheduler.running), len(scheduler.waiting), stepped=True))
            tokenizers.send(messages)
            status.busy_s += time.monotonic() - start
        if status.busy_s >= INTERVAL_S or (status.busy_s and not scheduler.busy):
            log.info("%s", status.line(len(scheduler.running), len(scheduler.waiting)))
        if not scheduler.busy:
            scheduler.pool.check_empty()


if __name__ == "__main__":
    run_child(serve)
