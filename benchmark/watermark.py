"""How often the SynthID watermark is detected at p < 0.01: in watermarked replies, and in unmarked text."""

import argparse
import random
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product
from pathlib import Path

import httpx
import msgspec
from rich.progress import track

from benchmark.common import launch_server
from freetoken.runtime.files import read_text
from freetoken.runtime.hub import find_model
from freetoken.sampling.detection import detect
from freetoken.sampling.synthid import Watermark, WatermarkConfig
from freetoken.settings import DEFAULT_MODEL
from freetoken.tokenizer.load import load_tokenizer

NUM_TOKENS = 200
FORMS = ["a story", "an essay", "a letter to a friend", "a blog post", "a speech"]
TOPICS = [
    "the sea",
    "moving house",
    "an old bicycle",
    "learning a language",
    "a night train",
    "city gardens",
    "patience",
    "a lost key",
    "the first snow",
    "street markets",
    "mountains",
    "a family recipe",
    "libraries",
    "growing old",
    "a long walk",
    "space travel",
    "honey bees",
    "a rainy holiday",
    "music",
    "good neighbours",
]
LANGUAGES = ["Python", "JavaScript", "C", "Java", "Go"]
TASKS = ["merge sort", "a linked list", "binary search", "a stack", "matrix multiplication", "a prime sieve"]
OPEN_ENDED_PROMPTS = [f"Write {form} about {topic}." for topic, form in product(TOPICS, FORMS)]
CODE_PROMPTS = [f"Implement {task} in {language}." for task, language in product(TASKS, LANGUAGES)]
CASES = [  # name, prompts, temperature
    ("open-ended", OPEN_ENDED_PROMPTS, 0.7),
    ("open-ended", OPEN_ENDED_PROMPTS[::2], 1.0),
    ("open-ended", OPEN_ENDED_PROMPTS[::2], 0.3),
    ("open-ended", OPEN_ENDED_PROMPTS[::2], 0.1),
    ("code", CODE_PROMPTS, 0.7),
]


def generate(url: str, temperature: float, seed: int, prompt: str) -> str:
    body = {
        "messages": [{"role": "user", "content": prompt}],
        "temperature": temperature,
        "seed": seed,
        "min_tokens": NUM_TOKENS,
        "max_tokens": NUM_TOKENS,
    }
    response = httpx.post(f"{url}/v1/chat/completions", json=body, timeout=None).raise_for_status()
    return str(response.json()["choices"][0]["message"]["content"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("unmarked", nargs="*", type=Path, help="text files, cut into windows that do not overlap")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    args = parser.parse_args()

    rng = random.Random(0)
    watermark = Watermark(WatermarkConfig(ngram_len=5, keys=[rng.getrandbits(63) for _ in range(9)]))
    tokenizer = load_tokenizer(str(find_model(args.model)))
    encode = partial(tokenizer.encode, add_special_tokens=False, verbose=False)

    def print_detection_rate(name: str, sequences: list[list[int]]) -> None:
        num_detected = sum(detect(watermark, token_ids).p_value < 0.01 for token_ids in sequences)
        rate = num_detected / max(len(sequences), 1)
        print(f"{name}: {num_detected} of {len(sequences)} ({rate:.1%})", flush=True)

    for path in args.unmarked:
        token_ids = encode(read_text(path))
        starts = range(0, len(token_ids) - NUM_TOKENS + 1, NUM_TOKENS)
        print_detection_rate(path.name, [token_ids[start : start + NUM_TOKENS] for start in starts])

    with tempfile.NamedTemporaryFile(buffering=0) as config_file:
        config_file.write(msgspec.json.encode(watermark.config))
        with launch_server(args.model, "--watermark", config_file.name) as (url, _), ThreadPoolExecutor(50) as pool:
            for name, prompts, temperature in CASES:
                seeds = range(len(prompts))
                replies = pool.map(partial(generate, url, temperature), seeds, prompts)
                # A detector sees only text, so the replies are tokenized again.
                sequences = [encode(text) for text in track(replies, total=len(prompts), transient=True)]
                print_detection_rate(f"{name} at temperature {temperature}", sequences)


if __name__ == "__main__":
    main()
