"""From a request's prompt to token ids that the scheduler can trust."""

from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from freetoken.chat.capabilities import Dialect
from freetoken.chat.length import PIECE, check_length, too_long
from freetoken.chat.reasoning import Thinking
from freetoken.chat.reply_structure import Outline
from freetoken.chat.template import ChatTemplate
from freetoken.chat.tool_calls import Calling
from freetoken.errors import RequestError
from freetoken.grammar.trial import TrialCompiler
from freetoken.message import (
    Chat,
    Constraint,
    ConvertedMsg,
    ConvertMsg,
    GenerateMsg,
    Prompt,
    ReadyMsg,
    SamplingParams,
    TokenizeMsg,
)
from freetoken.runtime import limits

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class Encoder:
    def __init__(self, tokenizer: "PreTrainedTokenizerBase", dialect: Dialect, ready: ReadyMsg) -> None:
        self._tokenizer = tokenizer
        self._format = dialect.format
        self._template = ChatTemplate(tokenizer, dialect)
        self._ready = ready
        self._compile_grammar = None
        if ready.tokenizer_file:
            added_tokens = tokenizer.get_added_vocab()
            compiler = TrialCompiler(Path(ready.tokenizer_file), ready.vocab_size, ready.eos_token_ids, added_tokens)
            self._compile_grammar = lru_cache(256)(compiler.compile)

    def __call__(self, msg: TokenizeMsg) -> list[tuple[GenerateMsg, Outline]]:
        """One for each choice of each prompt."""
        self._check_params(msg.params)
        params, guided = msg.params, msg.params.guidance_scale != 1
        needed = int(params.max_tokens != 0)  # the reply needs a place too
        negative: list[int] = []
        if guided and msg.negative_prompt:
            negative, _ = self._checked("negative_prompt", msg.negative_prompt, needed)
        (predicted, prediction_length), copied = self._prediction(msg.prediction), 0

        requests: list[tuple[GenerateMsg, Outline]] = []
        for prompt in msg.prompts:
            ids, thinking = self._checked(prompt.field if isinstance(prompt, Chat) else "prompt", prompt, needed)
            twin = (negative or ids[-1:]) if guided else []
            if guided and len(ids) + len(twin) + 2 * needed > self._ready.max_guided_len:
                message = "guidance_scale: both prompts must fit in --kv-cache-tokens, and two rows in a step"
                raise RequestError(message, "guidance_scale")
            outline = Outline(thinking, self._calling(prompt, msg.constraint), msg.constraint)
            own = replace(params, grammar=self._grammar(outline))
            first = GenerateMsg(0, ids, own, twin, predicted, prediction_length, msg.request_id)
            if (copied := copied + msg.n * first.held_bytes) > limits.REQUEST_BYTES:
                raise RequestError("n: the request is too large to copy for so many choices", "n", status=413)
            for choice in range(msg.n):
                seeded = own if own.seed is None else replace(own, seed=(own.seed + choice) % 2**64)
                requests.append(
                    (replace(first, uid=msg.uid + len(requests), params=seeded, leads=not requests), outline)
                )
        return requests

    def convert(self, msg: ConvertMsg) -> ConvertedMsg:
        most = max(limits.CONVERTED_TOKENS, self._ready.max_model_len)
        encoded, field = [], "tokens" if msg.to_text else "prompt"
        for prompt in msg.prompts:
            encoded.append(self._encode("prompt", prompt, most, msg.add_special_tokens)[0])
            if (count := sum(map(len, encoded))) > most:
                raise too_long(count, most, field)
            if isinstance(prompt, list):
                self._check_ids(field, prompt)
        if msg.to_text:
            return ConvertedMsg(msg.uid, [], [self._decode(ids) for ids in encoded])
        return ConvertedMsg(msg.uid, encoded)

    def _decode(self, ids: list[int]) -> str:
        known = [token for token in ids if self._tokenizer.convert_ids_to_tokens(token) is not None]
        return str(self._tokenizer.decode(known, clean_up_tokenization_spaces=False))

    def _prediction(self, text: str) -> tuple[tuple[int, ...], int]:
        """As many tokens as the context could hold, and the count of all. Pieces bound the memory that this takes."""
        ids: list[int] = []
        for start in range(0, len(text), 8 * PIECE):
            ids += self._tokenizer.encode(text[start : start + 8 * PIECE], add_special_tokens=False, verbose=False)
        self._check_ids("prediction", ids)
        return tuple(ids[: self._ready.max_model_len]), len(ids)

    def _check_params(self, params: SamplingParams) -> None:
        """Check what depends on the vocabulary."""
        self._check_ids("logit_bias", params.logit_bias)
        self._check_ids("stop_token_ids", params.stop_token_ids)
        if params.min_tokens and len(set(params.stop_token_ids)) > self._ready.vocab_size // 2:
            raise RequestError("stop_token_ids: too many to rule out with min_tokens", "stop_token_ids")

    def _calling(self, prompt: Prompt, constraint: Constraint | None) -> Calling | None:
        if not isinstance(prompt, Chat) or not (tools := prompt.callable_tools()):
            return None
        enforced = prompt.needs_grammar or constraint is not None
        return Calling(self._format, tools, prompt.parallel, prompt.must_call, enforced)

    def _grammar(self, outline: Outline) -> str | None:
        if not (field := outline.constraint_field):
            return None
        if self._compile_grammar is None:
            raise RequestError(f"{field}: needs a model with a tokenizer.json and an EOS", field)
        return self._compile_grammar(outline)

    def _checked(self, field: str, prompt: Prompt, reply_tokens: int) -> tuple[list[int], Thinking | None]:
        most = self._ready.max_model_len - reply_tokens
        ids, thinking = self._encode(field, prompt, most)
        if not ids:
            raise RequestError(f"{field}: the prompt has no tokens", field)
        if len(ids) > most:
            raise too_long(len(ids), most, field)
        self._check_ids(field, ids)
        return ids, thinking

    def _encode(
        self, field: str, prompt: Prompt, most: int, add_special_tokens: bool = True
    ) -> tuple[list[int], Thinking | None]:
        if isinstance(prompt, Chat):
            return self._template(prompt, most)
        if isinstance(prompt, str):
            check_length(self._tokenizer, prompt, most, field)
            return list(self._tokenizer.encode(prompt, add_special_tokens=add_special_tokens, verbose=False)), None
        return prompt, None

    def _check_ids(self, field: str, ids: Iterable[int]) -> None:
        for token in ids:
            if not 0 <= token < self._ready.vocab_size:
                raise RequestError(
                    f"{field}: token id {token} is not between 0 and {self._ready.vocab_size - 1}", field
                )
