"""Error handling that every command shares."""

import contextlib
import logging
from collections.abc import Iterator

import typer

from freetoken.errors import StartupError


@contextlib.contextmanager
def exit_on_error(exit_code: int, log_in_background: bool = False) -> Iterator[None]:
    """Set up logging. On a StartupError, log its message without a traceback and exit with `exit_code`."""
    from freetoken.runtime.logs import configure_logging

    configure_logging(log_in_background)
    try:
        yield
    except StartupError as error:
        logging.getLogger(__name__).error("%s", error)
        raise typer.Exit(exit_code) from error
