"""Decides what becomes of input on stdin that no option asks for. `docs/commands.md` has the rule.

A pipeline must have one outcome, however slow it is. But ssh and CI leave a pipe open for ever, and
reading a loop's stdin would swallow its lines.
"""

import os
import select
import stat
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from enum import Enum, auto
from pathlib import Path

from bonsai_run import system
from bonsai_run.errors import UsageError

_PATIENT_SECONDS = 3.0


class StdinKind(Enum):
    UNWAITED = auto()  # It is never waited for. Data that is there anyway is an error.
    SHARED = auto()  # A loop or wrapper around the command has it too, so data is an error.
    OURS = auto()  # It was opened for this command alone, so it is part of the prompt.


def _parent_of(pid: int) -> int:
    return int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1])


def _is_our_stdin(link: str) -> bool:
    with suppress(FileNotFoundError):  # The descriptor may have been closed.
        return os.path.samestat(os.stat(link), os.fstat(0))
    return False


def _can_write_to_our_stdin(pid: int) -> bool:
    for entry in os.scandir(f"/proc/{pid}/fd"):
        with suppress(FileNotFoundError):
            # A link's own mode tells how its descriptor was opened.
            if os.lstat(entry).st_mode & stat.S_IWUSR and _is_our_stdin(entry.path):
                return True
    return False


def stdin_kind() -> StdinKind:
    """Looks at the ancestors that have the same stdin, and at the one above them."""
    if sys.platform != "linux":  # Elsewhere, any `/proc` says nothing about this process.
        return StdinKind.UNWAITED
    mode = os.fstat(0).st_mode
    is_pipe = stat.S_ISFIFO(mode)
    if not is_pipe and not (stat.S_ISREG(mode) and system.stdin_holds_data()):
        return StdinKind.UNWAITED
    is_shared = False
    try:
        ancestor = _parent_of(os.getpid())
        while _is_our_stdin(f"/proc/{ancestor}/fd/0"):
            if is_pipe and _can_write_to_our_stdin(ancestor):
                return StdinKind.UNWAITED
            is_shared = True
            ancestor = _parent_of(ancestor)
        if _can_write_to_our_stdin(ancestor) and is_pipe:
            return StdinKind.UNWAITED
    except OSError:  # The ancestor cannot be looked at.
        return StdinKind.UNWAITED
    return StdinKind.SHARED if is_shared else StdinKind.OURS


@contextmanager
def announcing_a_long_wait(say: Callable[[str], None]) -> Iterator[None]:
    message = "waiting for the text on stdin; add `</dev/null` if there is none"
    notice = threading.Timer(_PATIENT_SECONDS, say, [message])
    notice.daemon = True
    notice.start()
    try:
        yield
    finally:
        notice.cancel()


def wait_for_data_or_end() -> None:
    select.select([0], [], [])


def refuse_waiting_data() -> None:
    """Raises if stdin holds input which the run would ignore."""
    if system.stdin_holds_data():
        raise UsageError(
            "stdin holds input that this run ignores; "
            "add `-f -` to use it, or `</dev/null` to leave it"
        )
