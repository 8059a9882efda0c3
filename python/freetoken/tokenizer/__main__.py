"""The tokenizer process."""

import asyncio
import os
import sys

import uvloop

from freetoken.runtime.child import Post, loading, run_child
from freetoken.runtime.heartbeat import BEAT_S, Heartbeat
from freetoken.runtime.transport import Inbox, Outbox
from freetoken.settings import EngineSettings
from freetoken.tokenizer.load import load_for
from freetoken.tokenizer.worker import TokenizerWorker


def _slim_down_transformers() -> None:
    # transformers imports torch if it can find it, which would cost this process seconds and 140 MB for nothing.
    sys.modules["torch"] = None  # type: ignore[assignment]
    os.environ["TRANSFORMERS_NO_ADVISORY_WARNINGS"] = "1"
    os.environ["TOKENIZERS_PARALLELISM"] = "false"


async def serve(settings: EngineSettings, post: Post) -> None:
    _slim_down_transformers()
    inbox, heartbeat = Inbox(post.folder, post.name), Heartbeat(post.heartbeat)
    server, scheduler = Outbox(post.folder, "server"), Outbox(post.folder, "scheduler")
    with loading("the tokenizer"):
        worker = TokenizerWorker(*load_for(settings), server.send, scheduler.send)
    arrived, loop = asyncio.Event(), asyncio.get_running_loop()
    loop.add_reader(inbox.fileno(), arrived.set)
    while True:
        heartbeat.beat()
        worker.handle(inbox.receive())
        timer = loop.call_later(BEAT_S, arrived.set)
        await arrived.wait()
        timer.cancel()
        arrived.clear()


if __name__ == "__main__":
    run_child(lambda settings, post: uvloop.run(serve(settings, post)))
