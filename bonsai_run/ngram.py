"""`ngram-mod`: drafts what followed the last n tokens the last time that they were seen."""

import numpy as np

BUCKET_BITS = 22
EMPTY = -1
MAX_FILL = 0.25  # fuller than this, collisions make up drafts
_FACTOR, _MASK = 6364136223846793005, (1 << BUCKET_BITS) - 1  # a bucket depends only on the hash's low bits
_LOW_FACTOR = _FACTOR & _MASK


class NgramTable:
    """Shared by all of a model's sequences. It keeps no keys: the last write to a bucket wins.

    A long text overwrites one bucket in a hundred, each of which would end a good draft, so the loser is kept too.
    """

    def __init__(self, match: int) -> None:
        self.match = match
        self.buckets = np.full(1 << BUCKET_BITS, EMPTY, np.int32)
        self._losers = self.buckets.copy()
        self._cells = self.buckets.data
        self._oldest = pow(_FACTOR, match, 1 << BUCKET_BITS)
        self._room = 0  # insertions that cannot make it too full

    def clear(self) -> None:
        self.buckets.fill(EMPTY)
        self._losers.fill(EMPTY)

    def clear_if_full(self) -> None:
        if self._room <= 0:
            self._room = int(MAX_FILL * len(self.buckets)) - int(np.count_nonzero(self.buckets != EMPTY))
            if self._room < 0:
                self.clear()

    def insert(self, text: list[int]) -> int:
        """Returns how many n-grams that was."""
        tokens = np.array(text, np.int64)
        count = max(0, len(text) - self.match)
        buckets = np.zeros(count, np.int64)
        for start in range(self.match if count else 0):
            buckets = (buckets * _LOW_FACTOR + tokens[start : start + count]) & _MASK
        before, self.buckets[buckets] = self.buckets[buckets], tokens[self.match :]
        for written in (before, tokens[self.match :]):
            lost = (written != EMPTY) & (written != self.buckets[buckets])
            self._losers[buckets[lost]] = written[lost]
        self._room -= count
        return count

    def follow(self, history: list[int], most: int) -> list[int]:
        window, bucket = history[-self.match :], 0
        for token in window:
            bucket = (bucket * _LOW_FACTOR + token) & _MASK
        while len(window) - self.match in range(most) and (token := self._cells[bucket]) != EMPTY:
            rest = bucket * _LOW_FACTOR - window[-self.match] * self._oldest
            if self._cells[(rest + token) & _MASK] == EMPTY and (loser := int(self._losers[bucket])) != EMPTY:
                token = token if self._cells[(rest + loser) & _MASK] == EMPTY else loser
            bucket = (rest + token) & _MASK
            window.append(token)
        return window[self.match :]
