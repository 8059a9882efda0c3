"""What the benchmarks share: a server of our own, a timed client, and the table of results."""

import contextlib
import json
import random
import socket
import subprocess
import sys
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import median
from typing import IO, Any

import httpx
import psutil
from rich.console import Console
from rich.table import Table

from freetoken.message import DetokenizeMsg, GenerateMsg
from freetoken.scheduler.scheduler import Scheduler

_WORDS = "the a river stone city open light over small bring water long under story green north keep early"


def fresh_prompt(words: int) -> str:
    """About one token a word, and new to every prefix cache."""
    return " ".join(random.choices(_WORDS.split(), k=words))


@contextlib.contextmanager
def serving(*flags: str, log: IO[str] | int = subprocess.DEVNULL) -> Iterator[tuple[str, list[psutil.Process]]]:
    """The URL and processes of a new `freetoken serve`, once it is healthy."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url, command = f"http://127.0.0.1:{port}", [sys.executable, "-m", "freetoken", "serve", "--port", str(port)]
    with subprocess.Popen([*command, *flags], stderr=log) as process, httpx.Client() as client:
        try:
            while process.poll() is None:
                with contextlib.suppress(httpx.TransportError):
                    if client.get(f"{url}/health").is_success:
                        break
                time.sleep(0.05)
            else:
                raise SystemExit(f"freetoken serve {' '.join(flags)} did not start; run it to see why")
            parent = psutil.Process(process.pid)
            yield url, [parent, *parent.children(recursive=True)]
        finally:
            process.terminate()


@dataclass(frozen=True)
class Rates:
    """Tokens per second."""

    prefill: float
    decode: float


def time_reply(url: str, prompt: str | list[int], tokens: int, **fields: Any) -> Rates:
    """One greedy streamed completion, timed at the client."""
    body = {
        "prompt": prompt,
        "max_tokens": tokens,
        "temperature": 0,
        "ignore_eos": True,
        "cache_salt": uuid.uuid4().hex,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    times: list[float] = []
    usage: dict[str, int] = {}
    with httpx.Client(timeout=600) as client:
        start = time.perf_counter()
        with client.stream("POST", f"{url}/v1/completions", json=body | fields) as response:
            for line in response.raise_for_status().iter_lines():
                if line.startswith("data: {"):
                    chunk = json.loads(line.removeprefix("data: "))
                    usage = chunk.get("usage") or usage
                    if chunk["choices"]:
                        times.append(time.perf_counter())
    decode = (usage["completion_tokens"] - 1) / (times[-1] - times[0]) if tokens > 1 else 0.0
    return Rates(usage["prompt_tokens"] / (times[0] - start), decode)


def seconds_per_token(scheduler: Scheduler, request: GenerateMsg) -> float:
    """After the first, with no sockets in the way. Drafts must be off."""
    scheduler.add(request)
    times = []
    while scheduler.busy:
        times += [msg.at for msg in scheduler.step() if isinstance(msg, DetokenizeMsg)]
    return (times[-1] - times[0]) / (len(times) - 1)


def ratios(ours: list[float], theirs: list[float]) -> list[float]:
    """Round by round, because a shared machine's speed drifts."""
    return [a / b for a, b in zip(ours, theirs, strict=True)]


def report(samples: dict[str, list[float]]) -> None:
    table = Table("", "median", "lowest", "highest")
    for name, values in samples.items():
        table.add_row(name, *(f"{value:.3g}" for value in (median(values), min(values), max(values))))
    Console(width=120).print(table)
