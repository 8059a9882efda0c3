"""Starts, watches and stops the processes. The front end runs in this one."""

import asyncio
import contextlib
import logging
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import msgspec
import uvicorn
import uvloop

from freetoken.child import EXPLAINED_EXIT
from freetoken.errors import StartupError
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
    with tempfile.TemporaryDirectory(prefix="freetoken-") as folder, contextlib.ExitStack() as stack:
        roles: list[Role] = ["scheduler", "tokenizer"]
        children = {role: stack.enter_context(_child(role, settings, folder)) for role in roles}
        return uvloop.run(_serve(children, Path(folder), listener, model, any_model_name))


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


async def _serve(children: _Children, sockets: Path, listener: socket.socket, model: str, any_model_name: bool) -> int:
    from freetoken.server.app import create_app  # imported while the children load
    from freetoken.server.engine import Engine

    inbox, engine = Inbox(sockets, "server"), Engine(Outbox(sockets, "tokenizer").send)
    app = create_app(engine, model, any_model_name)
    http = _HttpServer(uvicorn.Config(app, log_config=None, access_log=False, ws="none", timeout_graceful_shutdown=2))
    url = _url(listener)
    engine.ready.add_done_callback(lambda ready: log.info("Serving %s at %s (%s)", model, url, ready.result().summary))

    def stop(reason: str) -> None:
        engine.close(reason)
        http.should_exit = True

    loop = asyncio.get_running_loop()
    loop.add_reader(inbox.fileno(), lambda: engine.deliver(inbox.receive()))
    engine.deliver(inbox.receive())
    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, stop, "the server is shutting down")

    serving, status = asyncio.create_task(http.serve([listener])), 0
    while not serving.done():
        await asyncio.wait([serving], timeout=0.2)
        for role, process in children.items():
            if process.poll() is not None and not http.should_exit:
                if process.returncode != EXPLAINED_EXIT:
                    log.error("The %s process ended with status %d.", role, process.returncode)
                stop(f"the server's {role} process has died")
                status = 1
    await serving
    return status


def _url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
