"""What HTTP and ZeroMQ cost: decoding for a streaming client, against the same scheduler with no sockets at all.

A shared machine's speed drifts by far more than this cost, so the two take many short turns.
"""

import argparse
import json
from collections import defaultdict

import httpx
import psutil
from rich.progress import track

from benchmark.common import ratios, report, seconds_per_token, serving
from freetoken.engine.build import build_scheduler
from freetoken.message import GenerateMsg, SamplingParams
from freetoken.runtime.hub import find_model
from freetoken.settings import DEFAULT_MODEL, EngineSettings

PROMPT, TOKENS = [504], 9


def seconds_served(client: httpx.Client, tokens: int = TOKENS) -> float:
    """By the scheduler's clock, which sees every delay that the other processes and this client cause it."""
    body = {"prompt": PROMPT, "max_tokens": tokens, "temperature": 0, "ignore_eos": True, "stream": True}
    events = client.post("/v1/completions", json=body).raise_for_status().text.split("data: ")
    return float(json.loads(events[-2])["timings"]["predicted_ms"]) / 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--rounds", type=int, default=200)
    args = parser.parse_args()

    scheduler, _ = build_scheduler(EngineSettings(model=str(find_model(args.model)), device="cpu", drafter="none"))
    request = GenerateMsg(0, PROMPT, SamplingParams(max_tokens=TOKENS, temperature=0, ignore_eos=True))
    samples, direct, served = defaultdict(list), [], []
    with serving(args.model, "--device", "cpu", "--drafter", "none") as (url, processes):
        client = httpx.Client(base_url=url, timeout=600)
        for _ in track(range(args.rounds), "Timing", auto_refresh=False):
            direct.append(seconds_per_token(scheduler, request) * (TOKENS - 1))
            served.append(seconds_served(client))
        samples["decode speed lost, %"] = [100 * (1 - share) for share in ratios(direct, served)]

        relays = [process for process in processes if "freetoken.scheduler" not in process.cmdline()]
        for _ in range(3):
            before, seconds = cpu_seconds(relays), seconds_served(client, 256)
            samples["front end and tokenizer, % of one core"].append(100 * (cpu_seconds(relays) - before) / seconds)
    report(samples)


def cpu_seconds(processes: list[psutil.Process]) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in processes)


if __name__ == "__main__":
    main()
