"""The sequences that a model keeps, so that a beginning which prompts share is read once.

Recurrent state cannot rewind, so a sequence keeps snapshots where the next prompt is likely to differ.
"""

from bisect import bisect_right
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from bonsai_run.engine import Engine, Sequence, Snapshot
from bonsai_run.errors import OutOfMemoryError
from bonsai_run.files.packs import Bytes

if TYPE_CHECKING:
    from bonsai_run.scheduler.prompt_cache import PromptCache

LEAST_GAIN = 16  # tokens that a snapshot must save: it costs a pass over the weights
KNOWN_PROMPTS = 8  # earlier ones, and as many that wait, are compared with a new one to find where they part
_MOST_SNAPSHOTS = 4  # of a sequence
_WORTH_KEEPING = 256  # tokens for which an idle sequence is not overwritten
_LEAST_KEPT = 3  # such sequences
_NEAR_END, _LONG_GAP = 256, 1024  # tokens: an unmarked long text is likely to be followed by another question


def shared_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    at = int((first[:length] != second[:length]).argmax()) if length else 0
    return at if at < length and first[at] != second[at] else length


class Marks(NamedTuple):
    """Lengths at which a later prompt is likely to part from this one."""

    shared_ends: tuple[int, ...]
    last_turn_end: int
    is_conversation: bool


class Swapped(NamedTuple):
    """A sequence in the host's memory. Prefilling its tokens again would change their bits."""

    tokens: list[int]
    pieces: list[Bytes]


class CachedSequence:
    """A sequence, and its snapshots along the prompt that it read last."""

    def __init__(self, sequence: Sequence) -> None:
        self.sequence = sequence
        self.prompt = np.zeros(0, np.int32)
        self.is_busy = False
        self.snapshots: list[Snapshot] = []
        self.cuts: list[int] = []  # lengths at which it is still to take snapshots
        self.shared_ends: tuple[int, ...] = ()  # of its prompt's marks
        self.is_conversation = False  # whose next prompt is likely to continue this one

    def keep(self) -> None:
        self.cuts = [cut for cut in self.cuts if cut > len(self.sequence.tokens)]
        if len(self.snapshots) == _MOST_SNAPSHOTS:
            lengths = [own.length for own in self.snapshots]
            needed = {bisect_right(lengths, end) - 1 for end in self.shared_ends}
            del self.snapshots[next(index for index in (2, 1, 3, 0) if index not in needed)]
        with suppress(OutOfMemoryError):
            self.snapshots.append(self.sequence.snapshot())

    def usable(self, prompt: np.ndarray) -> list[Snapshot]:
        """A prompt's last token is always read, for its logits."""
        length = shared_length(self.prompt, prompt[:-1])
        return [snapshot for snapshot in self.snapshots if snapshot.length <= length]

    def will_serve(self, prompt: np.ndarray) -> bool:
        """Whether a snapshot that it has yet to take will be of use to that prompt."""
        return bool(self.cuts) and self.cuts[0] <= shared_length(self.prompt, prompt[:-1])

    def swap_out(self) -> Swapped:
        """It is idle afterwards."""
        sequence = self.sequence
        pieces = [piece.copy() for piece in sequence.save(sequence.snapshot())] if sequence.tokens else []
        self.is_busy = False
        return Swapped(list(sequence.tokens), pieces)


def reach(snapshots: list[Snapshot]) -> int:
    return snapshots[-1].length if snapshots else 0


class SequencePool:
    def __init__(self, engine: Engine[Any], open_file: "Callable[[], PromptCache] | None" = None) -> None:
        self.engine = engine
        self._open_file = open_file
        self._file: PromptCache | None = None  # from the first prompt until it is saved
        self.sequences: list[CachedSequence] = []  # the one that was taken last comes last

    def _drop(self, cached: CachedSequence) -> None:
        self.sequences.remove(cached)
        cached.snapshots.clear()
        cached.sequence.close()

    def clear(self) -> None:
        while self.sequences:
            self._drop(self.sequences[0])

    def drop_idle(self) -> bool:
        """Frees the idle sequence that was taken longest ago, if there is one."""
        if cached := next((own for own in self.sequences if not own.is_busy), None):
            self._drop(cached)
        return bool(cached)

    def _source(self, prompt: np.ndarray) -> CachedSequence | None:
        """The sequence that has read the most of this prompt; an idle one needs no copy."""
        # Sequences share the snapshots that they began from, so one stands for all that have the same.
        unlike = {tuple(own.snapshots): own for own in sorted(self.sequences[::-1], key=lambda own: not own.is_busy)}
        ranks = {own: (reach(own.usable(prompt)), not own.is_busy) for own in unlike.values()}
        return max((own for own in ranks if ranks[own][0]), key=ranks.__getitem__, default=None)

    def _room_in(self, chosen: CachedSequence | None, source: CachedSequence | None, context: int) -> CachedSequence:
        if chosen and (chosen is source or chosen.sequence.context >= context):
            chosen.sequence.resize(max(context, chosen.sequence.context))
            return chosen
        if chosen:  # with no tokens to copy
            chosen.snapshots = []
            chosen.sequence.clear()
            chosen.sequence.resize(context)
            return chosen
        self.sequences.append(CachedSequence(self.engine.open(context)))
        return self.sequences[-1]

    def _choose(self, prompt: np.ndarray, context: int) -> CachedSequence:
        """If memory is short, idle sequences are overwritten or dropped, the one with this prompt's beginning last."""
        source = self._source(prompt)
        idle = [cached for cached in self.sequences if not cached.is_busy]
        resumed = reach(source.usable(prompt)) if source else 0
        cheap = [cached for cached in idle if reach(cached.snapshots) < resumed + _WORTH_KEEPING]
        oldest = idle[0] if len(idle) >= _LEAST_KEPT else None
        preferred = source if source in cheap else next(iter(cheap), oldest)
        with suppress(OutOfMemoryError):
            return self._room_in(preferred, source, context)
        idle = [own for own in idle if own in self.sequences]
        for cached in sorted(idle, key=lambda own: own is source):
            with suppress(OutOfMemoryError):
                return self._room_in(cached, source, context)
        return self._room_in(None, None, context)

    def _plan_cuts(self, cached: CachedSequence, marks: Marks, known: list[np.ndarray], is_alone: bool) -> None:
        """Snapshots go where the prompt is marked and where it parts from known ones, if each saves enough."""
        ends = [*marks.shared_ends, *(shared_length(cached.prompt[:-1], other) for other in known)]
        if is_alone:  # otherwise the next prompts are known
            is_unmarked = marks.last_turn_end - max(ends, default=0) > _LONG_GAP
            ends += [marks.last_turn_end, marks.last_turn_end - _NEAR_END * is_unmarked]
        last = len(cached.sequence.tokens)
        for end in sorted(end - end % self.engine.grain for end in ends):
            if last + LEAST_GAIN <= end < len(cached.prompt):
                cached.cuts.append(last := end)
        cached.shared_ends, cached.is_conversation = marks.shared_ends, marks.is_conversation

    def take(self, prompt: np.ndarray, context: int, marks: Marks | None, waiting: list[np.ndarray]) -> CachedSequence:
        """A busy sequence that has read as much of the prompt as is known. It may raise OutOfMemoryError."""
        self._file = self._file or (self._open_file() if self._open_file else None)
        known = (
            waiting
            + [own.prompt for own in self.sequences[-KNOWN_PROMPTS:]]
            + (self._file.prefixes() if self._file else [])
        )
        cached, source = self._choose(prompt, context), self._source(prompt)
        cached.snapshots = source.usable(prompt) if source else []
        cached.prompt, cached.cuts = prompt, []
        if source:
            cached.sequence.restore(cached.snapshots[-1], source.sequence)
        else:
            cached.sequence.clear()
        if cached.sequence.context > 2 * context + _WORTH_KEEPING:  # or each would end up as large as the largest
            with suppress(OutOfMemoryError):
                cached.sequence.resize(context)
        if self._file:
            self._file.load(cached)
        if marks:
            self._plan_cuts(cached, marks, known, not waiting)
        self.sequences.remove(cached)
        self.sequences.append(cached)
        cached.is_busy = True
        return cached

    def swap_in(self, swapped: Swapped, context: int) -> CachedSequence:
        cached = self.take(np.zeros(0, np.int32), context, None, [])
        if swapped.tokens:
            cached.sequence.load(swapped.tokens, lambda index, array: np.copyto(array, swapped.pieces[index]))
        return cached

    def save(self) -> None:
        """The last prompt's snapshots go to the prompt cache."""
        file, self._file = self._file, None
        if file and self.sequences:
            file.store(self.sequences[-1])

    def close(self, saves: bool) -> None:
        try:
            if saves:
                self.save()
        finally:
            self.sequences.clear()
            self.engine.close()
