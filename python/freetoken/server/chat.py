"""POST /v1/chat/completions."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from freetoken.errors import RequestError
from freetoken.message import Chat, SamplingDefaults, TokenizeMsg, TokenLogprob
from freetoken.server.body import Body
from freetoken.server.fields import MAX_LOGPROBS, Content, MaxTokens, only
from freetoken.server.openai import Adapter, Json, token_text


class ChatMessage(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    tool_calls: Annotated[Any, only([])] = None
    content: Content
    name: str | None = None

    def for_template(self) -> Json:
        role = "system" if self.role == "developer" else self.role
        return {"role": role, "content": self.content} | ({"name": self.name} if self.name else {})


class ChatBody(Adapter):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    opening: ClassVar[Json] = {"delta": {"role": "assistant", "content": ""}, "logprobs": None}

    messages: list[ChatMessage] = Field(min_length=1)
    max_completion_tokens: MaxTokens | None = None
    max_tokens: MaxTokens | None = None
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)

    tools: Annotated[Any, only([])] = None
    functions: Annotated[Any, only([])] = None
    tool_choice: Annotated[Any, only("none", "auto")] = None
    add_generation_prompt: Annotated[bool, only(True)] = True
    continue_final_message: Annotated[bool, only(False)] = False
    chat_template_kwargs: Annotated[Any, only({})] = None

    def to_engine(self, defaults: SamplingDefaults) -> TokenizeMsg:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs: needs logprobs to be true", "top_logprobs")
        chat = Chat([message.for_template() for message in self.messages])
        max_tokens = self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        return self.request([chat], defaults, max_tokens, self.top_logprobs if self.logprobs else None)

    def choice(self, text: str, logprobs: list[TokenLogprob]) -> Json:
        entries = [_entry(token) | {"top_logprobs": [_entry(other) for other in token.top]} for token in logprobs]
        choice: Json = {"logprobs": {"content": entries, "refusal": None} if self.logprobs else None}
        if self.stream:
            return {"delta": {"content": text} if text else {}} | choice
        return {"message": {"role": "assistant", "content": text, "refusal": None}} | choice


def _entry(token: TokenLogprob) -> Json:
    return {"token": token_text(token), "logprob": token.logprob, "bytes": list(token.raw)}
