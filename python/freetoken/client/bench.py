"""Benchmarks OpenAI-compatible servers on the same prompts, timed at the client."""

import logging
import time
import uuid
from collections import defaultdict
from collections.abc import Callable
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

DEFAULT_PROMPTS_FILE = Path(__file__).with_name("prompts.jsonl")
_TEXT_FIELDS = ("content", "reasoning_content", "reasoning")


class RequestTiming(NamedTuple):
    """One request. Times are in seconds since it was sent."""

    task: str
    num_tokens: int
    num_steps: int
    first_text_s: float
    last_text_s: float
    latency_s: float


@dataclass(frozen=True)
class BenchmarkResult:
    """One server at one concurrency. The field names are the keys of `freetoken bench --json`."""

    server: str
    concurrency: int
    requests: int
    tokens: int
    total_tok_s: float  # output tokens of all streams, over the wall time with prefill included
    decode_tok_s: float  # of one stream; the geometric mean over tasks
    decode_tok_s_by_task: dict[str, float]
    tokens_per_step: float  # after the first token
    first_token_s: dict[str, float]  # percentiles
    latency_s: dict[str, float]  # percentiles


def summarize(server: str, concurrency: int, timings: list[RequestTiming], elapsed_s: float) -> BenchmarkResult:
    # The first token comes from prefill, so the decode figures leave it out, and skip replies that came in one chunk.
    decode_tokens: dict[str, int] = defaultdict(int)
    decode_seconds: dict[str, float] = defaultdict(float)
    decode_steps = 0
    for timing in timings:
        if timing.num_tokens > 1 and timing.last_text_s > timing.first_text_s:
            decode_tokens[timing.task] += timing.num_tokens - 1
            decode_seconds[timing.task] += timing.last_text_s - timing.first_text_s
            decode_steps += timing.num_steps - 1
    decode_rates = {task: decode_tokens[task] / decode_seconds[task] for task in decode_tokens}

    total_tokens = sum(timing.num_tokens for timing in timings)
    return BenchmarkResult(
        server=server,
        concurrency=concurrency,
        requests=len(timings),
        tokens=total_tokens,
        total_tok_s=total_tokens / elapsed_s,
        decode_tok_s=geometric_mean(decode_rates.values()) if decode_rates else 0.0,
        decode_tok_s_by_task=decode_rates,
        tokens_per_step=sum(decode_tokens.values()) / max(1, decode_steps),
        first_token_s=_percentiles([timing.first_text_s for timing in timings]),
        latency_s=_percentiles([timing.latency_s for timing in timings]),
    )


def _percentiles(values: list[float]) -> dict[str, float]:
    return {f"p{rank}": float(np.percentile(values, rank)) for rank in (50, 90, 99)}


def select_prompts(prompts: list[Prompt], per_task: int) -> list[Prompt]:
    """Take up to `per_task` evenly spaced prompts from each task, and interleave the tasks."""
    prompts_by_task = defaultdict(list)
    for prompt in prompts:
        prompts_by_task[prompt.task].append(prompt)
    selections = []
    for task_prompts in prompts_by_task.values():
        stride = max(1, len(task_prompts) // per_task)
        selections.append(task_prompts[::stride][:per_task])
    return [prompt for group in zip_longest(*selections) for prompt in group if prompt is not None]


def workload(prompts: list[Prompt], concurrency: int) -> list[Prompt]:
    """With several streams, the prompts repeat until there are at least two requests for each stream."""
    if concurrency == 1:
        return prompts
    num_requests = max(len(prompts), 2 * concurrency)
    return list(islice(cycle(prompts), num_requests))


class Endpoint:
    """A server under test."""

    def __init__(self, name: str, server: Connection, fields: Json) -> None:
        """Sends a warm-up request, which also shows whether the server accepts the fields that bypass its caches."""
        self.name = name
        self._server = server
        self._fields = fields | {"model": fields.get("model") or server.first_model()}
        self._bypass_caches = True
        warm_up = Prompt("Say good morning.", task="")
        try:
            self.time_request(warm_up, max_tokens=8)
        except BadRequest:
            self._bypass_caches = False
            self.time_request(warm_up, max_tokens=8)
            log.warning("%s refuses cache_salt, so its caches may speed up prompts that repeat.", name)

    def time_request(self, prompt: Prompt, **overrides: object) -> RequestTiming:
        body = self._request_body(prompt) | overrides
        arrivals_s = []  # of the chunks that carry text
        usage: Json = {}
        server_timings: Json = {}
        start = time.perf_counter()
        try:
            for chunk in self._server.stream("/v1/chat/completions", body):
                if _has_text(chunk):
                    arrivals_s.append(time.perf_counter() - start)
                usage = chunk.get("usage") or usage
                server_timings = chunk.get("timings") or server_timings
            num_tokens = int(usage["completion_tokens"])
            # A step yields one token besides its accepted drafts. Without that count, assume one chunk a step.
            num_steps = num_tokens - server_timings.get("draft_n_accepted", 0) if server_timings else len(arrivals_s)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise StartupError(f"{self._server.url} did not stream a chat reply that ends with its usage") from error
        latency_s = time.perf_counter() - start
        if not arrivals_s:
            arrivals_s = [latency_s]
        return RequestTiming(prompt.task, num_tokens, num_steps, arrivals_s[0], arrivals_s[-1], latency_s)

    def _request_body(self, prompt: Prompt) -> Json:
        body = self._fields | {
            "messages": [{"role": "user", "content": prompt.text}],
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        if self._bypass_caches:
            body["cache_salt"] = uuid.uuid4().hex  # no prefix-cache hits, and no drafts from earlier replies
            body["cache_prompt"] = False  # llama.cpp's equivalent
        return body


def _has_text(chunk: Json) -> bool:
    deltas = [choice.get("delta") or {} for choice in chunk.get("choices") or []]
    return any(delta.get(field) for delta in deltas for field in _TEXT_FIELDS)


def run_benchmark(
    endpoints: list[Endpoint], prompts: list[Prompt], concurrency: int, on_reply: Callable[[], None]
) -> list[BenchmarkResult]:
    """One server works at a time. With one stream they alternate prompt by prompt, which evens out machine drift."""
    rounds = [[prompt] for prompt in prompts] if concurrency == 1 else [workload(prompts, concurrency)]
    timings: dict[Endpoint, list[RequestTiming]] = {endpoint: [] for endpoint in endpoints}
    elapsed_s = dict.fromkeys(endpoints, 0.0)
    for round_prompts in rounds:
        for endpoint in endpoints:
            start = time.perf_counter()
            pool = ThreadPoolExecutor(concurrency)
            try:
                for timing in pool.map(endpoint.time_request, round_prompts):
                    timings[endpoint].append(timing)
                    on_reply()
            finally:
                pool.shutdown(wait=False, cancel_futures=True)  # after an error or Ctrl-C, send nothing more
            elapsed_s[endpoint] += time.perf_counter() - start
    return [summarize(endpoint.name, concurrency, timings[endpoint], elapsed_s[endpoint]) for endpoint in endpoints]
