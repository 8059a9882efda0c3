"""ZeroMQ between the processes. Each has one inbox: an `ipc://` socket in a private folder."""

from pathlib import Path
from typing import Literal

import msgspec
import zmq

from freetoken.errors import StartupError
from freetoken.message import Message

Role = Literal["server", "tokenizer", "scheduler"]

_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(list[Message]).decode


def _socket(kind: int) -> "zmq.Socket[bytes]":
    socket: zmq.Socket[bytes] = zmq.Context.instance().socket(kind)
    socket.set_hwm(0)  # no limit: the processes form cycles, so a send that blocked could block for ever
    socket.linger = 0
    return socket


def check_folder(folder: Path) -> None:
    if len(bytes(folder / "tokenizer")) > zmq.IPC_PATH_MAX_LEN:
        raise StartupError(f"{folder.parent} is too long a path for a socket: set TMPDIR to a shorter one")


class Outbox:
    """Sends to `role`, in order and without ever blocking. For one thread at a time."""

    def __init__(self, folder: Path, role: Role) -> None:
        self._socket = _socket(zmq.PUSH)
        self._socket.reconnect_ivl = 10
        self._socket.connect(f"ipc://{folder / role}")

    def send(self, messages: list[Message]) -> None:
        if messages:
            self._socket.send(_encode(messages))


class Inbox:
    def __init__(self, folder: Path, role: Role) -> None:
        self._socket = _socket(zmq.PULL)
        self._socket.bind(f"ipc://{folder / role}")

    def fileno(self) -> int:
        """Becomes readable when messages arrive after a `receive`, for an event loop to watch."""
        return self._socket.fileno()

    def receive(self, wait: bool = False) -> list[Message]:
        """Everything that has arrived."""
        messages: list[Message] = _decode(self._socket.recv()) if wait else []
        while int(self._socket.get(zmq.EVENTS)) & zmq.POLLIN:
            messages += _decode(self._socket.recv())
        return messages
