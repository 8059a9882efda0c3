"""`freetoken chat`."""

import io
import sys
from collections.abc import Iterator
from typing import Annotated

from typer import Option

from freetoken.cli.failure import one_line_failures
from freetoken.errors import StartupError
from freetoken.runtime.files import decode_text
from freetoken.settings import DEFAULT_URL

_HELP = "/clear forgets the conversation. Alt-Enter adds a line, Ctrl-C stops a reply, and Ctrl-D or /exit leaves."


def chat(
    url: Annotated[str, Option(help="The server.")] = DEFAULT_URL,
    system: Annotated[str | None, Option(help="A system prompt.")] = None,
    temperature: Annotated[float | None, Option(min=0, max=2, show_default="the model's", help="0 is greedy.")] = None,
    seed: Annotated[int | None, Option(show_default="random", help="Makes sampled replies repeatable.")] = None,
    max_tokens: Annotated[int | None, Option(min=1, show_default="the context left", help="In a reply.")] = None,
    api_key: Annotated[str | None, Option(help="If the server demands one.")] = None,
) -> None:
    """Chat with a running server.

    If standard input is not a terminal, all of it is one message.
    """
    from freetoken.client.chat import Conversation
    from freetoken.client.connection import Connection

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    with one_line_failures(status=1):
        server = Connection(url, api_key)
        fields = {"model": server.first_model(), "temperature": temperature, "seed": seed, "max_tokens": max_tokens}
        conversation = Conversation(
            server, {name: value for name, value in fields.items() if value is not None}, system
        )
        if not sys.stdin.isatty():
            if not (text := decode_text(sys.stdin.buffer.read(), "standard input").rstrip("\n")).strip():
                raise StartupError("standard input has no message")
            return conversation.say(text)

        conversation.aside(f"{fields['model']} at {server.url}\n{_HELP}")
        for text in _typed():
            try:
                match text.strip():
                    case "/exit" | "/quit":
                        return
                    case "/clear":
                        conversation.clear()
                    case "/help":
                        conversation.aside(_HELP)
                    case _:
                        conversation.say(text)
            except KeyboardInterrupt:
                conversation.aside("[interrupted]")
            except StartupError as error:  # the conversation is kept, since the server may come back
                conversation.aside(f"[{error}{'; /clear starts afresh' * ('too long' in str(error))}]")


def _typed() -> Iterator[str]:
    """Pasted lines are one message, and the arrow keys bring back earlier ones."""
    from prompt_toolkit import PromptSession
    from prompt_toolkit.key_binding import KeyBindings

    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.newline(copy_margin=False))
    session = PromptSession[str]("\n> ", key_bindings=keys)
    while True:
        try:
            if (text := session.prompt()).strip():
                yield text
        except KeyboardInterrupt:
            continue
        except EOFError:
            return
