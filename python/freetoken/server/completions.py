"""POST /v1/completions."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from freetoken.message import SamplingParams, TokenLogprob
from freetoken.server.fields import MAX_LOGPROBS, MaxTokens, only
from freetoken.server.openai import Adapter, Json, token_text


def _one_prompt(prompt: Any) -> Any:
    if isinstance(prompt, list) and len(prompt) == 1 and isinstance(prompt[0], str | list):
        prompt = prompt[0]
    is_ids = isinstance(prompt, list) and all(type(token) is int and 0 <= token < 2**31 for token in prompt)
    if not is_ids and not isinstance(prompt, str):
        raise ValueError("must be one string, or one list of token ids")
    if not prompt:
        raise ValueError("must not be empty")
    return prompt


class CompletionBody(Adapter):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    prompt: Annotated[str | list[int], BeforeValidator(_one_prompt)]
    max_tokens: MaxTokens = 16
    logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)

    echo: Annotated[bool, only(False)] = False
    best_of: Annotated[int, only(1)] = 1
    suffix: Annotated[str, only("")] = ""

    def to_engine(self) -> tuple[str | list[int], SamplingParams]:
        return self.prompt, self.sampling_params(self.max_tokens, self.logprobs)

    def choice(self, text: str, logprobs: list[TokenLogprob]) -> Json:
        if self.logprobs is None:
            return {"text": text, "logprobs": None}
        table = {
            "tokens": [token_text(token) for token in logprobs],
            "token_logprobs": [token.logprob for token in logprobs],
            # The chosen token is always listed, even if it is not among the likeliest.
            "top_logprobs": [{token_text(each): each.logprob for each in [*token.top, token]} for token in logprobs],
            "text_offset": [token.offset for token in logprobs],
        }
        return {"text": text, "logprobs": table}
