"""The command line: one file for each command, which imports what it needs only when it runs."""

import typer

from freetoken.cli.bench import bench
from freetoken.cli.detect import detect
from freetoken.cli.serve import serve
from freetoken.cli.verify import verify

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in (serve, bench, verify, detect):
    app.command(context_settings={"auto_envvar_prefix": "FREETOKEN"})(command)


@app.callback()
def main() -> None:
    """An LLM server whose speculative decoding is fast, on by default, and never changes the answer."""
