"""The request fields that every API shares."""

import json
from typing import Annotated, Any, Literal

from msgspec.structs import asdict
from pydantic import AfterValidator, AliasChoices, BeforeValidator, Field, Strict

from freetoken.errors import RequestError
from freetoken.message import Constraint, Prompt, SamplingDefaults, SamplingParams, TokenizeMsg
from freetoken.protocol.body import Body, only
from freetoken.protocol.content import joined_text
from freetoken.protocol.structured import ResponseFormat, StructuredOutputs, the_constraint
from freetoken.runtime import limits
from freetoken.settings import MAX_DRAFT_TOKENS

MAX_LOGPROBS = 20
_INT32_MAX = 2**31 - 1

TokenId = Annotated[int, Field(ge=0, le=_INT32_MAX)]
# Clients send huge values, or llama-server's -1, to mean "no limit". The scheduler cuts them to the context left.
MaxTokens = Annotated[int, Field(ge=-1), AfterValidator(lambda count: count if 0 <= count < _INT32_MAX else _INT32_MAX)]
Stops = Annotated[
    list[Annotated[str, Field(max_length=limits.STOP_CHARACTERS)]],
    Field(max_length=limits.STOPS),
    BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop, json_schema_input_type=str | list[str]),
]


def _draft_length(value: object) -> int | None:
    if not isinstance(value, int) or not 0 <= value <= MAX_DRAFT_TOKENS:
        raise ValueError(f"must be true, false, or a draft length from 0 to {MAX_DRAFT_TOKENS}")
    return None if value is True else int(value)


class Prediction(Body):
    type: Literal["content"]
    content: Annotated[str, joined_text("")]


class GenerationBody(Body):
    model: str | None = None
    stream: bool = False

    # None: the checkpoint's SamplingDefaults
    temperature: float | None = Field(None, ge=0, le=2)
    top_k: int | None = Field(None, ge=-1, le=_INT32_MAX)
    top_p: float | None = Field(None, ge=0, le=1)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(
        None, ge=0.01, le=100, validation_alias=AliasChoices("repetition_penalty", "repeat_penalty")
    )

    presence_penalty: float = Field(0.0, ge=-2, le=2)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    guidance_scale: float = Field(1.0, ge=-100, le=100)
    negative_prompt: str | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    grammar: str = ""  # this and the next are llama-server's
    json_schema: dict[str, Any] | None = None
    seed: (
        Annotated[int, Field(ge=-(2**63), lt=2**64), AfterValidator(lambda seed: None if seed == -1 else seed)] | None
    ) = None
    logit_bias: Annotated[
        dict[Annotated[TokenId, Strict(False)], Annotated[float, Field(ge=-100, le=100)]],
        Field(fail_fast=True),
        BeforeValidator(lambda bias: {} if bias == [] else bias),
    ] = {}

    min_tokens: int = Field(0, ge=0, le=_INT32_MAX)
    stop: Stops = []
    stop_token_ids: list[TokenId] = Field([], fail_fast=True)
    ignore_eos: bool = False

    speculation: Annotated[int | None, BeforeValidator(_draft_length, json_schema_input_type=bool | int)] = None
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

    def constraints(self) -> list[Constraint]:
        formats = self.response_format.constraints("response_format") if self.response_format else []
        formats += [Constraint("grammar", self.grammar, "grammar")] * bool(self.grammar)
        formats += [Constraint("json", json.dumps(self.json_schema), "json_schema")] * (self.json_schema is not None)
        return formats + (self.structured_outputs.constraints() if self.structured_outputs else [])

    def request(
        self,
        prompts: list[Prompt],
        defaults: SamplingDefaults,
        max_tokens: int | None,
        n: int = 1,
        logprobs: int | None = None,
        echo: bool = False,
        traced: bool = False,
    ) -> TokenizeMsg:
        if len(prompts) * n > limits.ALL_CHOICES:
            raise RequestError(f"n: with the prompts, it makes more than {limits.ALL_CHOICES} choices", "n")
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
            n=n,
            stop=[stop for stop in self.stop if stop],
            echo=echo,
            negative_prompt=self.negative_prompt,
            constraint=the_constraint(self.constraints()),
            prediction=self.prediction.content if self.prediction else "",
            traced=traced,
        )
