"""Chooses the rows of the model's head that a drafter drafts from, when it reads only some.

BPE numbers its tokens by frequency, so the first ones make up most of most texts. The short head
holds those, and the tiles of other tokens that have been seen lately.
"""

import numpy as np

from bonsai_run.gpu import abi
from bonsai_run.gpu.abi import Buffer
from bonsai_run.gpu.memory import Stream

_FEW_CHANGES = 8  # Up to this many tiles are changed one by one, which does not stall the stream.


class HeadTiles:
    """The `count` tiles of a short head. Those in its last quarter give way to others in turn."""

    def __init__(self, count: int) -> None:
        self.tiles = np.arange(count, dtype=np.int32)
        self.changed: list[int] = []  # Places in `tiles`.
        self._held = set(range(count))
        self._changing = count // 4
        self._replaced = 0

    def holds(self, token: int) -> bool:
        return token // abi.TILE_ROWS in self._held

    def admit(self, token: int) -> bool:
        """Makes the head hold a token, and returns whether it had lacked that."""
        if self.holds(token):
            return False
        tile = token // abi.TILE_ROWS
        place = len(self.tiles) - 1 - self._replaced % self._changing
        self._replaced += 1
        self._held.remove(int(self.tiles[place]))
        self._held.add(tile)
        self.tiles[place] = tile
        self.changed.append(place)
        return True


class ShortHead:
    """Keeps a short head's list of tiles in a buffer, where the drafter's kernels read it."""

    def __init__(self, stream: Stream, buffer: Buffer, count: int) -> None:
        self.tiles = HeadTiles(count)
        self._stream = stream
        self._buffer = buffer
        stream.write(buffer, self.tiles.tiles)

    def admit(self, tokens: list[int]) -> list[bool]:
        """See `Engine.add_to_short_head`."""
        were_lacking = list(map(self.tiles.admit, tokens))
        tiles, changed = self.tiles.tiles, self.tiles.changed
        if len(changed) > _FEW_CHANGES:
            self._stream.write(self._buffer, tiles)
        else:
            for place in changed:
                self._stream.fill(self._buffer.part(4 * place, 4), int(tiles[place]))
        changed.clear()
        return were_lacking
