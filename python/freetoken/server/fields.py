"""The request fields that chat and completions share."""

from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, Strict

from freetoken.message import SamplingParams
from freetoken.server.body import Body
from freetoken.settings import MAX_DRAFT_TOKENS

MAX_LOGPROBS = 20
_INT32_MAX = 2**31 - 1

TokenId = Annotated[int, Field(ge=0, le=_INT32_MAX)]
# Clients send huge values to mean "no limit". The scheduler cuts them to the context that is left.
MaxTokens = Annotated[int, Field(ge=1), AfterValidator(lambda count: min(count, _INT32_MAX))]


def only(*neutral: object) -> AfterValidator:
    """For a field that would change the answer and that we cannot honour: refuse it, unless it asks for nothing."""

    def check(value: object) -> object:
        if value not in neutral:
            raise ValueError("this server does not support it")
        return value

    return AfterValidator(check)


def _draft_length(value: object) -> int | None:
    if not isinstance(value, int) or not 0 <= value <= MAX_DRAFT_TOKENS:
        raise ValueError(f"must be true, false, or a draft length from 0 to {MAX_DRAFT_TOKENS}")
    return None if value is True else int(value)


def _stop_list(value: object) -> object:
    return [value] if isinstance(value, str) else value


class StreamOptions(Body):
    include_usage: bool = False


class GenerationBody(Body):
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    temperature: float = Field(1.0, ge=0, le=2)
    top_k: int = Field(0, ge=-1, le=_INT32_MAX)
    top_p: float = Field(1.0, ge=0, le=1)
    min_p: float = Field(0.0, ge=0, le=1)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    logit_bias: dict[Annotated[TokenId, Strict(False)], Annotated[float, Field(ge=-100, le=100)]] = {}

    stop: Annotated[list[str], BeforeValidator(_stop_list)] = []
    stop_token_ids: list[TokenId] = []
    ignore_eos: bool = False

    speculation: Annotated[int | None, BeforeValidator(_draft_length)] = None
    cache_salt: str = ""

    n: Annotated[int, only(1)] = 1
    min_tokens: Annotated[int, only(0)] = 0
    presence_penalty: Annotated[float, only(0)] = 0
    frequency_penalty: Annotated[float, only(0)] = 0
    repetition_penalty: Annotated[float, only(1)] = 1
    guidance_scale: Annotated[float, only(1)] = 1
    response_format: Annotated[Any, only({"type": "text"})] = None
    structured_outputs: Annotated[Any, only({})] = None

    def sampling_params(self, max_tokens: int | None, logprobs: int | None) -> SamplingParams:
        return SamplingParams(
            max_tokens=max_tokens,
            temperature=self.temperature,
            top_k=max(self.top_k, 0),
            top_p=self.top_p,
            min_p=self.min_p,
            seed=self.seed,
            logit_bias=self.logit_bias,
            logprobs=logprobs,
            stop_token_ids=self.stop_token_ids,
            ignore_eos=self.ignore_eos,
            speculation=self.speculation,
            cache_salt=self.cache_salt,
        )
