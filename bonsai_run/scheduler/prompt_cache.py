"""`--prompt-cache`: keeps one prompt's state between runs. `docs/formats.md` has the format."""

import json
import operator
import os
import struct
import zlib
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from bonsai_run.errors import BonsaiError, Json, cause_of, warn
from bonsai_run.files.identity import FileIdentity
from bonsai_run.files.packs import Bytes
from bonsai_run.scheduler.prefix_cache import (
    MIN_SNAPSHOT_GAIN,
    CachedSequence,
    common_prefix_length,
    covered_length,
)
from bonsai_run.system import OpenFile, replacing_privately

MAGIC = b"BONSAI-PROMPT"
VERSION = 1
_HEADER = struct.Struct("<13sIQII")  # The magic, the version, and the index's offset, size and CRC.
_MAX_INDEX_BYTES = 64 << 20
_DAMAGE_ERRORS = (ValueError, LookupError, TypeError, OverflowError, RecursionError)


class _StoredPiece(NamedTuple):
    offset: int
    size: int
    crc: int


class _Segment(NamedTuple):
    """The pieces that take a sequence from the segment before to `length` tokens."""

    length: int
    pieces: list[_StoredPiece]


class PromptCache:
    """A file with one prompt's snapshots. Every failure here is a warning, and stops no answer.

    `settings` names all but the weights that the saved state depends on.
    """

    def __init__(self, path: Path, weights: OpenFile, settings: str, may_write: bool) -> None:
        self.path = Path(os.path.realpath(path))
        self._weights = FileIdentity(weights)
        self._settings = settings
        self._may_write = may_write
        self._has_old_stamp = False  # True if the model's file was copied or touched since.
        self._tokens = np.zeros(0, np.int32)
        self._snapshot_lengths: list[int] = []
        self._segments: list[_Segment] = []
        self._file: OpenFile | None = None
        try:
            opened = self._open()
            if opened:
                self._use_index(*opened)
            elif not may_write:
                self._warn("is empty or absent; fill it by a run that may write it")
        except _DAMAGE_ERRORS:
            self._discard("is damaged")
        except (OSError, BonsaiError) as error:
            self._give_up("neither used nor written", error)

    def _warn(self, problem: str) -> None:
        warn(f"the prompt cache {self.path} {problem}")

    def _give_up(self, consequence: str, error: Exception) -> None:
        self._may_write = False
        self._warn(f"is {consequence}: {cause_of(error)}")

    def _discard(self, problem: str) -> None:
        self._segments = []
        self._warn(f"{problem}, so it is {'rebuilt' if self._may_write else 'not used'}")

    def _open(self) -> tuple[OpenFile, Json] | None:
        """Returns the file and its index, or None if it is absent or empty, as `mktemp` leaves it.

        Raises BonsaiError for a file that must be left alone, and ValueError for a damaged one.
        """
        if not self.path.exists():
            return None
        if not self.path.is_file():
            raise BonsaiError("it is not a plain file")
        file = OpenFile(self.path)
        size = file.status.st_size
        if not size:
            return None
        header = file.read(0, min(size, _HEADER.size))
        if not header.startswith(MAGIC):
            raise BonsaiError("it is no prompt cache of bonsai-run's")
        if size < _HEADER.size:
            raise ValueError
        _, version, index_offset, index_size, index_crc = _HEADER.unpack(header)
        if version != VERSION:
            raise BonsaiError(f"its version {version} is unknown")
        if index_offset + index_size != size or not 0 < index_size <= _MAX_INDEX_BYTES:
            raise ValueError
        index_text = file.read(index_offset, index_size)
        if zlib.crc32(index_text) != index_crc:
            raise ValueError
        index = json.loads(index_text)
        if not self._weights.matches(index["stamp"], index["weights"]):
            raise BonsaiError("it was made for other weights")
        return file, index

    def _use_index(self, file: OpenFile, index: Json) -> None:
        self._file = file
        offset = _HEADER.size
        for segment in index["segments"]:
            pieces = []
            for size, crc in zip(segment["sizes"], segment["crcs"], strict=True):
                pieces.append(_StoredPiece(offset, size, crc))
                offset += size
            self._segments.append(_Segment(operator.index(segment["length"]), pieces))
        tokens = np.array(index["tokens"], np.int32).reshape(-1)
        lengths = [segment.length for segment in self._segments]
        if lengths != sorted(set(lengths)) or lengths[0] < 1 or lengths[-1] != len(tokens):
            raise ValueError
        self._tokens = tokens
        self._snapshot_lengths = lengths
        self._has_old_stamp = index["stamp"] != self._weights.stamp
        if index["settings"] != self._settings:
            self._discard("was made with other cache types, drafter, card or release")

    def prefixes(self) -> list[np.ndarray]:
        """Returns the prefixes that had snapshots, so that a rebuilt file gets the same ones."""
        return [self._tokens[:length] for length in self._snapshot_lengths]

    def _read_piece(self, segment: _Segment, index: int, destination: Bytes) -> None:
        piece = segment.pieces[index]
        if not self._file or piece.size != destination.size:
            raise ValueError
        self._file.read_into(piece.offset, destination.data)
        if zlib.crc32(destination.data) != piece.crc:
            raise ValueError

    def load(self, cached: CachedSequence) -> None:
        """Takes the sequence further along its prompt, if the file holds more of it."""
        sequence = cached.sequence
        length = common_prefix_length(self._tokens, cached.prompt[:-1])
        usable = [segment for segment in self._segments if segment.length <= length]
        if not usable or usable[-1].length <= len(sequence.tokens):
            return
        cached.snapshots = []
        sequence.clear()
        try:
            for segment in usable:
                tokens = self._tokens[len(sequence.tokens) : segment.length].tolist()
                sequence.load(tokens, partial(self._read_piece, segment))
                cached.take_snapshot()
        except (*_DAMAGE_ERRORS, OSError, BonsaiError):
            self._discard("is damaged")
            if cached.snapshots:
                sequence.restore(cached.snapshots[-1], sequence)
            else:
                sequence.clear()

    def _is_worth_writing(self, cached: CachedSequence) -> bool:
        """Returns whether the sequence's snapshots would save enough more than the file's do."""
        common = common_prefix_length(self._tokens, cached.prompt)
        stored = [segment.length for segment in self._segments]
        saved_now = max((length for length in stored if length <= common), default=0)
        gain = covered_length(cached.snapshots) - saved_now
        if self._has_old_stamp and gain >= 0 and saved_now:
            return True  # A new stamp spares the next run hashing the model's file.
        uses_all = stored[-1:] == [saved_now]
        uses_several = len(stored) > 1 and saved_now > stored[0]
        if cached.is_conversation and (uses_all or uses_several):
            return gain >= max(MIN_SNAPSHOT_GAIN, saved_now // 32)
        return gain > 0 and gain >= min(saved_now, max(256, saved_now // 8))

    def _write(self, cached: CachedSequence, file: BinaryIO) -> None:
        file.write(_HEADER.pack(MAGIC, VERSION, 0, 0, 0))
        segments = []
        length = 0
        for snapshot in cached.snapshots:
            sizes = []
            crcs = []
            for piece in cached.sequence.save(snapshot, start=length):
                sizes.append(file.write(piece.data))
                crcs.append(zlib.crc32(piece.data))
            length = snapshot.length
            segments.append({"length": length, "sizes": sizes, "crcs": crcs})
        index = {
            "weights": self._weights.digest(),
            "stamp": self._weights.stamp,
            "settings": self._settings,
            "tokens": cached.prompt[:length].tolist(),
            "segments": segments,
        }
        index_text = json.dumps(index).encode()
        header = _HEADER.pack(MAGIC, VERSION, file.tell(), len(index_text), zlib.crc32(index_text))
        file.write(index_text)
        file.seek(0)
        file.write(header)

    def store(self, cached: CachedSequence) -> None:
        """Replaces the file with the sequence's snapshots, unless that would gain little."""
        if not self._may_write or not self._is_worth_writing(cached):
            return
        if self._file:
            self._file.close()  # Windows cannot replace a file that is open.
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with replacing_privately(self.path) as file:
                # A file that must be left alone may have taken the name in the meantime.
                with suppress(*_DAMAGE_ERRORS):
                    self._open()
                self._write(cached, file)
        except (OSError, BonsaiError) as error:
            self._give_up("not written", error)
