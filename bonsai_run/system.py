"""What depends on the operating system: files, locks, pipes and the driver's library. Imports nothing heavy.

Windows lacks `fcntl`, `select.poll` and `os.preadv`.
"""

import ctypes
import errno
import io
import os
import re
import select
import signal
import stat
import threading
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path

from bonsai_run.errors import BonsaiError, UsageError

try:
    from fcntl import LOCK_EX, flock

    _CAN_LOCK = True
except ImportError:
    _CAN_LOCK = False

DRIVER_LIBRARY = "nvcuda.dll" if os.name == "nt" else "libcuda.so.1"
STOP_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP", "SIGBREAK") if hasattr(signal, name)]


class OpenFile:
    """The file that had this name when it was opened, whatever takes the name later. Threads may share it."""

    def __init__(self, path: Path) -> None:
        self.path, self._position_lock = path, threading.Lock()
        self.descriptor = os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0))
        self.close = weakref.finalize(self, os.close, self.descriptor)
        self.status = os.fstat(self.descriptor)

    def read_into(self, offset: int, target: memoryview) -> None:
        if hasattr(os, "preadv"):
            count = os.preadv(self.descriptor, [target], offset)
        else:
            with self._position_lock, io.FileIO(self.descriptor, closefd=False) as file:
                file.seek(offset)
                count = file.readinto(target)
        if count != target.nbytes:
            raise self._changed()

    def check_unchanged(self) -> None:
        now = os.fstat(self.descriptor)
        if (now.st_size, now.st_mtime_ns) != (self.status.st_size, self.status.st_mtime_ns):
            raise self._changed()

    def _changed(self) -> BonsaiError:
        return BonsaiError(f"{self.path} was overwritten after it was opened; load it again")


@contextmanager
def replacing(path: Path, exclusive: bool = False) -> Iterator[Path]:
    """Yields a name to write to, which replaces `path` only if the block ends well.

    `exclusive` keeps other such blocks in the folder waiting. They can then share one name, so killed runs pile
    up no files. Windows does without that.
    """
    exclusive &= _CAN_LOCK
    with ExitStack() as stack:
        partial = path.with_name(f".{path.name[:50]}.part" if exclusive else f"{path.name[:50]}.{os.getpid()}.part")
        if exclusive:
            stack.callback(os.close, folder := os.open(path.parent, os.O_RDONLY))
            flock(folder, LOCK_EX)
        try:
            yield partial
            partial.replace(path)
        finally:
            with suppress(OSError):
                partial.unlink()


def _poll(descriptor: int, wanted: int) -> int:
    poll = select.poll()
    poll.register(descriptor, wanted)
    return sum(events for _, events in poll.poll(0))


def stdin_may_hold_data() -> bool:
    """Now or later; it never waits."""
    with suppress(OSError):
        status = os.fstat(0)
        if stat.S_ISREG(status.st_mode):
            return status.st_size > os.lseek(0, 0, os.SEEK_CUR)
        has_ended = hasattr(select, "poll") and _poll(0, select.POLLIN) == select.POLLHUP
        return stat.S_ISFIFO(status.st_mode) and not has_ended
    return False


def fill_closed_streams() -> None:
    """A file must not get a closed stream's number. What takes the number fails as the stream would have."""
    for number in range(3):
        try:
            os.fstat(number)
        except OSError:
            os.open(os.devnull, os.O_RDONLY if number else os.O_WRONLY)


def check_reader() -> None:
    """Notices that stdout's reader has gone while there is nothing to write to it."""
    if hasattr(select, "poll") and _poll(1, 0) & (select.POLLERR | select.POLLHUP):
        raise BrokenPipeError


def write_all(descriptor: int, data: bytes) -> None:
    while data:
        try:
            data = data[os.write(descriptor, data) :]
        except BlockingIOError:
            select.select([], [descriptor], [])
        except OSError as error:
            if error.errno == errno.EINVAL and stat.S_ISFIFO(os.fstat(descriptor).st_mode):
                raise BrokenPipeError from error  # as Windows reports it
            raise


def available_memory() -> int:
    """Bytes, counting cached files that would make way; 0 if unknown."""
    with suppress(OSError):
        if match := re.search(r"MemAvailable: *(\d+) kB", Path("/proc/meminfo").read_text("ascii")):
            return int(match[1]) << 10
    return 0


def gpu_index(device: str) -> int | None:
    """None for the CPU."""
    if not (match := re.fullmatch(r"auto|cpu|none|(?:cuda|CUDA)(?::?([0-9]{1,4}))?", device)):
        raise UsageError(f"--device must be auto, cuda, cuda:N or cpu, not {device!r}")
    return None if device in ("cpu", "none") else int(match[1] or 0)


@cache
def warm_up(device: str) -> None:
    """Creates the GPU's context while Python imports and parses; the process keeps it until it ends.

    It goes around the bindings, whose own import is part of that wait. `gpu/driver.py` reports any failure.
    """

    def create_context(index: int) -> None:
        with suppress(OSError, AttributeError):
            driver = ctypes.CDLL(DRIVER_LIBRARY)
            if not driver.cuInit(0):
                driver.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), index)

    if (index := gpu_index(device)) is not None:
        threading.Thread(target=create_context, args=(index,), daemon=True).start()
