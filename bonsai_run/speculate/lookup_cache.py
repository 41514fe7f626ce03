"""`--lookup-cache`: the n-gram table between runs. `docs/speculation.md` has the format."""

import hashlib
import os
import struct
import zlib
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np

from bonsai_run.errors import BonsaiError, check, warn
from bonsai_run.speculate.ngram import EMPTY, MAX_FILL, NgramTable
from bonsai_run.system import replacing_privately

MAGIC, VERSION = b"BONSAI-NGRAM", 1
_HEADER = struct.Struct("<12sII32sI")


class LookupCache:
    """Fills a table from a file. A file that is not this model's is left as it is."""

    def __init__(self, path: Path, table: NgramTable, vocabulary: list[bytes]) -> None:
        self.path = Path(os.path.realpath(path))
        self._table = table
        self._tokens = len(vocabulary)
        self._digest = hashlib.sha256(b"\n".join(vocabulary)).digest()
        self._loaded: np.ndarray | None = None
        try:
            self._loaded = self._read()
            table.fill(self._loaded)
        except (BonsaiError, OSError) as error:
            self._give_up(error)

    def _give_up(self, error: Exception) -> None:
        cause = getattr(error, "strerror", error)
        warn(f"the lookup cache {self.path} is not used and not written ({cause}); name another file")

    def _read(self) -> np.ndarray:
        table = np.full_like(self._table.buckets, EMPTY)
        check((self.path.is_file() or not self.path.exists(), "it is not a plain file"))
        data = b""
        with suppress(FileNotFoundError), open(self.path, "rb") as file:
            data = file.read(_HEADER.size + 8 * len(table) + 1)
        if not data:  # also as `mktemp` leaves it
            return table
        magic, version, match, digest, checksum = _HEADER.unpack(data[: _HEADER.size].ljust(_HEADER.size))
        body = data[_HEADER.size :]
        check(
            (magic == MAGIC, "it is no lookup cache of bonsai-run's"),
            (version == VERSION, f"its version {version} is unknown"),
            (len(body) % 8 == 0 and zlib.crc32(body) == checksum, "it is damaged"),
            (digest == self._digest, "it belongs to another vocabulary"),
            (match == self._table.match, f"it was made with `ngram_n_match={match}`"),
        )
        buckets, tokens = np.frombuffer(body, "<u4").reshape(-1, 2).T
        check(((buckets < len(table)).all() and (tokens < self._tokens).all(), "it is damaged"))
        table[buckets] = tokens + 1
        return table

    def _write(self, table: np.ndarray, file: BinaryIO) -> None:
        buckets = np.flatnonzero(table != EMPTY)
        body = np.column_stack([buckets, table[buckets] - 1]).astype("<i4").tobytes()
        file.write(_HEADER.pack(MAGIC, VERSION, self._table.match, self._digest, zlib.crc32(body)) + body)
        file.flush()
        os.fsync(file.fileno())

    def save(self) -> None:
        """Adds what this run learned to what the file holds by now, which another run may have changed."""
        own = self._table.buckets
        if self._loaded is None or not (learned := (own != self._loaded) & (own != EMPTY)).any():
            return
        self._loaded = own.copy()
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with replacing_privately(self.path) as file:
                merged = np.where(learned, own, self._read())
                is_full = np.count_nonzero(merged != EMPTY) > MAX_FILL * len(merged)
                self._write(np.where(learned, own, EMPTY) if is_full else merged, file)
        except (BonsaiError, OSError) as error:
            self._give_up(error)
