"""The two ways of asking for structured output: OpenAI's `response_format` and vLLM's `structured_outputs`."""

import json
from collections.abc import Iterator
from typing import Any, Literal

from pydantic import ConfigDict, Field

from freetoken.errors import RequestError
from freetoken.message import Constraint
from freetoken.server.body import Body

_ANY_OBJECT = {"type": "object"}


class JsonSchema(Body):
    definition: dict[str, Any] = Field(alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None
    definition: dict[str, Any] = Field(_ANY_OBJECT, alias="schema")  # llama.cpp's, with json_object


class StructuredOutputs(Body):
    model_config = ConfigDict(extra="forbid")  # a misspelled constraint must not pass for none

    definition: Any = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: list[str] | None = Field(None, min_length=1)
    grammar: str | None = None


def constraint_of(response_format: ResponseFormat | None, outputs: StructuredOutputs | None) -> Constraint | None:
    asked = [*_from_format(response_format), *_from_outputs(outputs)]
    if len(asked) > 1:
        raise RequestError(f"{asked[1].field}: cannot be combined with {asked[0].field}", asked[1].field)
    return asked[0] if asked else None


def _from_format(asked: ResponseFormat | None) -> Iterator[Constraint]:
    if asked and asked.type == "json_object":
        yield Constraint("json", json.dumps(asked.definition), "response_format")
    elif asked and asked.type == "json_schema":
        if asked.json_schema is None:
            raise RequestError("response_format.json_schema: field required", "response_format.json_schema")
        yield Constraint("json", json.dumps(asked.json_schema.definition), "response_format.json_schema.schema")


def _from_outputs(asked: StructuredOutputs | None) -> Iterator[Constraint]:
    if asked is None:
        return
    if (schema := asked.definition) is not None:
        yield Constraint("json", schema if isinstance(schema, str) else json.dumps(schema), "structured_outputs.json")
    if asked.json_object:
        yield Constraint("json", json.dumps(_ANY_OBJECT), "structured_outputs.json_object")
    if asked.regex is not None:
        yield Constraint("regex", asked.regex, "structured_outputs.regex")
    if asked.choice is not None:
        yield Constraint("choice", json.dumps(asked.choice), "structured_outputs.choice")
    if asked.grammar is not None:
        yield Constraint("grammar", asked.grammar, "structured_outputs.grammar")
