"""How often the SynthID mark is detected at p < 0.01: in marked replies, read back as text, and in ordinary text."""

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

from benchmark.common import serving
from freetoken.runtime.files import read_text
from freetoken.runtime.hub import find_model
from freetoken.sampling.detection import detect
from freetoken.sampling.synthid import Watermark, WatermarkConfig
from freetoken.settings import DEFAULT_MODEL
from freetoken.tokenizer.load import load_tokenizer

TOKENS = 200
FORMS = ["a story", "an essay", "a letter to a friend", "a blog post", "a speech"]
TOPICS = [
    *("the sea", "moving house", "an old bicycle", "learning a language", "a night train", "city gardens", "patience"),
    *("a lost key", "the first snow", "street markets", "mountains", "a family recipe", "libraries", "growing old"),
    *("a long walk", "space travel", "honey bees", "a rainy holiday", "music", "good neighbours"),
]
LANGUAGES = ["Python", "JavaScript", "C", "Java", "Go"]
TASKS = ["merge sort", "a linked list", "binary search", "a stack", "matrix multiplication", "a prime sieve"]
OPEN_ENDED = [f"Write {form} about {topic}." for topic, form in product(TOPICS, FORMS)]
CODE = [f"Implement {task} in {language}." for task, language in product(TASKS, LANGUAGES)]
CASES = [
    ("open-ended", OPEN_ENDED, 0.7),
    ("open-ended", OPEN_ENDED[::2], 1.0),
    ("open-ended", OPEN_ENDED[::2], 0.3),
    ("open-ended", OPEN_ENDED[::2], 0.1),
    ("code", CODE, 0.7),
]


def ask(url: str, temperature: float, seed: int, prompt: str) -> str:
    body = {"messages": [{"role": "user", "content": prompt}], "temperature": temperature, "seed": seed}
    lengths = {"min_tokens": TOKENS, "max_tokens": TOKENS}
    reply = httpx.post(f"{url}/v1/chat/completions", json=body | lengths, timeout=None).raise_for_status().json()
    return str(reply["choices"][0]["message"]["content"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ordinary", nargs="*", type=Path, help="text files, cut into windows that do not overlap")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    args = parser.parse_args()

    rng = random.Random(0)
    watermark = Watermark(WatermarkConfig(ngram_len=5, keys=[rng.getrandbits(63) for _ in range(9)]))
    encode = partial(load_tokenizer(str(find_model(args.model))).encode, add_special_tokens=False, verbose=False)

    def count(name: str, texts: list[list[int]]) -> None:
        found = sum(detect(watermark, ids).p_value < 0.01 for ids in texts)
        print(f"{name}: {found} of {len(texts)} ({found / max(len(texts), 1):.1%})", flush=True)

    for path in args.ordinary:
        ids = encode(read_text(path))
        count(path.name, [ids[end - TOKENS : end] for end in range(TOKENS, len(ids) + 1, TOKENS)])
    with tempfile.NamedTemporaryFile(buffering=0) as file:
        file.write(msgspec.json.encode(watermark.config))
        with serving(args.model, "--watermark", file.name) as (url, _), ThreadPoolExecutor(50) as pool:
            for kind, prompts, temperature in CASES:
                replies = pool.map(partial(ask, url, temperature), range(len(prompts)), prompts)
                texts = [encode(text) for text in track(replies, total=len(prompts), transient=True)]
                count(f"{kind} at temperature {temperature}", texts)


if __name__ == "__main__":
    main()
