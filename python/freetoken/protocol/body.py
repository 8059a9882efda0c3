"""Reading a JSON request body into a checked model."""

import codecs
from typing import Annotated, Any, TypeAlias, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)
from pydantic_core import ErrorDetails, from_json

from freetoken.errors import RequestError
from freetoken.runtime import limits

Json: TypeAlias = dict[str, Any]


class Body(BaseModel):
    """Types are strict, unknown fields are ignored, and null means the same as leaving a field out."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            raise ValueError("must be a JSON object")
        return {name: value for name, value in fields.items() if value is not None}


B = TypeVar("B", bound=Body)
Many: TypeAlias = Annotated[list[B], Field(max_length=limits.MESSAGES, fail_fast=True)]


def only(*neutral: object) -> AfterValidator:
    """For a field that would change the answer and that we cannot honour: refuse it, unless it asks for nothing."""

    def check(value: object) -> object:
        if value not in neutral:
            raise ValueError("this server does not support it")
        return value

    return AfterValidator(check)


def _name_the_unsupported(value: object, validate: ValidatorFunctionWrapHandler) -> object:
    try:
        return validate(value)
    except ValidationError as error:
        raise ValueError(f"{value!r:.80} is not supported: {error.errors()[0]['msg'].lower()}") from None


SUPPORTED = WrapValidator(_name_the_unsupported)  # for a Literal of the kinds that we have, out of those that exist


def member(hint: object, name: str) -> Any:
    """Of an object that is only a hint, and so may be anything."""
    return hint.get(name) if isinstance(hint, dict) else None


def parse_body(raw: bytes, model: type[B]) -> B:
    if sum(map(raw.count, b"[{:")) > limits.BODY_MARKS:
        raise RequestError(f"the body has more than {limits.BODY_MARKS} brackets and colons", status=413)
    try:
        fields = from_json(raw.removeprefix(codecs.BOM_UTF8))
    except ValueError as error:
        raise RequestError(f"the body is not valid JSON: {error}") from error
    try:
        return model.model_validate(fields)
    except ValidationError as error:
        raise _explain(error.errors()[0]) from error


def _explain(problem: ErrorDetails) -> RequestError:
    steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in problem["loc"] if step != "[key]")
    path = "".join(steps).removeprefix(".")
    cause = problem["msg"].removeprefix("Value error, ")
    return RequestError(f"{path or 'the body'}: {cause[0].lower()}{cause[1:]}", path or None)
