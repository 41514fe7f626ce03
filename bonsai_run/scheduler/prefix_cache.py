"""The sequences that a model keeps, so that a prefix which prompts share is prefilled once.

Recurrent state cannot rewind, so a sequence keeps snapshots where the next prompt is likely to
differ.
"""

from bisect import bisect_right
from collections.abc import Callable
from contextlib import suppress
from enum import Enum, auto
from typing import Any, NamedTuple, Protocol
from weakref import WeakValueDictionary

import numpy as np

from bonsai_run.engine import Engine, Sequence, Snapshot
from bonsai_run.errors import OutOfMemoryError
from bonsai_run.scheduler.swap import SavedPart, SwappedSequence

MIN_SNAPSHOT_GAIN = 16  # A snapshot costs a pass, so it must save this many tokens.
COMPARED_PROMPTS = 8  # A new prompt is compared with this many earlier ones, and as many that wait.
_MAX_SNAPSHOTS = 4  # for each sequence
_DROP_ORDER = (2, 1, 3, 0)  # Which of four snapshots gives way first. The ends serve most prompts.
_VALUABLE_TOKENS = 256  # An idle sequence is not overwritten if that would lose this many tokens,
_MAX_VALUABLE_IDLE = 3  # unless there are this many idle sequences already.
# A long text with no mark in it is probably a document that ends in a question. The next prompt
# may have another question, so such a text also gets a snapshot a little before its end.
_LONG_UNMARKED_TOKENS = 1024
_QUESTION_TOKENS = 256


def common_prefix_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    if not length:
        return 0
    differs = first[:length] != second[:length]
    index = int(differs.argmax())
    return index if differs[index] else length


def covered_length(snapshots: list[Snapshot]) -> int:
    """Returns how many tokens the last of these snapshots covers."""
    return snapshots[-1].length if snapshots else 0


class SnapshotPolicy(Enum):
    """Which of a prompt's marks get a snapshot. Each snapshot costs a pass and memory."""

    ALL = auto()
    SHARED_ONLY = auto()  # Only the ends of the system prompt, the documents and the like.
    NONE = auto()


class SnapshotMarks(NamedTuple):
    """The lengths at which a later prompt is likely to differ from this one."""

    shared_ends: tuple[int, ...]
    last_turn_end: int
    is_conversation: bool

    def under(self, policy: SnapshotPolicy) -> "SnapshotMarks | None":
        """Returns the marks that the policy keeps."""
        if policy is SnapshotPolicy.NONE:
            return None
        return self._replace(last_turn_end=0) if policy is SnapshotPolicy.SHARED_ONLY else self


class CachedSequence:
    """A sequence, with its snapshots along the last prompt that it prefilled."""

    def __init__(self, sequence: Sequence) -> None:
        self.sequence = sequence
        self.prompt = np.zeros(0, np.int32)
        self.is_busy = False
        self.snapshots: list[Snapshot] = []
        self.planned_snapshots: list[int] = []  # The lengths at which snapshots are still due.
        self.shared_ends: tuple[int, ...] = ()  # These two come from the prompt's marks.
        self.is_conversation = False

    @property
    def is_snapshot_due(self) -> bool:
        return self.planned_snapshots[:1] == [len(self.sequence.tokens)]

    def take_snapshot(self) -> None:
        """Adds a snapshot at the present length, if memory allows."""
        length = len(self.sequence.tokens)
        self.planned_snapshots = [later for later in self.planned_snapshots if later > length]
        if len(self.snapshots) == _MAX_SNAPSHOTS:
            lengths = [snapshot.length for snapshot in self.snapshots]
            at_shared_ends = {bisect_right(lengths, end) - 1 for end in self.shared_ends}
            dropped = next(index for index in _DROP_ORDER if index not in at_shared_ends)
            del self.snapshots[dropped]
        with suppress(OutOfMemoryError):
            self.snapshots.append(self.sequence.snapshot())

    def _reusable_length(self, prompt: np.ndarray) -> int:
        # A prompt's last token is always run, because its logits are needed.
        return common_prefix_length(self.prompt, prompt[:-1])

    def snapshots_for(self, prompt: np.ndarray) -> list[Snapshot]:
        """Returns the snapshots that the prompt could continue from."""
        length = self._reusable_length(prompt)
        return [snapshot for snapshot in self.snapshots if snapshot.length <= length]

    def will_serve(self, prompt: np.ndarray) -> bool:
        """Returns whether the prompt could continue from a snapshot that is still to be taken."""
        if not self.planned_snapshots:
            return False
        return self.planned_snapshots[0] <= self._reusable_length(prompt)


class PrefixStore(Protocol):
    """Keeps a prompt's snapshots between runs. `prompt_cache.PromptCache` is the one kind."""

    def prefixes(self) -> list[np.ndarray]:
        """Returns the prefixes that have snapshots in the store."""

    def load(self, cached: CachedSequence) -> None:
        """Takes the sequence further along its prompt, if the store can."""

    def store(self, cached: CachedSequence) -> None:
        """Stores the sequence's snapshots."""


class PrefixCache:
    """Owns an engine's sequences, and gives each task the one that holds most of its prompt."""

    def __init__(
        self, engine: Engine[Any], open_store: Callable[[], PrefixStore] | None = None
    ) -> None:
        self.engine = engine
        self.sequences: list[CachedSequence] = []  # The most recently acquired comes last.
        self._open_store = open_store
        self._store: PrefixStore | None = None  # It is open from the first prompt until `save`.
        # Swapped sequences hold a common prefix once in the host's memory too. Its tokens name it.
        self._saved_prefixes: WeakValueDictionary[bytes, SavedPart] = WeakValueDictionary()

    def _drop(self, cached: CachedSequence) -> None:
        self.sequences.remove(cached)
        cached.snapshots.clear()
        cached.sequence.close()

    def clear(self) -> None:
        while self.sequences:
            self._drop(self.sequences[0])

    def _idle(self) -> list[CachedSequence]:
        return [cached for cached in self.sequences if not cached.is_busy]

    def drop_idle(self) -> bool:
        """Frees the least recently used idle sequence, and returns whether there was one."""
        idle = self._idle()
        if idle:
            self._drop(idle[0])
        return bool(idle)

    def _best_source(self, prompt: np.ndarray) -> CachedSequence | None:
        """Returns the sequence whose snapshots cover most of the prompt, if any covers some.

        An idle one wins a tie, because it can be continued without a copy.
        """
        # Sequences share the snapshots that they began from, so one stands for all with the same.
        idle_last = sorted(reversed(self.sequences), key=lambda cached: not cached.is_busy)
        distinct = {tuple(cached.snapshots): cached for cached in idle_last}.values()
        covered = {cached: covered_length(cached.snapshots_for(prompt)) for cached in distinct}
        useful = (cached for cached in distinct if covered[cached])
        return max(useful, key=lambda cached: (covered[cached], not cached.is_busy), default=None)

    def cached_length(self, prompt: np.ndarray) -> int:
        """Returns how many of the prompt's tokens a sequence could supply."""
        source = self._best_source(prompt)
        return covered_length(source.snapshots_for(prompt)) if source else 0

    def _recycle(
        self,
        cached: CachedSequence,
        source: CachedSequence | None,
        prompt: np.ndarray,
        context: int,
    ) -> CachedSequence:
        """Makes an idle sequence hold what `source` has of the prompt, with room for `context`."""
        snapshots = source.snapshots_for(prompt) if source else []
        if cached is not source:
            cached.snapshots = []  # It loses its tokens even if there is no room.
        if source:
            cached.sequence.continue_from(snapshots[-1], source.sequence, context)
        else:
            cached.sequence.clear(context)
        cached.snapshots = snapshots
        return cached

    def _open_sequence(
        self, source: CachedSequence | None, prompt: np.ndarray, context: int
    ) -> CachedSequence:
        cached = CachedSequence(self.engine.open_sequence(0))
        self.sequences.append(cached)
        try:
            return self._recycle(cached, source, prompt, context)
        except OutOfMemoryError:
            self._drop(cached)
            raise

    def _cheapest_to_overwrite(
        self, prompt: np.ndarray, source: CachedSequence | None
    ) -> CachedSequence | None:
        """Returns the idle sequence to reuse, or None if all are worth keeping."""
        idle = self._idle()
        reused = covered_length(source.snapshots_for(prompt)) if source else 0
        cheap = [
            cached
            for cached in idle
            if covered_length(cached.snapshots) < reused + _VALUABLE_TOKENS
        ]
        if source in cheap:
            return source
        if cheap:
            return cheap[0]
        return idle[0] if len(idle) >= _MAX_VALUABLE_IDLE else None

    def _sequence_for(self, prompt: np.ndarray, context: int) -> CachedSequence:
        """Returns an idle or new sequence that holds as much of the prompt as is cached."""
        source = self._best_source(prompt)
        cheapest = self._cheapest_to_overwrite(prompt, source)
        with suppress(OutOfMemoryError):
            if cheapest:
                return self._recycle(cheapest, source, prompt, context)
            return self._open_sequence(source, prompt, context)
        # Any idle sequence will do now. The one that holds this prompt's prefix is tried last.
        for cached in sorted(self._idle(), key=lambda cached: cached is source):
            with suppress(OutOfMemoryError):
                return self._recycle(cached, source, prompt, context)
        return self._open_sequence(source, prompt, context)

    def _plan_snapshots(
        self,
        cached: CachedSequence,
        marks: SnapshotMarks,
        other_prompts: list[np.ndarray],
        is_next_unknown: bool,
    ) -> None:
        """Plans snapshots at the prompt's marks, and where it differs from other prompts."""
        lengths = list(marks.shared_ends)
        lengths += [common_prefix_length(cached.prompt[:-1], other) for other in other_prompts]
        if is_next_unknown:
            if marks.last_turn_end - max(lengths, default=0) > _LONG_UNMARKED_TOKENS:
                lengths.append(marks.last_turn_end - _QUESTION_TOKENS)
            lengths.append(marks.last_turn_end)
        previous = len(cached.sequence.tokens)
        for length in sorted(length - length % self.engine.alignment for length in lengths):
            if previous + MIN_SNAPSHOT_GAIN <= length < len(cached.prompt):
                cached.planned_snapshots.append(length)
                previous = length
        cached.shared_ends = marks.shared_ends
        cached.is_conversation = marks.is_conversation

    def acquire(
        self,
        prompt: np.ndarray,
        context: int,
        marks: SnapshotMarks | None,
        next_prompts: list[np.ndarray],
    ) -> CachedSequence:
        """Returns a busy sequence that holds as much of the prompt as is cached.

        `next_prompts` are those of the tasks that are waiting. This may raise OutOfMemoryError.
        """
        if self._open_store and not self._store:
            self._store = self._open_store()
        other_prompts = next_prompts + [used.prompt for used in self.sequences[-COMPARED_PROMPTS:]]
        if self._store:
            other_prompts += self._store.prefixes()

        cached = self._sequence_for(prompt, context)
        cached.prompt = prompt
        cached.planned_snapshots = []
        if self._store:
            self._store.load(cached)
        if marks:
            self._plan_snapshots(cached, marks, other_prompts, is_next_unknown=not next_prompts)

        self.sequences.remove(cached)
        self.sequences.append(cached)
        cached.is_busy = True
        return cached

    def _last_shared_snapshot(self, cached: CachedSequence) -> Snapshot | None:
        others = (other for other in self.sequences if other is not cached)
        of_others = {snapshot for other in others for snapshot in other.snapshots}
        return next(filter(of_others.__contains__, reversed(cached.snapshots)), None)

    def swap_out(self, cached: CachedSequence) -> SwappedSequence:
        """Copies a sequence to the host's memory, and marks it as idle."""
        sequence = cached.sequence
        swapped = SwappedSequence()
        if shared := self._last_shared_snapshot(cached):
            key = cached.prompt[: shared.length].tobytes()
            swapped.shared = self._saved_prefixes.get(key) or SavedPart.of(sequence, 0, shared)
            self._saved_prefixes[key] = swapped.shared
        start = shared.length if shared else 0
        if len(sequence.tokens) > start:
            swapped.rest = SavedPart.of(sequence, start, sequence.snapshot())
        cached.is_busy = False
        return swapped

    def swap_in(self, swapped: SwappedSequence, context: int) -> CachedSequence:
        """Returns a busy sequence that holds what `swap_out` copied."""
        cached = self.acquire(swapped.shared_prompt, context, None, [])
        has_drafter = self.engine.max_drafts > 0
        if swapped.shared and len(cached.sequence.tokens) < len(swapped.shared.tokens):
            cached.is_busy = False  # It stays so if there is no room.
            self._recycle(cached, None, cached.prompt, context)
            cached.is_busy = True
            swapped.shared.load_into(cached.sequence, has_drafter)
            cached.take_snapshot()
        if swapped.rest:
            swapped.rest.load_into(cached.sequence, has_drafter)
        return cached

    def save(self) -> None:
        """Writes the last prompt's snapshots to the prompt cache, if there is one."""
        store = self._store
        self._store = None
        if store and self.sequences:
            store.store(self.sequences[-1])

    def close(self, saves: bool) -> None:
        try:
            if saves:
                self.save()
        finally:
            self.sequences.clear()
            self.engine.close()
