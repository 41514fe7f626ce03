"""The one loop. Only `Scheduler.step` drives the engine, in whichever thread waits for a task."""

import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

from bonsai_run.engine import (
    STEP_ROWS,
    TOKENS_PER_PREFILL_CHUNK,
    ContextNeed,
    DecodeRow,
    Engine,
    PrefillChunk,
    Progress,
    ignore,
)
from bonsai_run.errors import BonsaiError
from bonsai_run.scheduler.admission import CLOSED, Admission, Entry, LoadWeights
from bonsai_run.scheduler.batch import Batch, BatchMember, PendingBatches
from bonsai_run.scheduler.prefix_cache import PrefixCache
from bonsai_run.scheduler.task import Consumer, Task
from bonsai_run.speculate.drafters import SharedDrafters
from bonsai_run.timing import DraftCosts

INTERRUPTED = "the run was interrupted"
# A task stays in the batch for this many steps after its consumer last asked. Otherwise threads
# that take turns at stepping would never share a step.
_GRACE_STEPS = 16
_MAX_STALL_SECONDS = 0.2  # After this much prefill, the tasks that are decoding get a step.
_MAX_PASS_SECONDS = 1.0  # Ctrl-C waits for two prefill passes, so none should take longer.
_LONE_PENDING_STEPS = 4  # A lone task keeps this many steps queued, to hide the host's work.
_SHARED_PENDING_STEPS = 2  # Fewer for several, since a task that ends wastes its queued rows.

T = TypeVar("T")


class Scheduler:
    """Batches all active tasks into prefill passes and decode steps.

    `context` is the user's `-c`. If it is 0, each task's context is sized for that task.
    """

    def __init__(
        self, load_weights: LoadWeights, drafters: SharedDrafters | None = None, context: int = 0
    ) -> None:
        self._drafters = drafters
        self._pending = PendingBatches()
        self._admission = Admission(load_weights, drafters, context, self._pending)
        self._prefilled_since_decode = 0
        self._step_lock = threading.Lock()
        self._step_ended = threading.Condition()

    @classmethod
    def for_engine(cls, engine: Engine[Any]) -> "Scheduler":
        """Returns a scheduler for an engine that is loaded already."""
        return cls(lambda *_: PrefixCache(engine))

    # Any thread may use the next properties and methods at any time.

    @property
    def prefix_cache(self) -> PrefixCache | None:
        """The cache of the engine's sequences, or None while no weights are loaded."""
        return self._admission.prefix_cache

    @property
    def engine(self) -> Engine[Any] | None:
        prefix_cache = self.prefix_cache
        return prefix_cache.engine if prefix_cache else None

    def add(self, task: Task, consumer: Consumer) -> None:
        """Puts a task in line. It runs while `consumer` calls `advance`."""
        if self._admission.is_closed:
            raise BonsaiError(CLOSED)
        self._admission.waiting.append(Entry(task, consumer))

    def advance(self, consumer: Consumer) -> None:
        """Makes a step, or waits for the step that another thread is making."""
        with self._step_ended:
            consumer.pause_at_step = self._admission.step_count + _GRACE_STEPS
            consumer.thread = threading.get_ident()
            if self._step_lock.locked():
                self._step_ended.wait()
                return
        self._under_step_lock(lambda: self.step(consumer))

    def run(self, *tasks: Task) -> list[list[int]]:
        """Runs tasks to their end, and returns the tokens that each one generated."""
        consumer = Consumer()
        for task in tasks:
            self.add(task, consumer)
        while not all(task.is_done for task in tasks):
            self.advance(consumer)
        for task in tasks:
            if task.failure:
                raise task.failure
        return [task.steering.tokens for task in tasks]

    def load(
        self, need: ContextNeed, progress: Progress = ignore, overlap: Callable[[], object] = ignore
    ) -> Engine[Any]:
        """Loads the weights unless they are loaded, and returns the engine.

        `overlap` is work for this thread to do during the upload, if there is one.
        """
        engine = self.engine
        if engine:
            return engine
        return self._under_step_lock(lambda: self._admission.load(need, progress, overlap).engine)

    def save_caches(self) -> None:
        """Writes the prompt cache and the lookup cache."""

        def save() -> None:
            self._admission.retire()
            if self.prefix_cache:
                self.prefix_cache.save()
            if self._drafters:
                self._drafters.save()

        self._under_step_lock(save)

    def close(self, saves: bool = True) -> None:
        """Ends all tasks, writes the prompt cache if `saves` is set, and frees the engine."""
        self._admission.is_closed = True

        def unload() -> None:
            self._admission.retire()
            self._admission.unload(saves)

        self._under_step_lock(unload)

    def _under_step_lock(self, work: Callable[[], T]) -> T:
        """Does work under the step lock, and then wakes the threads that waited in `advance`.

        This is no context manager, because Ctrl-C can land in one and leave its lock held.
        """
        try:
            with self._step_lock:
                return work()
        finally:
            with self._step_ended:
                self._step_ended.notify_all()

    # All that follows runs under the step lock.

    def step(self, consumer: Consumer) -> None:
        """Queues a prefill pass or a decode step, and meanwhile collects older ones."""
        admission = self._admission
        admission.stepping_consumer = consumer
        try:
            admission.retire()
            admission.grow()
            admission.admit()
            entries = [entry for entry in admission.running if admission.is_awaited(entry)]
            if self._prefill(entries):
                self._collect_down_to(_SHARED_PENDING_STEPS)
            elif self._decode([entry.task for entry in entries]):
                is_alone = len(entries) == 1
                self._collect_down_to(_LONE_PENDING_STEPS if is_alone else _SHARED_PENDING_STEPS)
            else:  # Nothing can be queued before the oldest step's tokens are known.
                self._pending.collect(keep=max(0, len(self._pending) - 1))
        except BaseException as error:
            self._abort(error)
            raise
        finally:
            admission.step_count += 1

    @property
    def _engine(self) -> Engine[Any]:
        engine = self.engine
        assert engine
        return engine

    def _collect_down_to(self, max_pending: int) -> None:
        """Collects steps until one more may be queued without having over `max_pending` out."""
        self._pending.collect(keep=min(self._engine.max_pending_steps, max_pending) - 1)

    def _abort(self, error: BaseException) -> None:
        """Fails the running tasks after a fault or Ctrl-C inside a step.

        Ctrl-C spares those that are paused, because the step has not touched them.
        """
        admission = self._admission
        paused = set()
        if isinstance(error, KeyboardInterrupt):
            paused = {entry.task for entry in admission.running if not admission.is_awaited(entry)}
            if paused:
                self._pending.collect_while(paused.__contains__)
        self._pending.clear()
        for entry in admission.running:
            if entry.task in paused and not entry.task.pending_steps and not entry.task.is_done:
                continue
            entry.task.pending_steps = 0
            entry.task.fail(error if isinstance(error, BonsaiError) else BonsaiError(INTERRUPTED))
            if entry.cached:
                entry.cached.snapshots = []

    def _reserve_pass(self, waiting_tokens: int, others_decode: bool) -> int:
        """Returns how many tokens the next prefill pass may take, and reserves memory for them.

        Prefill comes first. But if other tasks are decoding, the result is 0 once they are due
        for a step.
        """
        engine = self._engine
        rate = self._pending.prefill_rate
        if others_decode:
            fewest = min(TOKENS_PER_PREFILL_CHUNK, engine.base_prefill_tokens)
            budget = max(fewest, int(rate * _MAX_STALL_SECONDS)) - self._prefilled_since_decode
            is_short = budget < min(waiting_tokens, engine.base_prefill_tokens)
            if is_short and self._prefilled_since_decode:
                return 0
            engine.reserve_prefill(min(waiting_tokens, budget))
        else:
            budget = max(engine.base_prefill_tokens, int(rate * _MAX_PASS_SECONDS))
            engine.reserve_prefill(waiting_tokens)
        return min(budget, engine.max_prefill_tokens)

    def _fill_pass(self, entries: list[Entry], room: int) -> dict[Entry, PrefillChunk[Any]]:
        """Chooses a chunk of each prompt, for a pass of up to `room` tokens.

        The shortest prompts go first, so that none waits for a long one. A prompt whose logits
        are wanted has the pass to itself.
        """
        engine = self._engine
        max_chunks = max(1, engine.max_prefill_tokens // TOKENS_PER_PREFILL_CHUNK)
        shortest_first = sorted(entries, key=lambda entry: entry.task.tokens_to_prefill)
        chunks: dict[Entry, PrefillChunk[Any]] = {}
        for entry in shortest_first[:max_chunks]:
            wants_logits = entry.task.params.with_logits
            count = entry.tokens_before_snapshot
            if count > room:
                count = room - room % engine.alignment
            if not count or (wants_logits and chunks):
                continue
            chunks[entry] = entry.task.next_chunk(count)
            room = 0 if wants_logits else room - len(chunks[entry].tokens)
        return chunks

    def _prefill(self, entries: list[Entry]) -> bool:
        """Queues a prefill pass if one is due, and returns whether it was."""
        prefilling = [
            entry for entry in entries if entry.task.needs_prefill and not entry.task.pending_steps
        ]
        if not prefilling:
            return False
        waiting_tokens = sum(entry.task.tokens_to_prefill for entry in prefilling)
        others_decode = any(entry.task.wants_row for entry in entries)
        chunks = self._fill_pass(prefilling, self._reserve_pass(waiting_tokens, others_decode))
        if not chunks:
            return False

        # The engine wants those that are sampled first, and then the others that end.
        ending = [entry for entry in chunks if chunks[entry].params]
        ending += [entry for entry in chunks if chunks[entry].ends_unsampled]
        continuing = [entry for entry in chunks if entry not in ending]
        queued_at = time.perf_counter()
        try:
            step = self._engine.prefill([chunks[entry] for entry in ending + continuing])
        except Exception as error:
            for entry in chunks:
                entry.task.fail(error)
            return True
        token_count = sum(len(chunk.tokens) for chunk in chunks.values())
        self._prefilled_since_decode += token_count
        members = [BatchMember(entry.task, []) for entry in ending]
        self._pending.add(Batch(step, members, token_count, queued_at))
        for entry in chunks:
            if entry.cached and entry.cached.is_snapshot_due:
                entry.cached.take_snapshot()
        for entry in ending:  # The device is busy now, but would wait for this at the first draft.
            entry.task.teach_drafters()
        return True

    def _batch_rows(self, task_count: int, depth: int) -> int:
        """Returns the rows of the next step.

        On some cards, a few tasks are quicker in turn. So may tasks be that only just need the
        next wider kind of step.
        """
        engine = self._engine
        rows = task_count
        narrower = 1 << (task_count - 1).bit_length() >> 1  # Steps come in powers of two.
        if 2 * STEP_ROWS < task_count <= 1.5 * narrower:
            rows = engine.times.best_rows((narrower, task_count), depth)
        elif 1 < task_count <= 2 * STEP_ROWS:
            choices = (1, min(task_count, engine.base_batch_rows), task_count)
            rows = engine.times.best_rows(choices, depth)
        return rows if rows < task_count else engine.reserve_batch(rows)

    def _decode(self, tasks: list[Task]) -> bool:
        """Queues a decode step if the tasks are ready for one, and returns whether they were."""
        tasks = [task for task in tasks if task.wants_row]
        if not tasks:
            return False
        engine = self._engine
        depth = sum(len(task.history) for task in tasks) // len(tasks)
        batch_rows = self._batch_rows(len(tasks), depth)
        tasks.sort(key=lambda task: (task.pending_steps, -task.steering.room))
        tasks = sorted(tasks[:batch_rows], key=lambda task: task.sequence.sharing_key)
        free_rows = batch_rows - len(tasks)  # Drafts may take these without a wider kind of step.
        costs = DraftCosts(engine.times, len(tasks), depth)
        # A step costs much the same however full it is, so all tasks wait for one that must.
        if not all(task.can_queue_row(free_rows, costs) for task in tasks):
            return False

        earned_drafts = sum(task.earned_drafts for task in tasks)
        rows_for_drafts = engine.reserve_batch(len(tasks) + earned_drafts) - len(tasks)
        rows: list[DecodeRow[Any]] = []
        members = []
        for index, task in enumerate(tasks):
            tasks_left = len(tasks) - index
            fair_part = min(STEP_ROWS - 1, -(-max(0, free_rows) // tasks_left))
            max_drafts = min(rows_for_drafts, max(fair_part, task.earned_drafts))
            drafts = task.next_drafts(max_drafts, costs)
            free_rows -= len(drafts)
            rows_for_drafts -= len(drafts)
            rows += task.next_rows(drafts)
            members.append(BatchMember(task, drafts))
        costs.drafts = len(rows) - len(tasks)
        self._prefilled_since_decode = 0
        self._pending.add(Batch(engine.decode(rows, depth), members))
        return True
