"""The whole server with drafts off: start-up, memory, and speed against peers.

Peers are OpenAI-compatible servers of the same model that are already running. All take turns, one at a time.
"""

import argparse
import time
from collections import defaultdict

from rich.progress import track

from benchmark.common import fresh_prompt, ratios, report, serving, time_reply
from freetoken.models.checkpoint import Checkpoint
from freetoken.models.config_json import load_config
from freetoken.runtime.hub import find_model
from freetoken.settings import DEFAULT_MODEL

SHORT_PROMPT, LONG_PROMPT, REPLY = 32, 512, 32


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers", nargs="*", metavar="NAME=URL")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--rounds", type=int, default=25)
    args = parser.parse_args()
    peers = dict(peer.split("=", 1) for peer in args.peers)
    folder, samples = find_model(args.model), defaultdict(list)

    for _ in range(3):
        start = time.perf_counter()
        with serving(args.model) as (url, _):
            time_reply(url, "Hello", 1)
            samples["launch to first reply, s"].append(time.perf_counter() - start)

    with serving(args.model, "--device", "cpu", "--drafter", "none") as (url, processes):
        servers = {"freetoken": url} | peers
        for each in servers.values():
            time_reply(each, fresh_prompt(SHORT_PROMPT), 4)
        for _ in track(range(args.rounds), "Timing", auto_refresh=False):
            short, long = fresh_prompt(SHORT_PROMPT), fresh_prompt(LONG_PROMPT)
            for name, each in servers.items():
                samples[f"decode, {name}, tok/s"].append(time_reply(each, short, REPLY).decode)
            for name, each in servers.items():
                samples[f"prefill, {name}, tok/s"].append(time_reply(each, long, 1).prefill)
        resident = sum(process.memory_info().rss for process in processes)

    for name in peers:
        for phase in ("decode", "prefill"):
            ours, theirs = samples[f"{phase}, freetoken, tok/s"], samples[f"{phase}, {name}, tok/s"]
            samples[f"{phase} against {name}"] = ratios(ours, theirs)
    config, tokens = load_config(folder), args.rounds * (SHORT_PROMPT + REPLY + LONG_PROMPT)  # all still cached
    kv, weights = tokens * 2 * config.cached_values, 2 * Checkpoint(folder).parameters
    samples["resident in all processes, GB"] = [resident / 1e9]
    samples["  beyond 16-bit weights and KV, GB"] = [(resident - weights - kv) / 1e9]
    report(samples)


if __name__ == "__main__":
    main()
