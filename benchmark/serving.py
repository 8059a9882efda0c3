"""The whole server with drafts off: start-up, memory, the cost of HTTP and ZeroMQ, and speed against peers.

Peers are OpenAI-compatible servers of the same model that are already running. All take turns, one at a time.
"""

import argparse
import time
from collections import defaultdict

import psutil
from rich.progress import track
from transformers import AutoTokenizer

from benchmark.common import fresh_prompt, ratios, report, serving, time_reply
from freetoken.cli.serve import DEFAULT_MODEL
from freetoken.hub import find_model
from freetoken.message import GenerateMsg, SamplingParams
from freetoken.models.checkpoint import Checkpoint
from freetoken.scheduler.build import build_scheduler
from freetoken.scheduler.scheduler import Scheduler
from freetoken.settings import EngineSettings

SHORT_PROMPT, LONG_PROMPT, REPLY = 32, 512, 32


def decode_in_process(scheduler: Scheduler, prompt_ids: list[int]) -> float:
    scheduler.add(GenerateMsg(0, prompt_ids, SamplingParams(max_tokens=REPLY, temperature=0, ignore_eos=True)))
    scheduler.step()
    start = time.perf_counter()
    while scheduler.busy:
        scheduler.step()
    return (REPLY - 1) / (time.perf_counter() - start)


def relay_share(url: str, processes: list[psutil.Process]) -> float:
    """The front end's and tokenizer's CPU time over the time of a reply. Noise hardly moves this, and since a step
    waits for whichever thread they displace, it is about what they cost."""
    relays = [process for process in processes if "freetoken.scheduler" not in process.cmdline()]

    def cpu_seconds() -> float:
        return sum(sum(process.cpu_times()[:2]) for process in relays)

    before, tokens = cpu_seconds(), 8 * REPLY
    seconds = tokens / time_reply(url, fresh_prompt(SHORT_PROMPT), tokens).decode
    return (cpu_seconds() - before) / seconds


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

    tokenizer = AutoTokenizer.from_pretrained(folder)
    scheduler, ready = build_scheduler(EngineSettings(folder=str(folder), device="cpu", drafter="none"))
    with serving(args.model, "--device", "cpu", "--drafter", "none") as (url, pid):
        servers = {"freetoken": url} | peers
        for each in servers.values():
            time_reply(each, fresh_prompt(SHORT_PROMPT), 4)
        for _ in track(range(args.rounds), "Timing", auto_refresh=False):
            short, long = fresh_prompt(SHORT_PROMPT), fresh_prompt(LONG_PROMPT)
            samples["decode without sockets, tok/s"].append(decode_in_process(scheduler, tokenizer.encode(short)))
            for name, each in servers.items():
                samples[f"decode, {name}, tok/s"].append(time_reply(each, short, REPLY).decode)
            for name, each in servers.items():
                samples[f"prefill, {name}, tok/s"].append(time_reply(each, long, 1).prefill)
        processes = [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
        samples["CPU time outside the scheduler, % of decoding"] = [100 * relay_share(url, processes) for _ in range(3)]
        resident = sum(process.memory_info().rss for process in processes)

    served = ratios(samples["decode, freetoken, tok/s"], samples["decode without sockets, tok/s"])
    samples["cost of HTTP, ZeroMQ and the client, %"] = [100 * (1 - share) for share in served]
    for name in peers:
        for phase in ("decode", "prefill"):
            ours, theirs = samples[f"{phase}, freetoken, tok/s"], samples[f"{phase}, {name}, tok/s"]
            samples[f"{phase} against {name}"] = ratios(ours, theirs)
    samples["resident in all processes, KV included, GB"] = [resident / 1e9]
    samples["weights at 16 bits, GB"] = [2 * Checkpoint(folder).parameters / 1e9]
    print(f"{args.model}: {ready.summary}")
    report(samples)


if __name__ == "__main__":
    main()
