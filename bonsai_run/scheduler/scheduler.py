"""The one loop. `Scheduler.step` alone drives the engine, and whichever thread waits for a task calls it."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from bonsai_run.engine import PASSAGE_TOKENS, STEP_ROWS, Engine, Passage, Progress, Row, Sampler, ignore
from bonsai_run.errors import BonsaiError
from bonsai_run.scheduler.admission import CLOSED, Admission, Entry, OpenPool
from bonsai_run.scheduler.batch import Queued, Tickets
from bonsai_run.scheduler.prefix_cache import SequencePool
from bonsai_run.scheduler.task import Reader, Task
from bonsai_run.speculate.drafters import SharedDrafters

_UNREAD_STEPS = 16  # that a task may share after its reader last asked, so that threads stay in step
_STALL_SECONDS = 0.2  # of reading prompts, before the tasks that decode get a step
_PASS_SECONDS = 1.0  # of one pass if no task decodes, because Ctrl-C waits for two


class Scheduler:
    """`context` is the user's, or 0."""

    def __init__(self, open_pool: OpenPool, drafters: SharedDrafters | None = None, context: int = 0) -> None:
        self._drafters = drafters
        self._tickets = Tickets()
        self._tasks = Admission(open_pool, drafters, context, self._tickets)
        self._prefilled = 0  # tokens since the last step that decoded
        self._turn = threading.Lock()
        self._turn_ended = threading.Condition()

    @property
    def pool(self) -> SequencePool | None:
        return self._tasks.pool

    # Any thread may call these at any time.

    def add(self, task: Task, reader: Reader) -> None:
        if self._tasks.is_closed:
            raise BonsaiError(CLOSED)
        self._tasks.waiting.append(Entry(task, reader))

    @staticmethod
    def cancel(task: Task) -> None:
        """The next step starts by freeing its sequence. This takes no lock, so finalisers may call it."""
        task.is_cancelled = True

    def advance(self, reader: Reader) -> None:
        """Makes a step, or waits for the one that another thread is making."""
        with self._turn_ended:
            reader.until, reader.thread = self._tasks.steps + _UNREAD_STEPS, threading.get_ident()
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

    def load(self, least: int, wanted: int, progress: Progress = ignore, lines: int = 1) -> Engine[Any]:
        """Uploads the weights now, unless they are up."""
        if pool := self.pool:
            return pool.engine
        with self._taking_turn():
            return self._tasks.load(least, wanted, progress, lines).engine

    def save(self) -> None:
        """Writes the prompt cache and the lookup cache."""
        with self._taking_turn():
            self._tasks.retire()
            if self.pool:
                self.pool.save()
            if self._drafters:
                self._drafters.save()

    def close(self, saves: bool = True) -> None:
        """Ends all tasks, writes the prompt cache and frees the engine."""
        self._tasks.is_closed = True
        with self._taking_turn():
            self._tasks.retire()
            self._tasks.unload(saves)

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
        """Queues a pass over prompts or a step of decoding, then takes in older ones while the device works."""
        tasks = self._tasks
        tasks.reader = reader
        try:
            tasks.retire()
            tasks.grow()
            tasks.admit()
            entries = [entry for entry in tasks.running if tasks.is_wanted(entry)]
            if (has_read := self._prefill(entries)) or self._decode([entry.task for entry in entries]):
                # A row that falls free is wasted in every step that is already queued.
                self._tickets.collect(min(self._engine.depth, 2 if has_read or len(entries) > 1 else 4) - 1)
            else:
                self._tickets.collect(max(0, len(self._tickets) - 1))
        except BaseException as error:
            self._abort(error)
            raise
        finally:
            tasks.steps += 1

    @property
    def _engine(self) -> Engine[Any]:
        assert self.pool
        return self.pool.engine

    def _abort(self, error: BaseException) -> None:
        """After Ctrl-C or a fault in the middle of a step, no running sequence can be trusted."""
        self._tickets.clear()
        for entry in self._tasks.running:
            entry.task.in_flight = 0
            entry.task.fail(error if isinstance(error, BonsaiError) else BonsaiError("the run was interrupted"))
            if entry.cached:
                entry.cached.snapshots = []

    def _pass_tokens(self, unread: int, others_wait: bool) -> int:
        """Prompts come first, but leave the tasks that decode a step at short intervals."""
        engine, rate = self._engine, self._tickets.prompt_rate
        if not others_wait:
            return min(engine.lengthen(unread), max(engine.prefill_tokens, int(rate * _PASS_SECONDS)))
        left = max(min(PASSAGE_TOKENS, engine.prefill_tokens), int(rate * _STALL_SECONDS)) - self._prefilled
        if self._prefilled and left < min(unread, engine.prefill_tokens):
            return 0
        return min(left, engine.lengthen(min(unread, left)))

    def _pack(self, entries: list[Entry], room: int) -> list[tuple[Entry, Passage[Any]]]:
        """The shortest prompts go first, so that none waits for a long one. One that wants its logits goes alone."""
        engine, packed = self._engine, list[tuple[Entry, Passage[Any]]]()
        for entry in sorted(entries, key=lambda own: own.task.unread)[: max(1, engine.lengthen(0) // PASSAGE_TOKENS)]:
            task, cuts = entry.task, entry.cached.cuts if entry.cached else []
            count = cuts[0] - len(task.sequence.tokens) if cuts else task.unread
            if count > room:
                count = room - room % engine.grain
            if count and not (packed and task.params.with_logits):
                packed.append((entry, passage := task.passage(count)))
                room = 0 if task.params.with_logits else room - len(passage.tokens)
        return sorted(packed, key=lambda pair: pair[1].params is None)

    def _prefill(self, entries: list[Entry]) -> bool:
        if not (reading := [entry for entry in entries if entry.task.needs_prefill and not entry.task.in_flight]):
            return False
        unread, others_wait = sum(own.task.unread for own in reading), any(own.task.wants_row for own in entries)
        if not (packed := self._pack(reading, self._pass_tokens(unread, others_wait))):
            return False
        since, tokens = time.perf_counter(), sum(len(passage.tokens) for _, passage in packed)
        try:
            sampler = self._engine.prefill([passage for _, passage in packed])
        except Exception as error:
            for entry, _ in packed:
                entry.task.fail(error)
            return True
        self._prefilled += tokens
        # A prompt is sampled even if no token is wanted, because the ticket tells when it has been read.
        self._sample(sampler, [(entry.task, []) for entry, passage in packed if passage.params], tokens, since)
        for entry, passage in packed:
            if entry.cached and entry.cached.cuts[:1] == [len(passage.sequence.tokens)]:
                entry.cached.keep()
        return True

    def _decode(self, tasks: list[Task]) -> bool:
        """A step costs much the same however full it is, so all tasks wait for one that needs its last token."""
        if not (tasks := [task for task in tasks if task.wants_row]):
            return False
        engine = self._engine
        tasks = sorted(tasks, key=lambda task: (task.in_flight, -task.room))[: (width := engine.widen(len(tasks)))]
        free = width - len(tasks)  # rows that cost next to nothing
        if not all(task.can_be_queued(free) for task in tasks):
            return False
        spare = engine.widen(len(tasks) + sum(task.earned_drafts for task in tasks)) - len(tasks)
        shares = []
        for index, task in enumerate(tasks):
            fair = min(STEP_ROWS - 1, -(-max(0, free) // (len(tasks) - index)))
            shares.append((task, rows := task.rows(min(spare, max(fair, task.earned_drafts)), len(tasks))))
            free -= len(rows) - 1
            spare -= len(rows) - 1
        self._prefilled = 0
        self._sample(engine.forward([row for _, rows in shares for row in rows]), shares)
        return True

    def _sample(
        self, sampler: Sampler, shares: list[tuple[Task, list[Row[Any]]]], prompt_tokens: int = 0, since: float = 0
    ) -> None:
        """Masks follow from the tokens before them, and are worked out while the device runs the rows."""
        for task, _ in shares:
            task.in_flight += 1
        if any(task.params.is_masked for task, _ in shares):
            self._tickets.collect()
        masks = [mask for task, rows in shares for mask in task.masks([row.token or 0 for row in rows[1:]])]
        counts = [(task, len(rows) or 1) for task, rows in shares]
        self._tickets.append(Queued(sampler(masks), counts, prompt_tokens, since))
