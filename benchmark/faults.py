"""How fast the server refuses a huge prompt, answers a death and drains, and what long prompts do to a stream."""

import argparse
import json
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise

import httpx
import psutil

from benchmark.common import report, serving

_ENDLESS = {"prompt": "Hi", "max_tokens": 10**6, "ignore_eos": True, "stream": True}


def stream_during(url: str, action: Callable[[], object], to_the_end: bool = False) -> list[float]:
    """The times of a stream's lines, from the start of `action`."""
    with (
        httpx.stream("POST", f"{url}/v1/completions", json=_ENDLESS, timeout=60) as response,
        ThreadPoolExecutor() as pool,
    ):
        next(lines := response.iter_lines())
        start, acting, times = time.perf_counter(), pool.submit(action), [0.0]
        for _ in lines:
            times.append(time.perf_counter() - start)
            if acting.done() and not to_the_end:
                break
        acting.result()
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    model, samples = parser.parse_args().model, {}

    def longest_gap(url: str, action: Callable[[], object]) -> list[float]:
        return [max(b - a for a, b in pairwise(stream_during(url, action))) for _ in range(3)]

    with serving(model) as (url, processes), httpx.Client(base_url=url, timeout=60) as http:
        samples["longest gap in a stream, alone, s"] = longest_gap(url, partial(time.sleep, 1))
        for megabytes, path in [(20, "/v1/completions"), (8, "/v1/completions"), (3, "/tokenize")]:
            body = json.dumps({"prompt": "word " * 200_000 * megabytes}).encode()
            post, before = partial(http.post, path, content=body), sum(each.memory_info().rss for each in processes)
            samples[f"{megabytes} MB to {path}, s"] = [post().elapsed.total_seconds() for _ in range(3)]
            samples[f"  memory kept after {megabytes} MB, MB"] = [
                (sum(p.memory_info().rss for p in processes) - before) / 1e6
            ]
            samples[f"  longest gap in a stream beside {megabytes} MB, s"] = longest_gap(url, post)
        samples["scheduler's death to a stream's error, s"] = stream_during(url, processes[1].kill, True)[-1:]
    with serving(model) as (url, processes):
        start = time.perf_counter()
        stream_during(url, processes[0].terminate, to_the_end=True)
        psutil.wait_procs(processes)
        samples["SIGTERM to exit, with an endless stream, s"] = [time.perf_counter() - start]
    report(samples)


if __name__ == "__main__":
    main()
