"""The tokenizer process."""

import asyncio
import json
import os
import sys

import uvloop

from freetoken.message import HfConfigsMsg, TokenizerLoadedMsg
from freetoken.models.hf_config import read_hf_configs
from freetoken.runtime.child import ChildContext, loading, run_child
from freetoken.runtime.heartbeat import HEARTBEAT_INTERVAL_S, Heartbeat
from freetoken.runtime.transport import Inbox, Outbox, tokenizer_name
from freetoken.settings import EngineSettings
from freetoken.tokenizer.load import load_tokenizer_and_template
from freetoken.tokenizer.worker import TokenizerWorker


def _slim_down_transformers() -> None:
    # transformers imports torch if it can find it, which would cost this process seconds and 140 MB for nothing.
    sys.modules["torch"] = None  # type: ignore[assignment]
    os.environ["TRANSFORMERS_NO_ADVISORY_WARNINGS"] = "1"
    os.environ["TOKENIZERS_PARALLELISM"] = "false"


async def serve(settings: EngineSettings, context: ChildContext) -> None:
    _slim_down_transformers()
    inbox = Inbox(context.folder, context.name)
    server = Outbox(context.folder, "server")
    scheduler = Outbox(context.folder, "scheduler")
    heartbeat = Heartbeat(context.heartbeat_file)

    is_first_worker = context.name == tokenizer_name(0)
    if is_first_worker:  # before the tokenizer, because the scheduler cannot start to load weights without it
        with loading("the model's config"):
            scheduler.send([HfConfigsMsg(json.dumps(read_hf_configs(settings)))])
    with loading("the tokenizer"):
        tokenizer, capabilities = load_tokenizer_and_template(settings)
        worker = TokenizerWorker(tokenizer, capabilities, server.send, scheduler.send)
    if is_first_worker:
        scheduler.send([TokenizerLoadedMsg(tokenizer.eos_token_id)])

    arrived = asyncio.Event()
    loop = asyncio.get_running_loop()
    loop.add_reader(inbox.fileno(), arrived.set)
    while True:
        heartbeat.beat()
        worker.handle(inbox.receive())
        timer = loop.call_later(HEARTBEAT_INTERVAL_S, arrived.set)
        await arrived.wait()
        timer.cancel()
        arrived.clear()


if __name__ == "__main__":
    run_child(lambda settings, context: uvloop.run(serve(settings, context)))
