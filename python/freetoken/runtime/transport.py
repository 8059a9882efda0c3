"""ZeroMQ between the processes. Each receives on one PULL socket, at an `ipc://` address in a private folder."""

from collections import defaultdict
from pathlib import Path

import msgspec
import zmq

from freetoken.errors import StartupError
from freetoken.message import Message
from freetoken.runtime.limits import MAX_CHOICES_PER_REQUEST

_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(list[Message]).decode


def _make_socket(socket_type: int) -> "zmq.Socket[bytes]":
    socket: zmq.Socket[bytes] = zmq.Context.instance().socket(socket_type)
    socket.set_hwm(0)  # unbounded queues: messages flow in cycles, so a blocking send could deadlock
    socket.linger = 0
    return socket


def tokenizer_name(index: int) -> str:
    return f"tokenizer{index}"


def check_socket_path_length(folder: Path) -> None:
    longest_path = folder / tokenizer_name(99)
    if len(bytes(longest_path)) > zmq.IPC_PATH_MAX_LEN:
        raise StartupError(f"{folder.parent} is too long a path for a socket: set TMPDIR to a shorter one")


class Outbox:
    """Sends messages to one process, in order and without blocking. Not thread-safe."""

    def __init__(self, folder: Path, name: str) -> None:
        self._socket = _make_socket(zmq.PUSH)
        self._socket.reconnect_ivl = 10  # ms; the receiver may not have bound its socket yet
        self._socket.connect(f"ipc://{folder / name}")

    def send(self, messages: list[Message]) -> None:
        if messages:
            self._socket.send(_encode(messages))


class TokenizerRouter:
    """Sends each message to its request's tokenizer worker. One worker has a whole request, which keeps it in order."""

    def __init__(self, folder: Path, num_workers: int) -> None:
        self._outboxes = [Outbox(folder, tokenizer_name(index)) for index in range(num_workers)]

    def send(self, messages: list[Message]) -> None:
        messages_by_worker = defaultdict(list)
        for msg in messages:
            # Each request has a block of MAX_CHOICES_PER_REQUEST consecutive uids, for its choices.
            request_index = getattr(msg, "uid", 0) // MAX_CHOICES_PER_REQUEST
            messages_by_worker[request_index % len(self._outboxes)].append(msg)
        for worker, batch in messages_by_worker.items():
            self._outboxes[worker].send(batch)

    def broadcast(self, msg: Message) -> None:
        for outbox in self._outboxes:
            outbox.send([msg])


class Inbox:
    """Receives the messages that every other process sends to this one."""

    def __init__(self, folder: Path, name: str) -> None:
        self._socket = _make_socket(zmq.PULL)
        self._socket.bind(f"ipc://{folder / name}")

    def fileno(self) -> int:
        """For an event loop to watch. Edge-triggered: it becomes readable when messages arrive after a `receive`."""
        return self._socket.fileno()

    def receive(self, timeout_s: float = 0) -> list[Message]:
        """Return every message that has arrived, waiting up to `timeout_s` for the first."""
        messages: list[Message] = []
        if timeout_s:
            self._socket.poll(int(timeout_s * 1000))
        while int(self._socket.get(zmq.EVENTS)) & zmq.POLLIN:
            messages += _decode(self._socket.recv())
        return messages
