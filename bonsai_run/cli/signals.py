"""Turns Ctrl-C, SIGTERM and SIGHUP into an exception, but never inside a line of output."""

import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType
from typing import Any

from bonsai_run.system import NATIVE_CALLBACKS, STOP_SIGNALS

GRACE_SECONDS = 2.0  # After any signal but a first Ctrl-C, a slow reader gets this long for a line.


class Interrupt(KeyboardInterrupt):
    """A signal has asked the command to end."""

    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.number = number


@dataclass
class _SignalState:
    number: int = 0  # The last signal that came.
    is_deferring: bool = False  # True inside an `uninterrupted` block.
    is_pending: bool = False  # True if a signal waits for that block to end.
    deadline: float = float("inf")  # When it stops waiting.


_state = _SignalState()


def _raise_interrupt() -> None:
    _state.is_pending = False
    raise Interrupt(_state.number)


def _on_alarm(_number: int, _frame: object) -> None:
    if _state.is_deferring and time.monotonic() >= _state.deadline:
        _raise_interrupt()


def _is_called_from_native_code(frame: FrameType | None) -> bool:
    while frame and frame.f_code not in NATIVE_CALLBACKS:
        frame = frame.f_back
    return frame is not None


def raise_if_received() -> None:
    """Raises if any signal has come, since a library may have swallowed its exception."""
    if _state.number and not _state.is_deferring:
        _raise_interrupt()


def _on_unraisable(unraisable: Any) -> None:
    """Keeps an interrupt that was raised in a finaliser, where Python would only print it."""
    if isinstance(unraisable.exc_value, Interrupt):
        _state.is_pending = True
    else:
        sys.__unraisablehook__(unraisable)


def _on_signal(number: int, frame: FrameType | None) -> None:
    is_first_ctrl_c = number == signal.SIGINT and not _state.number
    if not is_first_ctrl_c and hasattr(signal, "setitimer"):
        _state.deadline = min(_state.deadline, time.monotonic() + GRACE_SECONDS)
        signal.signal(signal.SIGALRM, _on_alarm)
        signal.setitimer(signal.ITIMER_REAL, 0.1, 0.1)
    _state.number = number
    _state.is_pending = True
    if not _is_called_from_native_code(frame):
        raise_if_received()


def install() -> None:
    sys.unraisablehook = _on_unraisable
    for number in (signal.SIGINT, *STOP_SIGNALS):
        if signal.getsignal(number) != signal.SIG_IGN:  # Under `nohup`, SIGHUP stays ignored.
            signal.signal(number, _on_signal)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Defers a signal to the end of the block."""
    was_deferring = _state.is_deferring
    _state.is_deferring = True
    try:
        yield
    finally:
        _state.is_deferring = was_deferring
        if _state.is_pending and not was_deferring:
            _raise_interrupt()


@contextmanager
def interruptible() -> Iterator[None]:
    """Lets a signal through inside an `uninterrupted` block, including one that was deferred."""
    was_deferring = _state.is_deferring
    _state.is_deferring = False
    try:
        if _state.is_pending:
            _raise_interrupt()
        yield
    finally:
        _state.is_deferring = was_deferring
