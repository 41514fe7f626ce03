"""The sequences that a model keeps, so that a beginning which prompts share is read once.

Recurrent state cannot rewind, so a sequence keeps snapshots where the next prompt is likely to differ.
"""

from collections.abc import Iterable
from contextlib import suppress
from typing import Protocol

import numpy as np

from bonsai_run.engine import Engine, Sequence, Snapshot
from bonsai_run.errors import OutOfMemoryError

LEAST_GAIN = 16  # tokens that a snapshot must save: it costs a pass over the weights
_MOST_SNAPSHOTS = 4  # of a sequence: its first two and its latest two
_WORTH_KEEPING = 256  # tokens for which an idle sequence is not overwritten
_LEAST_KEPT = 3  # such sequences


def shared_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length


class Slot:
    """A sequence, and its snapshots along the prompt that it read last."""

    def __init__(self, sequence: Sequence) -> None:
        self.sequence = sequence
        self.prompt = np.zeros(0, np.int32)
        self.is_busy = False
        self.snapshots: list[Snapshot] = []
        self.is_conversation = False  # whose next prompt is likely to continue this one

    def keep(self) -> None:
        if len(self.snapshots) == _MOST_SNAPSHOTS:
            del self.snapshots[2]
        with suppress(OutOfMemoryError):
            self.snapshots.append(self.sequence.snapshot())

    def usable(self, prompt: np.ndarray) -> list[Snapshot]:
        """A prompt's last token is always read, for its logits."""
        length = shared_length(self.prompt, prompt[:-1])
        return [snapshot for snapshot in self.snapshots if snapshot.length <= length]


def reach(snapshots: list[Snapshot]) -> int:
    return snapshots[-1].length if snapshots else 0


class Store(Protocol):
    """Outlasts the process."""

    def prefixes(self) -> list[np.ndarray]: ...

    def load(self, slot: Slot) -> None: ...


class SequencePool:
    def __init__(self, engine: Engine, file: Store | None) -> None:
        self._engine, self._file = engine, file
        self.slots: list[Slot] = []  # the one that was taken last comes last

    def _drop(self, slot: Slot) -> None:
        self.slots.remove(slot)
        slot.snapshots.clear()
        slot.sequence.close()

    def clear(self) -> None:
        while self.slots:
            self._drop(self.slots[0])

    def _source(self, prompt: np.ndarray) -> Slot | None:
        """The slot that has read the most of this prompt; an idle one needs no copy."""
        usable = [slot for slot in self.slots if slot.usable(prompt)]
        return max(usable, key=lambda slot: (reach(slot.usable(prompt)), not slot.is_busy), default=None)

    def _room_in(self, target: Slot | None, source: Slot | None, context: int) -> Slot:
        if target and (target is source or target.sequence.context >= context):
            target.sequence.grow(context)
            return target
        if target:
            self._drop(target)
        self.slots.append(Slot(self._engine.open(context)))
        return self.slots[-1]

    def _target(self, prompt: np.ndarray, context: int) -> Slot:
        """It gives up on what is kept, the source last, before it gives up on the prompt."""
        source = self._source(prompt)
        idle = [slot for slot in self.slots if not slot.is_busy]
        resumed = reach(source.usable(prompt)) if source else 0
        cheap = [slot for slot in idle if reach(slot.snapshots) < resumed + _WORTH_KEEPING]
        oldest = idle[0] if len(idle) >= _LEAST_KEPT else None
        preferred = source if source in cheap else next(iter(cheap), oldest)
        with suppress(OutOfMemoryError):
            return self._room_in(preferred, source, context)
        for slot in sorted((slot for slot in idle if slot in self.slots), key=lambda slot: slot is source):
            with suppress(OutOfMemoryError):
                return self._room_in(slot, source, context)
        if not any(slot.is_busy for slot in self.slots):
            self.clear()
        return self._room_in(None, None, context)

    def take(self, prompt: np.ndarray, context: int) -> Slot:
        """A busy slot whose sequence has read as much of the prompt as is known. It may raise OutOfMemoryError."""
        slot, source = self._target(prompt, context), self._source(prompt)
        slot.snapshots = source.usable(prompt) if source else []
        slot.prompt = prompt
        if source:
            slot.sequence.restore(slot.snapshots[-1], source.sequence)
        else:
            slot.sequence.clear()
        if self._file:
            self._file.load(slot)
        self.slots.remove(slot)
        self.slots.append(slot)
        slot.is_busy = True
        return slot

    def likely_ends(self, prompt: np.ndarray, others: Iterable[np.ndarray]) -> list[int]:
        """Where it parts from the prompts before it, and from these."""
        known = [*others, *(slot.prompt for slot in self.slots), *(self._file.prefixes() if self._file else ())]
        return [shared_length(prompt[:-1], other) for other in known]


def choose_cuts(ends: Iterable[int], start: int, length: int, grain: int) -> list[int]:
    """Those of the ends that are worth a snapshot, for a prompt that is read from `start`."""
    cuts = [start]
    for end in sorted(end - end % grain for end in ends):
        if cuts[-1] + LEAST_GAIN <= end < length:
            cuts.append(end)
    return cuts[1:]
