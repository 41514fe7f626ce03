"""Reads a job's items: the lines of `--batch`, `--rows` or `--lines`, or the files of `--each`."""

import os
import queue
import re
import threading
from collections.abc import Iterable, Iterator
from typing import TextIO

from bonsai_run.cli.frontend import Item
from bonsai_run.cli.input import display_name, open_text, read_text
from bonsai_run.cli.output import TypedNumber
from bonsai_run.errors import MAX_CHARACTERS, BonsaiError, Json, check_json, check_text, parse_json

_MAX_LINE = MAX_CHARACTERS + len("\r\n")
_MAX_SKIPPED = 16 * MAX_CHARACTERS  # A line that goes on past this is taken to be endless.
_PREFETCHED_ITEMS = 16
_WAIT_SECONDS = 0.2  # Windows handles Ctrl-C only between two waits.
_LINE_ADVICE = 'write one object a line, like {"prompt": "Hello"}'
_IS_ARRAY = "is a JSON array; `jq -c '.[]'` turns it into one object a line"


def _is_cut(part: str) -> bool:
    return len(part) == _MAX_LINE and not part.endswith("\n")


def _skip_rest_of_line(file: TextIO, number: int) -> None:
    for _ in range(_MAX_SKIPPED // _MAX_LINE):
        if not _is_cut(file.readline(_MAX_LINE)):
            return
    raise BonsaiError(f"line {number} is far over the limit of {MAX_CHARACTERS:,} characters")


def _read_lines(name: str, newline: str | None) -> Iterator[str]:
    """Yields a file's lines without their ends. A line over the limit is cut just past it."""
    with open_text(name, newline) as file:
        for number, line in enumerate(iter(lambda: file.readline(_MAX_LINE), ""), 1):
            # `cat` leaves each file's BOM in the middle of its output.
            text = line.removeprefix("\ufeff").removesuffix("\n").removesuffix("\r")
            if _is_cut(line):
                _skip_rest_of_line(file, number)
                yield text
            elif number == 1 and not line.endswith("\n"):  # Old Macs end their lines with CR alone.
                yield from text.split("\r")
            else:
                yield text


def is_blank(line: str) -> bool:
    return len(line) <= MAX_CHARACTERS and not line.strip()


def _line_item(place: int, number: int, text: str) -> Item:
    if len(text) > MAX_CHARACTERS:
        return Item(
            place,
            number,
            "",
            f"the line is over the limit of {MAX_CHARACTERS:,} characters; split it",
        )
    return Item(place, number, text)


def text_lines(name: str) -> Iterator[Item]:
    """Yields the items of `--lines`. A lone CR ends no line, because `paste` would not count it."""
    for place, text in enumerate(_read_lines(name, "\n")):
        yield _line_item(place, place + 1, text)


def _check_is_json_lines(name: str, first_line: str, source: str) -> None:
    text = first_line.strip()
    is_table = name.lower().endswith((".csv", ".tsv")) or re.search("[,;\t]", text)
    if source == "rows" and is_table and not text.startswith(("{", "[")):
        raise BonsaiError(
            f"{display_name(name)} is CSV, not JSON Lines; `mlr --icsv --ojsonl cat` converts it"
        )
    if re.match(r"\[\s*(\{|$)", text) and not text.endswith("]"):
        raise BonsaiError(f"{display_name(name)} {_IS_ARRAY}")
    if text == "{":
        raise BonsaiError(
            f"{display_name(name)} spreads its objects over lines; `jq -c .` puts each on one"
        )


def json_lines(name: str, source: str) -> Iterator[Item]:
    """Yields the items of `--batch` or `--rows`, which skip blank lines."""
    place = 0
    for number, line in enumerate(_read_lines(name, None), 1):
        if is_blank(line):
            continue
        if place == 0:
            _check_is_json_lines(name, line, source)
        yield _line_item(place, number, line)
        place += 1


def listed_names(name: str) -> Iterator[str]:
    """Yields the names of `--each-from`. One that is a dash is a file's, and not stdin."""
    for line in _read_lines(name, "\n"):
        if "\0" in line:
            raise BonsaiError(f"{display_name(name)} holds NUL bytes; give one name a line")
        if line.strip():
            yield "./-" if line == "-" else line


def files(names: Iterable[str], raw: bool) -> Iterator[Item]:
    """Yields the items of `--each`."""
    for place, name in enumerate(names):
        try:
            text = read_text(name, raw)
            if not text.strip():
                raise BonsaiError(f"{display_name(name)} is empty")
        except BonsaiError as error:
            yield Item(place, name, "", str(error))
        else:
            yield Item(place, name, text)


def _parse_object(line: str, advice: str, float_class: type[float] = float) -> Json:
    check_text(line, "the line")
    try:
        keys = parse_json(line, "the line", float_class=float_class)
    except BonsaiError as error:
        raise BonsaiError(f"not JSON ({error.__cause__}); {advice}") from error
    if isinstance(keys, list):
        raise BonsaiError(f"the line {_IS_ARRAY}")
    if not isinstance(keys, dict):
        raise BonsaiError(f"not a JSON object; {advice}")
    return keys


def parse_row(line: str) -> Json:
    row = _parse_object(line, "write one object a line", TypedNumber)
    check_json(row, "the row")
    return row


def parse_line(line: str) -> Json:
    """Returns the keys of a batch's line."""
    keys = _parse_object(line, _LINE_ADVICE)
    for key in keys.keys() & {"id", "custom_id"}:  # These are copied to the output.
        check_json(keys[key], f'"{key}"')
    return keys


def is_regular_file(name: str) -> bool:
    return os.path.isfile(0 if name == "-" else name)


class Prefetcher:
    """Reads items in a thread if reading may block, so that no answer waits for the next item."""

    def __init__(self, items: Iterator[Item], may_block: bool) -> None:
        self._items = items
        self._may_block = may_block
        self._arrived: queue.Queue[Item | Exception] = queue.Queue(_PREFETCHED_ITEMS)
        if may_block:
            threading.Thread(target=self._read_all, daemon=True).start()

    def _read_all(self) -> None:
        try:
            while True:
                self._arrived.put(next(self._items))
        except Exception as error:  # StopIteration is passed on too.
            self._arrived.put(error)

    def next_item(self, wait: bool) -> Item | None:
        """Returns the next item, or None if it has not arrived. After the last, StopIteration."""
        if not self._may_block:
            return next(self._items)
        while True:
            try:
                item = self._arrived.get(wait, _WAIT_SECONDS)
                break
            except queue.Empty:
                if not wait:
                    return None
        if isinstance(item, Exception):
            raise item
        return item
