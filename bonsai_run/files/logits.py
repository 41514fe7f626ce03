"""Reads and writes llama-perplexity's logits file. `docs/formats.md` has its layout."""

import struct
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

import numpy as np

from bonsai_run.errors import BonsaiError
from bonsai_run.system import OpenFile

MAGIC = b"_logits_"
RANGE = 16  # The file cannot tell tokens apart that lie more nats than this below the likeliest.
_HEADER = struct.Struct("<8siii")  # The magic, and the sizes of window, vocabulary and text.
_MOST_TOKENS = 1 << 24
_LEVELS = 65535


def scored_positions(window: int) -> range:
    """Returns the positions of a window whose logits count."""
    return range(window // 2, window - 1)


def _row_type(vocabulary: int) -> np.dtype:
    return np.dtype(
        [("step", "<f4"), ("lowest", "<f4"), ("levels", "<u2", (vocabulary + vocabulary % 2,))]
    )


def start_file(
    file: BinaryIO, windows: np.ndarray, vocabulary: int
) -> Callable[[np.ndarray], None]:
    """Writes the tokens, and returns the function that appends one position's log-probabilities."""
    row = np.zeros((), _row_type(vocabulary))

    def append(logprobs: np.ndarray) -> None:
        lowest = max(logprobs.min(), logprobs.max() - RANGE)
        step = (logprobs.max() - lowest) / _LEVELS
        row["step"] = step
        row["lowest"] = lowest
        row["levels"][:vocabulary] = np.rint(np.maximum(logprobs - lowest, 0) / (step or 1))
        file.write(row.tobytes())

    file.write(_HEADER.pack(MAGIC, windows.shape[1], vocabulary, len(windows)))
    file.write(windows.astype("<i4").tobytes())
    return append


class LogitsFile:
    """A logits file that is open for reading. None of its counts is trusted."""

    def __init__(self, path: Path) -> None:
        if not path.is_file():
            raise BonsaiError(
                f"{path} is no file; write it first, by a run without --kl-divergence"
            )
        self._damaged = f"the logits file {path} is unfinished or damaged; write it again"
        self._file = OpenFile(path)
        size = self._file.status.st_size
        header = self._file.read(0, min(size, _HEADER.size)).ljust(_HEADER.size, b"\0")
        magic, window, self.vocabulary, count = _HEADER.unpack(header)
        if magic != MAGIC:
            raise BonsaiError(
                f"{path} is no logits file; write one by a run without --kl-divergence"
            )
        if not scored_positions(window) or count < 1 or not 0 < self.vocabulary <= _MOST_TOKENS:
            raise BonsaiError(self._damaged)
        if count * window > _MOST_TOKENS:
            raise BonsaiError(
                f"{path} is over the limit of {_MOST_TOKENS:,} tokens; lower --chunks"
            )
        self._row = _row_type(self.vocabulary)
        self._start = _HEADER.size + 4 * count * window
        if size != self._start + count * len(scored_positions(window)) * self._row.itemsize:
            raise BonsaiError(self._damaged)
        self.windows = np.empty((count, window), "<i4")
        self._file.read_into(_HEADER.size, self.windows.data)
        if self.windows.min() < 0 or self.windows.max() >= self.vocabulary:
            raise BonsaiError(self._damaged)

    def logprobs(self, index: int) -> np.ndarray:
        """Returns the log-probabilities at that scored position, counted over all windows."""
        data = self._file.read(self._start + index * self._row.itemsize, self._row.itemsize)
        (row,) = np.frombuffer(data, self._row)
        with np.errstate(all="ignore"):
            levels = row["levels"][: self.vocabulary]
            logprobs: np.ndarray = float(row["step"]) * levels + float(row["lowest"])
            # Each token that was out of range adds a little to the sum.
            if not 0.99 < np.exp(logprobs).sum() < 1.01 + self.vocabulary * np.exp(-RANGE):
                raise BonsaiError(self._damaged)
        return logprobs
