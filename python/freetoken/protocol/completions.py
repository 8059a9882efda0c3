"""POST /v1/completions."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from freetoken.message import SamplingDefaults, TextMsg, TokenizeMsg, TokenLogprob
from freetoken.protocol.blocks import Blocks
from freetoken.protocol.body import Json, only
from freetoken.protocol.fields import MAX_LOGPROBS, MaxTokens
from freetoken.protocol.openai import ChoicesAdapter, token_text
from freetoken.runtime import limits


def _is_ids(value: object) -> bool:
    return isinstance(value, list) and all(type(token) is int and 0 <= token < 2**31 for token in value)


def _prompt_list(value: Any) -> Any:
    prompts = value if isinstance(value, list) and not _is_ids(value) else [value]
    if not all(isinstance(prompt, str) or _is_ids(prompt) for prompt in prompts):
        raise ValueError("must be a string, a list of token ids, or a list of those")
    if not all(prompts):
        raise ValueError("must not be empty")
    return prompts


class CompletionBody(ChoicesAdapter):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    prompt: Annotated[
        list[str | list[int]],
        BeforeValidator(_prompt_list, json_schema_input_type=str | list[int] | list[str | list[int]]),
    ] = Field(max_length=limits.PROMPTS)
    max_tokens: MaxTokens = 16
    logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)
    echo: bool = False

    best_of: Annotated[int, only(1)] = 1
    suffix: Annotated[str, only("")] = ""

    def to_engine(self, defaults: SamplingDefaults) -> TokenizeMsg:
        return self.request(
            [*self.prompt], defaults, self.max_tokens, self.n, self.logprobs, self.echo, self.speculation_trace
        )

    def rendered(self, prompts: list[list[int]]) -> list[Json]:
        return [{"token_ids": ids} for ids in prompts]

    def chunk(self, piece: TextMsg, so_far: Blocks) -> Json:
        return self.choice(piece)

    def choice(self, reply: TextMsg) -> Json:
        text, logprobs = reply.text, reply.logprobs
        if self.logprobs is None:
            return {"text": text, "logprobs": None}
        table = {
            "tokens": [token_text(token) for token in logprobs],
            "token_logprobs": [token.logprob for token in logprobs],
            "top_logprobs": [_alternatives(token) for token in logprobs],
            "text_offset": [token.offset for token in logprobs],
        }
        return {"text": text, "logprobs": table}


def _alternatives(token: TokenLogprob) -> dict[str, float | None] | None:
    """The chosen token is always listed, even if it is not among the likeliest."""
    return None if token.logprob is None else {token_text(each): each.logprob for each in [*token.top, token]}
