"""The cost of the default drafters against `--drafter none`: start-up, memory, first token, and long contexts."""

import argparse
import time
from collections import defaultdict
from pathlib import Path

from rich.progress import track

from benchmark.common import launch_server, random_prompt, ratios, report, resident_bytes, time_completion
from freetoken.models.loading import ModelSource
from freetoken.runtime.files import read_text
from freetoken.runtime.hub import find_model
from freetoken.settings import DEFAULT_MODEL
from freetoken.tokenizer.load import load_tokenizer

SERVER_FLAGS = {"drafts": [], "none": ["--drafter", "none"]}
CONTEXT_LENGTHS = (800, 8000)
Samples = defaultdict[str, list[float]]


def measure_start_up(model: str, rounds: int, samples: Samples) -> None:
    weight_bytes = ModelSource(find_model(model)).footprint.num_bytes
    for _ in track(range(rounds), "Starting", auto_refresh=False):
        seconds = {}
        memory = {}
        for name, flags in SERVER_FLAGS.items():
            start = time.perf_counter()
            with launch_server(model, *flags) as (url, processes):
                seconds[name] = time.perf_counter() - start
                time_completion(url, "Hello", 8)  # so that both servers have touched their first KV pages
                memory[name] = resident_bytes(processes)
        samples["start-up without drafts, s"].append(seconds["none"])
        samples["  added by drafts, s"].append(seconds["drafts"] - seconds["none"])
        samples["memory added, as a share of the weights"].append((memory["drafts"] - memory["none"]) / weight_bytes)


def measure_first_token(urls: dict[str, str], rounds: int, samples: Samples) -> None:
    for num_words in track([32, 256] * rounds, "First tokens", auto_refresh=False):
        prompt = random_prompt(num_words)
        rates = {name: time_completion(url, prompt, 4).prefill for name, url in urls.items()}
        samples[f"first token after {num_words} words, against none"].append(rates["none"] / rates["drafts"])


def measure_long_context(urls: dict[str, str], token_ids: list[int], rounds: int, samples: Samples) -> None:
    """The rounds share a cache salt, so only the first prefills the text. Each continues from a different position."""
    for round_index in track(range(rounds), "Long contexts", auto_refresh=False):
        for length in CONTEXT_LENGTHS:
            prompt_ids = token_ids[: length - 16 * round_index]
            for name, url in urls.items():
                throughput = time_completion(url, prompt_ids, 64, cache_salt="long")
                samples[f"ms a token at {length}, {name}"].append(1000 / throughput.decode)
    for length in CONTEXT_LENGTHS:
        without_drafts = samples[f"ms a token at {length}, none"]
        with_drafts = samples[f"ms a token at {length}, drafts"]
        samples[f"speed-up at {length}"] = ratios(without_drafts, with_drafts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--text", type=Path, help="8,000 tokens or more, for timing a long context")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()

    token_ids = []
    if args.text:
        tokenizer = load_tokenizer(str(find_model(args.model)))
        token_ids = tokenizer.encode(read_text(args.text), verbose=False)
        if len(token_ids) < max(CONTEXT_LENGTHS):
            parser.error(f"{args.text} has only {len(token_ids)} tokens")

    samples: Samples = defaultdict(list)
    measure_start_up(args.model, 3, samples)
    with (
        launch_server(args.model, *SERVER_FLAGS["drafts"]) as (drafting_url, _),
        launch_server(args.model, *SERVER_FLAGS["none"]) as (plain_url, _),
    ):
        urls = {"drafts": drafting_url, "none": plain_url}
        measure_first_token(urls, args.rounds, samples)
        if token_ids:
            measure_long_context(urls, token_ids, args.rounds, samples)
    report(samples)


if __name__ == "__main__":
    main()
