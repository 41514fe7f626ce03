"""llama-perplexity's logits file: a text's windows of tokens, then the log-probabilities at each scored position."""

import struct
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

import numpy as np

from bonsai_run.errors import check
from bonsai_run.system import OpenFile

MAGIC = b"_logits_"
RANGE = 16  # nats below the likeliest token, past which the file tells none apart
_HEADER = struct.Struct("<8siii")  # tokens in a window, the vocabulary, windows
_MOST_TOKENS = 1 << 24
_LEVELS = 65535


def scored(window: int) -> range:
    """The positions of a window whose logits count."""
    return range(window // 2, window - 1)


def _row_type(vocabulary: int) -> np.dtype:
    return np.dtype([("step", "<f4"), ("lowest", "<f4"), ("levels", "<u2", (vocabulary + vocabulary % 2,))])


def start(file: BinaryIO, windows: np.ndarray, vocabulary: int) -> Callable[[np.ndarray], None]:
    """Writes the tokens, and returns what takes each position's log-probabilities."""
    row = np.zeros((), _row_type(vocabulary))

    def append(logprobs: np.ndarray) -> None:
        lowest = max(logprobs.min(), logprobs.max() - RANGE)
        step = (logprobs.max() - lowest) / _LEVELS
        row["step"] = step
        row["lowest"] = lowest
        row["levels"][:vocabulary] = np.rint(np.maximum(logprobs - lowest, 0) / (step or 1))
        file.write(row.tobytes())

    file.write(_HEADER.pack(MAGIC, windows.shape[1], vocabulary, len(windows)) + windows.astype("<i4").tobytes())
    return append


class LogitsFile:
    """It trusts none of the file's counts."""

    def __init__(self, path: Path) -> None:
        check((path.is_file(), f"{path} is no file; write it first, by a run without --kl-divergence"))
        self._damaged = f"the logits file {path} is unfinished or damaged; write it again"
        self._file = file = OpenFile(path)
        file.read_into(0, memoryview(header := bytearray(min(file.status.st_size, _HEADER.size))))
        magic, window, self.vocabulary, count = _HEADER.unpack(header.ljust(_HEADER.size, b"\0"))
        check(
            (magic == MAGIC, f"{path} is no logits file; write one by a run without --kl-divergence"),
            (scored(window) and count > 0 and 0 < self.vocabulary <= _MOST_TOKENS, self._damaged),
            (count * window <= _MOST_TOKENS, f"{path} is over the limit of {_MOST_TOKENS:,} tokens; lower --chunks"),
        )
        self._row = _row_type(self.vocabulary)
        self._start = _HEADER.size + 4 * count * window
        check((file.status.st_size == self._start + count * len(scored(window)) * self._row.itemsize, self._damaged))
        self.windows = np.empty((count, window), "<i4")
        file.read_into(_HEADER.size, self.windows.data)
        check((0 <= self.windows.min() <= self.windows.max() < self.vocabulary, self._damaged))

    def logprobs(self, index: int) -> np.ndarray:
        """At that scored position, counted over all windows."""
        data = bytearray(self._row.itemsize)
        self._file.read_into(self._start + index * len(data), memoryview(data))
        (row,) = np.frombuffer(data, self._row)
        with np.errstate(all="ignore"):
            logprobs: np.ndarray = float(row["step"]) * row["levels"][: self.vocabulary] + float(row["lowest"])
            # Each token that was out of range adds a little to the sum.
            check((0.99 < np.exp(logprobs).sum() < 1.01 + self.vocabulary * np.exp(-RANGE), self._damaged))
        return logprobs
