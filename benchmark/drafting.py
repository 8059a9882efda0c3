"""What the default drafters cost beside `--drafter none`: start-up, memory, the first token, and a long context."""

import argparse
import time
from collections import defaultdict
from pathlib import Path

from rich.progress import track

from benchmark.common import fresh_prompt, ratios, report, serving, time_reply
from freetoken.models.loading import ModelSource
from freetoken.runtime.hub import find_model
from freetoken.settings import DEFAULT_MODEL
from freetoken.tokenizer.load import load_tokenizer

FLAGS = {"drafts": [], "none": ["--drafter", "none"]}
Samples = defaultdict[str, list[float]]


def start_up(model: str, rounds: int, samples: Samples) -> None:
    weights = ModelSource(find_model(model)).weight_bytes
    for _ in track(range(rounds), "Starting", auto_refresh=False):
        seconds, resident = {}, {}
        for name, flags in FLAGS.items():
            start = time.perf_counter()
            with serving(model, *flags) as (url, processes):
                seconds[name] = time.perf_counter() - start
                time_reply(url, "Hello", 8)  # so that both have touched their first KV pages
                resident[name] = sum(process.memory_info().rss for process in processes)
        samples["start-up without drafts, s"].append(seconds["none"])
        samples["  added by drafts, s"].append(seconds["drafts"] - seconds["none"])
        samples["memory added, as a share of the weights"].append((resident["drafts"] - resident["none"]) / weights)


def first_token(urls: dict[str, str], rounds: int, samples: Samples) -> None:
    for words in track([32, 256] * rounds, "First tokens", auto_refresh=False):
        prompt = fresh_prompt(words)
        rates = {name: time_reply(url, prompt, 4).prefill for name, url in urls.items()}
        samples[f"first token after {words} words, against none"].append(rates["none"] / rates["drafts"])


def long_context(urls: dict[str, str], ids: list[int], rounds: int, samples: Samples) -> None:
    """Rounds share a salt, so that only the first prefills the text. Each goes on from another place in it."""
    for turn in track(range(rounds), "Long contexts", auto_refresh=False):
        for length in (800, 8000):
            for name, url in urls.items():
                rates = time_reply(url, ids[: length - 16 * turn], 64, cache_salt="long")
                samples[f"ms a token at {length}, {name}"].append(1000 / rates.decode)
    for length in (800, 8000):
        samples[f"speed-up at {length}"] = ratios(*(samples[f"ms a token at {length}, {n}"] for n in reversed(FLAGS)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--text", type=Path, help="8,000 tokens or more, for timing a long context")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    ids = load_tokenizer(str(find_model(args.model))).encode(args.text.read_text(), verbose=False) if args.text else []
    if args.text and len(ids) < 8000:
        parser.error(f"{args.text} has only {len(ids)} tokens")

    samples: Samples = defaultdict(list)
    start_up(args.model, 3, samples)
    with serving(args.model, *FLAGS["drafts"]) as (drafts, _), serving(args.model, *FLAGS["none"]) as (none, _):
        urls = {"drafts": drafts, "none": none}
        first_token(urls, args.rounds, samples)
        if ids:
            long_context(urls, ids, args.rounds, samples)
    report(samples)


if __name__ == "__main__":
    main()
