"""Measures the perplexity of quantized forms of a model, on the same tokens as the model itself."""

import argparse
import math
from pathlib import Path

from msgspec.structs import replace
from rich.progress import track

from freetoken.client.prompts import read_prompts
from freetoken.engine.build import build_engine
from freetoken.message import DetokenizeMsg, GenerateMsg, SamplingParams
from freetoken.runtime.hub import find_model
from freetoken.settings import DEFAULT_MODEL, EngineSettings
from freetoken.tokenizer.load import load_tokenizer

FLAGS = {"int8": {"quantization": "int8"}, "int4": {"quantization": "int4"}, "int8-kv": {"kv_cache_dtype": "int8"}}


def perplexity(name: str, settings: EngineSettings, prompts: list[list[int]], num_unscored: int) -> float:
    """Scores every token of every prompt, except each prompt's first `num_unscored`, of which there is at least one."""
    engine, _ = build_engine(settings)
    score_only = SamplingParams(max_tokens=0, logprobs=0, prompt_logprobs=True)
    logprobs: list[float] = []
    for token_ids in track(prompts, name, auto_refresh=False, transient=True):
        engine.add_request(GenerateMsg(0, token_ids, score_only))
        of_prompt: list[float] = []
        while engine.has_unfinished_requests:
            for msg in engine.step():
                assert isinstance(msg, DetokenizeMsg), msg
                of_prompt.extend(token_logprobs.chosen for token_logprobs in msg.prompt_logprobs)
        logprobs += of_prompt[num_unscored - 1 :]
    return math.exp(-math.fsum(logprobs) / len(logprobs))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", type=Path, help="a file of prompts, in a format that `freetoken bench` reads")
    parser.add_argument("forms", nargs="*", help=f"{', '.join(FLAGS)}, or another checkpoint, such as a GGUF file")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--count", type=int, default=16, help="how many of the longest prompts to score")
    parser.add_argument("--tokens", type=int, default=512, help="how many tokens to take from the start of each")
    parser.add_argument(
        "--as-llama-cpp",
        action="store_true",
        help="read the file as one text, and score it as `llama-perplexity -c TOKENS --chunks COUNT` does",
    )
    args = parser.parse_args()

    settings = EngineSettings(model=str(find_model(args.model)), drafter="none")
    tokenizer = load_tokenizer(settings.model)
    if args.as_llama_cpp:
        token_ids = tokenizer.encode(args.prompts.read_text())
        prompts = [token_ids[index * args.tokens : (index + 1) * args.tokens] for index in range(args.count)]
        num_unscored = args.tokens // 2 + 1
    else:
        texts = sorted((prompt.text for prompt in read_prompts(args.prompts)), key=len, reverse=True)
        prompts = [tokenizer.encode(text)[: args.tokens] for text in texts[: args.count]]
        num_unscored = 1
    num_scored_tokens = sum(len(token_ids) - num_unscored for token_ids in prompts)

    baseline = perplexity(args.model, settings, prompts, num_unscored)
    print(f"{args.model}, {num_scored_tokens} tokens: perplexity {baseline:.3f}", flush=True)
    for form in args.forms:
        changes = FLAGS.get(form) or {"model": str(find_model(form))}
        quantized = perplexity(form, replace(settings, **changes), prompts, num_unscored)
        print(f"{form}: {quantized:.3f} ({quantized / baseline - 1:+.2%})", flush=True)


if __name__ == "__main__":
    main()
