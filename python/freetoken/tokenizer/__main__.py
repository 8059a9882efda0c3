"""The tokenizer process."""

import asyncio
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import uvloop

from freetoken.child import run_child
from freetoken.errors import StartupError
from freetoken.settings import EngineSettings
from freetoken.tokenizer.worker import TokenizerWorker
from freetoken.transport import Inbox, Outbox

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def load_tokenizer(folder: str) -> "PreTrainedTokenizerBase":
    # transformers imports torch if it can find it, which would cost this process seconds and 140 MB for nothing.
    sys.modules["torch"] = None  # type: ignore[assignment]
    os.environ["TRANSFORMERS_NO_ADVISORY_WARNINGS"] = "1"
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    from transformers import AutoTokenizer

    try:
        tokenizer: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # the kind depends on which file is missing or damaged
        raise StartupError(f"cannot load the tokenizer in {folder}: {' '.join(str(error).split())}") from error
    if not tokenizer.encode("a", add_special_tokens=False):  # without its files, a tokenizer may load as an empty one
        raise StartupError(f"the tokenizer in {folder} has no vocabulary: is tokenizer.json missing?")
    return tokenizer


async def serve(settings: EngineSettings, sockets: Path) -> None:
    inbox, server, scheduler = Inbox(sockets, "tokenizer"), Outbox(sockets, "server"), Outbox(sockets, "scheduler")
    worker = TokenizerWorker(load_tokenizer(settings.folder), server.send, scheduler.send)
    arrived = asyncio.Event()
    asyncio.get_running_loop().add_reader(inbox.fileno(), arrived.set)
    while True:
        worker.handle(inbox.receive())
        await arrived.wait()
        arrived.clear()


if __name__ == "__main__":
    run_child(lambda settings, sockets: uvloop.run(serve(settings, sockets)))
