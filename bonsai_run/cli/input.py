"""Input as people bring it: arguments, files and pipes."""

import io
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TextIO

from bonsai_run.errors import MAX_CHARACTERS, BonsaiError, check_text, parse_json

_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}
STDIN = ("-", "/dev/stdin")


def unescape(text: str) -> str:
    def character(match: re.Match[str]) -> str:
        byte = match[2] and bytes.fromhex(match[2]).decode(errors="surrogateescape")
        return byte or _ESCAPES.get(match[1], match[1])

    text = re.sub(r"""\\([nrt'"\\]|x([0-9a-fA-F]{2}))""", character, text)
    return text.encode(errors="surrogateescape").decode(errors="surrogateescape")  # joins escaped bytes of UTF-8


def describe(name: str) -> str:
    return "stdin" if name == "-" else name


@contextmanager
def open_text(name: str, newline: str | None) -> Iterator[TextIO]:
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
    with open_text(name, newline) as file:
        return check_text(file.read(MAX_CHARACTERS + 1), describe(name))


def read_text(name: str, raw: bool = False) -> str:
    """Unless `raw`, line ends become \\n and those at the end go."""
    return read_whole(name, "") if raw else read_whole(name).rstrip("\n")


def read_json(name: str) -> Any:
    if not (text := read_whole(name)).strip():
        raise BonsaiError(f"{describe(name)} is empty, where JSON is expected")
    return parse_json(text, describe(name))
