"""Messages between a call and the holder of a kept model: a JSON object each, and any bytes that go with it."""

import json
import socket
import struct
from contextlib import suppress

from bonsai_run.errors import BonsaiError, Json

MAX_BYTES = 256 << 20  # of a message: room for the longest prompt, documents and messages, all escaped
_SIZES = struct.Struct("<II")


class Closed(BrokenPipeError):
    """The other end has gone, or speaks something else."""


class Wire:
    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self._reader = connection.makefile("rb")

    def send(self, message: Json, data: bytes = b"") -> None:
        if len(text := json.dumps(message).encode()) + len(data) > MAX_BYTES:
            raise BonsaiError(f"this is over a kept model's limit of {MAX_BYTES >> 20} MiB; use `keep_alive=0`")
        try:
            self.socket.sendall(_SIZES.pack(len(text), len(data)) + text + data)
        except OSError as error:
            raise Closed from error

    def _read(self, size: int) -> bytes:
        if size > MAX_BYTES or len(data := self._reader.read(size)) < size:
            raise Closed
        return data

    def receive(self) -> tuple[Json, bytes]:
        try:
            text, data = map(self._read, _SIZES.unpack(self._read(_SIZES.size)))
            return dict(json.loads(text)), data
        except (OSError, ValueError, TypeError, RecursionError) as error:
            raise Closed from error

    def check_open(self) -> None:
        """For an end that expects no message."""
        try:
            self.socket.recv(1, socket.MSG_DONTWAIT)
        except BlockingIOError:
            return
        except OSError as error:
            raise Closed from error
        raise Closed

    def hang_up(self, seconds: float) -> None:
        """Waits until the other end has noticed, and closed too."""
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_WR)
            self.socket.settimeout(seconds)
            while self.socket.recv(1 << 16):
                pass

    def close(self) -> None:
        self._reader.close()
        self.socket.close()
