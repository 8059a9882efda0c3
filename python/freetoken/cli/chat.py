"""`freetoken chat`."""

import io
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

from typer import Option

from freetoken.cli.failure import exit_on_error
from freetoken.errors import StartupError
from freetoken.runtime.files import decode_text
from freetoken.settings import DEFAULT_URL

if TYPE_CHECKING:
    from freetoken.client.chat import Conversation

_HELP = "/clear forgets the conversation. Alt-Enter adds a line, Ctrl-C stops a reply, and Ctrl-D or /exit leaves."


def chat(
    url: Annotated[str, Option(help="The server.")] = DEFAULT_URL,
    system: Annotated[str | None, Option(help="A system prompt.")] = None,
    temperature: Annotated[float | None, Option(min=0, max=2, show_default="the model's", help="0 is greedy.")] = None,
    seed: Annotated[int | None, Option(show_default="random", help="Makes sampled replies repeatable.")] = None,
    max_tokens: Annotated[
        int | None, Option(min=1, show_default="the context left", help="The most tokens in a reply.")
    ] = None,
    api_key: Annotated[str | None, Option(help="If the server requires one.")] = None,
) -> None:
    """Chat with a running server.

    If standard input is not a terminal, all of it is one message.
    """
    from freetoken.client.chat import Conversation
    from freetoken.client.connection import Connection

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the terminal's encoding may lack a reply's characters
    with exit_on_error(exit_code=1):
        server = Connection(url, api_key)
        model = server.first_model()
        options = {"model": model, "temperature": temperature, "seed": seed, "max_tokens": max_tokens}
        fields = {name: value for name, value in options.items() if value is not None}
        conversation = Conversation(server, fields, system)
        if sys.stdin.isatty():
            conversation.print_note(f"{model} at {server.url}\n{_HELP}")
            _run_interactive(conversation)
        else:
            conversation.send(_read_piped_message())


def _read_piped_message() -> str:
    text = decode_text(sys.stdin.buffer.read(), "standard input").rstrip("\n")
    if not text.strip():
        raise StartupError("standard input has no message")
    return text


def _run_interactive(conversation: "Conversation") -> None:
    for text in _read_terminal_messages():
        try:
            match text.strip():
                case "/exit" | "/quit":
                    return
                case "/clear":
                    conversation.clear()
                case "/help":
                    conversation.print_note(_HELP)
                case _:
                    conversation.send(text)
        except KeyboardInterrupt:
            conversation.print_note("[interrupted]")
        except StartupError as error:  # the conversation is kept, since the server may come back
            hint = "; /clear starts afresh" if "too long" in str(error) else ""
            conversation.print_note(f"[{error}{hint}]")


def _read_terminal_messages() -> Iterator[str]:
    """Yield messages until Ctrl-D. Pasted lines are one message, and the arrow keys recall earlier ones."""
    from prompt_toolkit import PromptSession
    from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent

    bindings = KeyBindings()

    @bindings.add("escape", "enter")  # Alt-Enter
    def insert_newline(event: KeyPressEvent) -> None:
        event.current_buffer.newline(copy_margin=False)

    session = PromptSession[str]("\n> ", key_bindings=bindings)
    while True:
        try:
            text = session.prompt()
        except KeyboardInterrupt:
            continue
        except EOFError:
            return
        if text.strip():
            yield text
