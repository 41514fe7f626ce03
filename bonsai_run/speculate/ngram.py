"""`ngram-mod`: drafts what followed the last n tokens the last time that they were seen."""

import numpy as np

BUCKET_BITS = 22
EMPTY = 0  # a bucket holds its token plus one, so a new table costs nothing until it is used
MAX_FILL = 0.25  # fuller than this, collisions make up drafts
_FACTOR, _MASK = 6364136223846793005, (1 << BUCKET_BITS) - 1  # a bucket depends only on the hash's low bits
_LOW_FACTOR = _FACTOR & _MASK
_ROOM = int(MAX_FILL * (1 << BUCKET_BITS))


class NgramTable:
    """Shared by all of a model's sequences. It keeps no keys: the last write to a bucket wins.

    A long text overwrites one bucket in a hundred, each of which would end a good draft, so the loser is kept too.
    """

    def __init__(self, match: int) -> None:
        self.match = match
        self.buckets, self._losers = np.zeros((2, 1 << BUCKET_BITS), np.int32)
        self._cells = self.buckets.data
        self._powers = np.array([pow(_FACTOR, power, 1 << BUCKET_BITS) for power in range(match)], np.int64)
        self._oldest = pow(_FACTOR, match, 1 << BUCKET_BITS)
        self._room = _ROOM  # insertions that cannot make it too full

    def fill(self, buckets: np.ndarray) -> None:
        self.buckets[:] = buckets
        self._room = 0

    def clear(self) -> None:
        self.buckets.fill(EMPTY)
        self._losers.fill(EMPTY)

    def clear_if_full(self) -> None:
        if self._room <= 0:
            self._room = _ROOM - int(np.count_nonzero(self.buckets))
            if self._room < 0:
                self.clear()

    def insert(self, text: list[int]) -> int:
        """Returns how many n-grams that was."""
        if (count := len(text) - self.match) <= 0:
            return 0
        tokens = np.array(text, np.int64)
        buckets, cells = np.convolve(tokens[:-1], self._powers, "valid") & _MASK, tokens[self.match :] + 1
        before, self.buckets[buckets] = self.buckets[buckets], cells
        for written in (before, cells):
            lost = (written != EMPTY) & (written != self.buckets[buckets])
            self._losers[buckets[lost]] = written[lost]
        self._room -= count
        return count

    def follow(self, history: list[int], most: int) -> list[int]:
        window, bucket = history[-self.match :], 0
        for token in window:
            bucket = (bucket * _LOW_FACTOR + token) & _MASK
        while len(window) - self.match in range(most) and (token := self._cells[bucket] - 1) >= 0:
            rest = bucket * _LOW_FACTOR - window[-self.match] * self._oldest
            if self._cells[(rest + token) & _MASK] == EMPTY and (loser := int(self._losers[bucket]) - 1) >= 0:
                token = token if self._cells[(rest + loser) & _MASK] == EMPTY else loser
            bucket = (rest + token) & _MASK
            window.append(token)
        return window[self.match :]
