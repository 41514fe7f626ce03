"""The one loop. `Scheduler.step` alone drives the engine, and whichever thread waits for a task calls it."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import Any

from bonsai_run.engine import Engine, Progress, Row, Sampler, Ticket, ignore
from bonsai_run.errors import BonsaiError, OutOfMemoryError
from bonsai_run.reuse import CachedSequence, SequencePool, Swapped
from bonsai_run.speculate import SharedDrafters
from bonsai_run.task import Reader, Task

LOOK_AHEAD = 8  # waiting prompts that are compared with a new one, to find where they part
_UNREAD_STEPS = 16  # that a task may share after its reader last asked, so that threads stay in step
_PREFILLS_IN_A_ROW = 4  # whole chunks, before the tasks that decode get a step
_CLOSED = "the model has been closed; load it again"
OpenPool = Callable[[int, int, Progress], SequencePool]  # loads the weights, for the least and the wanted context


@dataclass(eq=False)
class _Entry:
    task: Task
    reader: Reader
    context: int = 0  # that it was started with
    cached: CachedSequence | None = None  # while it runs, unless the task brought its own sequence
    swapped: Swapped | None = None  # while it waits again, having given up its sequence


class Scheduler:
    """`context` is the user's, or 0."""

    def __init__(self, open_pool: OpenPool, drafters: SharedDrafters | None = None, context: int = 0) -> None:
        self.pool: SequencePool | None = None
        self.steps = 0
        self._open_pool = open_pool
        self._drafters = drafters
        self._context = context
        self._waiting: deque[_Entry] = deque()
        self._running: list[_Entry] = []
        self._queued: deque[tuple[Ticket, list[tuple[Task, int]]]] = deque()  # with each task's count of rows
        self._most_active = 0  # that VRAM was found to hold, or 0
        self._prefilled = 0  # tokens since the last step that decoded
        self._reader = Reader()  # whose thread is making the step
        self._is_closed = False
        self._turn = threading.Lock()
        self._turn_ended = threading.Condition()

    # Any thread may call these at any time.

    def add(self, task: Task, reader: Reader) -> None:
        if self._is_closed:
            raise BonsaiError(_CLOSED)
        self._waiting.append(_Entry(task, reader))

    @staticmethod
    def cancel(task: Task) -> None:
        """The next step starts by freeing its sequence. This takes no lock, so finalisers may call it."""
        task.is_cancelled = True

    def advance(self, reader: Reader) -> None:
        """Makes a step, or waits for the one that another thread is making."""
        with self._turn_ended:
            reader.until, reader.thread = self.steps + _UNREAD_STEPS, threading.get_ident()
            if self._turn.locked():
                self._turn_ended.wait()
                return
        with self._taking_turn():
            self.step(reader)

    def run(self, *tasks: Task) -> list[list[int]]:
        """Takes tasks to their end, and returns each one's tokens."""
        reader = Reader()
        for task in tasks:
            self.add(task, reader)
        while not all(task.is_done for task in tasks):
            self.advance(reader)
        for task in tasks:
            if task.failure:
                raise task.failure
        return [task.tokens for task in tasks]

    def load(self, least: int, wanted: int, progress: Progress = ignore) -> Engine[Any]:
        """Uploads the weights now, unless they are up."""
        if pool := self.pool:
            return pool.engine
        with self._taking_turn():
            return self._pool_for(least, wanted, progress).engine

    def close(self, saves: bool = True) -> None:
        """Ends all tasks, writes the prompt cache and frees the engine."""
        self._is_closed = True
        with self._taking_turn():
            self._retire()
            self._unload(saves)

    # All that follows runs in one thread at a time.

    @contextmanager
    def _taking_turn(self) -> Iterator[None]:
        try:
            with self._turn:
                yield
        finally:
            with self._turn_ended:
                self._turn_ended.notify_all()

    def step(self, reader: Reader) -> None:
        """Queues a part of a prompt or a step of decoding, then takes in older ones while the device works."""
        self._reader = reader
        try:
            self._retire()
            self._admit()
            tasks = [entry.task for entry in self._running if self._is_wanted(entry)]
            is_launched = self._prefill(tasks) or self._decode(tasks)
            # A row that falls free is wasted in every step that is already queued.
            depth = min(self._engine.depth, 2 if len(tasks) > 1 else 4) if is_launched else len(self._queued)
            while self._queued and len(self._queued) >= depth:
                self._collect()
        except BaseException as error:
            self._abort(error)
            raise
        finally:
            self.steps += 1

    @property
    def _engine(self) -> Engine[Any]:
        assert self.pool
        return self.pool.engine

    def _is_wanted(self, entry: _Entry) -> bool:
        """The thread that makes this step is reading nothing else."""
        reader = entry.reader
        is_read = reader is self._reader or (reader.thread != self._reader.thread and self.steps < reader.until)
        return is_read and not entry.task.is_done

    def _abort(self, error: BaseException) -> None:
        """After Ctrl-C or a fault in the middle of a step, no running sequence can be trusted."""
        self._queued.clear()
        for entry in self._running:
            entry.task.in_flight = 0
            entry.task.fail(error if isinstance(error, BonsaiError) else BonsaiError("the run was interrupted"))
            if entry.cached:
                entry.cached.snapshots = []

    def _retire(self) -> None:
        for entry in (*self._running, *self._waiting.copy()):
            task = entry.task
            if self._is_closed or task.is_cancelled:
                task.fail(BonsaiError(_CLOSED if self._is_closed else "this generation was cancelled; start it again"))
            if task.is_done and not task.in_flight:
                (self._running if entry in self._running else self._waiting).remove(entry)
                if entry.cached:
                    entry.cached.is_busy = False
                    task.sequence = None

    def _unload(self, saves: bool = False) -> None:
        pool, self.pool = self.pool, None
        self._queued.clear()
        if pool:
            pool.close(saves)

    def _pool_for(self, least: int, wanted: int, progress: Progress) -> SequencePool:
        if self._is_closed:
            raise BonsaiError(_CLOSED)
        self.pool = self.pool or self._open_pool(self._context or least, self._context or wanted, progress)
        return self.pool

    def _admit(self) -> None:
        """Starts all that fit, in order."""
        for entry in self._waiting.copy():
            active = [own for own in self._running if self._is_wanted(own) or own.task.in_flight]
            if active and len(active) >= (self._most_active or self._engine.width):
                return
            if not self._is_wanted(entry) or sum(own.reader is entry.reader for own in active) == entry.reader.parallel:
                continue
            if any(own.cached and own.cached.will_serve(entry.task.resumable) for own in active):
                return
            try:
                self._start_or_make_room(entry)
            except OutOfMemoryError as error:
                if self._running:
                    self._most_active = len(active)
                    return
                entry.task.fail(error)
            except BonsaiError as error:
                entry.task.fail(error)

    def _start_or_make_room(self, entry: _Entry) -> None:
        """Tasks that nobody is reading make room: their sequences move to the host's memory."""
        try:
            self._start(entry)
        except OutOfMemoryError:
            paused = [own for own in self._running if own.cached and not (self._is_wanted(own) or own.task.in_flight)]
            if not paused:
                raise
            for own in paused:
                own.swapped, own.cached = own.cached.swap_out() if own.cached else None, None
                self._running.remove(own)
                self._waiting.append(own)
            self._start(entry)
        self._most_active = 0
        self._waiting.remove(entry)
        self._running.append(entry)

    def _start(self, entry: _Entry) -> None:
        task, swapped = entry.task, entry.swapped
        least, wanted = (entry.context,) * 2 if swapped else (task.least_context, task.wanted_context)
        if task.sequence and not swapped:
            engine = self._pool_for(least, wanted, task.progress).engine
            return task.attach(task.sequence, [] if engine.width > 1 else None)
        if self.pool and not self._context and self.pool.engine.could_fit_more(least, wanted):
            if self._running:
                raise OutOfMemoryError("the weights must be stored more compactly first")
            self._unload()
        pool = self._pool_for(least, wanted, task.progress)
        context = min(wanted, pool.engine.fit(self._context or least, self._context or wanted))
        if swapped:
            entry.cached, entry.swapped = pool.swap_in(swapped, context), None
        else:
            others = (own.task.resumable for own in self._waiting.copy() if own is not entry and self._is_wanted(own))
            entry.cached = pool.take(task.resumable, context, task.marks, list(islice(others, LOOK_AHEAD)))
        sequence = entry.cached.sequence
        drafters = self._drafters.for_sequence(pool.engine, sequence) if self._drafters else []
        task.attach(sequence, drafters if pool.engine.width > 1 else None)
        if not swapped:
            entry.context = context
            task.begin(context)

    def _prefill(self, tasks: list[Task]) -> bool:
        """Prompts come first, but a long one leaves a share of the time to the tasks that decode."""
        if not (task := next((task for task in tasks if task.needs_prefill and not task.in_flight), None)):
            return False
        if self._prefilled >= _PREFILLS_IN_A_ROW * self._engine.prefill_tokens and any(t.wants_row for t in tasks):
            return False
        cached = next(entry.cached for entry in self._running if entry.task is task)
        start = len(task.sequence.tokens)
        try:
            sampler = task.prefill(self._engine, cached.cuts[0] if cached and cached.cuts else len(task.history))
        except Exception as error:
            task.fail(error)
            return True
        self._prefilled += len(task.sequence.tokens) - start
        if sampler:  # also if no token is wanted, because the ticket tells when the prompt has been read
            self._sample(sampler, [(task, [Row(task.sequence, None, task.params)])])
        elif cached and cached.cuts[:1] == [len(task.sequence.tokens)]:
            cached.keep()
        return True

    def _decode(self, tasks: list[Task]) -> bool:
        """A step costs much the same however full it is, so all tasks wait for one that needs its last token."""
        if not (tasks := [task for task in tasks if task.wants_row]):
            return False
        tasks = sorted(tasks, key=lambda task: (task.in_flight, -task.room))[: self._engine.width]
        spare = self._engine.width - len(tasks)
        if not all(task.can_be_queued(spare) for task in tasks):
            return False
        shares = []
        for index, task in enumerate(tasks):
            shares.append((task, rows := task.rows(-(-spare // (len(tasks) - index)), len(tasks))))
            spare -= len(rows) - 1
        self._prefilled = 0
        self._sample(self._engine.forward([row for _, rows in shares for row in rows]), shares)
        return True

    def _sample(self, sampler: Sampler, shares: list[tuple[Task, list[Row[Any]]]]) -> None:
        """Masks follow from the tokens before them, and are worked out while the device runs the rows."""
        for task, _ in shares:
            task.in_flight += 1
        while self._queued and any(task.params.is_masked for task, _ in shares):
            self._collect()
        masks = [mask for task, rows in shares for mask in task.masks([row.token or 0 for row in rows[1:]])]
        self._queued.append((sampler(masks), [(task, len(rows)) for task, rows in shares]))

    def _collect(self) -> None:
        ticket, shares = self._queued.popleft()
        results = iter(ticket())
        for task, count in shares:
            own = list(islice(results, count))
            task.in_flight -= 1
            try:
                if not task.is_done:
                    task.accept(own)
            except Exception as error:  # one task's trouble must not end its neighbours
                task.fail(error)
