"""Writes to stdout and to the files that options name."""

import csv
import io
import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import combinations, product
from pathlib import Path
from typing import Any, BinaryIO

from bonsai_run import system
from bonsai_run.cli.input import STDIN_NAMES
from bonsai_run.cli.signals import uninterrupted
from bonsai_run.errors import BonsaiError, Json, UsageError, about

# A terminal obeys some of these characters, and some readers take others as line ends.
_UNSAFE_IN_JSON = re.compile("[\x7f-\x9f\u2028\u2029]")
_STREAMED_FLAGS = ("--batch", "--lines", "--rows", "--each", "--each-from")
_TYPED_MARK = "\udfff\udffe"  # No valid text holds lone surrogates.
_TYPED_NUMBER = re.compile(f'"{_TYPED_MARK}([-+.0-9eE]+)"')
_CONTROLS = {code: None for code in (*range(32), *range(127, 160)) if chr(code) not in "\n\t"}


def without_controls(text: str) -> str:
    """Removes the characters with which a model's text could command a terminal."""
    return text.translate(_CONTROLS)


def write(text: str) -> None:
    """Writes to stdout at once, in UTF-8 whatever the locale."""
    with about("cannot write to stdout", OSError):
        system.write_all(1, text.encode(errors="backslashreplace"))


class TypedNumber(float):
    """A number from a user's JSON, which prints with the digits that it was typed with."""

    def __init__(self, digits: str) -> None:
        self._digits = digits

    def __str__(self) -> str:
        return self._digits


def with_typed_numbers(value: Any) -> Any:
    """Returns a value in which `as_json_line` writes each `TypedNumber` as it was typed."""
    if isinstance(value, dict):
        return {key: with_typed_numbers(member) for key, member in value.items()}
    if isinstance(value, list):
        return list(map(with_typed_numbers, value))
    return f"{_TYPED_MARK}{value}" if isinstance(value, TypedNumber) else value


def _escape_unsafe(json_text: str) -> str:
    return _UNSAFE_IN_JSON.sub(lambda match: f"\\u{ord(match[0]):04x}", json_text)


def as_json_line(value: Any, indent: int | None = None) -> str:
    text = json.dumps(value, ensure_ascii=False, allow_nan=False, indent=indent)
    return _escape_unsafe(_TYPED_NUMBER.sub(r"\1", text)) + "\n"


def write_json(value: Any, indent: int | None = None) -> None:
    with uninterrupted():
        write(as_json_line(value, indent))


def write_on_one_line(result: Json) -> None:
    """Writes an answer, given as its `--json` object, so that it fills one cell of a table."""
    text = result.get("text", "")
    parts = (_escape_unsafe(text) if "parsed" in result else text).strip("\n").splitlines()
    calls = result["message"]["tool_calls"] if "message" in result else []
    parts += [as_json_line(call).rstrip() for call in calls]
    line = " ".join(parts).replace("\t", " ")
    write((without_controls(line) if system.is_terminal(1) else line) + "\n")


class AnswerWriter:
    """Streams an answer to stdout. Unless `is_exact` is set, newlines at its end are dropped."""

    def __init__(self, is_exact: bool) -> None:
        self.owes_newline = False
        self._is_exact = is_exact
        self._held_newlines = ""
        self._is_terminal = system.is_terminal(1)

    def write(self, piece: str) -> None:
        text = self._held_newlines + (without_controls(piece) if self._is_terminal else piece)
        body = text if self._is_exact else text.rstrip("\n")
        self._held_newlines = text[len(body) :]
        if body:
            self.owes_newline = not body.endswith("\n")
        write(body)


def write_table(rows: list[Json]) -> None:
    """Writes a Markdown table, whose headings are the first row's keys."""
    headings = list(rows[0])
    cells = [["" if value is None else str(value) for value in row.values()] for row in rows]
    widths = [max(map(len, column)) for column in zip(headings, *cells, strict=True)]
    lines = [headings, ["-" * width for width in widths], *cells]
    write("".join(f"| {' | '.join(map(str.ljust, line, widths))} |\n" for line in lines))


def write_csv(rows: list[Json]) -> None:
    text = io.StringIO()
    table = csv.writer(text, lineterminator="\n")
    table.writerow(rows[0].keys())
    table.writerows(row.values() for row in rows)
    write(text.getvalue())


def inode_of(name: str | int) -> object:
    """Returns a value that is equal for all names and descriptors of a file, even an absent one."""
    with suppress(OSError):
        status = os.stat(name)
        return status.st_dev, status.st_ino
    return name if isinstance(name, int) else os.path.realpath(name)


def check_distinct_files(inputs: list[tuple[str, str]], outputs: dict[str, Any]) -> None:
    """Refuses an output that would replace an input or another output. Each file has its flag."""
    stdin_flags = [flag for flag, name in inputs if name in STDIN_NAMES]
    if len(stdin_flags) > 1:
        raise UsageError(f"{' and '.join(stdin_flags)} all read stdin, but only one of them can")
    for flag, name in inputs:
        is_streamed = flag in _STREAMED_FLAGS and os.path.isfile(1)
        if is_streamed and inode_of(0 if name == "-" else name) == inode_of(1):
            raise UsageError(f"stdout is the file of {flag}, so the job would read its own output")
    written = [(flag, name) for flag, name in outputs.items() if name]
    in_use: list[tuple[str, str | int]] = [
        (flag, 0 if name == "-" else name) for flag, name in inputs
    ]
    for stream, descriptor in (("stdout", 1), ("stderr", 2)):
        if os.path.isfile(descriptor):
            in_use.append((stream, descriptor))
    for (flag, name), (other, other_name) in (*product(written, in_use), *combinations(written, 2)):
        if inode_of(name) == inode_of(other_name):
            raise UsageError(f"{flag} would overwrite the file of {other}; name another")


def check_replaceable(
    flag: str, name: str, kind: str, magic: bytes, is_of_kind: Callable[[Path], bool] = bool
) -> None:
    """Refuses an output that cannot be written, or that would replace a file of another kind.

    A file of the right kind starts with `magic`, and passes `is_of_kind`.
    """
    with about(f"cannot write {name[:200]}", OSError):
        if not name or (os.path.exists(name) and not os.path.isfile(name)):
            raise BonsaiError(f"cannot write {name!r}: it is not a plain file; name another")
        with suppress(FileNotFoundError), open(name, "rb") as file:
            start = file.read(len(magic))
            if start and not (start == magic and is_of_kind(Path(name))):
                raise UsageError(
                    f"{flag} would overwrite {name}, which is no {kind} file; name another"
                )
        from tempfile import TemporaryFile  # It is slow to import.

        # A folder that cannot be written should fail the run now, and not after the work.
        TemporaryFile(dir=os.path.dirname(os.path.realpath(name))).close()


@contextmanager
def output_file(name: str) -> Iterator[BinaryIO]:
    """Yields a file that takes the name, or the name that it links to, only once it is whole."""
    path = Path(os.path.realpath(name))
    with (
        about(f"cannot write {path}", OSError),
        system.replacing(path) as temporary,
        open(temporary, "wb") as file,
    ):
        yield file


@contextmanager
def npy_writer(name: str) -> Iterator[Callable[[int, bytes], None]]:
    """Yields a function that appends rows of floats, given their width, to an .npy file."""
    from numpy.lib.format import write_array_header_1_0

    shape = (0, 0)

    def write_header() -> None:
        file.seek(0)  # NumPy pads the header, so a longer shape fits in the same place.
        write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": shape})

    def append(width: int, floats: bytes) -> None:
        nonlocal shape
        file.write(floats)
        shape = (shape[0] + len(floats) // (4 * width), width)

    with output_file(name) as file:
        write_header()
        yield append
        write_header()
