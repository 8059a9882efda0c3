"""POST /v1/responses, with nothing stored."""

import itertools
from collections.abc import AsyncIterator, Iterator
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator

from freetoken.errors import RequestError
from freetoken.message import Constraint, SamplingDefaults, TextMsg, TokenizeMsg
from freetoken.protocol.base import Adapter, Event, Generation
from freetoken.protocol.blocks import Block, Blocks, Change
from freetoken.protocol.body import SUPPORTED, Body, Json, Many, member, only
from freetoken.protocol.content import Content
from freetoken.protocol.conversation import ConversationFields, Function, call, turn, with_whole_turns
from freetoken.protocol.errors import error_body
from freetoken.protocol.fields import MaxTokens
from freetoken.protocol.structured import ResponseFormat
from freetoken.protocol.tools import ToolChoice, limited
from freetoken.protocol.usage import timings

_STREAMS = {"text": "output_text", "reasoning": "reasoning_text", "call": "function_call_arguments"}


class Item(Body):
    type: Annotated[Literal["message", "reasoning", "function_call", "function_call_output"], SUPPORTED] = "message"
    role: Literal["system", "developer", "user", "assistant"] = "user"
    content: Content = ""
    summary: Content = ""
    call_id: str = ""
    name: str = ""
    arguments: str = ""
    output: Content = ""

    @model_validator(mode="after")
    def _infer_type(self) -> "Item":
        given = self.model_fields_set
        if "type" not in given and "call_id" in given:
            self.type = "function_call_output" if "output" in given else "function_call"
        elif "type" not in given and "summary" in given:
            self.type = "reasoning"
        if self.type == "message" and "content" not in given:
            raise ValueError("needs content: nothing is stored here that an id could refer to")
        return self

    def as_turn(self) -> Json:
        match self.type:
            case "reasoning":
                return turn("assistant", reasoning_content=self.content or self.summary)
            case "function_call":
                return turn("assistant", tool_calls=[call(self.call_id, self.name, self.arguments)])
            case "function_call_output":
                return turn("tool", self.output, tool_call_id=self.call_id)
        return turn(self.role, self.content)


class ToolKind(Body):
    type: Annotated[Literal["function"], SUPPORTED] = "function"


class ResponsesTool(Function, ToolKind):
    """The type is checked first, so that a built-in tool is refused as that and not for its lack of a name."""


class TextOptions(Body):
    format: ResponseFormat | None = None


class ResponsesBody(ConversationFields, Adapter):
    input: Annotated[
        Many[Item],
        BeforeValidator(
            lambda given: [{"content": given}] if isinstance(given, str) else given,
            json_schema_input_type=str | list[Item],
        ),
    ] = []
    instructions: str | None = None
    max_output_tokens: MaxTokens | None = None
    tools: Many[ResponsesTool] = []
    tool_choice: ToolChoice | None = None
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: Any = None
    metadata: Json = Field({}, description="Returned as it came.")

    previous_response_id: Annotated[Any, only()] = None
    stored_conversation: Annotated[Any, only()] = Field(None, alias="conversation")
    prompt: Annotated[Any, only()] = None
    background: Annotated[bool, only(False)] = False

    def constraints(self) -> list[Constraint]:
        return (self.text.format.constraints("text.format") if self.text.format else []) + super().constraints()

    def to_engine(self, defaults: SamplingDefaults) -> TokenizeMsg:
        turns = [turn("system", self.instructions)] if self.instructions else []
        if not (turns := turns + with_whole_turns(item.as_turn() for item in self.input)):
            raise RequestError("input: field required", "input")
        choosing = limited(self.tool_choice, self.parallel_tool_calls)
        chat = self.conversation("input", turns, self.tools, choosing, member(self.reasoning, "effort"))
        return self.request([chat], defaults, self.max_output_tokens)

    def whole(self, generation: Generation, choices: list[TextMsg]) -> Json:
        return self._response(generation) | _outcome(choices[0], Blocks.of(choices[0].parts))

    async def events(self, generation: Generation) -> AsyncIterator[Event]:
        response, blocks, numbers = self._response(generation), Blocks(), itertools.count()

        def event(name: str, fields: Json) -> Event:
            return name, {"type": name, "sequence_number": next(numbers)} | fields

        yield event("response.created", {"response": response})
        yield event("response.in_progress", {"response": response})
        try:
            async for piece in generation.events:
                for change in blocks.add(piece.parts, last=piece.finish_reason is not None):
                    for name, fields in _changes(change):
                        yield event(f"response.{name}", {"output_index": change[1].index} | fields)
                if piece.finish_reason:
                    response = response | _outcome(piece, blocks.all)
                    yield event(f"response.{response['status']}", {"response": response})
        except RequestError as error:
            # The API's own error event is flat, but OpenAI's clients raise only for a nested one.
            yield event(
                "error", {"message": error.message, "code": error.code, "param": error.param} | error_body(error)
            )

    def _response(self, generation: Generation) -> Json:
        mode, among, _ = limited(self.tool_choice, True)
        named = [{"type": "function", "name": name} for name in among or ()]
        allowed = {"type": "allowed_tools", "mode": mode, "tools": named}
        return {
            "id": f"resp_{generation.id}",
            "object": "response",
            "created_at": generation.created,
            "model": generation.model,
            "status": "in_progress",
            "output": [],
            "error": None,
            "incomplete_details": None,
            "usage": None,
            "store": False,
            "tool_choice": mode if among is None else named[0] if (mode, len(named)) == ("required", 1) else allowed,
        } | self.model_dump(
            include={
                "instructions",
                "max_output_tokens",
                "metadata",
                "parallel_tool_calls",
                "temperature",
                "tools",
                "top_p",
            }
        )


def _changes(change: Change) -> Iterator[tuple[str, Json]]:
    kind, block = change
    is_call, stream = block.kind == "call", _STREAMS[block.kind]
    place = {"item_id": _item_id(block)} | ({} if is_call else {"content_index": 0})
    extras: Json = {"name": block.name} if is_call else {"logprobs": []} if block.kind == "text" else {}
    if kind == "open":
        yield (
            "output_item.added",
            {"item": _item(block) | {"status": "in_progress"} | ({} if is_call else {"content": []})},
        )
        if not is_call:
            yield "content_part.added", place | {"part": _part(block)}
    elif kind == "delta":
        yield f"{stream}.delta", place | {"delta": block.pieces[-1]} | ({} if is_call else extras)
    else:
        yield f"{stream}.done", place | {"arguments" if is_call else "text": block.text} | extras
        if not is_call:
            yield "content_part.done", place | {"part": _part(block)}
        yield "output_item.done", {"item": _item(block)}


def _item_id(block: Block) -> str:
    return {"text": "msg_", "reasoning": "rs_", "call": "fc_"}[block.kind] + block.id


def _part(block: Block) -> Json:
    return {"type": _STREAMS[block.kind], "text": block.text} | ({"annotations": []} if block.kind == "text" else {})


def _item(block: Block) -> Json:
    item = {"id": _item_id(block), "status": "incomplete" if block.retracted else "completed"}
    if block.kind == "call":
        return item | {
            "type": "function_call",
            "call_id": f"call_{block.id}",
            "name": block.name,
            "arguments": block.text,
        }
    kind: Json = (
        {"type": "message", "role": "assistant"} if block.kind == "text" else {"type": "reasoning", "summary": []}
    )
    return item | kind | {"content": [_part(block)]}


def _outcome(reply: TextMsg, blocks: list[Block]) -> Json:
    assert reply.usage
    usage, cut_short = reply.usage, reply.finish_reason == "length"
    return {
        "status": "incomplete" if cut_short else "completed",
        "incomplete_details": {"reason": "max_output_tokens"} if cut_short else None,
        "output": [_item(block) for block in blocks if not block.retracted],
        "usage": {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        },
        "timings": timings([usage], 1),
    }
