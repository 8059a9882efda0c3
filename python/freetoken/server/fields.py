"""The request fields that chat and completions share."""

from typing import Annotated, Any, Literal

from msgspec.structs import asdict
from pydantic import AfterValidator, BeforeValidator, Field, Strict

from freetoken.errors import RequestError
from freetoken.message import Prompt, SamplingDefaults, SamplingParams, TokenizeMsg
from freetoken.server.body import Body
from freetoken.server.structured import ResponseFormat, StructuredOutputs, constraint_of
from freetoken.settings import MAX_DRAFT_TOKENS

MAX_LOGPROBS = 20
MAX_CHOICES = 128
_INT32_MAX = 2**31 - 1

TokenId = Annotated[int, Field(ge=0, le=_INT32_MAX)]
# Clients send huge values to mean "no limit". The scheduler cuts them to the context that is left.
MaxTokens = Annotated[int, Field(ge=0), AfterValidator(lambda count: min(count, _INT32_MAX))]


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


def _join_parts(content: object, separator: str) -> object:
    if not isinstance(content, list):
        return content
    for part in content:
        if not isinstance(part, dict) or part.get("type") != "text" or not isinstance(part.get("text"), str):
            raise ValueError('only parts of the form {"type": "text", "text": "..."} are supported')
    return separator.join(part["text"] for part in content)


Content = Annotated[str, BeforeValidator(lambda content: _join_parts(content, "\n"))]


class Prediction(Body):
    type: Literal["content"]
    content: Annotated[str, BeforeValidator(lambda content: _join_parts(content, ""))]


class StreamOptions(Body):
    include_usage: bool = False


class GenerationBody(Body):
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: int = Field(1, ge=1, le=MAX_CHOICES)

    # None: the checkpoint's SamplingDefaults
    temperature: float | None = Field(None, ge=0, le=2)
    top_k: int | None = Field(None, ge=-1, le=_INT32_MAX)
    top_p: float | None = Field(None, ge=0, le=1)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)

    presence_penalty: float = Field(0.0, ge=-2, le=2)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    guidance_scale: float = Field(1.0, ge=-100, le=100)
    negative_prompt: str | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    logit_bias: dict[Annotated[TokenId, Strict(False)], Annotated[float, Field(ge=-100, le=100)]] = {}

    min_tokens: int = Field(0, ge=0, le=_INT32_MAX)
    stop: Annotated[list[str], BeforeValidator(_stop_list)] = []
    stop_token_ids: list[TokenId] = []
    ignore_eos: bool = False

    speculation: Annotated[int | None, BeforeValidator(_draft_length)] = None
    prediction: Prediction | None = None
    cache_salt: str = ""

    # Other servers' fields that would change the answer
    use_beam_search: Annotated[bool, only(False)] = False
    guided_json: Annotated[Any, only()] = None
    guided_regex: Annotated[Any, only()] = None
    guided_choice: Annotated[Any, only()] = None
    guided_grammar: Annotated[Any, only()] = None
    bad_words: Annotated[Any, only([])] = None
    include_stop_str_in_output: Annotated[bool, only(False)] = False
    skip_special_tokens: Annotated[bool, only(True)] = True

    def request(
        self,
        prompts: list[Prompt],
        defaults: SamplingDefaults,
        max_tokens: int | None,
        logprobs: int | None,
        echo: bool = False,
    ) -> TokenizeMsg:
        if max_tokens == 0 and not echo:
            raise RequestError("max_tokens: must be greater than 0, except in a completion with echo", "max_tokens")
        if max_tokens is not None and self.min_tokens > max_tokens:
            raise RequestError(f"min_tokens: {self.min_tokens} is more than max_tokens, {max_tokens}", "min_tokens")
        if self.negative_prompt and "guidance_scale" not in self.model_fields_set:
            raise RequestError("negative_prompt: does nothing without guidance_scale", "negative_prompt")
        # A field that has the name of a sampling parameter is that parameter.
        given = {name: value for name, value in self if name in SamplingParams.__struct_fields__ and value is not None}
        special: dict[str, Any] = {
            "max_tokens": max_tokens,
            "logprobs": logprobs,
            "prompt_logprobs": echo and logprobs is not None,
        }
        return TokenizeMsg(
            uid=0,
            prompts=prompts,
            params=SamplingParams(**asdict(defaults) | given | special),
            n=self.n,
            stop=[stop for stop in self.stop if stop],
            echo=echo,
            negative_prompt=self.negative_prompt,
            constraint=constraint_of(self.response_format, self.structured_outputs),
            prediction=self.prediction.content if self.prediction else "",
        )
