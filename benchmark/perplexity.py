"""Perplexity of a text under int8 and int4 weights, against the checkpoint's own precision."""

import argparse
import math
from pathlib import Path

from rich.progress import track

from freetoken.client.prompts import read_prompts
from freetoken.engine.build import build_engine
from freetoken.message import DetokenizeMsg, GenerateMsg, SamplingParams
from freetoken.runtime.hub import find_model
from freetoken.settings import DEFAULT_MODEL, EngineSettings, QuantizationName
from freetoken.tokenizer.load import load_tokenizer


def perplexity(folder: str, quantization: QuantizationName | None, texts: list[list[int]]) -> float:
    engine, _ = build_engine(EngineSettings(model=folder, quantization=quantization, drafter="none"))
    logprobs = []
    for ids in track(texts, quantization or "unquantized", auto_refresh=False, transient=True):
        engine.add_request(GenerateMsg(0, ids, SamplingParams(max_tokens=0, logprobs=0, prompt_logprobs=True)))
        while engine.has_unfinished_requests:
            for msg in engine.step():
                assert isinstance(msg, DetokenizeMsg), msg
                logprobs += [each.chosen for each in msg.prompt_logprobs]
    return math.exp(-math.fsum(logprobs) / len(logprobs))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", type=Path, help="a file of prompts, as `freetoken bench` reads; the longest are used")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--count", type=int, default=16, help="texts")
    parser.add_argument("--tokens", type=int, default=512, help="from the start of each")
    args = parser.parse_args()

    folder = str(find_model(args.model))
    tokenizer, longest = load_tokenizer(folder), sorted(read_prompts(args.texts), key=lambda each: -len(each.text))
    texts = [tokenizer.encode(each.text)[: args.tokens] for each in longest[: args.count]]
    base = perplexity(folder, None, texts)
    print(f"{args.model}, {sum(len(ids) - 1 for ids in texts)} tokens: perplexity {base:.3f}")
    for name in ("int8", "int4"):
        value = perplexity(folder, name, texts)
        print(f"{name}: {value:.3f} ({value / base - 1:+.2%})")


if __name__ == "__main__":
    main()
