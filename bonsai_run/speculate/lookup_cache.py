"""`--lookup-cache`: keeps the n-gram table between runs. `docs/formats.md` has the format."""

import hashlib
import os
import struct
import zlib
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np

from bonsai_run.errors import BonsaiError, cause_of, warn
from bonsai_run.speculate.ngram import EMPTY, MAX_FILL, NgramTable
from bonsai_run.system import replacing_privately

MAGIC = b"BONSAI-NGRAM"
VERSION = 1
_HEADER = struct.Struct("<12sII32sI")  # magic, version, n-match, vocabulary's hash, body's CRC
_ENTRY_BYTES = 8


class LookupCache:
    """Fills a table from a file, and saves it there. Another model's file is left alone."""

    def __init__(self, path: Path, table: NgramTable, vocabulary: list[bytes]) -> None:
        self.path = Path(os.path.realpath(path))
        self._table = table
        self._vocabulary_size = len(vocabulary)
        self._vocabulary_hash = hashlib.sha256(b"\n".join(vocabulary)).digest()
        self._stored: np.ndarray | None = None  # The buckets as last read or written.
        try:
            self._stored = self._read()
            table.fill(self._stored)
        except (BonsaiError, OSError) as error:
            self._give_up(error)

    def _give_up(self, error: Exception) -> None:
        warn(
            f"the lookup cache {self.path} is not used and not written ({cause_of(error)}); "
            "name another file"
        )

    def _checked_body(self, data: bytes) -> bytes:
        header, body = data[: _HEADER.size], data[_HEADER.size :]
        fields = _HEADER.unpack(header.ljust(_HEADER.size))
        magic, version, match_length, vocabulary_hash, crc = fields
        if magic != MAGIC:
            raise BonsaiError("it is no lookup cache of bonsai-run's")
        if version != VERSION:
            raise BonsaiError(f"its version {version} is unknown")
        if len(body) % _ENTRY_BYTES or zlib.crc32(body) != crc:
            raise BonsaiError("it is damaged")
        if vocabulary_hash != self._vocabulary_hash:
            raise BonsaiError("it belongs to another vocabulary")
        if match_length != self._table.match_length:
            raise BonsaiError(f"it was made with `ngram_n_match={match_length}`")
        return body

    def _read(self) -> np.ndarray:
        """Returns the file's buckets. They are all empty if the file is absent or empty."""
        buckets = np.full_like(self._table.buckets, EMPTY)
        if self.path.exists() and not self.path.is_file():
            raise BonsaiError("it is not a plain file")
        data = b""
        with suppress(FileNotFoundError), open(self.path, "rb") as file:
            data = file.read(_HEADER.size + _ENTRY_BYTES * len(buckets) + 1)
        if not data:
            return buckets
        indices, tokens = np.frombuffer(self._checked_body(data), "<u4").reshape(-1, 2).T
        if (indices >= len(buckets)).any() or (tokens >= self._vocabulary_size).any():
            raise BonsaiError("it is damaged")
        buckets[indices] = tokens + 1
        return buckets

    def _write(self, buckets: np.ndarray, file: BinaryIO) -> None:
        indices = np.flatnonzero(buckets != EMPTY)
        body = np.column_stack([indices, buckets[indices] - 1]).astype("<i4").tobytes()
        settings = (self._table.match_length, self._vocabulary_hash)
        file.write(_HEADER.pack(MAGIC, VERSION, *settings, zlib.crc32(body)) + body)
        file.flush()
        os.fsync(file.fileno())

    def save(self) -> None:
        """Merges what this run has learned into the file, which another run may have changed."""
        if self._stored is None:
            return
        buckets = self._table.buckets
        is_learned = (buckets != self._stored) & (buckets != EMPTY)
        if not is_learned.any():
            return
        self._stored = buckets.copy()
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with replacing_privately(self.path) as file:
                merged = np.where(is_learned, buckets, self._read())
                if np.count_nonzero(merged != EMPTY) > MAX_FILL * len(merged):
                    merged = np.where(is_learned, buckets, EMPTY)
                self._write(merged, file)
        except (BonsaiError, OSError) as error:
            self._give_up(error)
