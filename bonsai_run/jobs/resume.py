"""`-o` and `--resume`: a job's output file, which is its only record. `docs/jobs.md` has the format.

Lines are only ever appended, so a kill loses none. Those that ran again are moved to their places at the end.
"""

import hashlib
import json
import os
import zlib
from array import array
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import TYPE_CHECKING, BinaryIO

from bonsai_run import system
from bonsai_run.cli.output import as_json_line
from bonsai_run.errors import BonsaiError, Json, UsageError, about
from bonsai_run.jobs.items import Item
from bonsai_run.options.request import make_request

if TYPE_CHECKING:
    from bonsai_run.model import Model

VERSION = 1
_START = b'{"resume": {"version": '
_ABSENT = -1
_SAMPLES, _SAMPLE_BYTES = 1024, 1 << 16  # of a model's file: hashing all of it would take seconds
_MOST_GAP = 1 << 24  # items that may be missing before a line's


def describe_job(model: "Model", shared: Json, kind: str) -> str:
    """All but the item and the limits on length that decides an answer."""
    data, settings = model.checkpoint.container.data, model.loader.settings
    starts = range(0, len(data), max(_SAMPLE_BYTES, len(data) // _SAMPLES))
    weights = [len(data), *(zlib.crc32(data[at : at + _SAMPLE_BYTES]) for at in starts)]
    request = make_request(shared | {"max_tokens": None}, model.checkpoint.metadata)
    # Defaults are left out, so that a later release with more options describes this job alike.
    options = request.changed() | {"sampling": request.sampling.changed() | {"seed": shared.get("seed", -1)}}
    caches = [settings.cache_type_k, settings.cache_type_v, model.checkpoint.mean_key_checksums]
    return json.dumps([kind, weights, model.tokenizer.chat_template, caches, sorted(options.items())])


class OutputFile:
    """Making one locks the file, and refuses it if it holds anything but a job's lines to resume."""

    def __init__(self, name: str, resumes: bool) -> None:
        self._name, self.path = name, Path(os.path.realpath(name))
        with about(f"cannot write {name}", OSError):
            if self.path.exists() and not self.path.is_file():
                raise UsageError(f"-o needs a plain file, which {name} is not; leave it out to write to stdout")
            try:
                self._file = open(system.open_locked(self.path, 0o666, waits=False), "r+b", buffering=0)  # noqa: SIM115
            except BlockingIOError as error:
                raise BonsaiError(f"another run is writing {name}; wait for it, or name another file") from error
        self._offsets = array("q")  # of each item's latest line
        self._end = 0  # of the last whole line
        self._is_in_order = True
        self._job = hashlib.sha256()
        self._has_names, self._limit = False, 0
        self._again = SpooledTemporaryFile(1 << 20)  # noqa: SIM115  # items to run again: a pipe cannot be read twice
        self.kept = 0
        if os.fstat(self._file.fileno()).st_size and not resumes:
            raise UsageError(f"{name} is not empty; add --resume to finish its job, or name another file")
        with self._reading() as file:
            self._index(file)

    def _reading(self) -> BinaryIO:
        return open(self._file.fileno(), "rb", closefd=False)

    def _refusal(self, cause: str) -> BonsaiError:
        return BonsaiError(f"cannot resume {self._name}: {cause}; it is left as it is, so name another file")

    def _note(self, place: int, size: int) -> None:
        self._is_in_order &= place == len(self._offsets)
        self._offsets.extend(_ABSENT for _ in range(place + 1 - len(self._offsets)))
        self._offsets[place] = self._end
        self._end += size

    def _index(self, file: BinaryIO) -> None:
        for number, line in enumerate(file, 1):
            if not line.strip():
                self._end, self._is_in_order = self._end + len(line), False
                continue
            try:
                record = json.loads(line)["resume"]
                if record["version"] != VERSION:
                    raise self._refusal(f"its version {record['version']!r:.20} is unknown")
                if record["item"] not in range(len(self._offsets) + _MOST_GAP):
                    raise ValueError
                self._note(record["item"], len(line))
            except (ValueError, LookupError, TypeError, RecursionError) as error:
                is_ours = bool(self._offsets) or _START.startswith(line[: len(_START)])
                if line.endswith(b"\n") or not is_ours or not isinstance(error, ValueError):  # else it was cut
                    raise self._refusal(f"its line {number} is not one that -o writes") from error

    def _digest(self, item: Item) -> str:
        digest = self._job.copy()
        digest.update(json.dumps([item.text, item.name] if self._has_names else [item.text]).encode())
        return digest.hexdigest()[:24]

    def _record(self, file: BinaryIO, place: int) -> Json:
        if self._offsets[place] == _ABSENT:
            return {}
        file.seek(self._offsets[place])
        return dict(json.loads(file.readline())["resume"])

    def _keeps(self, record: Json, item: Item) -> bool:
        if "digest" not in record:
            return False
        if record["digest"] != self._digest(item):
            what = f"line {item.name}" if isinstance(item.name, int) else item.name
            raise self._refusal(item.failure or f"its answer to {what} is for another text, model or options")
        if record.get("tokens", 0) > self._limit:
            raise self._refusal("it holds answers that are longer than this -n")
        return not (record.get("is_cut") and record["tokens"] < self._limit)

    def items_to_run(self, items: Iterator[Item], job: str, has_names: bool, limit: int) -> Iterator[Item]:
        """Checks every answer that it holds before it changes anything. `limit` is -n's count."""
        self._job.update(job.encode())
        self._has_names, self._limit = has_names, limit
        again, count = self._again, 0
        with self._reading() as file:
            for count, item in enumerate(islice(items, len(self._offsets)), 1):  # noqa: B007
                if self._keeps(self._record(file, item.place), item):
                    self.kept += 1
                else:
                    again.write(json.dumps(item).encode() + b"\n")
            if any("digest" in self._record(file, place) for place in range(count, len(self._offsets))):
                raise self._refusal(f"it holds more answers than the input's {count} items")
        self._is_in_order &= count == len(self._offsets)
        del self._offsets[count:]
        self._end_last_line()
        again.seek(0)
        return chain((Item(*json.loads(line)) for line in again), items)

    def _end_last_line(self) -> None:
        with about(f"cannot write {self._name}", OSError):
            self._file.truncate(self._end)
            self._file.seek(max(0, self._end - 1))
            if self._file.read(1) not in (b"", b"\n"):
                self._end += self._file.write(b"\n")

    def write(self, item: Item, result: Json, facts: Json) -> None:
        record: Json = {"version": VERSION, "item": item.place}
        if not facts["has_failed"]:
            record["digest"] = self._digest(item)
        if not facts["has_failed"] and not facts["has_own_limit"]:
            record |= {"tokens": self._limit, "is_cut": True} if facts["has_met_limit"] else {"tokens": facts["tokens"]}
        line = as_json_line({"resume": record} | result).encode(errors="backslashreplace")
        with about(f"cannot write {self._name}", OSError):
            try:
                system.write_all(self._file.fileno(), line)
            except OSError:
                with suppress(OSError):
                    self._file.truncate(self._end)
                raise
        self._note(item.place, len(line))

    def put_in_order(self) -> None:
        """It writes nothing afterwards."""
        if self._is_in_order:
            return
        with about(f"cannot write {self._name}", OSError), system.replacing_privately(self.path) as ordered:
            with self._reading() as file:
                for offset in (own for own in self._offsets if own != _ABSENT):
                    file.seek(offset)
                    ordered.write(file.readline())
            ordered.flush()
            os.fsync(ordered.fileno())
            system.hand_over(self._file, ordered)
