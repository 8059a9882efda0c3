"""The command line: one file for each command, which imports what it needs only when it runs."""

from typing import Annotated

import typer

from freetoken import __version__
from freetoken.cli.bench import bench
from freetoken.cli.chat import chat
from freetoken.cli.detect import detect
from freetoken.cli.serve import serve
from freetoken.cli.verify import verify

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in (serve, chat, bench, verify, detect):
    app.command(context_settings={"auto_envvar_prefix": "FREETOKEN"})(command)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"freetoken {__version__}")
        raise typer.Exit


@app.callback()
def main(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    """An LLM server whose speculative decoding is fast, on by default, and never changes the answer."""
