"""POST /tokenize and /detokenize, in the spellings of both vLLM and llama.cpp."""

from pydantic import AliasChoices, Field

from freetoken.errors import RequestError
from freetoken.message import ConvertMsg
from freetoken.protocol.body import Body, Many
from freetoken.protocol.chat import ChatFields, ChatMessage
from freetoken.protocol.fields import TokenId


class TokenizeBody(ChatFields):
    model: str | None = None
    messages: Many[ChatMessage] = []
    prompt: str | None = None
    content: str | None = None
    add_special_tokens: bool | None = Field(None, validation_alias=AliasChoices("add_special_tokens", "add_special"))

    def to_engine(self) -> ConvertMsg:
        given = [
            each for each in (self.prompt, self.content, self.chat() if self.messages else None) if each is not None
        ]
        if len(given) != 1:
            raise RequestError("prompt: give one of prompt, content and messages", "prompt")
        # Each spelling has its own server's default.
        special = self.content is None if self.add_special_tokens is None else self.add_special_tokens
        return ConvertMsg(0, [given[0]], special)


class DetokenizeBody(Body):
    model: str | None = None
    tokens: list[TokenId] = Field(fail_fast=True)

    def to_engine(self) -> ConvertMsg:
        return ConvertMsg(0, [self.tokens], to_text=True)
