"""Maps a GGUF file and parses its header, trusting none of its counts."""

import mmap
import os
import stat
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from bonsai_run.errors import BonsaiError
from bonsai_run.system import OpenFile

MAX_HEADER_BYTES = 128 << 20  # Published headers reach 11 MB.
MAX_ENTRIES = 1 << 16  # The limit on keys, and also on tensors.
MAX_STRINGS = 1 << 21  # In all arrays together.
REDOWNLOAD = "download it again"

_SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9
_NO_TEXT = b"\xff"  # UTF-8 never holds this byte.
_WINDOW_BYTES = 1 << 17  # Strings are parsed this many bytes at a time.
# This many strings are read singly after each window, so that odd ones cannot cause many windows.
_ONE_BY_ONE = 128
T = TypeVar("T")


@dataclass(frozen=True)
class TensorInfo:
    name: str
    shape: tuple[int, ...]  # The fastest axis comes first.
    type_id: int
    offset: int  # From the start of the file.


class Metadata(dict[str, Any]):
    """A header's keys. A value is a scalar, a `str`, a NumPy array, or a list of `bytes`."""

    def need(self, key: str, kind: type[T], default: T | None = None) -> T:
        """Returns a key's value, or refuses the file if it is missing or of another type."""
        value = self.get(key, default)
        if value is None:
            raise BonsaiError(f"the header lacks {key}; this is not a complete Bonsai model")
        if kind is float and type(value) is int:
            value = float(value)
        if not isinstance(value, kind) or (kind is int and isinstance(value, bool)):
            raise BonsaiError(
                f"the header's {key} is not of type {kind.__name__}; this is not a Bonsai model"
            )
        return value


@dataclass(frozen=True)
class Container:
    """A mapped GGUF file, with its parsed header."""

    file: OpenFile
    data: mmap.mmap
    metadata: Metadata
    tensors: dict[str, TensorInfo]
    alignment: int


def align(size: int, alignment: int) -> int:
    """Rounds a size up to a multiple of the alignment."""
    return -(-size // alignment) * alignment


class _HeaderParser:
    def __init__(self, data: mmap.mmap | bytes) -> None:
        self.data = data
        self.at = len(b"GGUF")
        self.strings_left = MAX_STRINGS
        self.end = min(len(data), MAX_HEADER_BYTES)

    def skip(self, size: int) -> int:
        """Moves past `size` bytes, and returns where they start."""
        if self.at + size > MAX_HEADER_BYTES:
            raise BonsaiError(f"the header claims an absurd length ({size:,} bytes); {REDOWNLOAD}")
        if self.at + size > self.end:
            raise BonsaiError(
                f"the file ends inside its header, so the download was cut; {REDOWNLOAD}"
            )
        self.at += size
        return self.at - size

    def number(self, code: str) -> Any:
        return struct.unpack_from("<" + code, self.data, self.skip(struct.calcsize("<" + code)))[0]

    def count(self, what: str, limit: int, code: str = "Q") -> int:
        count: int = self.number(code)
        if count > limit:
            raise BonsaiError(
                f"the header claims an absurd number of {what} ({count:,}); {REDOWNLOAD}"
            )
        return count

    def string(self) -> bytes:
        start = self.skip(self.number("Q"))
        return self.data[start : self.at]

    def text(self) -> str:
        return self.string().decode(errors="replace")

    def _short_strings(self, most: int) -> list[bytes]:
        """Reads up to `most` strings at once, for as long as they are short text.

        Each has a length of eight bytes before it. Text holds no zeros, so a byte that is followed
        by a zero starts a length.
        """
        ahead = self.data[self.at : min(self.at + _WINDOW_BYTES, self.end)].partition(_NO_TEXT)[0]
        window = np.frombuffer(bytearray(ahead), np.uint8)
        starts = np.flatnonzero((window[:-8] > 0) & (window[1:-7] == 0))[: most + 1]
        if len(starts) < 2 or starts[0]:
            return []
        lengths = np.ndarray(len(window) - 7, "<u8", window, strides=1)[starts[:-1]]
        is_short = (
            (lengths == np.diff(starts) - 8) & (lengths < 256) & (window[starts[:-1] + 8] > 0)
        )
        first_odd = np.append(is_short, False).argmin()
        end = int(starts[first_odd])
        self.skip(end)
        # Each length becomes a separator, once its zeros are deleted.
        window[starts] = ord(_NO_TEXT)
        return window[:end].tobytes().translate(None, b"\0").split(_NO_TEXT)[1:]

    def strings(self, count: int) -> list[bytes]:
        """Reads an array of strings. A vocabulary has half a million, so this must be quick."""
        self.strings_left -= count
        items: list[bytes] = []
        while len(items) < count:
            items += self._short_strings(count - len(items))
            items += [self.string() for _ in range(min(_ONE_BY_ONE, count - len(items)))]
        return items

    def value(self, kind: int) -> Any:
        if kind in _SCALARS:
            return self.number(_SCALARS[kind])
        if kind == _STRING:
            return self.text()
        if kind == _ARRAY:
            kind = self.number("I")
            if kind == _STRING:
                return self.strings(self.count("strings", self.strings_left))
            if kind in _SCALARS:
                dtype = np.dtype("<" + _SCALARS[kind])
                count = self.number("Q")
                start = self.skip(count * dtype.itemsize)
                return np.frombuffer(self.data, dtype, count, start).copy()
        raise BonsaiError(f"the header holds a value of unknown type {kind}; {REDOWNLOAD}")

    def tensor(self) -> tuple[str, tuple[int, ...], int, int]:
        name = self.text()
        shape = tuple(self.number("Q") for _ in range(self.count("dimensions", 4, "I")))
        return name, shape, self.number("I"), self.number("Q")


def _check_magic(start: bytes) -> None:
    if start.startswith(b"GGUF"):
        return
    if start.startswith(b"version https://git-lfs"):
        raise BonsaiError(
            "this is a Git LFS pointer, not the model; "
            "run `git lfs pull` or download the file itself"
        )
    if start.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"<"):
        raise BonsaiError(
            "this is a saved web page, not a model; use the link with /resolve/ in it, not /blob/"
        )
    raise BonsaiError("this is not a GGUF file; pass a Bonsai model's .gguf")


def parse(data: mmap.mmap | bytes) -> tuple[Metadata, dict[str, TensorInfo], int]:
    """Returns the metadata, the tensor table and the alignment."""
    _check_magic(data[:256])
    parser = _HeaderParser(data)
    version = parser.number("I")
    if version not in (2, 3):
        raise BonsaiError(
            f"GGUF version {version} is not supported; use a little-endian version 3 file"
        )
    tensor_count = parser.count("tensors", MAX_ENTRIES)
    key_count = parser.count("keys", MAX_ENTRIES)
    metadata = Metadata((parser.text(), parser.value(parser.number("I"))) for _ in range(key_count))
    table = [parser.tensor() for _ in range(tensor_count)]
    alignment = metadata.need("general.alignment", int, 32)
    if alignment < 1 or alignment & (alignment - 1):
        raise BonsaiError(f"the alignment {alignment} is no power of two; {REDOWNLOAD}")
    start = align(parser.at, alignment)
    tensors = {
        name: TensorInfo(name, shape, type_id, start + offset)
        for name, shape, type_id, offset in table
    }
    if len(metadata) < key_count or len(tensors) < tensor_count:
        raise BonsaiError(f"the header names a key or tensor twice; {REDOWNLOAD}")
    return metadata, tensors, alignment


def open_container(path: Path, may_be_adapter: bool = False) -> Container:
    try:
        status = os.stat(path)
        if stat.S_ISDIR(status.st_mode):
            inside = ", ".join(sorted(file.name for file in path.glob("*.gguf"))[:5])
            raise BonsaiError(
                f"this is a folder; pass a .gguf file{f' in it: {inside}' if inside else ''}"
            )
        if not stat.S_ISREG(status.st_mode):
            raise BonsaiError(
                "this is a pipe or device, which cannot be mapped; save the model to a file"
            )
        if not status.st_size:
            raise BonsaiError(f"the file is empty; {REDOWNLOAD}")
        file = OpenFile(path)
        data = mmap.mmap(file.descriptor, 0, access=mmap.ACCESS_READ)
    except OSError as error:
        raise BonsaiError(
            f"{error.strerror}; check the path, or try the model named demo"
        ) from error
    container = Container(file, data, *parse(data))
    if container.metadata.get("general.type") == "adapter" and not may_be_adapter:
        raise BonsaiError(
            "this is a LoRA adapter; pass it as `lora`, beside the model that it tunes"
        )
    if container.metadata.need("split.count", int, 1) > 1:
        raise BonsaiError(
            "this is one part of a split GGUF, which is not supported; "
            "run `llama-gguf-split --merge`"
        )
    return container
