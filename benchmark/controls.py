"""What each sampling control costs, against greedy decoding with none. Drafts are off, and the cases take turns."""

import argparse
import json
from collections import defaultdict
from dataclasses import replace
from typing import Any

from msgspec import structs
from rich.progress import track

from benchmark.common import ratios, report, seconds_per_token
from freetoken.engine.build import build_engine
from freetoken.engine.executor import Executor
from freetoken.grammar.constraint import constraint_to_grammar
from freetoken.message import Constraint, GenerateMsg, SamplingParams
from freetoken.runtime.hub import find_model
from freetoken.sampling.synthid import Watermark, WatermarkConfig
from freetoken.settings import DEFAULT_MODEL, EngineSettings
from freetoken.tokenizer.load import load_tokenizer

TOKENS = 20
PROMPT = "The lighthouse keeper wrote down everything that he saw that winter, and this is how his story began. "
FIELDS = {"title": {"type": "string"}, "year": {"type": "integer"}, "story": {"type": "string", "minLength": 200}}
SCHEMA = json.dumps({"type": "object", "properties": FIELDS, "required": list(FIELDS)})
CASES: dict[str, dict[str, Any]] = {
    "none": {},
    "top-p sampling": {"temperature": 0.8, "top_p": 0.9},
    "all three penalties": {"repetition_penalty": 1.1, "presence_penalty": 0.2, "frequency_penalty": 0.1},
    "JSON schema": {"grammar": constraint_to_grammar(Constraint("json", SCHEMA, "schema"))},
    "SynthID, sampled": {"temperature": 0.8},
    "guidance": {"guidance_scale": 1.5},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--rounds", type=int, default=40)
    args = parser.parse_args()

    folder = str(find_model(args.model))
    engine, ready = build_engine(EngineSettings(model=folder, device="cpu", drafter="none"))
    prompt = load_tokenizer(folder).encode(PROMPT * 6)
    executor = engine.executor
    assert isinstance(executor, Executor)
    unmarked = executor.sampling
    watermark = Watermark(WatermarkConfig(ngram_len=5, keys=list(range(100, 1000, 100))))
    marked = replace(unmarked, watermark=watermark.processor(ready.vocab_size, unmarked.kernels))

    times = defaultdict(list)
    for seed in track(range(args.rounds), "Timing", auto_refresh=False):
        for name, controls in CASES.items():
            executor.sampling = marked if "SynthID" in name else unmarked
            params = structs.replace(
                SamplingParams(max_tokens=TOKENS, ignore_eos=True, seed=seed, temperature=0), **controls
            )
            negative_ids = prompt[-1:] if "guidance_scale" in controls else []
            times[name].append(seconds_per_token(engine, GenerateMsg(0, prompt, params, negative_ids)))
    plain = times.pop("none")
    samples = {"none, tok/s": [1 / seconds for seconds in plain]}
    for name, seconds in times.items():
        samples[f"{name}, % of decode speed"] = [100 * (1 - share) for share in ratios(plain, seconds)]
    report(samples)


if __name__ == "__main__":
    main()
