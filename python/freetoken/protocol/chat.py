"""POST /v1/chat/completions."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import AliasChoices, Field, model_validator

from freetoken.errors import RequestError
from freetoken.message import Chat, SamplingDefaults, TextMsg, TokenizeMsg, TokenLogprob
from freetoken.protocol.blocks import Block, Blocks
from freetoken.protocol.body import Body, Json, Many, member, only
from freetoken.protocol.content import Content
from freetoken.protocol.conversation import ConversationFields, Function, call, turn
from freetoken.protocol.fields import MAX_LOGPROBS, MaxTokens
from freetoken.protocol.openai import ChoicesAdapter, token_text
from freetoken.protocol.tools import ToolChoice, limited

_KEYS = {"reasoning": "reasoning_content", "text": "content"}


class CalledFunction(Body):
    name: str
    arguments: str | Json = ""


class ToolCall(Body):
    id: str = ""
    function: CalledFunction


class ChatMessage(Body):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Content | None = None
    name: str | None = None
    reasoning_content: Content | None = Field(None, validation_alias=AliasChoices("reasoning_content", "reasoning"))
    refusal: str | None = None
    tool_calls: Many[ToolCall] = []
    function_call: CalledFunction | None = None
    tool_call_id: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _lift_thinking(cls, fields: Any) -> Any:
        """Some clients replay it as a part of the content."""
        if not isinstance(parts := member(fields, "content"), list):
            return fields
        kinds = [member(part, "type") if member(part, "type") in ("thinking", "reasoning") else None for part in parts]
        thoughts = [part.get(kind, part.get("text", "")) for part, kind in zip(parts, kinds, strict=True) if kind]
        rest = [part for part, kind in zip(parts, kinds, strict=True) if not kind]
        return fields | {"content": rest, "reasoning_content": thoughts} if thoughts else fields

    def as_turn(self) -> Json:
        calls = self.tool_calls or ([ToolCall(function=self.function_call)] if self.function_call else [])
        return turn(
            self.role,
            self.content or self.refusal or "",
            name=self.name,
            reasoning_content=self.reasoning_content,
            tool_calls=[call(each.id, each.function.name, each.function.arguments) for each in calls],
            tool_call_id=self.tool_call_id,
        )


class ChatTool(Body):
    type: Literal["function"] = "function"
    function: Function


class ChatFields(ConversationFields):
    """Those that decide the prompt."""

    messages: Many[ChatMessage] = Field(min_length=1)
    tools: Many[ChatTool] = []
    tool_choice: ToolChoice | None = None
    parallel_tool_calls: bool = True
    reasoning_effort: Any = None

    def chat(self) -> Chat:
        for index, message in enumerate(self.messages):
            if message.role == "user" and message.content is None:
                raise RequestError(f"messages[{index}].content: field required", f"messages[{index}].content")
        return self.conversation(
            "messages",
            [message.as_turn() for message in self.messages],
            [tool.function for tool in self.tools],
            limited(self.tool_choice, self.parallel_tool_calls),
            self.reasoning_effort,
        )


class ChatBody(ChatFields, ChoicesAdapter):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    opening: ClassVar[Json] = {"delta": {"role": "assistant", "content": ""}, "logprobs": None}

    max_completion_tokens: MaxTokens | None = None
    max_tokens: MaxTokens | None = None
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)

    functions: Annotated[Any, only([])] = None
    modalities: Annotated[Any, only([], ["text"])] = None
    web_search_options: Annotated[Any, only()] = None

    def to_engine(self, defaults: SamplingDefaults) -> TokenizeMsg:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs: needs logprobs to be true", "top_logprobs")
        max_tokens = self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        logprobs = self.top_logprobs if self.logprobs else None
        return self.request([self.chat()], defaults, max_tokens, self.n, logprobs, traced=self.speculation_trace)

    def choice(self, reply: TextMsg) -> Json:
        blocks = Blocks.of(reply.parts)
        texts = {key: "".join(block.text for block in blocks if block.kind == kind) for kind, key in _KEYS.items()}
        calls = [_call(block) for block in blocks if block.kind == "call"]
        extras = {name: value for name, value in (texts | {"tool_calls": calls}).items() if value}
        message = {"role": "assistant", "content": None if calls else "", "refusal": None} | extras
        return {"message": message, "logprobs": self._logprobs(reply)}

    def chunk(self, piece: TextMsg, so_far: Blocks) -> Json:
        delta: Json = {}
        calls: dict[int, Json] = {}
        for change, block in so_far.add(piece.parts, last=False):
            if block.kind != "call" and change == "delta":
                delta[_KEYS[block.kind]] = delta.get(_KEYS[block.kind], "") + block.pieces[-1]
            elif block.kind == "call" and change != "close":
                entry = calls.setdefault(
                    block.number, _call(block) if change == "open" else {"function": {"arguments": ""}}
                )
                entry["function"]["arguments"] += block.pieces[-1] if change == "delta" else ""
        if calls:
            delta["tool_calls"] = [{"index": index} | entry for index, entry in calls.items()]
        return {"delta": delta, "logprobs": self._logprobs(piece)}

    def _logprobs(self, reply: TextMsg) -> Json | None:
        entries = [_entry(token) | {"top_logprobs": list(map(_entry, token.top))} for token in reply.logprobs]
        return {"content": entries, "refusal": None} if self.logprobs else None


def _call(block: Block) -> Json:
    return call(f"call_{block.id}", block.name, block.text)


def _entry(token: TokenLogprob) -> Json:
    return {"token": token_text(token), "logprob": token.logprob, "bytes": list(token.raw)}
