"""Measures perplexity with int8 and int4 weights, against the checkpoint's own precision."""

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


def perplexity(folder: str, quantization: QuantizationName | None, prompts: list[list[int]]) -> float:
    """Scores every token of every prompt, except each prompt's first, which has no context."""
    engine, _ = build_engine(EngineSettings(model=folder, quantization=quantization, drafter="none"))
    score_only = SamplingParams(max_tokens=0, logprobs=0, prompt_logprobs=True)
    logprobs: list[float] = []
    for token_ids in track(prompts, quantization or "unquantized", auto_refresh=False, transient=True):
        engine.add_request(GenerateMsg(0, token_ids, score_only))
        while engine.has_unfinished_requests:
            for msg in engine.step():
                assert isinstance(msg, DetokenizeMsg), msg
                logprobs.extend(token_logprobs.chosen for token_logprobs in msg.prompt_logprobs)
    return math.exp(-math.fsum(logprobs) / len(logprobs))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", type=Path, help="a file of prompts, in a format that `freetoken bench` reads")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--count", type=int, default=16, help="how many of the longest prompts to score")
    parser.add_argument("--tokens", type=int, default=512, help="how many tokens to take from the start of each")
    args = parser.parse_args()

    folder = str(find_model(args.model))
    tokenizer = load_tokenizer(folder)
    texts = sorted((prompt.text for prompt in read_prompts(args.prompts)), key=len, reverse=True)
    prompts = [tokenizer.encode(text)[: args.tokens] for text in texts[: args.count]]
    num_scored_tokens = sum(len(token_ids) - 1 for token_ids in prompts)

    baseline = perplexity(folder, None, prompts)
    print(f"{args.model}, {num_scored_tokens} tokens: perplexity {baseline:.3f}")
    for quantization in ("int8", "int4"):
        quantized = perplexity(folder, quantization, prompts)
        print(f"{quantization}: {quantized:.3f} ({quantized / baseline - 1:+.2%})")


if __name__ == "__main__":
    main()
