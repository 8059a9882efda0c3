"""Starts, watches and stops the processes. The front end runs in this one."""

import asyncio
import contextlib
import logging
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec
import uvicorn
import uvloop

from freetoken.child import EXPLAINED_EXIT
from freetoken.errors import StartupError
from freetoken.server.engine import Engine
from freetoken.settings import EngineSettings
from freetoken.transport import Inbox, Outbox, Role

log = logging.getLogger(__name__)

_Children = dict[Role, subprocess.Popen[bytes]]


def bind(host: str, port: int) -> socket.socket:
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address[:2], family=family, backlog=2048)
    except OSError as error:
        raise StartupError(f"cannot listen on {host} port {port}: {error.strerror}") from error


def launch(settings: EngineSettings, listener: socket.socket, model: str, any_model_name: bool) -> int:
    """Serve until a signal comes or a child dies. Returns the exit status."""

    async def run() -> int:
        signalled = asyncio.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, signalled.set)
        with tempfile.TemporaryDirectory(prefix="freetoken-") as folder, contextlib.ExitStack() as stack:
            roles: list[Role] = ["scheduler", "tokenizer"]
            children = {role: stack.enter_context(_child(role, settings, folder)) for role in roles}
            engine, http = _front_end(Path(folder), _url(listener), model, any_model_name)
            serving = asyncio.create_task(http.serve([listener]))
            dead = await _watch(children, lambda: signalled.is_set() or serving.done())
            engine.close(f"the server's {dead} process has died" if dead else "the server is shutting down")
            http.should_exit = True
            await serving
        return 1 if dead else 0

    return uvloop.run(run())


@contextlib.contextmanager
def _child(role: Role, settings: EngineSettings, sockets: str) -> Iterator[subprocess.Popen[bytes]]:
    command = [sys.executable, "-P", "-m", f"freetoken.{role}", msgspec.json.encode(settings).decode(), sockets]
    # A session of its own keeps Ctrl-C from the child: this process decides the order in which things end.
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True) as process:
        try:
            yield process
        finally:
            process.kill()


class _HttpServer(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # ours, because uvicorn's would wait for open streams before anything could end them


def _front_end(sockets: Path, url: str, model: str, any_model_name: bool) -> tuple[Engine, uvicorn.Server]:
    from freetoken.server.app import create_app  # FastAPI is imported while the children load

    inbox, engine = Inbox(sockets, "server"), Engine(Outbox(sockets, "tokenizer").send)
    engine.ready.add_done_callback(lambda ready: log.info("Serving %s at %s (%s)", model, url, ready.result().summary))
    asyncio.get_running_loop().add_reader(inbox.fileno(), lambda: engine.deliver(inbox.receive()))
    engine.deliver(inbox.receive())
    app = create_app(engine, model, any_model_name)
    config = uvicorn.Config(app, log_config=None, access_log=False, ws="none", timeout_graceful_shutdown=2)
    return engine, _HttpServer(config)


async def _watch(children: _Children, done: Callable[[], bool]) -> Role | None:
    """Wait until `done`, or return the role of a child that dies first."""
    while not done():
        for role, process in children.items():
            if process.poll() is not None:
                if process.returncode != EXPLAINED_EXIT:
                    log.error("The %s process ended with status %d.", role, process.returncode)
                return role
        await asyncio.sleep(0.1)
    return None


def _url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
