"""`--prompt-cache`: one prompt's state between runs. `docs/jobs.md` has the format."""

import hashlib
import json
import operator
import os
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property, partial
from itertools import accumulate
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from bonsai_run.errors import BonsaiError, warn
from bonsai_run.files.packs import Bytes
from bonsai_run.scheduler.prefix_cache import LEAST_GAIN, CachedSequence, reach, shared_length
from bonsai_run.system import OpenFile, replacing_privately

MAGIC, VERSION = b"BONSAI-PROMPT", 1
_HEADER = struct.Struct("<13sIQII")  # the index's offset, size and CRC come last
_MAX_INDEX_BYTES = 64 << 20
_HASHED_BYTES = 8 << 20
_DAMAGE = (ValueError, LookupError, TypeError, OverflowError, RecursionError)  # what reading a damaged file raises


class _Segment(NamedTuple):
    """What takes a sequence from the segment before to `length` tokens."""

    length: int
    pieces: list[tuple[int, int, int]]  # offset, size and CRC


class _Weights:
    """Tells a model's files apart. Hashing one takes a second, so a file with a known stamp is not hashed."""

    def __init__(self, file: OpenFile) -> None:
        status = file.status
        self._file = file
        self.stamp = [status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]

    @cached_property
    def digest(self) -> str:
        size = self._file.status.st_size

        def checksum(offset: int) -> bytes:
            self._file.read_into(offset, (piece := np.empty(min(_HASHED_BYTES, size - offset), np.uint8)).data)
            return struct.pack("<I", zlib.crc32(piece.data))

        with ThreadPoolExecutor(min(16, os.cpu_count() or 1)) as pool:
            checksums = b"".join(pool.map(checksum, range(0, size, _HASHED_BYTES)))
        self._file.check_unchanged()
        return hashlib.sha256(checksums).hexdigest()

    def made(self, index: dict[str, Any]) -> bool:
        if index["stamp"] == self.stamp:
            vars(self).setdefault("digest", index["weights"])
        return bool(index["stamp"][2] == self.stamp[2] and index["weights"] == self.digest)


class PromptCache:
    """`settings` names all else that the state depends on. No failure here stops an answer."""

    def __init__(self, path: Path, weights: OpenFile, settings: str, may_write: bool) -> None:
        self.path = Path(os.path.realpath(path))
        self._weights = _Weights(weights)
        self._settings = settings
        self._may_write = may_write
        self._is_stale = False
        self._tokens, self._ends = np.zeros(0, np.int32), list[int]()
        self._segments: list[_Segment] = []
        self._file: OpenFile | None = None
        try:
            if opened := self._open():
                self._adopt(*opened)
            elif not may_write:
                warn(f"the prompt cache {self.path} is empty or absent; fill it by a run that may write it")
        except _DAMAGE:
            self._discard("is damaged")
        except (OSError, BonsaiError) as error:
            self._give_up("neither used nor written", error)

    def _give_up(self, what: str, error: Exception) -> None:
        self._may_write = False
        warn(f"the prompt cache {self.path} is {what}: {getattr(error, 'strerror', None) or error}")

    def _discard(self, problem: str) -> None:
        self._segments = []
        warn(f"the prompt cache {self.path} {problem}, so it is {'rebuilt' if self._may_write else 'not used'}")

    def _open(self) -> tuple[OpenFile, dict[str, Any]] | None:
        """The file and its index, unless it is absent or empty, as `mktemp` leaves it."""
        if self.path.exists() and not self.path.is_file():
            raise BonsaiError("it is not a plain file")
        if not self.path.exists() or not (size := (file := OpenFile(self.path)).status.st_size):
            return None
        file.read_into(0, memoryview(header := bytearray(min(size, _HEADER.size))))
        if not header.startswith(MAGIC):
            raise BonsaiError("it is no prompt cache of bonsai-run's")
        if size < _HEADER.size:
            raise ValueError
        _, version, offset, length, checksum = _HEADER.unpack(header)
        if version != VERSION:
            raise BonsaiError(f"its version {version} is unknown")
        if offset + length != size or not 0 < length <= _MAX_INDEX_BYTES:
            raise ValueError
        file.read_into(offset, memoryview(text := bytearray(length)))
        if zlib.crc32(text) != checksum:
            raise ValueError
        if not self._weights.made(index := json.loads(text)):
            raise BonsaiError("it was made for other weights")
        return file, index

    def _adopt(self, file: OpenFile, index: dict[str, Any]) -> None:
        offset, self._file = _HEADER.size, file
        for segment in index["segments"]:
            *offsets, offset = accumulate(segment["sizes"], initial=offset)
            pieces = list(zip(offsets, segment["sizes"], segment["crcs"], strict=True))
            self._segments.append(_Segment(operator.index(segment["length"]), pieces))
        tokens, ends = np.array(index["tokens"], np.int32).reshape(-1), [own.length for own in self._segments]
        if ends != sorted(set(ends)) or ends[0] < 1 or ends[-1] != len(tokens):
            raise ValueError
        self._tokens, self._ends = tokens, ends
        self._is_stale = index["stamp"] != self._weights.stamp
        if index["settings"] != self._settings:
            self._discard("was made with other cache types, drafter, card or release")

    def prefixes(self) -> list[np.ndarray]:
        """The beginnings that it held snapshots of, so that they are made again if it has to be rebuilt."""
        return [self._tokens[:end] for end in self._ends]

    def _fill(self, segment: _Segment, index: int, array: Bytes) -> None:
        if not self._file or index >= len(segment.pieces) or segment.pieces[index][1] != array.size:
            raise ValueError
        offset, _, checksum = segment.pieces[index]
        self._file.read_into(offset, array.data)
        if zlib.crc32(array.data) != checksum:
            raise ValueError

    def load(self, cached: CachedSequence) -> None:
        """Takes the sequence further along its prompt, if the file can."""
        length = shared_length(self._tokens, cached.prompt[:-1])
        sequence = cached.sequence
        usable = [segment for segment in self._segments if segment.length <= length]
        if not usable or usable[-1].length <= len(sequence.tokens):
            return
        cached.snapshots = []
        sequence.clear()
        try:
            for segment in usable:
                tokens = self._tokens[len(sequence.tokens) : segment.length].tolist()
                sequence.load(tokens, partial(self._fill, segment))
                cached.keep()
        except (*_DAMAGE, OSError, BonsaiError):
            self._discard("is damaged")
            if cached.snapshots:
                sequence.restore(cached.snapshots[-1], sequence)
            else:
                sequence.clear()

    def _is_worth_writing(self, cached: CachedSequence) -> bool:
        length = shared_length(self._tokens, cached.prompt)
        held = [segment.length for segment in self._segments]
        known = max((end for end in held if end <= length), default=0)
        gain = reach(cached.snapshots) - known
        if self._is_stale and gain >= 0 and known:
            return True
        if cached.is_conversation and (held[-1:] == [known] or (held[1:] and known > held[0])):
            return gain >= max(LEAST_GAIN, known // 32)
        return gain > 0 and gain >= min(known, max(256, known // 8))

    def _write(self, cached: CachedSequence, file: BinaryIO) -> None:
        segments, start = [], 0
        file.write(_HEADER.pack(MAGIC, VERSION, 0, 0, 0))
        for snapshot in cached.snapshots:
            pieces = cached.sequence.save(snapshot, start)
            written = [(file.write(piece.data), zlib.crc32(piece.data)) for piece in pieces]
            start = snapshot.length
            segments.append({"length": start, "sizes": [p[0] for p in written], "crcs": [p[1] for p in written]})
        identity = {"weights": self._weights.digest, "stamp": self._weights.stamp, "settings": self._settings}
        index = json.dumps(identity | {"tokens": cached.prompt[:start].tolist(), "segments": segments}).encode()
        header = _HEADER.pack(MAGIC, VERSION, file.tell(), len(index), zlib.crc32(index))
        file.write(index)
        file.seek(0)
        file.write(header)

    def store(self, cached: CachedSequence) -> None:
        """Replaces the file with the snapshots, unless little has changed."""
        if not self._may_write or not self._is_worth_writing(cached):
            return
        if self._file:
            self._file.close()  # Windows replaces no file that is open
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with replacing_privately(self.path) as file:
                with suppress(*_DAMAGE):
                    self._open()  # another file may have taken the name meanwhile
                self._write(cached, file)
        except (OSError, BonsaiError) as error:
            self._give_up("not written", error)
