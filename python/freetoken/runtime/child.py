"""What the launcher's child processes do first and last."""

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


class Post(NamedTuple):
    """A child's place: its name, and the private folder that holds the sockets and these files."""

    name: str
    folder: Path

    @property
    def heartbeat(self) -> Path:
        return self.folder / f"{self.name}.heartbeat"

    @property
    def failure(self) -> Path:
        """Why it could not start. The launcher logs the first, so that several children make only one line."""
        return self.folder / f"{self.name}.failure"


def run_child(serve: Callable[[EngineSettings, Post], None]) -> None:
    """Call `serve` with what is on the command line that the launcher wrote."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # systemd sends it to all, but the launcher needs us while it drains
    configure_logging(in_background=True)
    settings, post = msgspec.json.decode(sys.argv[1], type=EngineSettings), Post(sys.argv[2], Path(sys.argv[3]))
    threading.Thread(target=_exit_with_parent, args=[post.folder], daemon=True).start()
    try:
        serve(settings, post)
    except Exception as error:
        if select.select([sys.stdin], [], [], 0)[0]:  # the parent has gone, and a sibling has taken the folder away
            _exit_with_parent(post.folder)
        if not isinstance(error, StartupError):
            raise
        post.failure.write_text(str(error), errors="backslashreplace")
        sys.exit(1)


@contextlib.contextmanager
def loading(what: str) -> Iterator[None]:
    """Whatever goes wrong within ends start-up with one line."""
    gc.disable()  # imports make many objects and little garbage; walking them again and again is slow
    try:
        yield
        gc.freeze()
        gc.enable()
    except StartupError:
        raise
    except MemoryError as error:
        raise StartupError(f"not enough memory to load {what}") from error
    except Exception as error:
        raise StartupError(f"loading {what} failed: {type(error).__name__}: {' '.join(str(error).split())}") from error


def _exit_with_parent(folder: Path) -> None:
    os.read(sys.stdin.fileno(), 1)  # a pipe that nobody writes: it closes when the parent ends, even by SIGKILL
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)
