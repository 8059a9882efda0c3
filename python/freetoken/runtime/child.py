"""The entry point that the launcher's child processes share: arguments, logging, start-up errors and exit."""

import contextlib
import gc
import os
import select
import shutil
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec

from freetoken.errors import StartupError
from freetoken.runtime.logs import configure_logging
from freetoken.settings import EngineSettings


class ChildContext(NamedTuple):
    """A child's name, and the server's private folder, which holds every process's IPC socket and status files."""

    name: str
    folder: Path

    @property
    def heartbeat_file(self) -> Path:
        return self.folder / f"{self.name}.heartbeat"

    @property
    def error_file(self) -> Path:
        """Holds the reason if the child cannot start. The launcher logs one, so a shared cause is reported once."""
        return self.folder / f"{self.name}.error"


def run_child(serve: Callable[[EngineSettings, ChildContext], None]) -> None:
    """Call `serve` with the arguments that the supervisor put on the command line: settings, name and folder."""
    # systemd sends SIGTERM to every process of a service, but the launcher needs its children while it drains.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    configure_logging(in_background=True)
    settings = msgspec.json.decode(sys.argv[1], type=EngineSettings)
    context = ChildContext(name=sys.argv[2], folder=Path(sys.argv[3]))
    threading.Thread(target=_exit_with_parent, args=[context.folder], daemon=True).start()
    try:
        serve(settings, context)
    except Exception as error:
        if _parent_has_exited():  # a sibling may have deleted the folder, so the error is not worth a traceback
            _exit_with_parent(context.folder)
        if not isinstance(error, StartupError):
            raise
        context.error_file.write_text(str(error), errors="backslashreplace")
        sys.exit(1)


@contextlib.contextmanager
def loading(what: str) -> Iterator[None]:
    """Wraps a child's start-up: pauses garbage collection, and turns any exception into a one-line StartupError."""
    gc.disable()  # imports create many objects and little garbage, so collections would only cost time
    try:
        yield
        gc.freeze()
        gc.enable()
    except StartupError:
        raise
    except MemoryError as error:
        raise StartupError(f"not enough memory to load {what}") from error
    except Exception as error:
        one_line = " ".join(str(error).split())
        raise StartupError(f"loading {what} failed: {type(error).__name__}: {one_line}") from error


def _parent_has_exited() -> bool:
    readable, _, _ = select.select([sys.stdin], [], [], 0)
    return bool(readable)


def _exit_with_parent(folder: Path) -> None:
    # Stdin is a pipe that the parent never writes to. The read returns when the parent exits, even by SIGKILL.
    os.read(sys.stdin.fileno(), 1)
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)
