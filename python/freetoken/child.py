"""What the launcher's child processes do first and last."""

import logging
import os
import shutil
import sys
import threading
from collections.abc import Callable
from pathlib import Path

import msgspec

from freetoken.errors import StartupError
from freetoken.logs import configure_logging
from freetoken.settings import EngineSettings

EXPLAINED_EXIT = 3  # the child has logged why it cannot start


def run_child(serve: Callable[[EngineSettings, Path], None]) -> None:
    """Call `serve` with the settings and the socket folder from the command line that the launcher wrote."""
    configure_logging()
    settings, sockets = msgspec.json.decode(sys.argv[1], type=EngineSettings), Path(sys.argv[2])
    threading.Thread(target=_exit_with_parent, args=[sockets], daemon=True).start()
    try:
        serve(settings, sockets)
    except StartupError as error:
        logging.getLogger(__name__).error("%s", error)
        sys.exit(EXPLAINED_EXIT)


def _exit_with_parent(sockets: Path) -> None:
    os.read(sys.stdin.fileno(), 1)  # a pipe that nobody writes: it closes when the parent ends, even by SIGKILL
    shutil.rmtree(sockets, ignore_errors=True)
    os._exit(1)
