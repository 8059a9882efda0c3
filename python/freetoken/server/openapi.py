"""The OpenAPI document. Bodies are read by `parse_body` and not by FastAPI, which must so be told about them."""

from fastapi import FastAPI
from pydantic.json_schema import models_json_schema

from freetoken.protocol.body import Body, Json

_REFERENCE = "#/components/schemas/{model}"
OBJECT: Json = {"application/json": {"schema": {"type": "object"}}}
ARRAY: Json = {"application/json": {"schema": {"type": "array"}}}
STREAM: Json = {"text/event-stream": {"schema": {"type": "string"}}}
_ERROR = {"type": "object", "required": ["message", "type"], "properties": {"message": {"type": "string"}}}
_FAILURE = {"application/json": {"schema": {"type": "object", "required": ["error"], "properties": {"error": _ERROR}}}}


class Document:
    def __init__(self, app: FastAPI) -> None:
        self._bodies: list[type[Body]] = []
        self._routes = app.openapi
        app.openapi = self._whole  # type: ignore[method-assign]

    def operation(self, body: type[Body] | None, example: Json | None, reply: Json) -> Json:
        """For a route's `openapi_extra`."""
        operation: Json = {
            "responses": {
                "200": {"description": "The reply", "content": reply},
                "4XX": {"description": "The request was refused", "content": _FAILURE},
                "5XX": {"description": "The server is not serving, or has failed", "content": _FAILURE},
            }
        }
        if body:
            self._bodies.append(body)
            content = {"schema": {"$ref": _REFERENCE.format(model=body.__name__)}, "example": example}
            operation["requestBody"] = {"required": True, "content": {"application/json": content}}
        return operation

    def _whole(self) -> Json:
        document = self._routes()
        _, schemas = models_json_schema([(body, "validation") for body in self._bodies], ref_template=_REFERENCE)
        document.setdefault("components", {}).setdefault("schemas", {}).update(schemas["$defs"])
        return document
