"""The table of `ngram-mod`, which maps each run of n tokens to the token that followed it last."""

import numpy as np

BUCKET_BITS = 22
EMPTY = 0  # A bucket holds its token plus one, so a new table costs no memory until it is used.
MAX_FILL = 0.25  # In a fuller table, collisions would make up drafts.
_BUCKETS = 1 << BUCKET_BITS
_BUCKET_MASK = _BUCKETS - 1
# This is llama.cpp's multiplier. A bucket depends only on the hash's low bits, so those are enough.
_MULTIPLIER = 6364136223846793005 & _BUCKET_MASK
_CAPACITY = int(MAX_FILL * _BUCKETS)


class NgramTable:
    """A hash table that all of a model's sequences share. It keeps no keys: the last write wins.

    A long text overwrites one bucket in a hundred, and each of those would end a good draft. So the
    table also keeps the token that each bucket held before.
    """

    def __init__(self, match_length: int) -> None:
        self.match_length = match_length
        self.buckets, self._overwritten = np.zeros((2, _BUCKETS), np.int32)
        self._bucket_view = self.buckets.data  # It is quicker to index than the array.
        powers = [pow(_MULTIPLIER, power, _BUCKETS) for power in range(match_length)]
        self._powers = np.array(powers, np.int64)
        self._oldest_power = pow(_MULTIPLIER, match_length, _BUCKETS)
        self._room = _CAPACITY  # This many more insertions cannot make the table too full.

    def fill(self, buckets: np.ndarray) -> None:
        self.buckets[:] = buckets
        self._room = 0

    def clear(self) -> None:
        self.buckets.fill(EMPTY)
        self._overwritten.fill(EMPTY)

    def clear_if_full(self) -> None:
        if self._room <= 0:
            self._room = _CAPACITY - int(np.count_nonzero(self.buckets))
            if self._room < 0:
                self.clear()

    def insert(self, text: list[int]) -> int:
        """Inserts each n-gram of the text that a token follows, and returns how many there were."""
        count = len(text) - self.match_length
        if count <= 0:
            return 0
        tokens = np.array(text, np.int64)
        indices = np.convolve(tokens[:-1], self._powers, "valid") & _BUCKET_MASK
        new_values = tokens[self.match_length :] + 1
        old_values = self.buckets[indices]
        self.buckets[indices] = new_values
        # The text may overwrite its own n-grams too.
        for values in (old_values, new_values):
            is_lost = (values != EMPTY) & (values != self.buckets[indices])
            self._overwritten[indices[is_lost]] = values[is_lost]
        self._room -= count
        return count

    def continuation(self, history: list[int], max_length: int) -> list[int]:
        """Returns up to `max_length` tokens that followed the history's last n tokens before."""
        match_length, buckets = self.match_length, self._bucket_view
        if len(history) < match_length:
            return []
        window = history[-match_length:]
        index = 0
        for token in window:
            index = (index * _MULTIPLIER + token) & _BUCKET_MASK
        while len(window) < match_length + max_length and buckets[index] != EMPTY:
            token = buckets[index] - 1
            # This is the next n-gram's hash, before its newest token is added.
            rolled = index * _MULTIPLIER - window[-match_length] * self._oldest_power
            if buckets[(rolled + token) & _BUCKET_MASK] == EMPTY:
                # The token leads nowhere, so a collision may have replaced the right one.
                earlier = int(self._overwritten[index]) - 1
                if earlier >= 0 and buckets[(rolled + earlier) & _BUCKET_MASK] != EMPTY:
                    token = earlier
            index = (rolled + token) & _BUCKET_MASK
            window.append(token)
        return window[match_length:]
