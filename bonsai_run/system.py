"""All that depends on the operating system: files, locks, pipes and the driver's library.

This module imports nothing heavy. `windows.py` has the calls that only Windows needs.
"""

import errno
import io
import os
import re
import select
import signal
import stat
import sys
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import BinaryIO

from bonsai_run.errors import BonsaiError, UsageError

if sys.platform == "win32":
    from bonsai_run import windows
else:
    import fcntl

IS_WINDOWS = os.name == "nt"
DRIVER_LIBRARY = "nvcuda.dll" if IS_WINDOWS else "libcuda.so.1"
DEMO = Path(__file__).parent / "demo.gguf"
STOP_SIGNALS = [
    getattr(signal, name) for name in ("SIGTERM", "SIGHUP", "SIGBREAK") if hasattr(signal, name)
]
_BINARY_MODE = getattr(os, "O_BINARY", 0)
_NO_FOLLOW = getattr(os, "O_NOFOLLOW", 0)
_REPLACE_SECONDS = 2.0
gpu_fault = threading.Event()  # It is set once this process has lost its GPU for good.


# Native code calls these functions, and would swallow an interrupt that was raised in one.
NATIVE_CALLBACKS: set[object] = set()


def expand_home(name: str) -> str:
    """Expands `~/` where a shell has not. Any other name with a tilde is a file's own."""
    return os.path.expanduser(name) if name.startswith(("~/", f"~{os.sep}")) else name


def model_path(name: str | os.PathLike[str]) -> Path:
    """Returns a model's path. `demo` is the bundled model, unless a file has that name."""
    is_demo = os.fspath(name) == "demo" and not os.path.isfile("demo")
    return DEMO if is_demo else Path(name).expanduser()


class OpenFile:
    """Reads the file that had a name when it was opened, even if another takes that name later.

    Threads may share an instance.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.descriptor = os.open(path, os.O_RDONLY | _BINARY_MODE)
        self.close = weakref.finalize(self, os.close, self.descriptor)
        self.status = os.fstat(self.descriptor)
        self._position_lock = threading.Lock()

    def read_into(self, offset: int, target: memoryview) -> None:
        if hasattr(os, "preadv"):
            count = os.preadv(self.descriptor, [target], offset)
        else:
            with self._position_lock, io.FileIO(self.descriptor, closefd=False) as file:
                file.seek(offset)
                count = file.readinto(target)
        if count != target.nbytes:
            raise self._overwritten()

    def read(self, offset: int, size: int) -> bytearray:
        data = bytearray(size)
        self.read_into(offset, memoryview(data))
        return data

    def check_unchanged(self) -> None:
        """Raises if the file has been written to since it was opened."""
        now = os.fstat(self.descriptor)
        if (now.st_size, now.st_mtime_ns) != (self.status.st_size, self.status.st_mtime_ns):
            raise self._overwritten()

    def _overwritten(self) -> BonsaiError:
        return BonsaiError(f"{self.path} was overwritten after it was opened; load it again")


def _replace(new: Path, path: Path) -> None:
    """Gives a file another's name. Windows refuses while any process has that one open."""
    deadline = time.monotonic() + _REPLACE_SECONDS
    while IS_WINDOWS and time.monotonic() < deadline:
        with suppress(PermissionError):
            new.replace(path)
            return
        time.sleep(0.01)
    new.replace(path)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a temporary name to write to, which replaces `path` if the block raises nothing."""
    temporary = path.with_name(f"{path.name[:50]}.{os.getpid()}.part")
    try:
        yield temporary
        _replace(temporary, path)
    finally:
        with suppress(OSError):
            temporary.unlink()


def open_locked(path: Path, mode: int, waits: bool, flags: int = 0) -> int:
    """Opens or creates a file, locks it, and returns its descriptor.

    If another process holds the lock, this call either waits or raises BlockingIOError.
    """
    while True:
        if sys.platform == "win32":
            descriptor = windows.open_shared(path)
        else:
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT | flags, mode)
        with ExitStack() as stack:
            stack.callback(os.close, descriptor)
            if sys.platform == "win32":
                windows.lock(descriptor, waits)
            else:
                fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if waits else fcntl.LOCK_NB))
            # The process that held the lock may have renamed or replaced the file.
            with suppress(FileNotFoundError):
                if os.path.samestat(os.fstat(descriptor), os.stat(path)):
                    stack.pop_all()
                    return descriptor


def prepare_replacement(old: BinaryIO, new: BinaryIO) -> None:
    """Gives `new` the permissions of `old`, which it is about to replace.

    Windows has no such permissions, and cannot replace an open file, so there `old` is closed.
    """
    if IS_WINDOWS:
        old.close()
    else:
        os.fchmod(new.fileno(), stat.S_IMODE(os.fstat(old.fileno()).st_mode))


@contextmanager
def replacing_privately(path: Path) -> Iterator[BinaryIO]:
    """Like `replacing`, but yields an open file that only its owner may read.

    All writers take turns at one temporary name, so killed runs leave at most one stray file.
    """
    temporary = path.with_name(f".{path.name[:50]}.part")
    descriptor = open_locked(temporary, 0o600, waits=True, flags=_NO_FOLLOW)
    try:
        if not IS_WINDOWS:  # There a file takes its folder's permissions.
            os.fchmod(descriptor, 0o600)
        # ext4 flushes a truncated file when it is closed, so truncate only if that is needed.
        if os.fstat(descriptor).st_size:
            os.ftruncate(descriptor, 0)
        with open(descriptor, "wb", closefd=False) as file:
            yield file
        _replace(temporary, path)
    except BaseException:
        temporary.unlink(missing_ok=True)
        raise
    finally:
        os.close(descriptor)


def private_folder(parent: str, name: str) -> str:
    """Returns the path of this user's folder of that name. It need not exist."""
    suffix = "" if IS_WINDOWS else f"-{os.getuid()}"
    return os.path.join(os.path.abspath(parent), name + suffix)


def make_private(path: str) -> None:
    """Makes a folder if need be, and refuses it unless only this user can use it."""
    with suppress(FileExistsError):
        os.mkdir(path, 0o700)
    status = os.lstat(path)
    # Windows has no such modes, and its folders for a user are private already.
    is_private = IS_WINDOWS or (status.st_uid == os.getuid() and not status.st_mode & 0o077)
    if not stat.S_ISDIR(status.st_mode) or not is_private:
        raise BonsaiError(f"{path} is not a directory of yours with mode 0700")


def temporary_folder() -> str:
    return os.environ.get("LOCALAPPDATA" if IS_WINDOWS else "TMPDIR") or "/tmp"


def cache_folder() -> Path:
    parent = os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA")
    return Path(
        parent or os.path.expanduser("~/.cache"), "bonsai-run-cache" if IS_WINDOWS else "bonsai-run"
    )


def temporary_cache_folder() -> Path:
    """Returns the folder that stands in for a `cache_folder` which cannot be written."""
    from tempfile import gettempdir  # It is slow to import.

    path = private_folder(gettempdir(), "bonsai-run-cache")
    make_private(path)
    return Path(path)


def expand_wildcards(name: str) -> list[str]:
    """Returns the files that a name stands for. Only Windows leaves that to the program."""
    if not IS_WINDOWS or not re.search("[*?]", name):
        return [name]
    from glob import glob

    return sorted(glob(name.replace("[", "[[]"))) or [name]


def is_terminal(descriptor: int) -> bool:
    if sys.platform == "win32":
        return windows.is_console(descriptor)
    return os.isatty(descriptor)


def stdin_holds_data() -> bool:
    """Returns whether input is waiting on stdin, without ever waiting for any.

    A file that another reader has begun does not count, nor does a pipe that is empty so far.
    """
    with suppress(OSError):
        status = os.fstat(0)
        if stat.S_ISREG(status.st_mode):
            return status.st_size > 0 and os.lseek(0, 0, os.SEEK_CUR) == 0
        is_pipe = stat.S_ISFIFO(status.st_mode) or stat.S_ISSOCK(status.st_mode)
        if sys.platform == "win32":
            return is_pipe and windows.pipe_holds_data(0)
        if is_pipe:
            from termios import FIONREAD

            return any(fcntl.ioctl(0, FIONREAD, bytes(4)))
    return False


def fill_closed_streams() -> None:
    """Opens the null device in place of any closed standard stream.

    Otherwise the next file to be opened would get that stream's number. The device is opened in
    the wrong direction, so using the stream still fails.
    """
    for number in range(3):
        try:
            os.fstat(number)
        except OSError:
            os.open(os.devnull, os.O_RDONLY if number else os.O_WRONLY)


def check_stdout_reader() -> None:
    """Raises BrokenPipeError if stdout's reader has gone, without writing anything."""
    if not hasattr(select, "poll"):
        return
    poll = select.poll()
    poll.register(1, 0)
    if any(events & (select.POLLERR | select.POLLHUP) for _, events in poll.poll(0)):
        raise BrokenPipeError


def write_all(descriptor: int, data: bytes) -> None:
    """Writes all of the data, also to a descriptor that does not block."""
    while data:
        try:
            if sys.platform == "win32" and descriptor in (1, 2) and is_terminal(descriptor):
                written = windows.console_stream(descriptor).write(data)
            else:
                written = os.write(descriptor, data)
            data = data[written:]
        except BlockingIOError:
            select.select([], [descriptor], [])
        except OSError as error:
            # This is how Windows reports a closed pipe.
            if error.errno == errno.EINVAL and stat.S_ISFIFO(os.fstat(descriptor).st_mode):
                raise BrokenPipeError from error
            raise


def _is_zombie(pid: int) -> bool:
    with suppress(OSError):
        status = Path(f"/proc/{pid}/status").read_text("ascii", "replace")
        return "State:\tZ" in status and "Threads:\t1\n" in status
    return False


def wait_for_exit(pid: int, seconds: float = 30) -> None:
    """Waits for any process to end. A zombie counts as ended, since it has freed its VRAM."""
    if sys.platform == "win32":
        windows.wait_for_exit(pid, seconds)
        return
    deadline = time.monotonic() + seconds
    with suppress(ProcessLookupError):
        while time.monotonic() < deadline:
            os.kill(pid, 0)
            if _is_zombie(pid):
                return
            time.sleep(0.005)


def available_memory() -> int:
    """Returns the host's free bytes, counting cached files as free, or 0 if that is unknown."""
    with suppress(OSError):
        match = re.search(r"MemAvailable: *(\d+) kB", Path("/proc/meminfo").read_text("ascii"))
        if match:
            return int(match[1]) << 10
    return 0


@cache
def has_windows_driver() -> bool:
    """Returns whether Windows manages the GPU's memory, as it also does under WSL."""
    return IS_WINDOWS or "microsoft" in os.uname().release.lower()


def driver_stamp() -> str:
    """Returns text that changes when the NVIDIA driver is updated, if the system tells."""
    with suppress(OSError):
        if not has_windows_driver():
            return Path("/proc/driver/nvidia/version").read_text("ascii", "replace")
        folder = os.path.expandvars(r"%SystemRoot%\System32") if IS_WINDOWS else "/usr/lib/wsl/lib"
        return str(Path(folder, DRIVER_LIBRARY).stat().st_mtime_ns)
    return ""


def gpu_index(device: str) -> int | None:
    """Returns the index of the GPU that the option `device` names, or None for the CPU."""
    match = re.fullmatch(r"auto|cpu|none|(?:cuda|CUDA)(?::?([0-9]{1,4}))?", device)
    if not match:
        raise UsageError(f"`device` must be auto, cuda, cuda:N or cpu, not {device!r}")
    return None if device in ("cpu", "none") else int(match[1] or 0)


def _create_context(index: int) -> None:
    import ctypes

    with suppress(OSError, AttributeError):
        driver = ctypes.CDLL(DRIVER_LIBRARY)
        if not driver.cuInit(0):
            driver.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), index)


@cache
def warm_up(device: str) -> None:
    """Creates the GPU's context in a thread, while Python goes on importing and parsing.

    The thread calls the driver through ctypes, because importing the bindings is part of the wait
    that it hides. The process keeps the context until it ends. `gpu/driver.py` reports failures.
    """
    index = gpu_index(device)
    if index is not None:
        threading.Thread(target=_create_context, args=(index,), daemon=True).start()
