"""Starts the child processes, and watches them until one fails."""

import asyncio
import contextlib
import logging
import signal
import subprocess
import sys
from pathlib import Path

import msgspec
import psutil

from freetoken.runtime.child import Post
from freetoken.runtime.heartbeat import Heartbeat, StallWatch
from freetoken.runtime.transport import tokenizer_name
from freetoken.settings import EngineSettings

log = logging.getLogger(__name__)

_LOOK_S = 0.05
_MODULES = {"hub": "freetoken.runtime.hub", "scheduler": "freetoken.scheduler", "tokenizer": "freetoken.tokenizer"}


class _Child:
    def __init__(self, role: str, settings: EngineSettings, post: Post, stall_s: float) -> None:
        self._role = role
        self._post = post
        self._heartbeat = Heartbeat(post.heartbeat)
        self._watch = StallWatch(stall_s, _LOOK_S)
        arguments = [msgspec.json.encode(settings).decode(), post.name, str(post.folder)]
        command = [sys.executable, "-P", "-m", _MODULES[role], *arguments]
        # A session of its own keeps Ctrl-C from the child: this process decides the order in which things end.
        self.process = psutil.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE if role == "hub" else None, start_new_session=True
        )

    def fault(self) -> str | None:
        """Take a look. What is wrong, for clients; the log gets more."""
        if (status := self.process.poll()) is not None:
            log.error("%s", self._post.failure.read_text() if self._post.failure.exists() else self._explain(status))
            return f"the server's {self._role} process has died"
        with contextlib.suppress(psutil.Error):  # then it has just died
            if self._watch.stalled(self._heartbeat.count, sum(self.process.cpu_times()[:2])):
                log.error("The %s process has stopped making progress.", self._role)
                return f"the server's {self._role} process has stalled"
        return None

    def _explain(self, status: int) -> str:
        if status >= 0:
            return f"The {self._role} process ended with status {status}."
        hint = " That is most often the system running out of memory." if status == -signal.SIGKILL else ""
        return f"The {self._role} process was ended by signal {-status} ({signal.strsignal(-status)}).{hint}"


class Supervisor:
    def __init__(self, settings: EngineSettings, folder: Path, stall_s: float) -> None:
        self._settings = settings
        self._folder = folder
        self._stall_s = stall_s
        self._children: list[_Child] = []

    async def run(self) -> str:
        """Fetch the models, then keep the scheduler and the tokenizers until one fails. Returns what went wrong."""
        hub = self._start("hub", "hub")
        while (status := hub.process.poll()) is None:
            await asyncio.sleep(_LOOK_S)
        if not status:
            self._settings = msgspec.json.decode(hub.process.communicate()[0].splitlines()[-1], type=EngineSettings)
            self._children.clear()
            self._start("scheduler", "scheduler")
            for index in range(self._settings.tokenizer_workers):
                self._start("tokenizer", tokenizer_name(index))
        while not (fault := next(filter(None, (child.fault() for child in self._children)), None)):
            await asyncio.sleep(_LOOK_S)
        return fault

    def kill(self) -> None:
        for child in self._children:
            with contextlib.suppress(psutil.NoSuchProcess):
                child.process.kill()
        psutil.wait_procs([child.process for child in self._children], timeout=1)

    def _start(self, role: str, name: str) -> _Child:
        self._children.append(_Child(role, self._settings, Post(name, self._folder), self._stall_s))
        return self._children[-1]
