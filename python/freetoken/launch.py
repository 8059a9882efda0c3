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
from freetoken.server.engine import Engine
from freetoken.settings import EngineSettings
from freetoken.transport import Inbox, Outbox, check_folder

log = logging.getLogger(__name__)

_POLL_S = 0.05


def launch(settings: EngineSettings, host: str, port: int, served_name: str | None) -> int:
    """Serve until a signal comes or a child dies. Returns the exit status."""
    with _listen(host, port) as listener, tempfile.TemporaryDirectory(prefix="freetoken-") as folder:
        check_folder(Path(folder))
        return uvloop.run(_serve(settings, listener, Path(folder), served_name))


async def _serve(settings: EngineSettings, listener: socket.socket, sockets: Path, served_name: str | None) -> int:
    children = asyncio.create_task(_run_children(settings, sockets))
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, children.cancel)
    await asyncio.sleep(0)  # the first child starts while the front end is imported

    engine, http = _front_end(sockets, _url(listener), served_name or settings.model, not served_name)
    serving = asyncio.create_task(http.serve([listener]))
    await asyncio.wait([children, serving], return_when=asyncio.FIRST_COMPLETED)
    dead = children.result() if children.done() and not children.cancelled() else None
    engine.close(f"the server's {dead} process has died" if dead else "the server is shutting down")
    http.should_exit = True
    await serving
    return 1 if dead else 0


async def _run_children(settings: EngineSettings, sockets: Path) -> str:
    """Fetch the models, then keep the tokenizer and the scheduler until one dies. Returns the name of the dead."""
    with _child("hub", settings, sockets, stdout=subprocess.PIPE) as hub:
        while hub.poll() is None:
            await asyncio.sleep(_POLL_S)
        if hub.returncode:
            return _report_death("hub", hub)
        settings = msgspec.json.decode(hub.communicate()[0].splitlines()[-1], type=EngineSettings)

    with _child("scheduler", settings, sockets) as scheduler, _child("tokenizer", settings, sockets) as tokenizer:
        while True:
            for name, process in {"scheduler": scheduler, "tokenizer": tokenizer}.items():
                if process.poll() is not None:
                    return _report_death(name, process)
            await asyncio.sleep(4 * _POLL_S)


@contextlib.contextmanager
def _child(
    name: str, settings: EngineSettings, sockets: Path, stdout: int | None = None
) -> Iterator[subprocess.Popen[bytes]]:
    command = [sys.executable, "-P", "-m", f"freetoken.{name}", msgspec.json.encode(settings).decode(), str(sockets)]
    # A session of its own keeps Ctrl-C from the child: this process decides the order in which things end.
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=stdout, start_new_session=True) as process:
        try:
            yield process
        finally:
            process.kill()


def _report_death(name: str, process: subprocess.Popen[bytes]) -> str:
    if process.returncode != EXPLAINED_EXIT:
        log.error("The %s process ended with status %d.", name, process.returncode)
    return name


class _HttpServer(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # ours, because uvicorn's would wait for open streams before anything could end them


def _front_end(sockets: Path, url: str, model: str, any_model_name: bool) -> tuple[Engine, uvicorn.Server]:
    from freetoken.server.app import create_app

    inbox, engine = Inbox(sockets, "server"), Engine(Outbox(sockets, "tokenizer").send)
    engine.ready.add_done_callback(lambda ready: log.info("Serving %s at %s (%s)", model, url, ready.result().summary))
    asyncio.get_running_loop().add_reader(inbox.fileno(), lambda: engine.deliver(inbox.receive()))
    engine.deliver(inbox.receive())
    app = create_app(engine, model, any_model_name)
    config = uvicorn.Config(app, log_config=None, access_log=False, ws="none", timeout_graceful_shutdown=2)
    return engine, _HttpServer(config)


def _listen(host: str, port: int) -> socket.socket:
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address[:2], family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        raise StartupError(f"cannot listen on {host} port {port}: {getattr(error, 'strerror', error)}") from error


def _url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
