"""Reads text from arguments, files and pipes."""

import codecs
import io
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TextIO

from bonsai_run.errors import MAX_CHARACTERS, BonsaiError, check_text, parse_json

_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}
_BOMS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
STDIN_NAMES = ("-", "/dev/stdin")


def _expand_one(escape: re.Match[str]) -> str:
    if escape[2]:
        return bytes.fromhex(escape[2]).decode(errors="surrogateescape")
    return _ESCAPES.get(escape[1], escape[1])


def expand_backslashes(text: str) -> str:
    """Turns escapes such as `\\n` and `\\x41` into characters, for `-e`."""
    text = re.sub(r"""\\([nrt'"\\]|x([0-9a-fA-F]{2}))""", _expand_one, text)
    # Several escaped bytes may make one character of UTF-8.
    return text.encode(errors="surrogateescape").decode(errors="surrogateescape")


def display_name(name: str) -> str:
    return "stdin" if name == "-" else name


@contextmanager
def open_text(name: str, newline: str | None) -> Iterator[TextIO]:
    try:
        with open(0 if name == "-" else name, "rb", closefd=name != "-") as file:
            start = file.peek(4)[:4]
            encoding = json.detect_encoding(start) if start.startswith(_BOMS) else "utf-8"
            with io.TextIOWrapper(file, encoding, "surrogateescape", newline) as text:
                yield text
    except UnicodeError as error:
        raise BonsaiError(
            f"{display_name(name)} holds bytes that are not text; save it as UTF-8 text"
        ) from error
    except OSError as error:
        raise BonsaiError(
            f"cannot read {display_name(name)}: {error.strerror}; check the path"
        ) from error


def read_whole(name: str, newline: str | None = None) -> str:
    """Returns all the text of a file, or of stdin for `-`."""
    with open_text(name, newline) as file:
        return check_text(file.read(MAX_CHARACTERS + 1), display_name(name))


def read_text(name: str, raw: bool = False) -> str:
    """Returns a file's text. Unless `raw` is set, line ends become LF, and the last are dropped."""
    return read_whole(name, "") if raw else read_whole(name).rstrip("\n")


def read_texts(names: Iterable[str], raw: bool, what: str) -> list[str]:
    """Returns several files' texts, and refuses them as soon as they are too long together."""
    texts = []
    total = 0
    for name in names:
        texts.append(read_text(name, raw))
        total += len(texts[-1])
        if total > MAX_CHARACTERS:
            raise BonsaiError(
                f"{what} are over the limit of {MAX_CHARACTERS:,} characters; split them"
            )
    return texts


def read_json(name: str) -> Any:
    text = read_whole(name)
    if not text.strip():
        raise BonsaiError(f"{display_name(name)} is empty, where JSON is expected")
    return parse_json(text, display_name(name))
