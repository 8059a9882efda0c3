"""The overhead of HTTP and ZeroMQ: decoding for a streaming client, against the same engine in this process.

A shared machine's speed drifts by far more than this overhead, so the two alternate in many short rounds.
"""

import argparse
from collections import defaultdict

import httpx
import psutil
from rich.progress import track

from benchmark.common import launch_server, ratios, report, seconds_per_token
from freetoken.client.connection import iter_chunks
from freetoken.engine.build import build_engine
from freetoken.message import GenerateMsg, SamplingParams
from freetoken.runtime.hub import find_model
from freetoken.settings import DEFAULT_MODEL, EngineSettings

PROMPT_IDS = [504]
MAX_TOKENS = 9


def served_decode_seconds(client: httpx.Client, max_tokens: int = MAX_TOKENS) -> float:
    """The decode time by the scheduler's clock, which includes every delay that the other processes cause it."""
    body = {"prompt": PROMPT_IDS, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True, "stream": True}
    response = client.post("/v1/completions", json=body).raise_for_status()
    chunks = list(iter_chunks(response))
    return float(chunks[-1]["timings"]["predicted_ms"]) / 1000


def cpu_seconds(processes: list[psutil.Process]) -> float:
    all_times = [process.cpu_times() for process in processes]
    return sum(times.user + times.system for times in all_times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--rounds", type=int, default=200)
    args = parser.parse_args()

    engine, _ = build_engine(EngineSettings(model=str(find_model(args.model)), device="cpu", drafter="none"))
    request = GenerateMsg(0, PROMPT_IDS, SamplingParams(max_tokens=MAX_TOKENS, temperature=0, ignore_eos=True))
    samples = defaultdict(list)
    with launch_server(args.model, "--device", "cpu", "--drafter", "none") as (url, processes):
        client = httpx.Client(base_url=url, timeout=600)
        in_process_s = []
        served_s = []
        for _ in track(range(args.rounds), "Timing", auto_refresh=False):
            in_process_s.append(seconds_per_token(engine, request) * (MAX_TOKENS - 1))
            served_s.append(served_decode_seconds(client))
        samples["decode speed lost, %"] = [100 * (1 - ratio) for ratio in ratios(in_process_s, served_s)]

        other_processes = [process for process in processes if "freetoken.scheduler" not in process.cmdline()]
        for _ in range(3):
            cpu_before_s = cpu_seconds(other_processes)
            decode_s = served_decode_seconds(client, 256)
            cpu_used_s = cpu_seconds(other_processes) - cpu_before_s
            samples["front end and tokenizer, % of one core"].append(100 * cpu_used_s / decode_s)
    report(samples)


if __name__ == "__main__":
    main()
