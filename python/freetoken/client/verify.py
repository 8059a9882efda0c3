"""Checking, from outside, that a server's answers are the same with speculation on and off."""

import time
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import zip_longest
from typing import Literal, TypeAlias

from freetoken.client.connection import Connection, Json

Verdict: TypeAlias = Literal["identical", "different", "showed nothing"]

# Each repeats itself in part, so that some drafts are right and some are wrong.
PROMPTS = [
    'Stock list:\n{"items": ["red pen", "red cup", "blue pen"]}\n{"items": ["red hat", "blue cup", "red pen"]}\n',
    "def area(w, h):\n    return w * h\n\ndef perimeter(w, h):\n    return 2 * (w + h)\n\ndef diagonal(w,",
    "On Monday we went to the lake. On Tuesday we went to the hills. On Wednesday we",
]

_PENALTIES = {"repetition_penalty": 1.05, "presence_penalty": 0.1, "frequency_penalty": 0.05}
_GUIDANCE = {"guidance_scale": 1.5, "negative_prompt": "Nothing happened."}
_LIST = {"type": "array", "items": {"type": "string"}, "minItems": 4}
_OBJECT = {"type": "object", "properties": {"items": _LIST}, "required": ["items"], "additionalProperties": False}
_SCHEMA = {"response_format": {"type": "json_schema", "json_schema": {"name": "list", "schema": _OBJECT}}}
CONTROLS: dict[str, Json] = {
    "none": {},
    "logit_bias": {"logit_bias": {"13": 2, "30": -2, "100": 3}},
    "penalties": _PENALTIES,
    "min_tokens": {"min_tokens": 1},  # raised to max_tokens
    "n": {"n": 2},
    "guidance": {"guidance_scale": 1.5},
    "negative_prompt": _GUIDANCE,
    "json_schema": _SCHEMA,
    "regex": {"structured_outputs": {"regex": r"( [a-z]+){40}"}},
    "combined": _PENALTIES | _GUIDANCE | _SCHEMA,
}
DECODINGS: dict[str, Json] = {
    "greedy": {"temperature": 0},
    "sampled": {"temperature": 0.8, "top_k": 50, "top_p": 0.95, "min_p": 0.01},
}
DRAFT_LENGTH = 4


@dataclass(frozen=True)
class Difference:
    """Where a reply first departs from that of a plain request running alone. Tokens come with their logprobs."""

    prompt: int
    choice: int
    token: int
    expected: tuple[str, float] | None
    got: tuple[str, float] | None


@dataclass(frozen=True)
class Row:
    control: str
    decoding: str
    batched: bool
    verdict: Verdict
    difference: Difference | None
    drafted: int
    accepted: int
    speedup: float


class Verifier:
    def __init__(self, url: str, prompts: list[str], max_tokens: int, api_key: str | None = None) -> None:
        self._server = Connection(url, api_key)
        self._prompts = prompts
        self._max_tokens = max_tokens
        self.model = self._server.first_model()

    def rows(self, control: str, decoding: str) -> Iterator[Row]:
        """Alone, and then batched."""
        fields = CONTROLS[control] | DECODINGS[decoding]
        if "min_tokens" in fields:
            fields["min_tokens"] = self._max_tokens
        expected: list[Json] = []
        for batched in (False, True):
            plain, plain_s = self._run(fields | {"speculation": False}, batched)
            drafting, drafting_s = self._run(fields | {"speculation": DRAFT_LENGTH}, batched)
            expected = expected or plain
            difference = _first_difference(expected, drafting) or _first_difference(expected, plain)
            drafted, accepted = (_total(drafting, name) for name in ("draft_n", "draft_n_accepted"))
            # Drafts that a stop token cut off were not accepted, but nor were they rejected.
            stops = sum(choice["finish_reason"] == "stop" for reply in drafting for choice in reply["choices"])
            shown = accepted > 0 and drafted - accepted > DRAFT_LENGTH * stops and not _total(plain, "draft_n")
            verdict: Verdict = "different" if difference else "identical" if shown else "showed nothing"
            yield Row(control, decoding, batched, verdict, difference, drafted, accepted, plain_s / drafting_s)

    def _run(self, fields: Json, batched: bool) -> tuple[list[Json], float]:
        """A fresh salt on each request keeps one run from helping the next."""
        common = {"model": self.model, "max_tokens": self._max_tokens, "logprobs": 1} | fields
        bodies = [
            common | {"prompt": prompt, "seed": seed, "cache_salt": uuid.uuid4().hex}
            for seed, prompt in enumerate(self._prompts)
        ]
        # One prompt alone would be no batch, so it is sent twice.
        sent = bodies + [bodies[0] | {"cache_salt": uuid.uuid4().hex}] * (batched and len(bodies) == 1)
        start = time.perf_counter()
        with ThreadPoolExecutor(min(len(sent), 16) if batched else 1) as pool:
            replies = list(pool.map(lambda body: self._server.request("POST", "/v1/completions", body), sent))
        return replies[: len(bodies)], time.perf_counter() - start


def _total(replies: list[Json], name: str) -> int:
    return sum(reply.get("timings", {}).get(name, 0) for reply in replies)


def _first_difference(expected: list[Json], got: list[Json]) -> Difference | None:
    def tokens(choice: Json) -> Iterator[tuple[str, float]]:
        return zip(choice["logprobs"]["tokens"], choice["logprobs"]["token_logprobs"], strict=True)

    for prompt, replies in enumerate(zip(expected, got, strict=True)):
        for choice, (a, b) in enumerate(zip(*(reply["choices"] for reply in replies), strict=True)):
            for token, (left, right) in enumerate(zip_longest(tokens(a), tokens(b))):
                if left != right:
                    return Difference(prompt, choice, token, left, right)
            if a != b:  # the text, the reason for ending, or the alternatives
                return Difference(prompt, choice, len(a["logprobs"]["tokens"]), None, None)
    return None
