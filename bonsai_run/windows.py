"""The calls that only Windows needs. `system.py` imports this module there, and nowhere else."""

import sys

assert sys.platform == "win32"  # This also tells mypy to skip the rest on other systems.

import _winapi
import ctypes
import errno
import io
import msvcrt
import os
import time
from contextlib import suppress
from ctypes import wintypes
from functools import cache

_ENABLE_ESCAPE_CODES = 0x4
_SHARE_ALL = 0x7  # Others may read, write and rename the file, as they may elsewhere.
_OPEN_ALWAYS = 4
# Windows' locks keep readers out, so the locked byte lies far past any file's end.
_LOCKED_OFFSET = 1 << 40
_LOCK_RETRY_SECONDS = 0.01


def _handle(descriptor: int) -> wintypes.HANDLE:
    return wintypes.HANDLE(msvcrt.get_osfhandle(descriptor))


def _console_mode(descriptor: int) -> int | None:
    mode = wintypes.DWORD()
    with suppress(OSError):
        if ctypes.windll.kernel32.GetConsoleMode(_handle(descriptor), ctypes.byref(mode)):
            return mode.value
    return None


@cache
def is_console(descriptor: int) -> bool:
    """Unlike `os.isatty`, this is false for NUL."""
    return _console_mode(descriptor) is not None


@cache
def console_stream(descriptor: int) -> io.RawIOBase:
    """Returns a stream that shows UTF-8 and obeys escape codes, whatever the code page is."""
    mode = _console_mode(descriptor) or 0
    ctypes.windll.kernel32.SetConsoleMode(_handle(descriptor), mode | _ENABLE_ESCAPE_CODES)
    return open(descriptor, "wb", buffering=0, closefd=False)


def open_shared(path: os.PathLike[str]) -> int:
    """Opens or creates a file that can be renamed while it is open."""
    access = _winapi.GENERIC_READ | _winapi.GENERIC_WRITE
    create_file = ctypes.WinDLL("kernel32", use_last_error=True).CreateFileW
    create_file.restype = ctypes.c_ssize_t
    handle = create_file(
        os.fspath(path), wintypes.DWORD(access), _SHARE_ALL, None, _OPEN_ALWAYS, 0, None
    )
    if handle == -1:
        raise ctypes.WinError(ctypes.get_last_error())
    return msvcrt.open_osfhandle(handle, os.O_RDWR | os.O_NOINHERIT)


def lock(descriptor: int, waits: bool) -> None:
    """Locks a file until it is closed. Unless `waits` is set, this may raise BlockingIOError."""
    os.lseek(descriptor, _LOCKED_OFFSET, os.SEEK_SET)
    while True:
        try:
            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
            break
        except PermissionError as error:
            if not waits:
                raise BlockingIOError(errno.EAGAIN, "another process holds the lock") from error
            time.sleep(_LOCK_RETRY_SECONDS)
    os.lseek(descriptor, 0, os.SEEK_SET)


def pipe_holds_data(descriptor: int) -> bool:
    available, _ = _winapi.PeekNamedPipe(msvcrt.get_osfhandle(descriptor))
    return available > 0


def wait_for_exit(pid: int, seconds: float) -> None:
    with suppress(OSError):  # The process may have gone already.
        process = _winapi.OpenProcess(_winapi.SYNCHRONIZE, False, pid)
        _winapi.WaitForSingleObject(process, int(1000 * seconds))
        _winapi.CloseHandle(process)
