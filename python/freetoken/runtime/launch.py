"""The life of a server, from listening to draining. The front end runs in this process."""

import asyncio
import contextlib
import ipaddress
import logging
import resource
import signal
import socket
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import uvicorn
import uvloop

from freetoken.errors import StartupError
from freetoken.runtime.supervisor import Supervisor
from freetoken.runtime.transport import Inbox, ToTokenizers, check_folder
from freetoken.settings import EngineSettings, ServerSettings

if TYPE_CHECKING:
    from freetoken.server.engine_client import Engine

log = logging.getLogger(__name__)

_LINGER_S = 1.0  # after a fault, so that /health can tell of it
_LAST_WORDS_S = 0.5


def launch(settings: EngineSettings, server: ServerSettings) -> int:
    """Serve until a signal comes or a child fails. Returns the exit status."""
    _allow_many_connections()
    with _listen(server.host, server.port) as listener, tempfile.TemporaryDirectory(prefix="freetoken-") as name:
        check_folder(folder := Path(name))
        supervisor = Supervisor(settings, folder, server.stall_timeout)
        try:
            return uvloop.run(_serve(supervisor, settings, server, listener, folder))
        finally:
            supervisor.kill()


async def _serve(
    supervisor: Supervisor, settings: EngineSettings, server: ServerSettings, listener: socket.socket, folder: Path
) -> int:
    signals: asyncio.Queue[int] = asyncio.Queue()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)
    watching = asyncio.create_task(supervisor.run())
    await asyncio.sleep(0)  # the first child starts while the front end is imported

    engine, http = _front_end(settings, server, listener, folder)
    serving = asyncio.create_task(http.serve([listener]))
    stopping = asyncio.create_task(_until_told_to_stop(signals, engine, http, server.drain_timeout))
    await asyncio.wait([watching, serving, stopping], return_when=asyncio.FIRST_COMPLETED)
    fault = watching.result() if watching.done() else None
    watching.cancel()
    engine.close(fault or "the server is shutting down")
    if fault and engine.ready.done():
        await asyncio.sleep(_LINGER_S)
    http.stop()
    await serving
    return 1 if fault else 0


async def _until_told_to_stop(
    signals: asyncio.Queue[int], engine: "Engine", http: "_HttpServer", drain_s: float
) -> None:
    """SIGTERM gives open requests some time. Ctrl-C, or a second signal, does not."""
    if await signals.get() == signal.SIGTERM:
        engine.refuse("the server is shutting down")
        log.info("Shutting down. %d open requests get up to %g s to finish.", engine.open_requests, drain_s)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(drain_s):
                while http.busy and signals.empty():
                    await asyncio.sleep(0.05)


class _HttpServer(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # ours, because uvicorn's would wait for open streams before anything could end them

    @property
    def busy(self) -> bool:
        """A reply is not done until it has been handed to the system."""
        state = self.server_state
        return bool(state.tasks) or any(each.transport.get_write_buffer_size() for each in state.connections)

    def stop(self) -> None:
        """Clients that are still sending, or not reading, get only a moment."""

        def drop_the_rest() -> None:
            for connection in list(self.server_state.connections):
                connection.transport.abort()

        self.should_exit = True
        asyncio.get_running_loop().call_later(_LAST_WORDS_S, drop_the_rest)


def _front_end(
    settings: EngineSettings, server: ServerSettings, listener: socket.socket, folder: Path
) -> tuple["Engine", _HttpServer]:
    from freetoken.server.app import create_app
    from freetoken.server.connection import protocol_with
    from freetoken.server.engine_client import Engine
    from freetoken.server.metrics import Metrics

    model, (host, port) = server.served_model_name or settings.model, listener.getsockname()[:2]
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    loopback = ipaddress.ip_address(host).is_loopback
    if not loopback and not server.api_key:
        log.warning("Anyone who can reach %s can use the model. Set --api-key, or listen on 127.0.0.1.", url)

    inbox, workers = Inbox(folder, "server"), settings.tokenizer_workers
    send, capacity = ToTokenizers(folder, workers).send, settings.max_num_seqs + server.max_queue
    engine = Engine(send, Metrics(model), workers, capacity, settings.queue_timeout)
    engine.ready.add_done_callback(lambda ready: log.info("Serving %s at %s (%s)", model, url, ready.result().summary))
    asyncio.get_running_loop().add_reader(inbox.fileno(), lambda: engine.deliver(inbox.receive()))
    engine.deliver(inbox.receive())

    app, protocol = create_app(engine, model, server, loopback), protocol_with(server.client_timeout)
    config = uvicorn.Config(app, http=protocol, ws="none", log_config=None, access_log=False)
    config.timeout_keep_alive = 75  # longer than proxies keep a connection, so that they are the ones to close it
    return engine, _HttpServer(config)


def _allow_many_connections() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65536)), hard))


def _listen(host: str, port: int) -> socket.socket:
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address[:2], family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        raise StartupError(f"cannot listen on {host} port {port}: {getattr(error, 'strerror', error)}") from error
