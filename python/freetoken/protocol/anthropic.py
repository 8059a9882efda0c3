"""POST /v1/messages, and its count_tokens."""

from collections.abc import AsyncIterator, Iterator
from typing import Annotated, Any, Literal

import msgspec
from pydantic import AliasChoices, BeforeValidator, Field

from freetoken.errors import RequestError
from freetoken.message import Chat, Constraint, SamplingDefaults, TextMsg, TokenizeMsg, Usage
from freetoken.protocol.base import Adapter, Event, Generation
from freetoken.protocol.blocks import Block, Blocks
from freetoken.protocol.body import SUPPORTED, Body, Json, Many, member, only
from freetoken.protocol.content import Content
from freetoken.protocol.conversation import Choosing, ConversationFields, Function, call, turn, with_whole_turns
from freetoken.protocol.errors import anthropic_error_body
from freetoken.protocol.fields import MaxTokens, Stops
from freetoken.protocol.structured import ResponseFormat
from freetoken.protocol.usage import timings

_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}
_STOP_REASONS = {"length": "max_tokens", "tool_calls": "tool_use"}


class ContentBlock(Body):
    type: Annotated[Literal["text", "thinking", "redacted_thinking", "tool_use", "tool_result"], SUPPORTED] = "text"
    text: str = ""
    thinking: str = ""
    id: str = ""  # this and the next two are of a tool_use
    name: str = ""
    input: Json = {}
    tool_use_id: str = ""  # and these of a tool_result
    content: Content = ""
    is_error: bool = False


class Turn(Body):
    role: Literal["user", "assistant", "system"]
    content: Annotated[
        Many[ContentBlock],
        BeforeValidator(
            lambda content: [{"text": content}] if isinstance(content, str) else content,
            json_schema_input_type=str | list[ContentBlock],
        ),
    ]

    def as_turns(self) -> Iterator[Json]:
        """Results come first, as turns of their own."""
        results = [block for block in self.content if block.type == "tool_result"]
        for result in results:
            yield turn("tool", "Error: " * result.is_error + result.content, tool_call_id=result.tool_use_id)
        text = "\n".join(block.text for block in self.content if block.type == "text")
        thought = "\n".join(block.thinking for block in self.content if block.type == "thinking")
        calls = [call(block.id, block.name, block.input) for block in self.content if block.type == "tool_use"]
        if text or not results:
            yield turn(self.role, text, reasoning_content=thought, tool_calls=calls)


class AnthropicTool(Function):
    type: Annotated[Literal["custom"], SUPPORTED] = "custom"


class AnthropicChoice(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    def choosing(self) -> Choosing:
        if self.type == "tool":
            return Choosing("required", [self.name], parallel=False)
        return Choosing("required" if self.type == "any" else self.type, None, not self.disable_parallel_tool_use)


class OutputConfig(Body):
    format: ResponseFormat | None = None
    effort: Any = None


class MessagesFields(ConversationFields):
    """Those that decide the prompt."""

    model: str | None = None
    messages: Many[Turn] = Field(min_length=1)
    system: Content = ""
    tools: Many[AnthropicTool] = []
    tool_choice: AnthropicChoice = AnthropicChoice()
    thinking: Any = None
    output_config: OutputConfig = OutputConfig()
    mcp_servers: Annotated[Any, only([])] = None

    def chat(self) -> Chat:
        turns = [turn("system", self.system)] * bool(self.system)
        turns += with_whole_turns(each for message in self.messages for each in message.as_turns())
        thinks = None if (kind := member(self.thinking, "type")) is None else kind != "disabled"
        return self.conversation(
            "messages", turns, self.tools, self.tool_choice.choosing(), self.output_config.effort, thinks
        )


class MessagesBody(MessagesFields, Adapter):
    max_tokens: MaxTokens | None = None
    stop: Stops = Field([], validation_alias=AliasChoices("stop_sequences", "stop"))
    output_format: ResponseFormat | None = None  # the older name of output_config.format

    def constraints(self) -> list[Constraint]:
        formats = {"output_config.format": self.output_config.format, "output_format": self.output_format}
        asked = [each for field, given in formats.items() if given for each in given.constraints(field)]
        return asked + super().constraints()

    def to_engine(self, defaults: SamplingDefaults) -> TokenizeMsg:
        return self.request([self.chat()], defaults, self.max_tokens)

    def whole(self, generation: Generation, choices: list[TextMsg]) -> Json:
        (reply,) = choices
        content = [_block(block) for block in Blocks.of(reply.parts)]
        return _message(generation) | {"content": content} | _stop(reply) | _counts(reply)

    async def events(self, generation: Generation) -> AsyncIterator[Event]:
        yield _event("message_start", message=_message(generation))
        blocks = Blocks()
        async for piece in generation.events:
            for change, block in blocks.add(piece.parts, last=piece.finish_reason is not None):
                if change == "open":
                    yield _event("content_block_start", index=block.index, content_block=_block(block))
                elif change == "delta":
                    kind, key = _DELTAS[block.kind]
                    yield _event("content_block_delta", index=block.index, delta={"type": kind, key: block.pieces[-1]})
                else:
                    yield _event("content_block_stop", index=block.index)
            if piece.finish_reason:
                yield _event("message_delta", delta=_stop(piece), **_counts(piece))
        yield _event("message_stop")

    def failure(self, error: RequestError) -> Event:
        return "error", anthropic_error_body(error)


def _event(kind: str, **fields: Any) -> Event:
    return kind, {"type": kind, **fields}


def _message(generation: Generation) -> Json:
    return {
        "id": f"msg_{generation.id}",
        "type": "message",
        "role": "assistant",
        "model": generation.model,
        "content": [],
        "stop_reason": None,
        "stop_sequence": None,
        "usage": _usage(Usage(generation.prompt_tokens)),
    }


def _block(block: Block) -> Json:
    if block.kind == "call":
        arguments = msgspec.Raw(block.text or "{}")
        return {"type": "tool_use", "id": f"toolu_{block.id}", "name": block.name, "input": arguments}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    return {"type": "text", "text": block.text}


def _stop(reply: TextMsg) -> Json:
    reason = _STOP_REASONS.get(reply.finish_reason or "", "stop_sequence" if reply.stop_string else "end_turn")
    return {"stop_reason": reason, "stop_sequence": reply.stop_string if reason == "stop_sequence" else None}


def _counts(reply: TextMsg) -> Json:
    assert reply.usage
    return {"usage": _usage(reply.usage), "timings": timings([reply.usage], 1)}


def _usage(usage: Usage) -> Json:
    """Anthropic's input_tokens leaves out those that were cached."""
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
    }
