"""The interface of a tool-call format."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Protocol

from freetoken.chat.text_stream import Parsing, TextStream
from freetoken.grammar.lark import LarkBuilder
from freetoken.grammar.schema import Schema
from freetoken.message import Tool

ChatMessage = dict[str, Any]  # in the shape of OpenAI's chat completions, which is what chat templates take


class ToolCallSink(Protocol):
    """Receives each call from a format's parser, through these methods in this order."""

    def begin_call(self, name: str) -> Tool:
        """Return the tool that is called. Raises ParseError if the request has no such tool."""

    def add_arguments(self, chunk: str, /) -> None:
        """Add the next chunk of the arguments. Together the chunks are the text of a JSON object."""

    def end_call(self) -> None:
        """Raises ParseError if the arguments are not a JSON object."""


class ToolCallFormat(ABC):
    """How one family of models writes calls. An instance has no state, and serves all requests."""

    name: str  # the value of --tool-call-parser, which is also the name of the format's module
    start_marker: str  # what a call starts with; if empty, a reply that starts with "{" is taken for a call
    # The format's other strings that may be special tokens. A special token is left out of the text unless listed.
    other_markers: tuple[str, ...] = ()
    stop_tokens: tuple[str, ...] = ()  # they end the model's turn, even if its config does not list them all
    has_own_header = False  # whether a call comes in place of the answer and its header, and not within the answer

    @abstractmethod
    def parse(self, stream: TextStream, sink: ToolCallSink) -> Parsing[None]:
        """Parse what follows one start marker, and report the calls to `sink`. Raise ParseError if it is no call."""

    @abstractmethod
    def grammar(self, lark: LarkBuilder, tools: Sequence[Tool], parallel: bool) -> str:
        """A Lark expression for what follows the first start marker, to the end of the reply."""

    def adapt_history(self, messages: list[ChatMessage]) -> list[ChatMessage]:
        """Rewrite earlier calls and their results, if this format's chat templates have rules about them."""
        return messages

    def adapt_parameters(self, schema: Schema) -> Schema:
        """Rewrite a tool's schema for the prompt, if this format's chat templates cannot render some schemas."""
        return schema

    def locate_call(self, rendered: str, tool_name: str) -> str:
        """For detection: turn a rendered conversation into text in which the parser can find its call."""
        return rendered
