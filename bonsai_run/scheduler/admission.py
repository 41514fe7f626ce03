"""Which tasks hold a sequence. They start in order as memory allows, grow as they fill, and give way if it runs out."""

from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice

from bonsai_run.engine import WIDE_ROWS, Progress
from bonsai_run.errors import BonsaiError, OutOfMemoryError
from bonsai_run.scheduler.batch import Tickets
from bonsai_run.scheduler.prefix_cache import KNOWN_PROMPTS, CachedSequence, SequencePool, Swapped
from bonsai_run.scheduler.task import Reader, Task
from bonsai_run.speculate.drafters import SharedDrafters

CLOSED = "the model has been closed; load it again"
_STEP_TOKENS = WIDE_ROWS + 16  # by which a sequence may get ahead of its history: queued rows, drafts and guesses
_LEAST_GROWTH, _GROWTH_SHARE = 128, 8  # tokens, and the part of its length that a sequence grows by
OpenPool = Callable[[int, int, Progress, int], SequencePool]  # loads the weights: see `Loader.open_engine`


@dataclass(eq=False)
class Entry:
    task: Task
    reader: Reader
    context: int = 0  # that its sequence may grow to
    cached: CachedSequence | None = None  # while it runs, unless the task brought its own sequence
    swapped: Swapped | None = None  # while it waits again, having given up its sequence

    @property
    def is_full(self) -> bool:
        needed = min(self.context, len(self.task.history) + _STEP_TOKENS)
        return bool(self.cached and self.cached.sequence.context < needed)

    @property
    def roomy_context(self) -> int:
        """Growing by a share of the length keeps the copies' cost in proportion to it."""
        length = len(self.task.history)
        return min(self.context, length + _STEP_TOKENS + max(_LEAST_GROWTH, length // _GROWTH_SHARE))


class Admission:
    """`context` is the user's, or 0. Any thread may append to `waiting`; all else runs in one thread at a time."""

    def __init__(self, open_pool: OpenPool, drafters: SharedDrafters | None, context: int, tickets: Tickets) -> None:
        self.pool: SequencePool | None = None
        self.waiting: deque[Entry] = deque()
        self.running: list[Entry] = []  # the youngest comes last
        self.is_closed = False
        self.steps = 0
        self.reader = Reader()  # whose thread is making the step
        self._open_pool = open_pool
        self._drafters = drafters
        self._context = context
        self._tickets = tickets
        self._most_active = 0  # that memory was found to hold, or 0

    def is_wanted(self, entry: Entry) -> bool:
        """The thread that makes this step is reading nothing else."""
        reader = entry.reader
        is_read = reader is self.reader or (reader.thread != self.reader.thread and self.steps < reader.until)
        return is_read and not entry.task.is_done

    def load(self, least: int, wanted: int, progress: Progress, lines: int = 1) -> SequencePool:
        if self.is_closed:
            raise BonsaiError(CLOSED)
        self.pool = self.pool or self._open_pool(self._context or least, self._context or wanted, progress, lines)
        return self.pool

    def unload(self, saves: bool = False) -> None:
        pool, self.pool = self.pool, None
        self._tickets.clear()
        if pool:
            pool.close(saves)

    def retire(self) -> None:
        for entry in (*self.running, *self.waiting.copy()):
            task = entry.task
            if self.is_closed or task.is_cancelled:
                task.fail(BonsaiError(CLOSED if self.is_closed else "this generation was cancelled; start it again"))
            if task.is_done and not task.in_flight:
                (self.running if entry in self.running else self.waiting).remove(entry)
                if entry.cached:
                    entry.cached.is_busy = False
                    task.sequence = None

    def _active(self) -> list[Entry]:
        return [entry for entry in self.running if self.is_wanted(entry) or entry.task.in_flight]

    def grow(self) -> None:
        """Gives each running sequence room for another step. If nothing else can make that, the youngest waits."""
        while entry := next((own for own in self.running if own.is_full and self.is_wanted(own)), None):
            assert self.pool and entry.cached
            try:
                entry.cached.sequence.resize(entry.roomy_context)
            except OutOfMemoryError:
                if self._tickets:
                    self._tickets.collect()
                    self.retire()
                elif not self._make_room(len(self._active())):
                    self._swap_out([own for own in self.running if own.cached][-1:])
                    self._most_active = len(self._active())

    def _make_room(self, rows: int) -> bool:
        """Frees one thing that no step of that many rows needs, if there is any. Tasks that nobody is reading count."""
        pool = self.pool
        if not pool or pool.drop_idle() or pool.engine.release(rows):
            return bool(pool)
        active = self._active()
        self._swap_out(paused := [own for own in self.running if own.cached and own not in active])
        return bool(paused)

    def _swap_out(self, entries: list[Entry]) -> None:
        for entry in entries:
            assert entry.cached
            entry.swapped = entry.cached.swap_out()
            entry.cached = None
            self.running.remove(entry)
            self.waiting.appendleft(entry)

    def admit(self) -> None:
        """Starts all that fit, in order."""
        if not self.waiting:
            return
        active = self._active()
        of_readers = Counter(entry.reader for entry in active)
        for entry in self.waiting.copy():
            if not self.is_wanted(entry) or of_readers[entry.reader] == entry.reader.parallel:
                continue
            if active and self.pool and len(active) >= (self._most_active or self.pool.engine.widen(len(active) + 1)):
                return
            if any(own.cached and own.cached.will_serve(entry.task.resumable) for own in active):
                return
            try:
                self._start_or_make_room(entry, len(active) + 1)
            except BonsaiError as error:
                if isinstance(error, OutOfMemoryError) and self.running:
                    self._most_active = len(active)
                    return
                entry.task.fail(error)
            else:
                active.append(entry)
                of_readers[entry.reader] += 1

    def _start_or_make_room(self, entry: Entry, rows: int) -> None:
        while True:
            try:
                self._start(entry)
                break
            except OutOfMemoryError:
                if not self._make_room(rows):
                    raise
        self._most_active = 0
        self.waiting.remove(entry)
        self.running.append(entry)

    def _start(self, entry: Entry) -> None:
        task, swapped = entry.task, entry.swapped
        least, wanted = (entry.context,) * 2 if swapped else (task.least_context, task.wanted_context)
        if task.sequence and not swapped:
            engine = self.load(least, wanted, task.progress).engine
            return task.attach(task.sequence, [] if engine.width > 1 else None)
        if self.pool and not self._context and self.pool.engine.could_fit_more(least, wanted):
            if self.running:
                raise OutOfMemoryError("the weights must be stored more compactly first")
            self.unload()
        pool = self.load(least, wanted, task.progress)
        entry.context = min(wanted, pool.engine.fit(self._context or least, self._context or wanted))
        others = (own.task.resumable for own in self.waiting.copy() if own is not entry and self.is_wanted(own))
        known = list(islice(others, KNOWN_PROMPTS))
        # An answer that is alone takes all its room at once, so that other programs cannot take it halfway.
        context = entry.roomy_context if known or self.running or entry.reader.expects_others else entry.context
        if swapped:
            entry.cached = pool.swap_in(swapped, context)
            entry.swapped = None
        else:
            entry.cached = pool.take(task.resumable, context, task.marks, known)
        sequence = entry.cached.sequence
        drafters = self._drafters.for_sequence(pool.engine, sequence) if self._drafters else []
        task.attach(sequence, drafters if pool.engine.width > 1 else None)
        if not swapped:
            task.begin(entry.context)
