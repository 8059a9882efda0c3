"""From a conversation to a prompt, through the model's chat template."""

import inspect
import json
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from freetoken.chat.capabilities import Dialect
from freetoken.chat.escape import Escaper
from freetoken.chat.history import acknowledging, alternating, calls_as_text, describing
from freetoken.chat.length import check_length
from freetoken.chat.reasoning import Thinking
from freetoken.chat.text_stream import Malformed
from freetoken.chat.tool_formats.base import Message
from freetoken.chat.tool_formats.json_call import parse
from freetoken.errors import RequestError
from freetoken.message import Chat, Tool

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


_NOBODY = {"role": "user", "content": ""}


class ChatTemplate:
    def __init__(self, tokenizer: "PreTrainedTokenizerBase", dialect: Dialect) -> None:
        self._tokenizer = tokenizer
        self._dialect = dialect
        self._escaper = Escaper(tokenizer, dialect.control_tokens)
        # These would reach transformers and not the template, and one of them is a template of the client's own.
        own = inspect.signature(tokenizer.apply_chat_template).parameters.keys() - {"documents"}
        self._reserved = own | {"self", "messages", "conversations"}

    def __call__(self, chat: Chat, most: int) -> tuple[list[int], Thinking | None]:
        """The prompt, and how the reply may think. One with far more than `most` tokens is refused."""
        markers, written = self._dialect.thinking, chat.messages[-1]["content"]
        if markers and chat.ending == "prefill" and written.startswith(markers.start) and markers.end not in written:
            # A template would take this for the answer, and put a closed block before it.
            text = self._render(replace(chat, messages=chat.messages[:-1] or [_NOBODY], ending="new turn"))
            text = text.rstrip().removesuffix(markers.start) if text.rstrip().endswith(markers.start) else text
            text += self._escaper.escape(written)
            thinking: Thinking | None = markers._replace(opened=True)
        else:
            text = self._render(chat)
            thinking = None if chat.ending == "prefill" else self._thinking_after(text)
        check_length(self._tokenizer, self._escaper.plain(text), most, chat.field)
        return self._escaper.encode(text), thinking

    def _render(self, chat: Chat) -> str:
        if not self._tokenizer.chat_template:
            message = (
                f"{chat.field}: this model has no chat template; use /v1/completions, or serve with --chat-template"
            )
            raise RequestError(message, chat.field)
        escape, dialect = self._escaper.escape, self._dialect
        messages, tools = escape(list(map(_with_parsed_calls, chat.messages))), escape(list(map(_spec, chat.tools)))
        messages = dialect.format.replay(messages) if dialect.replays_calls else calls_as_text(messages)
        if tools and not dialect.describes_tools:
            messages, tools = describing(tools, messages), []

        render = partial(
            self._tokenizer.apply_chat_template,
            tools=tools or None,
            add_generation_prompt=chat.ending == "new turn",
            continue_final_message=chat.ending == "prefill",
            tokenize=False,
        )
        failures = []
        for variables in self._variables(chat):
            for attempt in self._arrangements(messages, bool(tools)):
                try:
                    return str(render(attempt, **variables))
                except Exception as error:  # a template may refuse anything, in any way
                    failures.append(str(error).partition("\n")[0])
        raise RequestError(f"{chat.field}: the model's chat template refused them: {failures[0]}", chat.field)

    def _variables(self, chat: Chat) -> Iterator[dict[str, Any]]:
        """An effort is a hint: if the template will not have it, it is left out."""
        given = self._escaper.escape(json.loads(chat.variables))
        if reserved := given.keys() & self._reserved:
            raise RequestError(f"chat_template_kwargs: {min(reserved)} is not a variable", "chat_template_kwargs")
        thinks = {} if chat.thinks is None else {"enable_thinking": chat.thinks}
        if chat.effort:
            yield thinks | {"reasoning_effort": self._escaper.escape(chat.effort)} | given
        yield thinks | given

    def _arrangements(self, messages: list[Message], has_tools: bool) -> Iterator[list[Message]]:
        """As they are, unless the template would drop some in silence, or take the assistant's for the user's."""
        dialect, system = self._dialect, [index for index, each in enumerate(messages) if each["role"] == "system"]
        takes_system = dialect.takes_system and (messages[-1]["role"] == "user" or not dialect.needs_user_last)
        greets = has_tools and next((each["role"] for each in messages if each["role"] != "system"), "") != "user"
        if all(dialect.takes_late_system if index else takes_system for index in system) and not greets:
            yield messages
        yield (messages := alternating(messages, takes_system))
        yield acknowledging(messages)

    def _thinking_after(self, prompt: str) -> Thinking | None:
        if not (markers := self._dialect.thinking):
            return None
        tail = prompt.rstrip()
        return None if tail.endswith(markers.end) else markers._replace(opened=tail.endswith(markers.start))


def _spec(tool: Tool) -> Message:
    function = {"name": tool.name, "description": tool.description, "parameters": json.loads(tool.parameters)}
    return {"type": "function", "function": function}


def _with_parsed_calls(message: Message) -> Message:
    """Templates want a call's arguments as an object."""

    def parsed(call: Message) -> Message:
        text = call["function"]["arguments"]
        try:
            arguments = parse(text or "{}")
        except Malformed:
            arguments = text
        arguments = arguments if isinstance(arguments, dict) else {"arguments": arguments}
        return call | {"function": call["function"] | {"arguments": arguments}}

    return message | {"tool_calls": list(map(parsed, message["tool_calls"]))} if "tool_calls" in message else message
