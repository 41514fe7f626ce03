"""Tells whether two model files are the same, for kept models, prompt caches and `--resume`.

A kept model's client imports this module, so it imports nothing heavy.
"""

import hashlib
import os
import struct
import zlib

from bonsai_run.system import OpenFile

_DIGEST_BLOCK_BYTES = 8 << 20
_SAMPLE_COUNT = 1024
_SAMPLE_BYTES = 1 << 16
_SIZE_IN_STAMP = 2


def stamp_of(status: os.stat_result) -> list[int]:
    """Returns numbers that change whenever a file is replaced or written to."""
    return [status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]


class FileIdentity:
    """Identifies an open file: at once by its stamp, or by its content if it may have been copied.

    `docs/formats.md` defines both forms of content checksum, since users' files store them.
    """

    def __init__(self, file: OpenFile) -> None:
        self.stamp = stamp_of(file.status)
        self._file = file
        self._size = file.status.st_size
        self._digest: str | None = None

    def _crc(self, offset: int, size: int) -> int:
        return zlib.crc32(self._file.read(offset, min(size, self._size - offset)))

    def digest(self) -> str:
        """Returns a hash of the whole file. For a 27B, the first call takes about a second."""
        if self._digest is None:
            from concurrent.futures import ThreadPoolExecutor

            offsets = range(0, self._size, _DIGEST_BLOCK_BYTES)
            with ThreadPoolExecutor(min(16, os.cpu_count() or 1)) as pool:
                crcs = list(pool.map(lambda at: self._crc(at, _DIGEST_BLOCK_BYTES), offsets))
            self._file.check_unchanged()
            self._digest = hashlib.sha256(struct.pack(f"<{len(crcs)}I", *crcs)).hexdigest()
        return self._digest

    def sample(self) -> list[int]:
        """Returns the file's size, and checksums of about 64 MiB that are spread evenly over it."""
        offsets = range(0, self._size, max(_SAMPLE_BYTES, self._size // _SAMPLE_COUNT))
        return [self._size, *(self._crc(offset, _SAMPLE_BYTES) for offset in offsets)]

    def matches(self, stamp: list[int], digest: str) -> bool:
        """Returns whether this is the file that had that stamp and digest, or a copy of it."""
        if stamp == self.stamp and self._digest is None:
            self._digest = digest  # The file is unchanged, so it need not be hashed again.
        return stamp[_SIZE_IN_STAMP] == self._size and digest == self.digest()
