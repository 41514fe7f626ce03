"""Input as people bring it: arguments, files, pipes and batches."""

import io
import json
import os
import queue
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, TextIO

from bonsai_run.errors import MAX_CHARACTERS, BonsaiError, check_text, parse_json

_MAX_SKIPPED = 16 * MAX_CHARACTERS  # of a batch's line that is too long; past this it is taken to be endless
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}
_LIKE = 'write one object a line, like {"prompt": "Hello"}'
_IS_ARRAY = "is a JSON array; `jq -c '.[]'` turns it into one object a line"
_IS_SPREAD = "spreads its objects over lines; `jq -c .` puts each on one"
STDIN = ("-", "/dev/stdin")
Line = tuple[int, str]  # with its number


def unescape(text: str) -> str:
    def character(match: re.Match[str]) -> str:
        byte = match[2] and bytes.fromhex(match[2]).decode(errors="surrogateescape")
        return byte or _ESCAPES.get(match[1], match[1])

    text = re.sub(r"""\\([nrt'"\\]|x([0-9a-fA-F]{2}))""", character, text)
    return text.encode(errors="surrogateescape").decode(errors="surrogateescape")  # joins escaped bytes of UTF-8


def describe(name: str) -> str:
    return "stdin" if name == "-" else name


@contextmanager
def _open_text(name: str, newline: str | None) -> Iterator[TextIO]:
    try:
        with open(0 if name == "-" else name, "rb", closefd=name != "-") as file:
            encoding = json.detect_encoding(file.peek(4)[:4])  # by BOM, else by where the zero bytes are
            with io.TextIOWrapper(file, encoding, "surrogateescape", newline) as text:
                yield text
    except UnicodeError as error:
        raise BonsaiError(f"{describe(name)} holds bytes that are not text; save it as UTF-8 text") from error
    except OSError as error:
        raise BonsaiError(f"cannot read {describe(name)}: {error.strerror}; check the path") from error


def read_whole(name: str, newline: str | None = None) -> str:
    """A file, or stdin for `-`."""
    with _open_text(name, newline) as file:
        return check_text(file.read(MAX_CHARACTERS + 1), describe(name))


def read_text(name: str, raw: bool = False) -> str:
    """Unless `raw`, line ends become \\n and those at the end go."""
    return read_whole(name, "") if raw else read_whole(name).rstrip("\n")


def read_json(name: str) -> Any:
    if not (text := read_whole(name)).strip():
        raise BonsaiError(f"{describe(name)} is empty, where JSON is expected")
    return parse_json(text, describe(name))


def _lines(name: str) -> Iterator[Line]:
    """Those that are not blank. One over the limit is cut just past it."""
    with _open_text(name, None) as file:
        is_first = True
        for number, line in enumerate(iter(lambda: file.readline(MAX_CHARACTERS + 1), ""), 1):
            rest, skipped = line, 0
            while len(rest) > MAX_CHARACTERS and not rest.endswith("\n"):
                if (skipped := skipped + len(rest)) > _MAX_SKIPPED:
                    raise BonsaiError(f"line {number} is far over the limit of {MAX_CHARACTERS:,} characters")
                rest = file.readline(MAX_CHARACTERS + 1)
            if not (text := line.removeprefix("\ufeff").strip()):  # files joined by `cat` keep their BOMs
                continue
            if is_first and (text == "{" or (re.match(r"\[\s*(\{|$)", text) and text[-1] != "]")):
                raise BonsaiError(f"{describe(name)} {_IS_SPREAD if text == '{' else _IS_ARRAY}")
            is_first = False
            yield number, line.removeprefix("\ufeff")


class BatchLines:
    """A thread reads a pipe, so that answers never wait for the next line to arrive."""

    def __init__(self, name: str) -> None:
        self._lines = _lines(name)
        self._is_file = os.path.isfile(0 if name == "-" else name)
        self._arrived: queue.Queue[Line | Exception] = queue.Queue(16)
        if name != "-" and not os.path.exists(name):
            next(self._lines)  # raises the error now, before the model loads
        if not self._is_file:
            threading.Thread(target=self._read, daemon=True).start()

    def _read(self) -> None:
        try:
            while True:
                self._arrived.put(next(self._lines))
        except Exception as error:
            self._arrived.put(error)

    def take(self, wait: bool) -> Line | None:
        """Raises StopIteration after the last."""
        if self._is_file:
            return next(self._lines)
        with suppress(queue.Empty):
            if isinstance(line := self._arrived.get(wait), Exception):
                raise line
            return line
        return None


def parse_batch_line(line: str) -> dict[str, Any]:
    check_text(line, "the line")
    try:
        item = parse_json(line, "the line")
    except BonsaiError as error:
        raise BonsaiError(f"not JSON ({error.__cause__}); {_LIKE}") from error
    if not isinstance(item, dict):
        raise BonsaiError(f"the line {_IS_ARRAY}" if isinstance(item, list) else f"not a JSON object; {_LIKE}")
    return item
