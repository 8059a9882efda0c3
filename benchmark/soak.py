"""Many clients at once, some of which leave or send nonsense, against a server of our own on loopback.

Exits with 1 if a request hangs or goes wrong, if text reaches the wrong client, if the counters differ from the sum of
usage, or if memory grows after the warm-up.
"""

import argparse
import asyncio
import json
import random
import time
from collections import Counter
from statistics import median
from typing import Any

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

from benchmark.common import serving

_HANG_S = 300
_FLAT = 1.02
_COUNTED = ("prompt_tokens", "cached_tokens", "generated_tokens")
_MALFORMED = [
    b"{",
    b"[" * 999,
    b'{"prompt": 5}',
    b'{"prompt": "a", "n": 0}',
    b'{"prompt": "\xff"}',
    b'{"prompt": [1e9]}',
]


class Soak:
    """A request is forced to repeat one token that no request near it has, so any stray text shows."""

    def __init__(self, url: str, processes: list[psutil.Process]) -> None:
        self.counts: Counter[str] = Counter()
        self.resident: list[int] = []  # after each request
        self.seconds: list[float] = []
        self._url = url
        self._processes = processes
        self._tls = httpx.create_ssl_context()  # unused, but slow to make for each client

    async def run(self, requests: int, clients: int) -> dict[str, float]:
        """Returns the metrics, once the server is idle."""
        numbers = iter(range(requests))

        async def client() -> None:
            async with httpx.AsyncClient(base_url=self._url, timeout=None, verify=self._tls) as http:
                for number in numbers:
                    await self._request(http, number)

        await asyncio.gather(*(client() for _ in range(clients)))
        await asyncio.sleep(3)
        families = text_string_to_metric_families(httpx.get(f"{self._url}/metrics").text)
        return {sample.name: sample.value for family in families for sample in family.samples}

    async def _request(self, http: httpx.AsyncClient, number: int) -> None:
        dice, start = random.Random(number), time.perf_counter()
        token = 1000 + number % 40_000
        body = {"prompt": "Say it again and again. " * dice.randint(1, 4), "logit_bias": {token: 100}, "seed": number}
        body |= {"stream": dice.random() < 0.5, "stream_options": {"include_usage": True}}
        try:
            async with asyncio.timeout(_HANG_S):
                if number % 10 == 0:
                    refusal = await http.post("/v1/completions", content=dice.choice(_MALFORMED))
                    outcome = "refused" if refusal.status_code == 400 else "wrong status"
                elif number % 10 in (3, 7):
                    outcome = await self._leave(
                        http, body | {"max_tokens": 10**6}, dice.uniform(0, 2) * self._typical_s
                    )
                else:
                    outcome = await self._complete(http, body | {"max_tokens": dice.randint(1, 12)}, token)
                    self.seconds.append(time.perf_counter() - start)
        except (TimeoutError, httpx.HTTPError) as error:
            outcome = "hung" if isinstance(error, TimeoutError) else f"failed with {type(error).__name__}"
        self.counts[outcome] += 1
        self.resident.append(sum(process.memory_info().rss for process in self._processes))

    @property
    def _typical_s(self) -> float:
        """So that clients leave while queued, prefilling and decoding alike."""
        return 0.6 * median(self.seconds[-99:] or [1.0])

    async def _leave(self, http: httpx.AsyncClient, body: dict[str, Any], after_s: float) -> str:
        try:
            await asyncio.wait_for(http.post("/v1/completions", json=body), after_s)
        except TimeoutError:
            return "cut off"
        return "ended early"

    async def _complete(self, http: httpx.AsyncClient, body: dict[str, Any], token: int) -> str:
        response = (await http.post("/v1/completions", json=body)).raise_for_status()
        events = [line[6:] for line in response.text.split("\n") if line.startswith("data: {")]
        chunks = list(map(json.loads, events if body["stream"] else [response.text]))
        if not (usage := chunks[-1].get("usage")):
            return "failed part way"
        self.counts["prompt_tokens"] += usage["prompt_tokens"]
        self.counts["cached_tokens"] += usage["prompt_tokens_details"]["cached_tokens"]
        self.counts["generated_tokens"] += usage["completion_tokens"]
        expected = (await http.post("/detokenize", json={"tokens": [token] * body["max_tokens"]})).json()["content"]
        text = "".join(choice["text"] for chunk in chunks for choice in chunk["choices"])
        return "completed" if (text, usage["completion_tokens"]) == (expected, body["max_tokens"]) else "wrong text"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--requests", type=int, default=5000)
    parser.add_argument("--clients", type=int, default=200)
    args = parser.parse_args()

    # A cache this small is full after the warm-up, and so also brings preemptions.
    with serving(args.model, "--kv-cache-tokens", "1024", "--tokenizer-workers", "2") as (url, processes):
        soak, start = Soak(url, processes), time.perf_counter()
        metrics = asyncio.run(soak.run(args.requests, args.clients))
    counts, fifth = soak.counts, len(soak.resident) // 5
    warm, last = median(soak.resident[fifth : 2 * fifth]), median(soak.resident[-fifth:])
    tokens = {name: (counts.pop(name, 0), metrics[f"freetoken_{name}_total"]) for name in _COUNTED}
    left = [metrics[f"vllm:{name}"] for name in ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")]

    print(f"{time.perf_counter() - start:.0f} s: {dict(counts)}; the slowest took {max(soak.seconds):.1f} s")
    print("tokens by usage, and by the counters:", tokens)
    print({name: metrics[f"freetoken_{name}_total"] for name in ("cut_off_tokens", "accepted_tokens", "preemptions")})
    print(f"resident: {warm / 1e6:.0f} MB in the second fifth, {last / 1e6:.0f} MB in the last; left running: {left}")
    is_sound = counts.keys() <= {"completed", "cut off", "refused"} and all(a == b for a, b in tokens.values())
    raise SystemExit(0 if is_sound and last < _FLAT * warm and not any(left) else 1)


if __name__ == "__main__":
    main()
