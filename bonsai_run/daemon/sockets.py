"""How a call reaches a daemon, except on Windows: through a Unix socket in a private directory."""

import os
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from bonsai_run.errors import BonsaiError

_MAX_PATH_BYTES = 103  # This is the limit on macOS.


class SocketChannel:
    """A `protocol.Channel`."""

    def __init__(self, connected: socket.socket) -> None:
        self._socket = connected
        self._reader = connected.makefile("rb")
        self.write = connected.sendall
        self.read = self._reader.read

    def has_input(self) -> bool:
        try:
            self._socket.recv(1, socket.MSG_DONTWAIT | socket.MSG_PEEK)
        except BlockingIOError:
            return False
        return True

    def hang_up(self, seconds: float) -> None:
        self._socket.shutdown(socket.SHUT_WR)
        self._socket.settimeout(seconds)
        while self._socket.recv(1 << 16):
            pass

    def close(self) -> None:
        self._reader.close()
        self._socket.close()


def connect(path: str, timeout: float | None) -> SocketChannel:
    """Raises OSError if nobody listens there."""
    client = socket.socket(socket.AF_UNIX)
    client.settimeout(timeout)
    try:
        client.connect(path)
    except OSError:
        client.close()
        raise
    return SocketChannel(client)


@contextmanager
def locking(directory: str) -> Iterator[None]:
    import fcntl

    descriptor = os.open(directory, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def start_daemon(path: str, spawn: Callable[..., Any]) -> None:
    """Gives a new daemon its socket as stdin, so that calls can queue there while it starts."""
    if len(os.fsencode(path)) > _MAX_PATH_BYTES:
        raise BonsaiError(
            f"the name {path} is too long for a socket; set $XDG_RUNTIME_DIR to a shorter one"
        )
    with suppress(FileNotFoundError):
        os.unlink(path)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(path)
        listener.listen(socket.SOMAXCONN)
        spawn(stdin=listener.fileno(), start_new_session=True)


class SocketListener:
    """The daemon's end of `start_daemon`."""

    def __init__(self, _path: str) -> None:
        self._socket = socket.socket(fileno=0)

    def accept(self) -> SocketChannel:
        return SocketChannel(self._socket.accept()[0])


Listener = SocketListener
