"""Where daemons listen, and how to find, ask and stop them. This module imports nothing heavy."""

import hashlib
import json
import os
import sys
from contextlib import AbstractContextManager, closing, suppress
from functools import cache
from typing import Any

from bonsai_run import system
from bonsai_run.daemon.protocol import (
    Busy,
    ClientMessage,
    Connection,
    GetStatus,
    Message,
    ParsedWords,
    ParseWords,
    Status,
    Stop,
)
from bonsai_run.errors import BonsaiError, cause_of

if sys.platform == "win32":
    from bonsai_run.daemon import pipes as endpoints
else:
    from bonsai_run.daemon import sockets as endpoints

Listener = endpoints.Listener
start_daemon = endpoints.start_daemon
PACKAGE_FOLDER = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
_REPLY_SECONDS = 5.0  # How long to wait for a reply that takes the daemon no work.
_BRIEF_SECONDS = 0.15  # The same, where a suspended daemon must not hold up another model's call.


def _is_usable(parent: str) -> bool:
    """Returns False for a runtime directory that is missing or another user's, as under WSL."""
    with suppress(OSError):
        owner = os.stat(parent).st_uid
        return system.IS_WINDOWS or owner == os.getuid()
    return False


def _directory_path() -> str:
    runtime = os.environ.get("XDG_RUNTIME_DIR", "")
    parent = runtime if _is_usable(runtime) else system.temporary_folder()
    return system.private_folder(parent, "bonsai-run")


def directory() -> str:
    """Returns the daemons' directory. It is made if need be, and refused unless it is private."""
    path = _directory_path()
    try:
        system.make_private(path)
    except OSError as error:
        raise BonsaiError(f"cannot keep a model in {path}: {cause_of(error)}") from error
    except BonsaiError as error:
        raise BonsaiError(f"{error}; remove it, or set $XDG_RUNTIME_DIR") from error
    return path


def directory_lock() -> AbstractContextManager[None]:
    """Holds the lock under which the directory's entries are made and removed."""
    return endpoints.locking(directory())


def _short_hash(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:12]


@cache
def _install_hash() -> str:
    """Identifies this install by its interpreter, and by when each of its sources last changed."""
    roots = [PACKAGE_FOLDER]
    kernels = f"{os.path.dirname(PACKAGE_FOLDER)}/cuda"
    if os.path.exists(f"{kernels}/decode.cu"):  # Only a checkout has the kernels' sources.
        roots.append(kernels)
    stamps = []
    for root in roots:
        for folder, subfolders, names in os.walk(root):
            subfolders[:] = [name for name in subfolders if name not in ("__pycache__", "ptx")]
            stamps += [(folder, name, os.stat(f"{folder}/{name}").st_mtime_ns) for name in names]
    return _short_hash([sys.prefix, sys.version, sorted(stamps)])


def socket_path(key: Any) -> str:
    """Returns the socket of the daemon that this install's calls with an equal key share."""
    return f"{directory()}/{_install_hash()}-{_short_hash(key)}"


def socket_paths(of_this_install: bool = False) -> list[str]:
    """Returns all sockets in the directory, including any whose daemon has died."""
    if not os.path.lexists(_directory_path()):
        return []
    prefix = _install_hash() if of_this_install else ""
    folder = directory()
    return [f"{folder}/{name}" for name in sorted(os.listdir(folder)) if name.startswith(prefix)]


def connect(path: str, timeout: float | None = None) -> Connection | None:
    """Returns a connection, or None if nobody listens there."""
    try:
        return Connection(endpoints.connect(path, timeout))
    except OSError:
        return None


def remove_if_stale(path: str) -> bool:
    """Removes a socket unless a daemon listens there, and returns whether it is gone."""
    with directory_lock():
        connection = connect(path, _REPLY_SECONDS)
        if connection:
            connection.close()
            return False
        with suppress(FileNotFoundError):
            os.unlink(path)
        return True


def _ask(path: str, question: ClientMessage, seconds: float = _REPLY_SECONDS) -> Message | None:
    """Returns a daemon's reply, or None if none comes."""
    connection = connect(path, seconds)
    if connection:
        with closing(connection), suppress(BrokenPipeError):
            connection.send(question)
            return connection.receive()
    return None


def parse_remotely(question: ParseWords) -> ParsedWords | None:
    """Has any daemon of this install parse a command line. Returns None if none could."""
    with suppress(BonsaiError):
        for path in socket_paths(of_this_install=True):
            reply = _ask(path, question, _BRIEF_SECONDS)
            if isinstance(reply, ParsedWords):
                return reply
    return None


def statuses(seconds: float = _REPLY_SECONDS) -> dict[str, Status]:
    """Returns the status of each living daemon, by its socket."""
    replies = {path: _ask(path, GetStatus(), seconds) for path in socket_paths()}
    return {path: reply for path, reply in replies.items() if isinstance(reply, Status)}


def stop_daemon(path: str, pid: int, only_if_idle: bool = False) -> bool:
    """Asks a daemon to leave, and waits for its process to end. Returns False if it refuses."""
    # A daemon may end before it has replied, so no reply counts as consent.
    if isinstance(_ask(path, Stop(only_if_idle)), Busy):
        return False
    system.wait_for_exit(pid)
    return True


def end_idle_daemon(bus_id: str | None) -> bool:
    """Ends one idle daemon on that card, or on any card for None. Returns whether there was one."""
    with suppress(BonsaiError):  # A run that keeps no model must not depend on the directory.
        for path, status in statuses(_BRIEF_SECONDS).items():
            is_on_card = status.card is not None and bus_id in (None, status.card)
            if is_on_card and stop_daemon(path, status.pid, only_if_idle=True):
                return True
    return False
