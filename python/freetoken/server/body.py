"""Reading a JSON request body into a checked model."""

import codecs
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from pydantic_core import ErrorDetails, from_json

from freetoken.errors import RequestError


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


def parse_body(raw: bytes, model: type[B]) -> B:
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
