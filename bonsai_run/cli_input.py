"""Prompts as people bring them: arguments, files, pipes and batches."""

import io
import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, TextIO

from bonsai_run.errors import MAX_CHARACTERS, NOT_TEXT, BonsaiError, UsageError, check_text


def from_argument(text: str) -> str:
    """An argument that the locale could not decode is taken as UTF-8."""
    return text.encode(errors="surrogateescape").decode(errors="surrogateescape")


def _describe(name: str) -> str:
    return "stdin" if name == "-" else name


@contextmanager
def _open_text(name: str, newline: str | None) -> Iterator[TextIO]:
    try:
        with open(0 if name == "-" else name, "rb", closefd=name != "-") as file:
            encoding = json.detect_encoding(file.peek(4)[:4])  # by BOM, else by where the zero bytes are
            with io.TextIOWrapper(file, encoding, "surrogateescape", newline) as text:
                yield text
    except UnicodeError as error:
        raise BonsaiError(f"{_describe(name)} {NOT_TEXT}") from error
    except OSError as error:
        raise BonsaiError(f"cannot read {_describe(name)}: {error.strerror}; check the path") from error


def read_text(name: str, raw: bool = False) -> str:
    """A file, or stdin for `-`. Unless `raw`, line ends become \\n and those at the end go."""
    with _open_text(name, "" if raw else None) as file:
        text = check_text(file.read(MAX_CHARACTERS + 1), _describe(name))
    return text if raw else text.rstrip("\n")


def read_prompt(prompt: str | None, file: str | None, raw: bool) -> str:
    if prompt is None and file is None:
        if sys.stdin is None or sys.stdin.isatty():
            raise UsageError('give a prompt: -p "text", -f FILE, or a pipe')
        file = "-"
    parts = [] if prompt is None else [from_argument(prompt)]
    if file is not None:
        parts.append(read_text(file, raw))
        if not (parts[-1] if raw else parts[-1].strip()):
            raise UsageError(f'{_describe(file)} is empty; give a prompt: -p "text", -f FILE, or a pipe')
    return "\n\n".join(parts)


def parse_numbers(text: str, option: str) -> list[int]:
    with suppress(ValueError):
        if min(numbers := [int(part) for part in text.split(",")]) >= 0:
            return numbers
    raise UsageError(f"{option} takes whole numbers from 0, separated by commas, not {text[:40]!r}")


def batch_lines(name: str) -> Iterator[tuple[int, str]]:
    """Each line that is not blank, with its number, as soon as it arrives. One over the limit is cut just past it."""
    with _open_text(name, None) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_CHARACTERS + 1), ""), 1):
            rest = line
            while len(rest) > MAX_CHARACTERS and not rest.endswith("\n"):
                rest = file.readline(MAX_CHARACTERS + 1)
            if line.strip():
                yield number, line.removeprefix("\ufeff")  # files joined by `cat` keep their BOMs


def parse_batch_line(line: str) -> dict[str, Any]:
    def refuse(constant: str) -> None:
        raise ValueError(f"{constant} is not JSON")

    try:
        item = json.loads(check_text(line, "the line"), parse_constant=refuse)
    except (ValueError, RecursionError) as error:
        raise BonsaiError(f'not JSON ({error}); write one object a line, like {{"prompt": "Hello"}}') from error
    if not isinstance(item, dict):
        raise BonsaiError('not a JSON object; write one a line, like {"prompt": "Hello"}')
    return item
