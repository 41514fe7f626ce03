"""Where the holders of kept models listen, and the short questions that any of them answers. Imports nothing heavy."""

import hashlib
import json
import os
import socket
import stat
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from functools import cache
from typing import Any

from bonsai_run import system
from bonsai_run.daemon.protocol import Wire
from bonsai_run.errors import BonsaiError, Json, UsageError, about

PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
_PATIENCE = 5.0  # seconds, for an answer that takes no work
_MAX_PATH = 103  # bytes of a socket's name, on macOS


def _path_of_directory() -> str:
    parent = os.environ.get("XDG_RUNTIME_DIR") or os.environ.get("TMPDIR") or "/tmp"
    return os.path.join(os.path.abspath(parent), f"bonsai-run-{os.getuid()}")


def directory() -> str:
    """It is made if need be, and refused unless it is the user's alone."""
    if not hasattr(socket, "AF_UNIX"):
        raise UsageError("this system has no local sockets, so it cannot keep a model; use `keep_alive=0`")
    with about(f"cannot keep a model in {(path := _path_of_directory())}", OSError):
        with suppress(FileExistsError):
            os.mkdir(path, 0o700)
        status = os.lstat(path)
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid() or status.st_mode & 0o077:
        raise BonsaiError(f"{path} is not a directory of yours with mode 0700; remove it, or set $XDG_RUNTIME_DIR")
    return path


@contextmanager
def locked() -> Iterator[None]:
    """Sockets are made and removed under this lock."""
    import fcntl

    descriptor = os.open(directory(), os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:12]


@cache
def _package_digest() -> str:
    """Of this install: its interpreter, and each of its sources as it is now."""
    stamps, kernels = [], f"{os.path.dirname(PACKAGE)}/cuda"
    for top in (PACKAGE, kernels if os.path.exists(f"{kernels}/decode.cu") else ""):  # in a checkout
        for folder, inner, names in os.walk(top):
            inner[:] = [name for name in inner if name not in ("__pycache__", "ptx")]
            stamps += [(folder, name, os.stat(f"{folder}/{name}").st_mtime_ns) for name in names]
    return _digest([sys.prefix, sys.version, sorted(stamps)])


def path_for(key: Json) -> str:
    """Calls share a holder if they have the same install, and the same key."""
    if len(os.fsencode(path := f"{directory()}/{_package_digest()}-{_digest(key)}")) > _MAX_PATH:
        raise BonsaiError(f"the name {path} is too long for a socket; set $XDG_RUNTIME_DIR to a shorter one")
    return path


def connect(path: str, patience: float | None = None) -> Wire | None:
    """None if nobody listens there."""
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(patience)
    try:
        connection.connect(path)
    except OSError:
        connection.close()
        return None
    return Wire(connection)


def is_listening(path: str) -> bool:
    """A stale socket is removed."""
    with locked():
        if wire := connect(path, _PATIENCE):
            wire.close()
        else:
            with suppress(FileNotFoundError):
                os.unlink(path)
    return bool(wire)


def holders(of_this_install: bool = False) -> list[str]:
    """Their sockets, and any stale ones."""
    if not hasattr(socket, "AF_UNIX") or not os.path.lexists(_path_of_directory()):
        return []
    prefix, folder = _package_digest() if of_this_install else "", directory()
    return [f"{folder}/{name}" for name in sorted(os.listdir(folder)) if name.startswith(prefix)]


def ask(path: str, question: str, *arguments: Any) -> Any:
    """None if there is no answer."""
    if wire := connect(path, _PATIENCE):
        with closing(wire), suppress(BrokenPipeError):
            wire.send({"call": question, "arguments": arguments})
            return wire.receive()[0].get("result")
    return None


def statuses() -> dict[str, Json]:
    """Of each holder that is alive, by its socket."""
    return {path: status for path in holders() if (status := ask(path, "status"))}


def end(path: str, pid: int, if_idle: bool = False) -> bool:
    """Returns once that holder's process has ended, or at once if it refuses. It may end before it has answered."""
    if is_leaving := ask(path, "stop", if_idle) is not False:
        system.wait_for_exit(pid)
    return is_leaving


def make_room(bus_id: str | None) -> bool:
    """Ends one idle holder on that card, or on any if it is not known, and says whether there was one."""
    with suppress(BonsaiError):  # a run that keeps nothing does not depend on the directory
        on_card = {path: own for path, own in statuses().items() if own["card"] and bus_id in (None, own["card"])}
        return any(end(path, own["pid"], if_idle=True) for path, own in on_card.items())
    return False
