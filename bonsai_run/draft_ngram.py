"""`ngram-mod`: drafts what followed the last n tokens the last time that they were seen."""

from collections.abc import Sequence

import numpy as np

SLOT_BITS = 22
EMPTY = -1
MAX_FILL = 0.25  # fuller than this, collisions make up drafts
_FACTOR, _MASK = 6364136223846793005, (1 << SLOT_BITS) - 1  # a slot depends only on the hash's low bits
_LOW_FACTOR = _FACTOR & _MASK
_LAG = 32  # tokens that gather before they are inserted


class NgramDrafter:
    cost = 1.5

    def __init__(self, match: int, least: int, most: int) -> None:
        self.match, self.least, self.most = match, least, most
        self.table = np.full(1 << SLOT_BITS, EMPTY, np.int32)  # no keys: the last write wins
        self._cells, self._oldest = self.table.data, pow(_FACTOR, match, 1 << SLOT_BITS)
        self.reset(0)

    def reset(self, context: int) -> None:
        """Starts a new sequence. The table stays."""
        self._inserted = self._poor_drafts = 0
        self._pending: list[int] = []  # what is left of a draft, which is checked a few tokens at a time
        self._pending_at = self._drafted = self._accepted = 0
        if np.count_nonzero(self.table != EMPTY) > MAX_FILL * len(self.table):
            self.table.fill(EMPTY)

    def observe(self, history: Sequence[int]) -> None:
        tokens = np.array(history[self._inserted :], np.int64)
        if (count := len(tokens) - self.match) > 0:
            slots = np.zeros(count, np.int64)
            for start in range(self.match):
                slots = (slots * _LOW_FACTOR + tokens[start : start + count]) & _MASK
            self.table[slots] = tokens[self.match :]
            self._inserted += count

    def _look_up(self, history: Sequence[int]) -> list[int]:
        if len(history) - self.match - self._inserted > _LAG or not self._inserted:
            self.observe(history)
        window, slot = list(history[-self.match :]), 0
        for token in window:
            slot = (slot * _LOW_FACTOR + token) & _MASK
        while len(window) - self.match in range(self.most) and (token := self._cells[slot]) != EMPTY:
            slot = (slot * _LOW_FACTOR + token - window[-self.match] * self._oldest) & _MASK
            window.append(token)
        return window[self.match :] if len(window) - self.match >= self.least else []

    def is_ready(self, history: Sequence[int]) -> bool:
        return bool(self._look_up(history))

    def _end_draft(self) -> None:
        if self._drafted:
            self._poor_drafts = self._poor_drafts + 1 if self._accepted < 0.25 * self._drafted else 0
        if self._poor_drafts == 5:
            self.table.fill(EMPTY)
            self._inserted = self._poor_drafts = 0
        self._drafted = self._accepted = 0

    def draft(self, history: Sequence[int], limit: int) -> list[int]:
        news = list(history[self._pending_at :]) if self._pending else []
        agreed = next((i for i, (a, b) in enumerate(zip(news, self._pending, strict=False)) if a != b), len(news))
        self._accepted += agreed
        rest = self._pending[agreed:] if agreed == len(news) else []
        if len(rest) < limit:
            self._end_draft()
            rest = self._look_up(history) or rest
            self._drafted = len(rest)
        self._pending, self._pending_at = rest, len(history)
        return rest[:limit]
