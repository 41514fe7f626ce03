"""Sequences that wait in the host's memory. Prefilling their tokens again would change the bits."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from bonsai_run.engine import Sequence, Snapshot
from bonsai_run.files.packs import Bytes


@dataclass(eq=False)
class SavedPart:
    """Some tokens of a sequence, with their keys and values and the state after them."""

    tokens: list[int]
    pieces: list[Bytes]
    pieces_without_drafter: list[Bytes]  # The weights may be loaded again in the meantime.

    @classmethod
    def of(cls, sequence: Sequence, start: int, end: Snapshot) -> Self:
        tokens = sequence.tokens[start : end.length]
        pieces = [piece.copy() for piece in sequence.save(end, start)]
        return cls(tokens, pieces, sequence.without_drafter(pieces, len(tokens)))

    def load_into(self, sequence: Sequence, has_drafter: bool) -> None:
        pieces = self.pieces if has_drafter else self.pieces_without_drafter
        sequence.load(self.tokens, lambda index, out: np.copyto(out, pieces[index]))


@dataclass
class SwappedSequence:
    """A sequence in two parts. The first is loaded only if no other sequence still holds it."""

    shared: SavedPart | None = None
    rest: SavedPart | None = None

    @property
    def shared_prompt(self) -> np.ndarray:
        """A prompt for which the prefix cache may supply the first part. It runs a last token."""
        return np.array([*self.shared.tokens, 0] if self.shared else [], np.int32)
