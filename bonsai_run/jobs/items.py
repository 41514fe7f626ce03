"""A job's items: the lines of `--batch` or `--lines`, or the files of `--each`."""

import os
import queue
import re
import threading
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from bonsai_run.cli.input import describe, open_text, read_text
from bonsai_run.errors import MAX_CHARACTERS, BonsaiError, Json, check, check_json, check_text, parse_json

_MAX_SKIPPED = 16 * MAX_CHARACTERS  # of a line that is too long; past this it is taken to be endless
_LIKE = 'write one object a line, like {"prompt": "Hello"}'
_IS_ARRAY = "is a JSON array; `jq -c '.[]'` turns it into one object a line"


class Item(NamedTuple):
    place: int  # among the job's items, from 0
    name: int | str  # a line's number, or a file's path
    text: str
    failure: str = ""  # why it could not be read


def _lines(name: str, newline: str | None) -> Iterator[str]:
    """Without their ends. One over the limit is cut just past it."""
    with open_text(name, newline) as file:
        most = MAX_CHARACTERS + len("\r\n")
        for number, line in enumerate(iter(lambda: file.readline(most), ""), 1):
            rest, skipped = line, 0
            while len(rest) == most and not rest.endswith("\n"):
                if (skipped := skipped + most) > _MAX_SKIPPED:
                    raise BonsaiError(f"line {number} is far over the limit of {MAX_CHARACTERS:,} characters")
                rest = file.readline(most)
            text = line.removeprefix("\ufeff").removesuffix("\n").removesuffix("\r")  # `cat` keeps each file's BOM
            has_only_returns = number == 1 and not skipped and not line.endswith("\n")  # as old Macs save it
            yield from text.split("\r") if has_only_returns else [text]


def is_blank(line: str) -> bool:
    return len(line) <= MAX_CHARACTERS and not line.strip()


def text_lines(name: str) -> Iterator[Item]:
    """A lone CR ends no line, because `paste` would not count it."""
    return (Item(place, place + 1, text) for place, text in enumerate(_lines(name, "\n")))


def json_lines(name: str) -> Iterator[Item]:
    filled = ((number, line) for number, line in enumerate(_lines(name, None), 1) if not is_blank(line))
    for place, (number, line) in enumerate(filled):
        if not place:
            text = line.strip()
            check(
                (not re.match(r"\[\s*(\{|$)", text) or text.endswith("]"), f"{describe(name)} {_IS_ARRAY}"),
                (text != "{", f"{describe(name)} spreads its objects over lines; `jq -c .` puts each on one"),
            )
        yield Item(place, number, line)


def files(names: list[str], raw: bool) -> Iterator[Item]:
    for place, name in enumerate(names):
        try:
            check(((text := read_text(name, raw)).strip(), f"{describe(name)} is empty"))
            yield Item(place, name, text)
        except BonsaiError as error:
            yield Item(place, name, "", str(error))


def parse_line(line: str) -> Json:
    check_text(line, "the line")
    try:
        keys = parse_json(line, "the line")
    except BonsaiError as error:
        raise BonsaiError(f"not JSON ({error.__cause__}); {_LIKE}") from error
    if not isinstance(keys, dict):
        raise BonsaiError(f"the line {_IS_ARRAY}" if isinstance(keys, list) else f"not a JSON object; {_LIKE}")
    for key in keys.keys() & {"id", "custom_id"}:  # which are written back
        check_json(keys[key], f'"{key}"')
    return keys


def is_file(name: str) -> bool:
    return os.path.isfile(0 if name == "-" else name)


class Prefetcher:
    """A thread reads what may keep it waiting, so that answers never wait for the next item to arrive."""

    def __init__(self, items: Iterator[Item], may_wait: bool) -> None:
        self._items = items
        self._arrived: queue.Queue[Item | Exception] | None = None
        if may_wait:
            self._arrived = queue.Queue(16)
            threading.Thread(target=self._read, args=[self._arrived], daemon=True).start()

    def _read(self, arrived: "queue.Queue[Item | Exception]") -> None:
        try:
            while True:
                arrived.put(next(self._items))
        except Exception as error:
            arrived.put(error)

    def take(self, wait: bool) -> Item | None:
        """Raises StopIteration after the last."""
        if not self._arrived:
            return next(self._items)
        with suppress(queue.Empty):
            if isinstance(item := self._arrived.get(wait), Exception):
                raise item
            return item
        return None
