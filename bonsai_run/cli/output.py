"""The streams and files that a run writes."""

import csv
import io
import json
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from bonsai_run import system
from bonsai_run.errors import BonsaiError, UsageError

if TYPE_CHECKING:
    from bonsai_run.files.packs import Floats

_MAX_WARNINGS = 100
_UNSAFE_IN_JSON = re.compile("[\x7f-\x9f\u2028\u2029]")  # a terminal obeys some, and some end lines for some readers
_CONTROLS = {code: None for code in (*range(32), *range(127, 160)) if chr(code) not in "\n\t"}


def write(text: str) -> None:
    """To stdout, at once, as UTF-8 whatever the locale."""
    try:
        system.write_all(1, text.encode(errors="backslashreplace"))
    except BrokenPipeError:
        raise
    except OSError as error:
        raise BonsaiError(f"cannot write to stdout: {error.strerror}") from error


def write_json(value: Any, indent: int | None = None) -> None:
    text = json.dumps(value, ensure_ascii=False, allow_nan=False, indent=indent)
    write(_UNSAFE_IN_JSON.sub(lambda match: f"\\u{ord(match[0]):04x}", text) + "\n")


def write_answer(pieces: Iterable[str], is_exact: bool = False) -> bool:
    """Streams text, and returns whether it has yet to end in a newline. Unless exact, none of its own is last."""
    held, last, is_terminal = "", "\n", os.isatty(1)
    try:
        for piece in pieces:
            text = held + (piece.translate(_CONTROLS) if is_terminal else piece)
            body = text if is_exact else text.rstrip("\n")
            held, last = text[len(body) :], body[-1:] or last
            write(body)
    except (BonsaiError, KeyboardInterrupt):
        if last != "\n":
            write("\n")
        raise
    return last != "\n"


def write_table(rows: list[dict[str, Any]]) -> None:
    cells = [list(rows[0]), *(["" if value is None else str(value) for value in row.values()] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    write("".join(f"| {' | '.join(map(str.ljust, row, widths))} |\n" for row in cells))


def write_csv(rows: list[dict[str, Any]]) -> None:
    writer = csv.DictWriter(text := io.StringIO(), rows[0], lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    write(text.getvalue())


class Console:
    """stderr. Progress, thinking and statistics appear only on a terminal."""

    _open_line = ""  # what the cursor's line holds; there is one stderr, however many consoles

    def __init__(self, quiet: bool = False, verbose: bool = False) -> None:
        self.quiet, self.verbose = quiet, verbose and not quiet
        self.live = os.isatty(2) and not quiet
        self.started = time.monotonic()
        self._next_progress = self.started + 0.3  # a short wait needs none
        self._warned: set[str] = set()

    def _emit(self, text: str) -> None:
        with suppress(OSError):
            os.write(2, text.encode(errors="backslashreplace"))

    def end_line(self) -> None:
        if self._open_line:
            self._emit("\r\x1b[K" if self._open_line == "progress" else "\n")
        Console._open_line = ""

    def say(self, text: str) -> None:
        self.end_line()
        self._emit(text + "\n")

    def error(self, message: str) -> None:
        self.say(f"bonsai-run: {message}".translate(_CONTROLS))

    def warn(self, message: str) -> None:
        if not self.quiet and message not in self._warned and len(self._warned) <= _MAX_WARNINGS:
            self._warned.add(message)
            self.error(f"warning: {message if len(self._warned) <= _MAX_WARNINGS else 'further warnings are left out'}")

    def status(self, text: str) -> None:
        if self.live and time.monotonic() >= self._next_progress:
            Console._open_line = "progress"
            self._next_progress = time.monotonic() + 0.1
            self._emit(f"\r\x1b[K{text}")

    def progress(self, what: str, share: float) -> None:
        self.status(f"{what}: {share:.0%}")

    def thinking(self, text: str) -> None:
        if self.live and text:
            if self._open_line == "progress":
                self.end_line()
            shown = text.translate(_CONTROLS)
            self._emit(shown if os.environ.get("NO_COLOR") else f"\x1b[2m{shown}\x1b[0m")
            Console._open_line = "" if text.endswith("\n") else "thinking"


def check_output(option: str, name: str, kind: str, magic: bytes, is_own: Callable[[Path], bool] = bool) -> None:
    """An option replaces only a file of its own kind, which starts with `magic`."""
    try:
        if not name or (os.path.exists(name) and not os.path.isfile(name)):
            raise BonsaiError(f"cannot write {name!r}: it is not a plain file; name another")
        with suppress(FileNotFoundError), open(name, "rb") as file:
            if (start := file.read(len(magic))) and not (start == magic and is_own(Path(name))):
                raise UsageError(f"{option} would overwrite {name}, which is no {kind} file; name another")
    except OSError as error:
        raise BonsaiError(f"cannot write {name[:200]}: {error.strerror}") from error


@contextmanager
def output_path(name: str) -> Iterator[Path]:
    """Follows links, and reports a failure to write there."""
    path = Path(os.path.realpath(name))
    try:
        yield path
    except BrokenPipeError:
        raise
    except OSError as error:
        raise BonsaiError(f"cannot write {path}: {error.strerror}") from error


@contextmanager
def output_file(name: str) -> Iterator[BinaryIO]:
    """It takes the name only once it is whole."""
    with output_path(name) as path, system.replacing(path) as partial, open(partial, "wb") as file:
        yield file


@contextmanager
def logits_file(name: str, vocabulary: int) -> Iterator[Callable[["Floats"], None]]:
    """Streams rows into an .npy file."""
    from numpy.lib.format import write_array_header_1_0

    rows = 0

    def write_header() -> None:  # NumPy pads it, so the first axis can grow in place
        file.seek(0)
        write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (rows, vocabulary)})

    def append(logits: "Floats") -> None:
        nonlocal rows
        file.write(logits.tobytes())
        rows += len(logits)

    with output_file(name) as file:
        write_header()
        yield append
        write_header()
