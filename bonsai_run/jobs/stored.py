"""Reads a job's output file, and finds the stored answer for an item. See `docs/formats.md`."""

import hashlib
import json
import re
import sqlite3
from array import array
from contextlib import suppress
from typing import BinaryIO

from bonsai_run.cli.frontend import Item
from bonsai_run.errors import BonsaiError, Json
from bonsai_run.options.request import Request

VERSION = 2
_MAX_LINE_SHIFT = 100  # Version 1 hashed a line's number, so a moved line is looked for this far.
_CHOSEN_OR_SEEDED = re.compile('"(choices|seed)"')
_HAS_SCHEMA = re.compile('"(json_schema|response_format)"')


def digest_of(text: str, length: int = 24) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:length]


class StoredAnswers:
    """An index of a file's lines, which lies on disk so that a long job needs no more memory.

    It raises BonsaiError with the cause if the file must be left alone.
    """

    def __init__(self, file: BinaryIO, record_key: str) -> None:
        self.count = 0  # The answers that no item has claimed yet.
        self.line_count = 0
        self.end = 0  # Where the last line ends, unless a kill has cut that.
        self.foreign = array("q")  # Where each line starts that `-o` did not write.
        self.jobs: set[str] = set()  # The digests of the jobs that wrote lines of version 2.
        self.most_tokens = 0
        self.version_1_count = 0
        self._record_key = record_key
        self._line_shift = 0
        self._index = sqlite3.connect("")
        self._index.execute("create table answers (start integer primary key, digest, is_claimed)")
        self._index.execute("create index by_digest on answers (digest, is_claimed)")
        for line in file:
            self._take_line(line)
        if self.foreign and len(self.foreign) == self.line_count:
            raise BonsaiError("none of its lines is one that -o writes for such a job")

    def _is_cut(self, line: bytes) -> bool:
        start = b'{"resume": {"version": ' if self._record_key == "resume" else b"{"
        return not line.endswith(b"\n") and start.startswith(line[: len(start)])

    def _take_record(self, record: Json) -> None:
        if record["version"] not in (1, VERSION):
            raise BonsaiError(f"its version {record['version']!r:.20} is unknown")
        if record["version"] == VERSION:
            self.jobs.add(record["job"])
        if "digest" in record:
            self.most_tokens = max(self.most_tokens, record.get("tokens", 0))
            row = (self.end, str(record["digest"]))
            self._index.execute("insert into answers values (?, ?, 0)", row)
            self.count += 1
            self.version_1_count += record["version"] == 1

    def _take_line(self, line: bytes) -> None:
        if line.strip():
            try:
                self._take_record(json.loads(line.decode("utf-8-sig"))[self._record_key])
            except (ValueError, LookupError, TypeError, RecursionError) as error:
                if isinstance(error, ValueError) and self._is_cut(line):
                    return
                self.foreign.append(self.end)
            self.line_count += 1
        self.end += len(line)

    def candidates(self, digest: str) -> list[int]:
        """Returns where the first and the last unclaimed answer with this digest start."""
        query = "select {}(start) from answers where digest = ? and is_claimed = 0"
        ends = (self._index.execute(query.format(end), (digest,)) for end in ("min", "max"))
        return sorted({start for (start,) in map(next, ends) if start is not None})

    def version_1_candidates(self, item: Item, job_identity: str, has_name: bool) -> list[int]:
        """Like `candidates`, for a version that hashed the job, the text and the name together."""
        job = hashlib.sha256(job_identity.encode())
        job.update(json.dumps([item.text]).encode()[:-1])
        shifts = [self._line_shift]
        if has_name and isinstance(item.name, int):
            shifts += range(-_MAX_LINE_SHIFT, _MAX_LINE_SHIFT + 1)
        for shift in shifts:
            name = item.name + shift if isinstance(item.name, int) else item.name
            digest = job.copy()
            digest.update(f", {json.dumps(name)}]".encode() if has_name else b"]")
            starts = self.candidates(digest.hexdigest()[:24])
            if starts:
                self._line_shift = shift
                return starts
        return []

    def claim(self, start: int) -> None:
        self._index.execute("update answers set is_claimed = 1 where start = ?", (start,))
        self.count -= 1

    def unwanted(self) -> list[int]:
        """Returns where each line starts that must be moved aside."""
        unclaimed = self._index.execute("select start from answers where is_claimed = 0")
        return sorted([*self.foreign, *(start for (start,) in unclaimed)])


def upgraded(result: Json, item: Item, shared: Request, is_batch: bool) -> Json | None:
    """Returns a result of version 1 as it is written now, or None if it would come out otherwise.

    Choices are now scored whole, and draws now depend on the prompt too.
    """
    line = item.text if is_batch else ""
    is_seeded = "seed" in shared.given and ("seed" in result or "response" in result)
    if shared.choices or is_seeded or _CHOSEN_OR_SEEDED.search(line):
        return None
    if shared.json_schema is not None or _HAS_SCHEMA.search(line):
        with suppress(ValueError, KeyError):
            return result | {"parsed": json.loads(result["text"])}
    return result
