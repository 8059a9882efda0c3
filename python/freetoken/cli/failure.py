"""How a command ends when it cannot do its job."""

import contextlib
import logging
from collections.abc import Iterator

import typer

from freetoken.errors import StartupError


@contextlib.contextmanager
def one_line_failures(status: int, log_in_background: bool = False) -> Iterator[None]:
    from freetoken.runtime.logs import configure_logging

    configure_logging(log_in_background)
    try:
        yield
    except StartupError as error:
        logging.getLogger(__name__).error("%s", error)
        raise typer.Exit(status) from error
