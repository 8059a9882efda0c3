"""Timing OpenAI-compatible servers on the same prompts, from the client's side."""

import logging
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import cycle, islice, zip_longest
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

import numpy as np

from freetoken.client.connection import BadRequest, Connection, Json
from freetoken.client.prompts import Prompt
from freetoken.errors import StartupError

log = logging.getLogger(__name__)

OWN_PROMPTS = Path(__file__).with_name("prompts.jsonl")
_TEXT_FIELDS = ("content", "reasoning_content", "reasoning")


class Timing(NamedTuple):
    """One reply. Times are from when it was asked for."""

    task: str
    tokens: int
    steps: int
    first_s: float  # to its first text
    last_s: float  # to its last text
    whole_s: float


@dataclass(frozen=True)
class Figures:
    server: str
    concurrency: int
    requests: int
    tokens: int
    total_tok_s: float  # all streams together, prompts included
    decode_tok_s: float  # of one stream; the geometric mean over tasks
    decode_tok_s_by_task: dict[str, float]
    tokens_per_step: float  # after the first
    first_token_s: dict[str, float]
    latency_s: dict[str, float]

    @classmethod
    def of(cls, server: str, concurrency: int, timings: list[Timing], seconds: float) -> "Figures":
        decoded = [each for each in timings if each.last_s > each.first_s and each.tokens > 1]
        tasks = {task: [each for each in decoded if each.task == task] for task in (each.task for each in decoded)}
        rates = {
            task: sum(each.tokens - 1 for each in replies) / sum(each.last_s - each.first_s for each in replies)
            for task, replies in tasks.items()
        }
        tokens = sum(each.tokens for each in timings)
        return cls(
            server,
            concurrency,
            len(timings),
            tokens,
            tokens / seconds,
            geometric_mean(rates.values()) if rates else 0.0,
            rates,
            sum(each.tokens - 1 for each in decoded) / max(1, sum(each.steps - 1 for each in decoded)),
            _percentiles([each.first_s for each in timings]),
            _percentiles([each.whole_s for each in timings]),
        )


def _percentiles(values: list[float]) -> dict[str, float]:
    return {f"p{rank}": float(np.percentile(values, rank)) for rank in (50, 90, 99)}


def spread(prompts: list[Prompt], per_task: int) -> list[Prompt]:
    """Some from all over each task, with the tasks taking turns."""
    tasks = defaultdict(list)
    for prompt in prompts:
        tasks[prompt.task].append(prompt)
    chosen = [each[:: max(1, len(each) // per_task)][:per_task] for each in tasks.values()]
    return [prompt for turn in zip_longest(*chosen) for prompt in turn if prompt]


def workload(prompts: list[Prompt], concurrency: int) -> list[Prompt]:
    """Enough to keep every stream busy twice over."""
    return prompts if concurrency == 1 else list(islice(cycle(prompts), max(len(prompts), 2 * concurrency)))


class Contestant:
    def __init__(self, name: str, server: Connection, fields: Json) -> None:
        """Sends one request to warm the server up, and to learn whether it takes the fields that keep runs apart."""
        self.name = name
        self._server = server
        self._fields = fields | {"model": fields.get("model") or server.first_model()}
        self._isolates = True
        warm_up = Prompt("Say good morning.", "")
        try:
            self.ask(warm_up, max_tokens=8)
        except BadRequest:
            self._isolates = False
            self.ask(warm_up, max_tokens=8)
            log.warning("%s refuses cache_salt, so its caches may speed up prompts that repeat.", name)

    def ask(self, prompt: Prompt, **changes: object) -> Timing:
        body = {"messages": [{"role": "user", "content": prompt.text}], "stream": True} | self._fields | changes
        body["stream_options"] = {"include_usage": True}
        if self._isolates:  # from the prefix cache and the lookup of earlier replies; the second is llama.cpp's
            body |= {"cache_salt": uuid.uuid4().hex, "cache_prompt": False}
        start, arrivals = time.perf_counter(), []
        totals: Json = {}
        try:
            for chunk in self._server.stream("/v1/chat/completions", body):
                deltas = [choice.get("delta") or {} for choice in chunk.get("choices") or []]
                if any(delta.get(field) for delta in deltas for field in _TEXT_FIELDS):
                    arrivals.append(time.perf_counter() - start)
                totals |= {key: chunk[key] for key in ("usage", "timings") if chunk.get(key)}
            tokens = int(totals["usage"]["completion_tokens"])
            # Without the server's count of accepted drafts, a step is taken to send one chunk.
            steps = tokens - totals["timings"].get("draft_n_accepted", 0) if "timings" in totals else len(arrivals)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise StartupError(f"{self._server.url} did not stream a chat reply that ends with its usage") from error
        whole_s = time.perf_counter() - start
        first_s, last_s = (arrivals[0], arrivals[-1]) if arrivals else (whole_s, whole_s)
        return Timing(prompt.task, tokens, steps, first_s, last_s, whole_s)


def race(
    contestants: list[Contestant], prompts: list[Prompt], concurrency: int, on_reply: Callable[[], None]
) -> Iterator[Figures]:
    """One server works at a time. With one stream they take turns by prompt, which evens out a machine's drift."""
    timings: dict[Contestant, list[Timing]] = {each: [] for each in contestants}
    seconds = dict.fromkeys(contestants, 0.0)
    for turn in [[prompt] for prompt in prompts] if concurrency == 1 else [workload(prompts, concurrency)]:
        for each in contestants:
            start, pool = time.perf_counter(), ThreadPoolExecutor(concurrency)
            try:
                for timing in pool.map(each.ask, turn):
                    timings[each].append(timing)
                    on_reply()
            finally:
                pool.shutdown(wait=False, cancel_futures=True)
            seconds[each] += time.perf_counter() - start
    return (Figures.of(each.name, concurrency, timings[each], seconds[each]) for each in contestants)
