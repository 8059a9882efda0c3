"""What a draft head gains and costs on a CPU, with the model of `benchmark.synthetic_mtp`.

Other flags, such as `--quantization int4`, go to every server.
"""

import argparse
import contextlib
import uuid
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import httpx
from rich.progress import track

from benchmark.common import launch_server, report, time_completion
from benchmark.synthetic_mtp import random_prompt_ids, write_model

Samples = defaultdict[str, list[float]]
_PROMPT_LENGTH = 64
_REPLY_LENGTH = 128
_NO_REPEATS = {"repetition_penalty": 2.0}  # or the text would fall into a loop, and lookup would take the credit
_SAMPLED = {"temperature": 1.0, "top_k": 20, "top_p": 0.95}


def complete(url: str, prompt_ids: list[int], **fields: Any) -> Any:
    body = {"prompt": prompt_ids, "max_tokens": _REPLY_LENGTH, "temperature": 0, "ignore_eos": True} | _NO_REPEATS
    return httpx.post(f"{url}/v1/completions", json=body | fields, timeout=600).raise_for_status().json()


def decode_rate(url: str, prompt_ids: list[int], **fields: Any) -> float:
    return time_completion(url, prompt_ids, _REPLY_LENGTH, **_NO_REPEATS, **fields).decode


def measure_acceptance(url: str, seed: int, samples: Samples) -> None:
    """With drafts of a fixed length, since the planner leaves out the tokens that the head is unsure of."""
    prompt_ids = random_prompt_ids(_PROMPT_LENGTH, seed)
    reply = complete(url, prompt_ids, speculation=1, speculation_trace=True, cache_salt=uuid.uuid4().hex)
    sources = Counter(token["source"] for token in reply["choices"][0]["speculation_trace"]["tokens"])
    samples["share of the head's tokens that are right"].append(sources["mtp"] / reply["timings"]["draft_n"])


def measure_decoding(urls: dict[str, str], seed: int, samples: Samples) -> None:
    prompt_ids = random_prompt_ids(_PROMPT_LENGTH, seed)
    rates = {name: decode_rate(urls[name], prompt_ids) for name in ("head", "none", "wrong")}
    samples["tok/s without drafts"].append(rates["none"])
    samples["  with the head, against that"].append(rates["head"] / rates["none"])
    samples["  with a wrong head"].append(rates["wrong"] / rates["none"])
    rates = {name: decode_rate(urls[name], prompt_ids, seed=seed, **_SAMPLED) for name in ("head", "none")}
    samples["sampled, with the head against without"].append(rates["head"] / rates["none"])


def measure_copying(urls: dict[str, str], seed: int, samples: Samples) -> None:
    """The second of two equal requests is copied from the first one's reply, as an edit is from its prompt."""
    prompt_ids = random_prompt_ids(_PROMPT_LENGTH, seed)
    cache_salt = uuid.uuid4().hex
    names = ("head", "lookup")
    for name in names:
        complete(urls[name], prompt_ids, cache_salt=cache_salt)
    rates = {name: decode_rate(urls[name], prompt_ids, cache_salt=cache_salt) for name in names}
    samples["copying, against lookup alone"].append(rates["head"] / rates["lookup"])


def measure_first_token(urls: dict[str, str], seed: int, samples: Samples) -> None:
    for length in (32, 256):
        prompt_ids = random_prompt_ids(length, seed)
        rates = {name: time_completion(urls[name], prompt_ids, 1).prefill for name in ("head", "none")}
        samples[f"time to the first token after {length}, against no drafts"].append(rates["none"] / rates["head"])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmark.heads", description=__doc__)
    parser.add_argument("folder", type=Path, help="where the models are kept, in 4 GB")
    parser.add_argument("--rounds", type=int, default=7)
    args, flags = parser.parse_known_args()

    model, wrong_model = args.folder / "right-head", args.folder / "wrong-head"
    for folder in (model, wrong_model):
        if not folder.exists():
            write_model(folder, head_is_right=folder == model)
    servers = {
        "head": [model],
        "none": [model, "--drafter", "none"],
        "lookup": [model, "--drafter", "lookup"],
        "wrong": [wrong_model],
    }
    samples: Samples = defaultdict(list)
    with contextlib.ExitStack() as stack:
        urls = {name: stack.enter_context(launch_server(*map(str, own), *flags))[0] for name, own in servers.items()}
        for seed in track(range(args.rounds), "Measuring", auto_refresh=False):
            measure_decoding(urls, seed, samples)
            measure_acceptance(urls["head"], seed, samples)
            measure_copying(urls, seed, samples)
            measure_first_token(urls, seed, samples)
    report(samples)


if __name__ == "__main__":
    main()
