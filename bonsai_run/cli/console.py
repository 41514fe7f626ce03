"""All that the command writes to stderr: errors, warnings, progress, thinking and statistics."""

import os
import time
from contextlib import suppress
from enum import Enum, auto

from bonsai_run import system
from bonsai_run.cli import signals
from bonsai_run.cli.commands import MAIN
from bonsai_run.cli.frontend import Description
from bonsai_run.cli.output import without_controls
from bonsai_run.cli.parser import keywords_in, with_flags, without_foreign_advice

_MAX_WARNINGS = 100
_FIRST_STATUS_SECONDS = 0.3  # A shorter wait needs no progress.
_STATUS_INTERVAL_SECONDS = 0.1
_ERASE_LINE = "\r\x1b[K"


class _OpenLine(Enum):
    """What the cursor's line holds."""

    NOTHING = auto()
    STATUS = auto()
    THINKING = auto()


class Console:
    """Writes to stderr. Progress and thinking appear only if that is a terminal."""

    def __init__(self) -> None:
        self.needs_stdout = True  # If set, a run ends as soon as stdout's reader has gone.
        self.command = MAIN
        self.users_texts: list[object] = []  # A message may quote these, and must not respell them.
        self._started_at = time.monotonic()
        self._next_status_at = self._started_at + _FIRST_STATUS_SECONDS
        self._open_line = _OpenLine.NOTHING
        self._warnings: set[str] = set()
        self.configure(is_quiet=False, is_verbose=False)

    def configure(self, is_quiet: bool, is_verbose: bool) -> None:
        self.is_quiet = is_quiet
        self.is_verbose = is_verbose and not is_quiet
        self.is_live = system.is_terminal(2) and not is_quiet

    @property
    def is_watched(self) -> bool:
        """True if the user is to see statistics."""
        return self.is_live or self.is_verbose

    @property
    def elapsed_seconds(self) -> float:
        return time.monotonic() - self._started_at

    def check_reader(self) -> None:
        """Raises if the run should end: a signal has come, or stdout's reader has gone."""
        signals.raise_if_received()
        if self.needs_stdout:
            system.check_stdout_reader()

    def _emit(self, text: str) -> None:
        with suppress(OSError):
            system.write_all(2, text.encode(errors="backslashreplace"))

    def end_line(self) -> None:
        """Erases a status, or ends a line of thinking, so that other text can follow."""
        if self._open_line is not _OpenLine.NOTHING:
            self._emit(_ERASE_LINE if self._open_line is _OpenLine.STATUS else "\n")
        self._open_line = _OpenLine.NOTHING

    def say(self, text: str) -> None:
        self.end_line()
        self._emit(text + "\n")

    def ready(self, description: Description) -> None:
        if self.is_verbose:
            seconds = self.elapsed_seconds
            self.say(f"{description.model}, ready in {seconds:.2f} s; {description.settings}")

    def error(self, message: str) -> None:
        if "`" in message:
            users_keywords = keywords_in(str(self.users_texts))
            message = without_foreign_advice(message, self.command, users_keywords)
            message = with_flags(message, except_for=users_keywords)
        self.say(without_controls(f"bonsai-run: {message}"))

    def warn(self, warning: object) -> None:
        """Shows a warning, unless it has been shown before."""
        message = str(warning)
        if self.is_quiet or message in self._warnings or len(self._warnings) > _MAX_WARNINGS:
            return
        self._warnings.add(message)
        if len(self._warnings) > _MAX_WARNINGS:
            message = "further warnings are left out"
        self.error(f"warning: {message}")

    def status(self, text: str) -> None:
        """Shows a line that the next one replaces."""
        if not self.is_live or time.monotonic() < self._next_status_at:
            return
        self._open_line = _OpenLine.STATUS
        self._next_status_at = time.monotonic() + _STATUS_INTERVAL_SECONDS
        columns = os.get_terminal_size(2).columns or 999
        self._emit(_ERASE_LINE + text[: columns - 1])  # A line that wrapped could not be erased.

    def progress(self, activity: str, fraction: float) -> None:
        self.check_reader()
        self.status(f"{activity}: {fraction:.0%}")

    def thinking(self, text: str) -> None:
        self.check_reader()
        if not self.is_live or not text:
            return
        if self._open_line is _OpenLine.STATUS:
            self.end_line()
        shown = without_controls(text)
        self._emit(shown if os.environ.get("NO_COLOR") else f"\x1b[2m{shown}\x1b[0m")
        self._open_line = _OpenLine.NOTHING if text.endswith("\n") else _OpenLine.THINKING
