"""From a request's prompt to token ids that the scheduler can trust."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from jinja2 import TemplateError

from freetoken.errors import RequestError
from freetoken.message import Chat, GenerateMsg, TokenizeMsg

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class Encoder:
    def __init__(self, tokenizer: "PreTrainedTokenizerBase", max_model_len: int, vocab_size: int) -> None:
        self._tokenizer = tokenizer
        self._max_prompt = max_model_len - 1  # the reply needs a place too
        self._vocab_size = vocab_size

    def __call__(self, msg: TokenizeMsg) -> GenerateMsg:
        field = "messages" if isinstance(msg.prompt, Chat) else "prompt"
        ids = self._encode(msg.prompt)
        if not ids:
            raise RequestError(f"{field}: the prompt has no tokens", field)
        if len(ids) > self._max_prompt:
            message = f"prompt is too long: {len(ids)} tokens > {self._max_prompt} maximum"
            raise RequestError(message, field, "context_length_exceeded")
        self._check_ids(field, ids)
        self._check_ids("logit_bias", msg.params.logit_bias)
        self._check_ids("stop_token_ids", msg.params.stop_token_ids)
        return GenerateMsg(msg.uid, ids, msg.params)

    def _encode(self, prompt: str | list[int] | Chat) -> list[int]:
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
            if not 0 <= token < self._vocab_size:
                raise RequestError(f"{field}: token id {token} is not between 0 and {self._vocab_size - 1}", field)
