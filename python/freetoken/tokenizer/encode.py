"""From a request's prompt to token ids that the scheduler can trust."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from jinja2 import TemplateError
from msgspec.structs import replace

from freetoken.errors import RequestError
from freetoken.matchers import Matchers
from freetoken.message import Chat, Constraint, GenerateMsg, Prompt, ReadyMsg, SamplingParams, TokenizeMsg
from freetoken.tokenizer.constraint import ConstraintChecker

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class Encoder:
    def __init__(self, tokenizer: "PreTrainedTokenizerBase", ready: ReadyMsg) -> None:
        self._tokenizer = tokenizer
        self._ready = ready
        self._checker = None
        if ready.tokenizer_file:
            self._checker = ConstraintChecker(
                Matchers(Path(ready.tokenizer_file), ready.vocab_size, ready.eos_token_ids)
            )

    def __call__(self, msg: TokenizeMsg) -> list[GenerateMsg]:
        """One for each choice of each prompt."""
        params, guided = self._complete(msg.params, msg.constraint), msg.params.guidance_scale != 1
        needed = int(params.max_tokens != 0)  # the reply needs a place too
        negative = []
        if guided and msg.negative_prompt:
            negative = self._prompt_ids("negative_prompt", msg.negative_prompt, needed)
        prediction = self._tokenizer.encode(msg.prediction, add_special_tokens=False, verbose=False)
        self._check_ids("prediction", prediction)
        predicted = tuple(prediction[: self._ready.max_model_len])

        requests: list[GenerateMsg] = []
        for prompt in msg.prompts:
            ids = self._prompt_ids("messages" if isinstance(prompt, Chat) else "prompt", prompt, needed)
            twin = (negative or ids[-1:]) if guided else []
            if guided and len(ids) + len(twin) + 2 * needed > self._ready.max_guided_len:
                message = "guidance_scale: both prompts must fit in --kv-cache-tokens, and two rows in a step"
                raise RequestError(message, "guidance_scale")
            for choice in range(msg.n):
                seed = None if params.seed is None else (params.seed + choice) % 2**64
                requests.append(
                    GenerateMsg(
                        msg.uid + len(requests), ids, replace(params, seed=seed), twin, predicted, len(prediction)
                    )
                )
        return requests

    def _complete(self, params: SamplingParams, constraint: Constraint | None) -> SamplingParams:
        """Check what depends on the vocabulary, and add what only this process knows."""
        self._check_ids("logit_bias", params.logit_bias)
        self._check_ids("stop_token_ids", params.stop_token_ids)
        if params.min_tokens and len(set(params.stop_token_ids)) > self._ready.vocab_size // 2:
            raise RequestError("stop_token_ids: too many to rule out with min_tokens", "stop_token_ids")
        # Fine-tuned models often name the token that ends a turn only in the tokenizer, and not in their configs.
        eos = self._tokenizer.eos_token_id
        if not params.ignore_eos and isinstance(eos, int) and eos < self._ready.vocab_size:
            params = replace(params, stop_token_ids=[*params.stop_token_ids, eos])
        if constraint is None:
            return params
        if self._checker is None:
            raise RequestError(f"{constraint.field}: needs a model with a tokenizer.json and an EOS", constraint.field)
        return replace(params, grammar=self._checker.grammar_for(constraint))

    def _prompt_ids(self, field: str, prompt: Prompt, reply_tokens: int) -> list[int]:
        ids, most = self._encode(prompt), self._ready.max_model_len - reply_tokens
        if not ids:
            raise RequestError(f"{field}: the prompt has no tokens", field)
        if len(ids) > most:
            raise RequestError(
                f"prompt is too long: {len(ids)} tokens > {most} maximum", field, "context_length_exceeded"
            )
        self._check_ids(field, ids)
        return ids

    def _encode(self, prompt: Prompt) -> list[int]:
        if isinstance(prompt, list):
            return prompt
        text = self._render(prompt) if isinstance(prompt, Chat) else prompt
        # A chat template writes the special tokens itself.
        return list(self._tokenizer.encode(text, add_special_tokens=isinstance(prompt, str), verbose=False))

    def _render(self, chat: Chat) -> str:
        if not self._tokenizer.chat_template:
            raise RequestError("messages: this model has no chat template; use /v1/completions", "messages")
        try:
            return str(self._tokenizer.apply_chat_template(chat.messages, add_generation_prompt=True, tokenize=False))
        except (TemplateError, TypeError) as error:
            raise RequestError(f"messages: the model's chat template refused them: {error}", "messages") from error

    def _check_ids(self, field: str, ids: Iterable[int]) -> None:
        for token in ids:
            if not 0 <= token < self._ready.vocab_size:
                raise RequestError(
                    f"{field}: token id {token} is not between 0 and {self._ready.vocab_size - 1}", field
                )
