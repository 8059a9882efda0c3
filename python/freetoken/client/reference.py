"""Compares a server's logprobs with those of transformers, the reference implementation, on the same token ids."""

import uuid
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, cycle, islice
from pathlib import Path
from statistics import fmean
from typing import Any, Literal, NamedTuple, TypeAlias

from freetoken.client.bench import DEFAULT_PROMPTS_FILE
from freetoken.client.connection import BadRequest, Connection, Json
from freetoken.client.prompts import Prompt, read_prompts
from freetoken.client.reference_model import ReferenceModel, find_device
from freetoken.client.token_names import TokenNames
from freetoken.client.verify import PROMPTS
from freetoken.errors import StartupError
from freetoken.models.hf_config import NEEDS_REMOTE_CODE, read_hf_config
from freetoken.runtime.hub import find_model
from freetoken.tokenizer.load import load_tokenizer

Phase: TypeAlias = Literal["prefill", "decode"]

# The mean difference in logprobs that rounding may cause, by the server's precision. Tuned on SmolLM2-135M-Instruct:
# docs/cli.md has the figures.
TOLERANCES = {"float32": 0.0003, "float16": 0.02, "bfloat16": 0.1, "int8": 0.5, "int4": 2.5}

_TOP_LOGPROBS = 5
_SCORED_PROMPT_TOKENS = 256  # at the end of each prompt, so that the reference computes few rows of logits
_MIN_LONG_PROMPT_TOKENS = 1024
_MAX_WINDOW = 8192  # a prompt that passes a longer window would take the reference too long on a CPU


class TokenizedPrompt(NamedTuple):
    token_ids: list[int]
    task: str


class ScoredToken(NamedTuple):
    task: str
    phase: Phase
    context: int  # the number of tokens before it
    differences: list[float]  # in logprob, absolute: its own, and those of the server's most likely tokens
    same_top_token: bool


@dataclass(frozen=True)
class Row:
    """One row of the result table. The field names are the keys of `freetoken verify --reference --json`."""

    task: str
    phase: Phase
    context: int
    tokens: int
    mean_difference: float
    max_difference: float
    same_top_token: float
    verdict: Literal["agrees", "different"]


class ReferenceVerifier:
    def __init__(
        self,
        url: str,
        reference: str | None,
        prompts: list[Prompt] | None,
        max_tokens: int,
        device: str,
        api_key: str | None = None,
    ) -> None:
        """The weights are fetched and loaded last, so that bad input is refused at once."""
        torch_device = find_device(device)
        self._server = Connection(url, api_key)
        self._max_tokens = max_tokens
        self.model = self._server.first_model()
        self.reference = reference or self.model
        try:
            folder = find_model(self.reference, weights=False, allow_gguf=False)
        except StartupError as error:
            hint = "" if reference else "; name the served weights with --reference-model"
            raise StartupError(f"{error}{hint}") from error

        config = _read_text_config(folder)
        self.sliding_window: int | None = config.get("sliding_window")
        self._tokenizer = load_tokenizer(str(folder))
        self._token_names = TokenNames(self._tokenizer, config.get("vocab_size") or len(self._tokenizer))
        self._max_model_len = self._read_max_model_len()

        prompts = prompts or [Prompt(text, "short") for text in PROMPTS]
        self.prompts = [TokenizedPrompt(self._tokenize(text), task) for text, task in prompts]
        longest = max(len(prompt.token_ids) for prompt in self.prompts)
        if longest + max_tokens > self._max_model_len:
            raise StartupError(
                f"a prompt of {longest} tokens and --max-tokens {max_tokens} "
                f"exceed the server's context of {self._max_model_len}"
            )
        self.prompts.append(TokenizedPrompt(self._long_prompt(), "long"))
        self._reference_model = ReferenceModel(find_model(self.reference), torch_device, self._max_model_len)

    def score(self, prompt: TokenizedPrompt) -> Iterator[ScoredToken]:
        """The server scores the prompt and samples a reply. The reference then scores both, in one forward pass."""
        served = self._complete(prompt.token_ids)
        prompt_len = len(prompt.token_ids)
        try:
            reply_ids = [self._token_names.generated_ids[name] for name in served["tokens"][prompt_len:]]
        except KeyError as error:
            raise self._vocabulary_error(f"it lacks the token {error.args[0]!a}") from error
        token_ids = prompt.token_ids + reply_ids
        first_position = max(prompt_len - _SCORED_PROMPT_TOKENS, 1)  # nothing predicts token 0
        reference_logprobs = self._reference_model.logprobs(token_ids, len(token_ids) - first_position)

        for position, expected in enumerate(reference_logprobs, start=first_position):
            top_logprobs: dict[str, float] = served["top_logprobs"][position]
            logprobs_by_id = {token_ids[position]: served["token_logprobs"][position]}
            for name, logprob in top_logprobs.items():
                if name in self._token_names.unique_ids:
                    logprobs_by_id[self._token_names.unique_ids[name]] = logprob
            served_top_name = next(iter(top_logprobs))
            yield ScoredToken(
                task=prompt.task,
                phase="prefill" if position < prompt_len else "decode",
                context=position,
                differences=[abs(logprob - float(expected[i])) for i, logprob in logprobs_by_id.items()],
                same_top_token=served_top_name == self._token_names.names[expected.argmax()],
            )

    def _complete(self, prompt_ids: list[int]) -> Json:
        """Returns the logprobs of the prompt and of a reply."""
        body = {
            "model": self.model,
            "prompt": prompt_ids,
            "max_tokens": self._max_tokens,
            "ignore_eos": True,
            "echo": True,
            "logprobs": _TOP_LOGPROBS,
            "logit_bias": dict.fromkeys(self._token_names.banned_ids, -100),  # logprobs are taken before the bias
            "temperature": 1,  # a greedy reply tends to repeat itself
            "seed": 0,
            "cache_salt": uuid.uuid4().hex,
        }
        try:
            response = self._server.request("POST", "/v1/completions", body)
        except BadRequest as error:
            if "logit_bias" in str(error):
                raise self._vocabulary_error("it has more ids") from error
            raise
        logprobs: Json = response["choices"][0]["logprobs"]
        return logprobs

    def _read_max_model_len(self) -> int:
        match self._server.request("POST", "/tokenize", {"prompt": "a"}):
            case {"max_model_len": int(max_model_len)}:
                return max_model_len
        raise StartupError(f"{self._server.url}/tokenize gives no max_model_len: is `freetoken serve` running there?")

    def _tokenize(self, text: str) -> list[int]:
        token_ids: list[int] = self._server.request("POST", "/tokenize", {"prompt": text})["tokens"]
        if token_ids != self._tokenizer.encode(text, verbose=False):
            raise self._vocabulary_error("it gives the same text other token ids")
        return token_ids

    def _long_prompt(self) -> list[int]:
        """Varied text, so long that all of its scored tokens lie past the sliding window, if the context allows."""
        length = _MIN_LONG_PROMPT_TOKENS
        if self.sliding_window and self.sliding_window <= _MAX_WINDOW:
            length = max(length, self.sliding_window + _SCORED_PROMPT_TOKENS)
        length = min(length, self._max_model_len - self._max_tokens)
        text = "\n\n".join(prompt.text for prompt in read_prompts(DEFAULT_PROMPTS_FILE))
        token_ids = self._tokenize(text)
        return list(islice(chain(token_ids, cycle(token_ids[1:])), length))  # a BOS token is not repeated

    def _vocabulary_error(self, evidence: str) -> StartupError:
        return StartupError(f"{self.reference} has another vocabulary than the served {self.model}: {evidence}")


def summarize(scored_tokens: Iterable[ScoredToken], tolerance: float) -> list[Row]:
    """One row for each task and phase, so that a fault in only one of them is not averaged away."""
    groups: defaultdict[tuple[str, Phase], list[ScoredToken]] = defaultdict(list)
    for token in scored_tokens:
        groups[token.task, token.phase].append(token)
    rows = []
    for (task, phase), tokens in groups.items():
        differences = [difference for token in tokens for difference in token.differences]
        mean_difference = fmean(differences)
        row = Row(
            task=task,
            phase=phase,
            context=max(token.context for token in tokens),
            tokens=len(tokens),
            mean_difference=mean_difference,
            max_difference=max(differences),
            same_top_token=fmean(token.same_top_token for token in tokens),
            verdict="agrees" if mean_difference <= tolerance else "different",
        )
        rows.append(row)
    return rows


def _read_text_config(folder: Path) -> dict[str, Any]:
    config = read_hf_config(folder)
    if config.get(NEEDS_REMOTE_CODE):
        raise StartupError(f"the model in {folder} needs code of its own, which --reference does not run")
    text_config: dict[str, Any] = config.get("text_config") or config
    return text_config
