"""How a call reaches a daemon on Windows: through a named pipe.

Any user can see a pipe. So each end must prove that it knows a key, which lies with the pipe's name
in a file in the private directory. Only bytes cross the pipe, and never pickles.
"""

import json
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing import AuthenticationError, connection
from pathlib import Path
from typing import Any

from bonsai_run import system

_POLL_SECONDS = 0.1  # Windows handles a signal only between two waits.
_START_POLL_SECONDS = 0.005
_PART_BYTES = 1 << 20
_HANG_UP = b""  # A pipe cannot be closed in one direction, so an empty message stands for that.


class PipeChannel:
    """A `protocol.Channel`. The keys are compared when it is first used."""

    def __init__(self, pipe: Any, key: bytes, is_daemon: bool, timeout: float | None) -> None:
        self._pipe = pipe
        self._timeout = timeout
        self._unread = bytearray()
        self._key = key
        self._challenges = [connection.answer_challenge, connection.deliver_challenge]
        if is_daemon:
            self._challenges.reverse()
        self.close = pipe.close

    def _authenticate(self) -> None:
        try:
            while self._challenges:
                self._challenges[0](self, self._key)  # type: ignore[arg-type]
                del self._challenges[0]
        except (AuthenticationError, AssertionError) as error:
            raise ConnectionRefusedError from error

    # The challenges use the next two methods too.

    def send_bytes(self, data: bytes) -> None:
        self._pipe.send_bytes(data)

    def recv_bytes(self, max_length: int = _PART_BYTES) -> bytes:
        deadline = time.monotonic() + (self._timeout or float("inf"))
        while time.monotonic() < deadline:
            with suppress(InterruptedError):  # The command defers some signals.
                if self._pipe.poll(_POLL_SECONDS):
                    with suppress(EOFError):
                        return bytes(self._pipe.recv_bytes(max_length))
                    return _HANG_UP
        raise TimeoutError

    def write(self, data: bytes) -> None:
        self._authenticate()
        for start in range(0, len(data), _PART_BYTES):
            self.send_bytes(data[start : start + _PART_BYTES])

    def read(self, size: int) -> bytes:
        self._authenticate()
        while len(self._unread) < size and (part := self.recv_bytes()):
            self._unread += part
        data = bytes(self._unread[:size])
        del self._unread[:size]
        return data

    def has_input(self) -> bool:
        return bool(self._pipe.poll())

    def hang_up(self, seconds: float) -> None:
        self.send_bytes(_HANG_UP)
        self._timeout = seconds
        while self.recv_bytes():
            pass


def connect(path: str, timeout: float | None) -> PipeChannel:
    """Raises OSError if nobody listens there."""
    try:
        name, key = json.loads(Path(path).read_bytes())
        return PipeChannel(connection.Client(name, "AF_PIPE"), bytes.fromhex(key), False, timeout)
    except (ValueError, TypeError) as error:
        raise ConnectionRefusedError from error


@contextmanager
def locking(directory: str) -> Iterator[None]:
    descriptor = system.open_locked(Path(f"{directory}.lock"), 0o600, waits=True)
    try:
        yield
    finally:
        os.close(descriptor)


def start_daemon(path: str, spawn: Callable[..., Any]) -> None:
    """Starts a daemon, and waits until it listens or has failed."""
    import subprocess

    Path(path).unlink(missing_ok=True)
    flags = subprocess.CREATE_NO_WINDOW | subprocess.CREATE_NEW_PROCESS_GROUP  # type: ignore[attr-defined]
    process = spawn(stdin=subprocess.DEVNULL, creationflags=flags)
    while not os.path.exists(path) and process.poll() is None:
        time.sleep(_START_POLL_SECONDS)


class PipeListener:
    """The daemon's end of `start_daemon`."""

    def __init__(self, path: str) -> None:
        name = rf"\\.\pipe\bonsai-run-{os.urandom(16).hex()}"
        self._key = os.urandom(32)
        self._listener = connection.Listener(name, "AF_PIPE")
        with system.replacing(Path(path)) as temporary:
            temporary.write_text(json.dumps([name, self._key.hex()]), "ascii")

    def accept(self) -> PipeChannel:
        return PipeChannel(self._listener.accept(), self._key, True, None)


Listener = PipeListener
