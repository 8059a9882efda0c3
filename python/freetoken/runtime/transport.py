"""ZeroMQ between the processes. Each has one inbox: an `ipc://` socket in a private folder."""

from collections import defaultdict
from pathlib import Path

import msgspec
import zmq

from freetoken.errors import StartupError
from freetoken.message import Message
from freetoken.runtime.limits import ALL_CHOICES

_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(list[Message]).decode


def _socket(kind: int) -> "zmq.Socket[bytes]":
    socket: zmq.Socket[bytes] = zmq.Context.instance().socket(kind)
    socket.set_hwm(0)  # no limit: the processes form cycles, so a send that blocked could block for ever
    socket.linger = 0
    return socket


def tokenizer_name(index: int) -> str:
    return f"tokenizer{index}"


def check_folder(folder: Path) -> None:
    if len(bytes(folder / tokenizer_name(99))) > zmq.IPC_PATH_MAX_LEN:
        raise StartupError(f"{folder.parent} is too long a path for a socket: set TMPDIR to a shorter one")


class Outbox:
    """Sends to one process, in order and without ever blocking. For one thread at a time."""

    def __init__(self, folder: Path, name: str) -> None:
        self._socket = _socket(zmq.PUSH)
        self._socket.reconnect_ivl = 10
        self._socket.connect(f"ipc://{folder / name}")

    def send(self, messages: list[Message]) -> None:
        if messages:
            self._socket.send(_encode(messages))


class ToTokenizers:
    """A request belongs to one worker in both directions, so nothing about it can overtake anything else."""

    def __init__(self, folder: Path, workers: int) -> None:
        self._outboxes = [Outbox(folder, tokenizer_name(index)) for index in range(workers)]

    def send(self, messages: list[Message]) -> None:
        shares = defaultdict(list)
        for msg in messages:
            shares[getattr(msg, "uid", 0) // ALL_CHOICES % len(self._outboxes)].append(msg)
        for worker, share in shares.items():
            self._outboxes[worker].send(share)

    def broadcast(self, msg: Message) -> None:
        for outbox in self._outboxes:
            outbox.send([msg])


class Inbox:
    def __init__(self, folder: Path, name: str) -> None:
        self._socket = _socket(zmq.PULL)
        self._socket.bind(f"ipc://{folder / name}")

    def fileno(self) -> int:
        """Becomes readable when messages arrive after a `receive`, for an event loop to watch."""
        return self._socket.fileno()

    def receive(self, wait_s: float = 0) -> list[Message]:
        """Everything that has arrived."""
        messages: list[Message] = []
        if wait_s:
            self._socket.poll(int(wait_s * 1000))
        while int(self._socket.get(zmq.EVENTS)) & zmq.POLLIN:
            messages += _decode(self._socket.recv())
        return messages
