"""`-o` and `--resume`: a job's output file, which is also its only record.

Lines are only ever appended, so a kill loses none. Items that ran again are moved to their places
when the job ends. `docs/formats.md` has the format.
"""

import hashlib
import json
import os
from array import array
from collections.abc import Iterator
from contextlib import AbstractContextManager, suppress
from itertools import chain, islice
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import BinaryIO

from bonsai_run import system
from bonsai_run.cli.frontend import ItemOutcome
from bonsai_run.cli.output import as_json_line
from bonsai_run.errors import BonsaiError, Json, UsageError, about
from bonsai_run.jobs.items import Item

VERSION = 1
_LINE_START = b'{"resume": {"version": '
_NO_LINE = -1
_MAX_GAP = 1 << 24  # A damaged line must not make the index huge.


class OutputFile:
    """A job's output file. Opening it locks it, and refuses it unless it is empty or resumable."""

    def __init__(self, name: str, resumes: bool) -> None:
        self.path = Path(os.path.realpath(name))
        self.kept_count = 0
        self._name = name
        self._file = self._open_locked()
        self._offsets = array("q")  # Where each item's latest line starts.
        self._end = 0  # Where the last whole line ends.
        self._is_in_order = True
        self._job_hash = hashlib.sha256()
        self._has_names = False
        self._token_limit = 0
        # Items that must run again wait here, because a pipe cannot be read twice.
        self._reruns = SpooledTemporaryFile(1 << 20)  # noqa: SIM115
        if os.fstat(self._file.fileno()).st_size and not resumes:
            raise UsageError(
                f"{name} is not empty; add --resume to finish its job, or name another file"
            )
        with self._buffered_reader() as file:
            self._index_lines(file)

    def _reporting_errors(self) -> AbstractContextManager[None]:
        return about(f"cannot write {self._name}", OSError)

    def _open_locked(self) -> BinaryIO:
        with self._reporting_errors():
            if self.path.exists() and not self.path.is_file():
                raise UsageError(
                    f"-o needs a plain file, which {self._name} is not; "
                    "leave it out to write to stdout"
                )
            try:
                descriptor = system.open_locked(self.path, 0o666, waits=False)
            except BlockingIOError as error:
                raise BonsaiError(
                    f"another run is writing {self._name}; wait for it, or name another file"
                ) from error
            return open(descriptor, "r+b", buffering=0)

    def _buffered_reader(self) -> BinaryIO:
        return open(self._file.fileno(), "rb", closefd=False)

    def _refusal(self, cause: str) -> BonsaiError:
        return BonsaiError(
            f"cannot resume {self._name}: {cause}; it is left as it is, so name another file"
        )

    def _note_line(self, place: int, size: int) -> None:
        """Records that the file's next `size` bytes are the line of that item."""
        self._is_in_order &= place == len(self._offsets)
        self._offsets.extend(_NO_LINE for _ in range(place + 1 - len(self._offsets)))
        self._offsets[place] = self._end
        self._end += size

    def _index_lines(self, file: BinaryIO) -> None:
        for number, line in enumerate(file, 1):
            if not line.strip():
                self._end += len(line)
                self._is_in_order = False
                continue
            try:
                record = json.loads(line)["resume"]
                if record["version"] != VERSION:
                    raise self._refusal(f"its version {record['version']!r:.20} is unknown")
                if record["item"] not in range(len(self._offsets) + _MAX_GAP):
                    raise ValueError
                self._note_line(record["item"], len(line))
            except (ValueError, LookupError, TypeError, RecursionError) as error:
                is_ours = bool(self._offsets) or _LINE_START.startswith(line[: len(_LINE_START)])
                is_cut = isinstance(error, ValueError) and not line.endswith(b"\n")
                if not (is_ours and is_cut):  # A last line that a kill has cut is just dropped.
                    raise self._refusal(f"its line {number} is not one that -o writes") from error

    def _digest(self, item: Item) -> str:
        digest = self._job_hash.copy()
        identity = [item.text, item.name] if self._has_names else [item.text]
        digest.update(json.dumps(identity).encode())
        return digest.hexdigest()[:24]

    def _read_record(self, file: BinaryIO, place: int) -> Json:
        if self._offsets[place] == _NO_LINE:
            return {}
        file.seek(self._offsets[place])
        return dict(json.loads(file.readline())["resume"])

    def _can_keep(self, record: Json, item: Item) -> bool:
        """Returns whether a stored answer stands, or refuses the file if it is another job's."""
        if "digest" not in record:
            return False
        if record["digest"] != self._digest(item):
            what = f"line {item.name}" if isinstance(item.name, int) else item.name
            cause = f"its answer to {what} is for another text, model or options"
            raise self._refusal(item.failure or cause)
        if record.get("tokens", 0) > self._token_limit:
            raise self._refusal("it holds answers that are longer than this -n")
        could_be_longer = record.get("is_cut") and record["tokens"] < self._token_limit
        return not could_be_longer

    def items_to_run(
        self, items: Iterator[Item], job_identity: str, has_names: bool, token_limit: int
    ) -> Iterator[Item]:
        """Returns the items that have no answer to keep.

        Every stored answer is checked before the file is changed. With `has_names`, an item's name
        is part of its identity.
        """
        self._job_hash.update(job_identity.encode())
        self._has_names = has_names
        self._token_limit = token_limit
        count = 0
        with self._buffered_reader() as file:
            for item in islice(items, len(self._offsets)):
                count += 1
                if self._can_keep(self._read_record(file, item.place), item):
                    self.kept_count += 1
                else:
                    self._reruns.write(json.dumps(item).encode() + b"\n")
            surplus = range(count, len(self._offsets))
            if any("digest" in self._read_record(file, place) for place in surplus):
                raise self._refusal(f"it holds more answers than the input's {count} items")
        self._is_in_order &= not surplus
        del self._offsets[count:]
        self._end_last_line()
        self._reruns.seek(0)
        return chain((Item(*json.loads(line)) for line in self._reruns), items)

    def _end_last_line(self) -> None:
        with self._reporting_errors():
            self._file.truncate(self._end)
            self._file.seek(max(0, self._end - 1))
            if self._file.read(1) not in (b"", b"\n"):
                self._end += self._file.write(b"\n")

    def _record_for(self, item: Item, outcome: ItemOutcome) -> Json:
        record: Json = {"version": VERSION, "item": item.place}
        if not outcome.has_answer:
            return record
        record["digest"] = self._digest(item)
        if outcome.has_line_limit:
            return record
        if outcome.has_met_limit:
            return record | {"tokens": self._token_limit, "is_cut": True}
        return record | {"tokens": outcome.token_count}

    def write(self, item: Item, outcome: ItemOutcome) -> None:
        """Appends an item's line, either whole or not at all."""
        text = as_json_line({"resume": self._record_for(item, outcome)} | outcome.result)
        line = text.encode(errors="backslashreplace")
        with self._reporting_errors():
            try:
                system.write_all(self._file.fileno(), line)
            except OSError:
                with suppress(OSError):
                    self._file.truncate(self._end)
                raise
        self._note_line(item.place, len(line))

    def put_in_order(self) -> None:
        """Replaces the file with each item's latest line, in order. No `write` may follow."""
        if self._is_in_order:
            return
        with self._reporting_errors(), system.replacing_privately(self.path) as ordered:
            with self._buffered_reader() as file:
                for offset in self._offsets:
                    if offset != _NO_LINE:
                        file.seek(offset)
                        ordered.write(file.readline())
            ordered.flush()
            os.fsync(ordered.fileno())
            system.prepare_replacement(self._file, ordered)
