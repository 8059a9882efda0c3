"""The ways of asking for structured output: the formats of OpenAI and Anthropic, and vLLM's `structured_outputs`."""

import json
from typing import Any, Literal

from pydantic import ConfigDict, Field, model_validator

from freetoken.errors import RequestError
from freetoken.message import Constraint
from freetoken.protocol.body import Body
from freetoken.runtime import limits

_ANY_OBJECT = {"type": "object"}


class JsonSchema(Body):
    definition: dict[str, Any] = Field(alias="schema")


class ResponseFormat(Body):
    """Chat completions nest the schema in `json_schema`. Other APIs, and llama.cpp, have it at the top."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchema | None = None
    definition: dict[str, Any] | None = Field(None, alias="schema")

    def constraints(self, field: str) -> list[Constraint]:
        if self.type == "json_schema" and self.json_schema:
            return [Constraint("json", json.dumps(self.json_schema.definition), f"{field}.json_schema.schema")]
        if self.type == "json_schema" and self.definition is None:
            missing = f"{field}.{'json_schema' if field == 'response_format' else 'schema'}"
            raise RequestError(f"{missing}: field required", missing)
        if self.type == "text" and "type" not in self.model_fields_set and self.model_fields_set:
            raise RequestError(f"{field}.type: field required", f"{field}.type")
        schema = _ANY_OBJECT if self.definition is None else self.definition
        return [] if self.type == "text" else [Constraint("json", json.dumps(schema), field)]


class StructuredOutputs(Body):
    model_config = ConfigDict(extra="forbid")  # a misspelled constraint must not pass for none

    definition: Any = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: list[str] | None = Field(None, min_length=1, fail_fast=True)
    grammar: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _few(cls, fields: Any) -> Any:
        """Or else each unknown one would be made into an error."""
        if isinstance(fields, dict) and len(fields) > 100:
            raise ValueError("has too many fields")
        return fields

    def constraints(self) -> list[Constraint]:
        schema = self.definition
        asked: dict[str, tuple[Any, str | None]] = {
            "json": ("json", schema if schema is None or isinstance(schema, str) else json.dumps(schema)),
            "json_object": ("json", json.dumps(_ANY_OBJECT) if self.json_object else None),
            "regex": ("regex", self.regex),
            "choice": ("choice", json.dumps(self.choice) if self.choice else None),
            "grammar": ("grammar", self.grammar),
        }
        return [
            Constraint(kind, text, f"structured_outputs.{name}")
            for name, (kind, text) in asked.items()
            if text is not None
        ]


def check_schema_size(field: str, characters: int) -> None:
    if characters > limits.SCHEMA_CHARACTERS:
        raise RequestError(f"{field}: longer than {limits.SCHEMA_CHARACTERS} characters", field)


def the_constraint(asked: list[Constraint]) -> Constraint | None:
    if len(asked) > 1:
        raise RequestError(f"{asked[1].field}: cannot be combined with {asked[0].field}", asked[1].field)
    if asked:
        check_schema_size(asked[0].field, len(asked[0].text))
    return asked[0] if asked else None
