"""Shared by the benchmarks: launching a server, timing a completion, and printing the results."""

import contextlib
import random
import socket
import subprocess
import sys
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import median
from typing import IO, TYPE_CHECKING, Any

import httpx
import psutil
from rich.console import Console
from rich.table import Table

from freetoken.client.connection import iter_chunks
from freetoken.message import DetokenizeMsg, GenerateMsg

if TYPE_CHECKING:  # most benchmarks only talk to a server, and need no torch
    from freetoken.engine.build import Engine

_WORDS = "the a river stone city open light over small bring water long under story green north keep early"


def random_prompt(num_words: int) -> str:
    """A prompt of about one token a word, which misses every prefix cache."""
    return " ".join(random.choices(_WORDS.split(), k=num_words))


@contextlib.contextmanager
def launch_server(*flags: str, log: IO[str] | int = subprocess.DEVNULL) -> Iterator[tuple[str, list[psutil.Process]]]:
    """Launch `freetoken serve` and wait until it is healthy. Yields its URL and its processes, the launcher first."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    command = [sys.executable, "-m", "freetoken", "serve", "--port", str(port), *flags]
    with subprocess.Popen(command, stderr=log) as process, httpx.Client() as client:
        try:
            while not _is_healthy(client, url):
                if process.poll() is not None:
                    raise SystemExit(f"freetoken serve {' '.join(flags)} did not start; run it to see why")
                time.sleep(0.05)
            launcher = psutil.Process(process.pid)
            yield url, [launcher, *launcher.children(recursive=True)]
        finally:
            process.terminate()


def _is_healthy(client: httpx.Client, url: str) -> bool:
    try:
        return client.get(f"{url}/health").is_success
    except httpx.TransportError:
        return False


def resident_bytes(processes: list[psutil.Process]) -> int:
    return sum(process.memory_info().rss for process in processes)


@dataclass(frozen=True)
class Throughput:
    """Tokens per second."""

    prefill: float
    decode: float


def time_completion(url: str, prompt: str | list[int], max_tokens: int, **fields: Any) -> Throughput:
    """Stream one greedy completion, and time it at the client."""
    body = {
        "prompt": prompt,
        "max_tokens": max_tokens,
        "temperature": 0,
        "ignore_eos": True,
        "cache_salt": uuid.uuid4().hex,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    arrival_times: list[float] = []
    usage: dict[str, int] = {}
    with httpx.Client(timeout=600) as client:
        start = time.perf_counter()
        with client.stream("POST", f"{url}/v1/completions", json=body | fields) as response:
            for chunk in iter_chunks(response.raise_for_status()):
                usage = chunk.get("usage") or usage
                if chunk["choices"]:
                    arrival_times.append(time.perf_counter())

    prefill = usage["prompt_tokens"] / (arrival_times[0] - start)
    decode = 0.0
    if max_tokens > 1:
        decode = (usage["completion_tokens"] - 1) / (arrival_times[-1] - arrival_times[0])
    return Throughput(prefill, decode)


def seconds_per_token(engine: "Engine", request: GenerateMsg) -> float:
    """The mean time per output token after the first, in this process. Speculation must be off."""
    engine.add_request(request)
    times = []
    while engine.has_unfinished_requests:
        times += [msg.step_ended_at for msg in engine.step() if isinstance(msg, DetokenizeMsg)]
    return (times[-1] - times[0]) / (len(times) - 1)


def ratios(numerators: list[float], denominators: list[float]) -> list[float]:
    """Divide round by round, which cancels the drift in a shared machine's speed."""
    return [numerator / denominator for numerator, denominator in zip(numerators, denominators, strict=True)]


def report(samples: dict[str, list[float]]) -> None:
    """Print the median and the range of each measurement."""
    table = Table("", "median", "lowest", "highest")
    for name, values in samples.items():
        table.add_row(name, f"{median(values):.3g}", f"{min(values):.3g}", f"{max(values):.3g}")
    Console(width=120).print(table)
