"""The whole server with speculation off: start-up time, memory, and speed against peers.

Peers are OpenAI-compatible servers of the same model that are already running. One server works at a time.
"""

import argparse
import time
from collections import defaultdict

from rich.progress import track

from benchmark.common import launch_server, random_prompt, ratios, report, resident_bytes, time_completion
from freetoken.models.loading import ModelSource
from freetoken.runtime.hub import find_model
from freetoken.settings import DEFAULT_MODEL

SHORT_PROMPT_TOKENS = 32
LONG_PROMPT_TOKENS = 512
OUTPUT_TOKENS = 32


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers", nargs="*", metavar="NAME=URL")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--rounds", type=int, default=25)
    args = parser.parse_args()
    peers = dict(peer.split("=", 1) for peer in args.peers)
    folder = find_model(args.model)
    samples = defaultdict(list)

    for _ in range(3):
        start = time.perf_counter()
        with launch_server(args.model) as (url, _):
            time_completion(url, "Hello", 1)
            samples["launch to first reply, s"].append(time.perf_counter() - start)

    with launch_server(args.model, "--device", "cpu", "--drafter", "none") as (own_url, processes):
        urls = {"freetoken": own_url} | peers
        for url in urls.values():  # warm up
            time_completion(url, random_prompt(SHORT_PROMPT_TOKENS), 4)
        for _ in track(range(args.rounds), "Timing", auto_refresh=False):
            short_prompt = random_prompt(SHORT_PROMPT_TOKENS)
            long_prompt = random_prompt(LONG_PROMPT_TOKENS)
            for name, url in urls.items():
                samples[f"decode, {name}, tok/s"].append(time_completion(url, short_prompt, OUTPUT_TOKENS).decode)
            for name, url in urls.items():
                samples[f"prefill, {name}, tok/s"].append(time_completion(url, long_prompt, 1).prefill)
        total_bytes = resident_bytes(processes)

    for name in peers:
        for phase in ("decode", "prefill"):
            own_rates = samples[f"{phase}, freetoken, tok/s"]
            peer_rates = samples[f"{phase}, {name}, tok/s"]
            samples[f"{phase} against {name}"] = ratios(own_rates, peer_rates)

    # Every round's tokens are still in the prefix cache.
    num_cached_tokens = args.rounds * (SHORT_PROMPT_TOKENS + OUTPUT_TOKENS + LONG_PROMPT_TOKENS)
    source = ModelSource(folder)
    kv_bytes = num_cached_tokens * source.kv_bytes_per_token("full")
    weight_bytes = source.footprint.num_bytes
    samples["resident in all processes, GB"] = [total_bytes / 1e9]
    samples["  beyond the weights and KV, GB"] = [(total_bytes - weight_bytes - kv_bytes) / 1e9]
    report(samples)


if __name__ == "__main__":
    main()
