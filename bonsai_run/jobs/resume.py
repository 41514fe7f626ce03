"""`-o` and `--resume`: a job's output file, which is also its only record.

Lines are only ever appended, so a kill loses none. When the job ends, the file is put in the order
of its items, and what is no longer wanted moves to FILE.old. `docs/formats.md` has the format.
"""

import json
import os
from array import array
from collections.abc import Iterator
from contextlib import AbstractContextManager, suppress
from itertools import chain
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import BinaryIO

from bonsai_run import system
from bonsai_run.cli.frontend import Item, ItemOutcome
from bonsai_run.cli.output import as_json_line
from bonsai_run.errors import BonsaiError, Json, UsageError, about
from bonsai_run.jobs.labels import BatchLabeller, Label, Labeller
from bonsai_run.jobs.stored import VERSION, StoredAnswers, digest_of, upgraded
from bonsai_run.options.request import Request

_NO_LINE = -1
_FIRST_REWRITTEN = -2  # From here down, a start is one among the rewritten lines.
_SPOOLED_BYTES = 1 << 20


def _line_at(file: BinaryIO, start: int) -> bytes:
    file.seek(start)
    return file.readline().removesuffix(b"\n") + b"\n"


class OutputFile:
    """A job's output file. Opening it locks it, and refuses it unless it is empty or resumable."""

    def __init__(self, name: str, resumes: bool, shared: Request, labeller: Labeller) -> None:
        self.path = Path(os.path.realpath(name))
        self.kept_count = 0
        self._name = name
        self._shared = shared
        self._labeller = labeller
        self._file = self._open_locked()
        self._starts = array("q")  # Where each item's line starts.
        self._in_order_until = 0  # Up to here, the file has the lines that it should end up with.
        self._job_identity = ""
        self._has_version_1_fit = False
        # Items that must run wait here, because a pipe cannot be read twice. So do the stored
        # answers that get a new id.
        self._unanswered = SpooledTemporaryFile(_SPOOLED_BYTES)  # noqa: SIM115
        self._rewritten: BinaryIO = SpooledTemporaryFile(_SPOOLED_BYTES)  # type: ignore[assignment]  # noqa: SIM115
        self._end = os.fstat(self._file.fileno()).st_size
        if self._end and not resumes:
            raise UsageError(
                f"{name} is not empty; add --resume to finish its job, or name another file"
            )
        try:
            with self._buffered_reader() as file:
                self._stored = StoredAnswers(file, labeller.record_key)
        except BonsaiError as error:
            raise self._refusal(str(error)) from error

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
                descriptor = system.open_locked(self.path, 0o666, waits=False, flags=os.O_APPEND)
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

    def _check_unchanged(self) -> None:
        """Raises if another program has replaced, removed or resized the file."""
        status = os.fstat(self._file.fileno())
        with suppress(FileNotFoundError):
            if os.path.samestat(status, os.stat(self.path)) and status.st_size == self._end:
                return
        raise BonsaiError(
            f"another program changed {self._name} while the job ran; add --resume to finish it"
        )

    def _note_line(self, place: int, start: int, size: int) -> None:
        if place == len(self._starts) and start == self._in_order_until:
            self._in_order_until += size
        self._starts.extend(_NO_LINE for _ in range(place + 1 - len(self._starts)))
        self._starts[place] = start

    def _encode(self, result: Json, label: Label, record: Json) -> bytes:
        """Returns an item's line. The record comes first, except behind a row's own fields."""
        key = self._labeller.record_key
        whole = {key: {"version": VERSION, "job": self._job} | record}
        result = self._labeller.labelled(result, label)
        line = as_json_line(whole | result if key == "resume" else result | whole)
        return line.encode(errors="backslashreplace")

    @staticmethod
    def digest_of(label: Label) -> str:
        return digest_of(label.content)

    # Keeping stored answers

    def _keep(self, file: BinaryIO, start: int, item: Item, label: Label, digest: str) -> bool:
        """Gives an item the stored answer that starts there, unless that would now differ."""
        stored_line = _line_at(file, start)
        result = json.loads(stored_line.decode("utf-8-sig"))
        record = result.pop(self._labeller.record_key)
        if record["version"] == 1:
            self._has_version_1_fit = True
            is_batch = isinstance(self._labeller, BatchLabeller)
            result = upgraded(result, item, self._shared, is_batch)
        if not result or (record.get("is_cut") and record["tokens"] < self._shared.token_limit):
            return False
        self._stored.claim(start)
        limits = {key: record[key] for key in ("tokens", "is_cut") if key in record}
        line = self._encode(result, label, {"digest": digest} | limits)
        if line != stored_line:
            start = _FIRST_REWRITTEN - self._rewritten.tell()
            self._rewritten.write(line)
        self._note_line(item.place, start, len(line))
        return True

    def _find_answer(self, file: BinaryIO, item: Item) -> bool:
        label = self._labeller.label(item)
        if item.failure:
            return False
        digest = self.digest_of(label)
        starts = self._stored.candidates(digest)
        if not starts and self._stored.version_1_count:
            has_name = not isinstance(self._labeller, BatchLabeller)
            starts = self._stored.version_1_candidates(item, self._job_identity, has_name)
        return any(self._keep(file, start, item, label, digest) for start in starts)

    def items_to_run(self, items: Iterator[Item], job_identity: str) -> Iterator[Item]:
        """Returns the items that have no answer to keep.

        Items are read until every stored answer has found one, before the file is changed.
        """
        stored = self._stored
        self._job_identity = job_identity
        self._job = digest_of(job_identity + self._labeller.identity, 12)
        if stored.jobs - {self._job}:
            raise self._refusal("it is for another model or other options")
        if stored.most_tokens > self._shared.token_limit:
            raise self._refusal("it holds answers that are longer than this -n")
        with self._buffered_reader() as file:
            while stored.count and (item := next(items, None)):
                if self._find_answer(file, item):
                    self.kept_count += 1
                else:
                    self._unanswered.write(json.dumps(item).encode() + b"\n")
        if stored.version_1_count and not stored.jobs and not self._has_version_1_fit:
            raise self._refusal("none of its answers is for these items, model and options")
        self._end_last_line()
        self._unanswered.seek(0)
        return chain((Item(*json.loads(line)) for line in self._unanswered), items)

    def _end_last_line(self) -> None:
        self._check_unchanged()
        self._end = self._stored.end
        with self._reporting_errors():
            self._file.truncate(self._end)
            self._file.seek(max(0, self._end - 1))
            if self._file.read(1) not in (b"", b"\n"):
                self._end += self._file.write(b"\n")

    # Writing

    def _record_for(self, digest: str, outcome: ItemOutcome) -> Json:
        if not outcome.has_answer:
            return {}
        if outcome.has_line_limit:
            return {"digest": digest}
        if outcome.has_met_limit:
            return {"digest": digest, "tokens": self._shared.token_limit, "is_cut": True}
        return {"digest": digest, "tokens": outcome.token_count}

    def write(self, result: Json, label: Label, digest: str, outcome: ItemOutcome) -> None:
        """Appends an item's line, either whole or not at all."""
        line = self._encode(result, label, self._record_for(digest, outcome))
        self._check_unchanged()
        with self._reporting_errors():
            try:
                system.write_all(self._file.fileno(), line)
            except OSError:
                with suppress(OSError):
                    self._file.truncate(self._end)
                raise
        self._note_line(label.place, self._end, len(line))
        self._end += len(line)

    def _move_aside(self, file: BinaryIO, starts: list[int]) -> None:
        def open_like_the_file(path: str, flags: int) -> int:
            return os.open(path, flags, os.fstat(file.fileno()).st_mode & 0o777)

        with (
            about(f"cannot write {self._name}.old", OSError),
            open(f"{self.path}.old", "ab", opener=open_like_the_file) as old,
        ):
            old.writelines(_line_at(file, start) for start in starts)
            old.flush()
            os.fsync(old.fileno())

    def _line_of(self, file: BinaryIO, start: int) -> bytes:
        if start <= _FIRST_REWRITTEN:
            return _line_at(self._rewritten, _FIRST_REWRITTEN - start)
        return _line_at(file, start)

    def put_in_order(self) -> None:
        """Leaves each item's line in the file, in order. No `write` may follow."""
        self._check_unchanged()
        starts = self._starts
        is_rewritten = any(start <= _FIRST_REWRITTEN for start in starts)
        if self._in_order_until == self._end and not is_rewritten:
            return
        with self._reporting_errors(), system.replacing_privately(self.path) as ordered:
            with self._buffered_reader() as file:
                if unwanted := self._stored.unwanted():
                    self._move_aside(file, unwanted)
                ordered.writelines(self._line_of(file, at) for at in starts if at != _NO_LINE)
            ordered.flush()
            os.fsync(ordered.fileno())
            system.prepare_replacement(self._file, ordered)
