"""The launcher process: binds the port, starts the children, runs the HTTP front end, and shuts it all down."""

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
from freetoken.runtime.transport import Inbox, TokenizerRouter, check_socket_path_length
from freetoken.settings import EngineSettings, ServerSettings

if TYPE_CHECKING:
    from freetoken.server.engine_client import EngineClient

log = logging.getLogger(__name__)

_FAULT_LINGER_S = 1.0  # the server stays up this long after a child fails, so that /health can report it
_CLOSE_GRACE_S = 0.5  # at shutdown, for connections that are still sending or are not reading
_KEEP_ALIVE_TIMEOUT_S = 75  # longer than proxies keep an idle connection, so that the proxy is the one to close it
_MAX_OPEN_FILES = 65536


def launch(settings: EngineSettings, server: ServerSettings) -> int:
    """Serve until a signal arrives or a child fails. Returns the exit status."""
    _raise_open_file_limit()
    with _listen(server.host, server.port) as listener, tempfile.TemporaryDirectory(prefix="freetoken-") as temp_dir:
        folder = Path(temp_dir)
        check_socket_path_length(folder)
        supervisor = Supervisor(settings, folder, server.stall_timeout)
        try:
            return uvloop.run(_serve(supervisor, settings, server, listener, folder))
        finally:
            supervisor.kill()


async def _serve(
    supervisor: Supervisor, settings: EngineSettings, server: ServerSettings, listener: socket.socket, folder: Path
) -> int:
    signals: asyncio.Queue[int] = asyncio.Queue()
    for signum in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(signum, signals.put_nowait, signum)
    supervisor_task = asyncio.create_task(supervisor.run())
    await asyncio.sleep(0)  # lets the supervisor start its first child, which then runs during the front end's imports

    engine, http = _build_front_end(settings, server, listener, folder)
    http_task = asyncio.create_task(http.serve([listener]))
    signal_task = asyncio.create_task(_wait_for_signal_and_drain(signals, engine, http, server.drain_timeout))
    await asyncio.wait([supervisor_task, http_task, signal_task], return_when=asyncio.FIRST_COMPLETED)

    fault = supervisor_task.result() if supervisor_task.done() else None
    supervisor_task.cancel()
    engine.close(fault or "the server is shutting down")
    if fault and engine.ready.done():
        await asyncio.sleep(_FAULT_LINGER_S)
    http.stop()
    await http_task
    return 1 if fault else 0


async def _wait_for_signal_and_drain(
    signals: asyncio.Queue[int], engine: "EngineClient", http: "_HttpServer", drain_timeout_s: float
) -> None:
    """SIGTERM gives open requests `drain_timeout_s` to finish. Ctrl-C, or a second signal, does not wait."""
    signum = await signals.get()
    if signum != signal.SIGTERM:
        return
    engine.reject_new_requests("the server is shutting down")
    log.info("Shutting down. %d open requests get up to %g s to finish.", engine.num_open_requests, drain_timeout_s)
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(drain_timeout_s):
            while http.busy and signals.empty():
                await asyncio.sleep(0.05)


class _HttpServer(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Installs no handlers. uvicorn's own would wait for open streams, which only the launcher can end."""
        yield

    @property
    def busy(self) -> bool:
        """Whether a handler is running, or a response is still in a write buffer."""
        state = self.server_state
        if state.tasks:
            return True
        return any(connection.transport.get_write_buffer_size() for connection in state.connections)

    def stop(self) -> None:
        self.should_exit = True
        asyncio.get_running_loop().call_later(_CLOSE_GRACE_S, self._abort_connections)

    def _abort_connections(self) -> None:
        for connection in list(self.server_state.connections):
            connection.transport.abort()


def _build_front_end(
    settings: EngineSettings, server: ServerSettings, listener: socket.socket, folder: Path
) -> tuple["EngineClient", _HttpServer]:
    # These imports are slow, so they wait until the first child has started.
    from freetoken.server.app import create_app
    from freetoken.server.connection import make_http_protocol
    from freetoken.server.engine_client import EngineClient
    from freetoken.server.metrics import Metrics

    model_name = server.served_model_name or settings.model
    host, port = listener.getsockname()[:2]
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    is_loopback = ipaddress.ip_address(host).is_loopback
    if not is_loopback and not server.api_key:
        log.warning("Anyone who can reach %s can use the model. Set --api-key, or listen on 127.0.0.1.", url)

    inbox = Inbox(folder, "server")
    num_workers = settings.tokenizer_workers
    tokenizers = TokenizerRouter(folder, num_workers)
    max_open_requests = settings.max_num_seqs + server.max_queue
    engine = EngineClient(tokenizers.send, Metrics(model_name), num_workers, max_open_requests, settings.queue_timeout)
    engine.ready.add_done_callback(
        lambda ready: log.info("Serving %s at %s (%s)", model_name, url, ready.result().summary)
    )

    def deliver_messages() -> None:
        engine.deliver(inbox.receive())

    asyncio.get_running_loop().add_reader(inbox.fileno(), deliver_messages)
    deliver_messages()  # the descriptor is edge-triggered, and the first receive arms it

    config = uvicorn.Config(
        create_app(engine, model_name, server, is_loopback),
        http=make_http_protocol(server.client_timeout),
        ws="none",
        log_config=None,
        access_log=False,
        timeout_keep_alive=_KEEP_ALIVE_TIMEOUT_S,
    )
    return engine, _HttpServer(config)


def _raise_open_file_limit() -> None:
    """Each connection takes a file descriptor, and the usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    new_soft = max(soft, min(hard, _MAX_OPEN_FILES))
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (new_soft, hard))


def _listen(host: str, port: int) -> socket.socket:
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address[:2], family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", error)
        raise StartupError(f"cannot listen on {host} port {port}: {reason}") from error
