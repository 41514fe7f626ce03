"""Decides which tasks hold a sequence.

Tasks start in order as memory allows, and their sequences grow as they fill. `eviction.py` lists
what gives way when memory runs out.
"""

from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import islice

from bonsai_run.engine import WIDE_ROWS, ContextNeed, Progress, ignore
from bonsai_run.errors import BonsaiError, OutOfMemoryError
from bonsai_run.eviction import Eviction, evict_one
from bonsai_run.scheduler.batch import PendingBatches
from bonsai_run.scheduler.prefix_cache import (
    COMPARED_PROMPTS,
    CachedSequence,
    PrefixCache,
)
from bonsai_run.scheduler.swap import SwappedSequence
from bonsai_run.scheduler.task import Consumer, Task
from bonsai_run.speculate.drafters import SharedDrafters

CLOSED = "the model has been closed; load it again"
CANCELLED = "this generation was cancelled; start it again"
# Queued rows, drafts and a draft model's guesses take a sequence this far past its task's history.
_LOOKAHEAD_TOKENS = WIDE_ROWS + 16
# A sequence grows by an eighth of what it does not share, so copying that costs a constant time for
# each token.
_GROWTH_DIVISOR = 8
_MIN_GROWTH_TOKENS = 128
# After this many lone requests in a row that could have had faster weights, those are loaded.
_REQUESTS_BEFORE_FASTER_RELOAD = 3

LoadWeights = Callable[[ContextNeed, Progress, Callable[[], object]], PrefixCache]  # `Loader.load`


@dataclass(eq=False)
class Entry:
    """A task that is waiting or running, with the memory that it holds."""

    task: Task
    consumer: Consumer
    max_context: int = 0  # Its sequence may grow to this.
    cached: CachedSequence | None = None  # Set while it runs, unless it brought its own sequence.
    swapped: SwappedSequence | None = None  # Set while it waits again, after an eviction.

    @property
    def needs_growth(self) -> bool:
        needed = min(self.max_context, self.task.length + _LOOKAHEAD_TOKENS)
        return self.cached is not None and self.cached.sequence.context < needed

    def grown_context(self, shared_length: int = 0) -> int:
        """Returns the context that leaves the sequence room for a good many more steps."""
        length = self.task.length
        growth = max(_MIN_GROWTH_TOKENS, (length - shared_length) // _GROWTH_DIVISOR)
        return min(self.max_context, length + _LOOKAHEAD_TOKENS + growth)

    @property
    def tokens_before_snapshot(self) -> int:
        """How many tokens can be prefilled before a snapshot is due or the prompt ends."""
        if self.cached and self.cached.planned_snapshots:
            return self.cached.planned_snapshots[0] - len(self.task.sequence.tokens)
        return self.task.tokens_to_prefill


class Admission:
    """Holds the lists of waiting and running tasks, and the engine that they run on.

    `context` is the user's `-c`, or 0. Any thread may append to `waiting`. All else runs under the
    scheduler's step lock.
    """

    def __init__(
        self,
        load_weights: LoadWeights,
        drafters: SharedDrafters | None,
        context: int,
        pending: PendingBatches,
    ) -> None:
        self.prefix_cache: PrefixCache | None = None
        self.waiting: deque[Entry] = deque()
        self.running: list[Entry] = []  # The youngest comes last.
        self.is_closed = False
        self.step_count = 0
        self.stepping_consumer = Consumer()
        self._load_weights = load_weights
        self._drafters = drafters
        self._context = context
        self._pending = pending
        self._max_active = 0  # How many tasks memory was last found to hold, or 0 if not known.
        self._slowed_requests = 0

    def is_awaited(self, entry: Entry) -> bool:
        """Returns whether a caller is waiting for this task.

        That is the stepping consumer, or one in another thread that asked a few steps ago. The
        stepping thread's other consumers are not waiting, because that thread is here.
        """
        if entry.task.is_done:
            return False
        consumer = entry.consumer
        if consumer is self.stepping_consumer:
            return True
        is_in_another_thread = consumer.thread != self.stepping_consumer.thread
        return is_in_another_thread and self.step_count < consumer.pause_at_step

    def _active(self) -> list[Entry]:
        """Returns the running tasks that are awaited or have steps pending."""
        return [
            entry for entry in self.running if self.is_awaited(entry) or entry.task.pending_steps
        ]

    def _with_users_context(self, need: ContextNeed) -> ContextNeed:
        return need._replace(least=self._context, wanted=self._context) if self._context else need

    def load(
        self, need: ContextNeed, progress: Progress, overlap: Callable[[], object] = ignore
    ) -> PrefixCache:
        """Loads the weights unless they are loaded."""
        if self.is_closed:
            raise BonsaiError(CLOSED)
        if not self.prefix_cache:
            need = self._with_users_context(need)
            self.prefix_cache = self._load_weights(need, progress, overlap)
        return self.prefix_cache

    def unload(self, saves: bool = False) -> None:
        prefix_cache = self.prefix_cache
        self.prefix_cache = None
        self._pending.clear()
        self._slowed_requests = 0
        if prefix_cache:
            prefix_cache.close(saves)

    def retire(self) -> None:
        """Ends cancelled tasks, and takes the sequence from each task that is done with it."""
        for entry in (*self.running, *self.waiting.copy()):
            task = entry.task
            if self.is_closed or task.is_cancelled:
                task.fail(BonsaiError(CLOSED if self.is_closed else CANCELLED))
            if not task.is_done or task.pending_steps:
                continue
            if entry in self.running:
                self.running.remove(entry)
            else:
                self.waiting.remove(entry)
            if entry.cached:
                entry.cached.is_busy = False
                task.detach()

    # Making room

    def _evictions(self, rows: int) -> dict[Eviction, Callable[[], bool]]:
        """Returns the ways to free memory that a step of that many rows does not need."""
        if not self.prefix_cache:
            return {}
        engine = self.prefix_cache.engine
        return {
            Eviction.IDLE_SEQUENCE: self.prefix_cache.drop_idle,
            Eviction.PREFILL_SCRATCH: engine.release_prefill,
            Eviction.BATCH_SCRATCH: partial(engine.release_batch, rows),
            Eviction.UNCONSUMED_TASKS: self._swap_out_unconsumed,
        }

    def _swap_out(self, entry: Entry) -> None:
        assert entry.cached and self.prefix_cache
        entry.task.leave_branch()
        entry.swapped = self.prefix_cache.swap_out(entry.cached)
        entry.cached = None
        self.running.remove(entry)
        self.waiting.appendleft(entry)

    def _swap_out_unconsumed(self) -> bool:
        active = self._active()
        paused = [entry for entry in self.running if entry.cached and entry not in active]
        for entry in paused:
            self._swap_out(entry)
        return bool(paused)

    def _swap_out_youngest(self) -> bool:
        holding = [entry for entry in self.running if entry.cached]
        self._swap_out(holding[-1])
        self._max_active = len(self._active())
        return True

    # Growing

    def _next_to_grow(self) -> Entry | None:
        full = (entry for entry in self.running if entry.needs_growth and self.is_awaited(entry))
        return next(full, None)

    def grow(self) -> None:
        """Gives each awaited task's sequence room for another step."""
        while entry := self._next_to_grow():
            try:
                sequence = entry.task.sequence
                sequence.resize(entry.grown_context(sequence.shared_length))
            except OutOfMemoryError:
                if self._pending:  # No sequence can be evicted while its rows are queued.
                    self._pending.collect()
                    self.retire()
                else:
                    evictions = self._evictions(len(self._active()))
                    evict_one(evictions | {Eviction.YOUNGEST_TASK: self._swap_out_youngest})

    # Starting

    def _has_row_for_another(self, active: list[Entry]) -> bool:
        if not active or not self.prefix_cache:
            return True
        max_active = self._max_active or self.prefix_cache.engine.reserve_batch(len(active) + 1)
        return len(active) < max_active

    def admit(self) -> None:
        """Starts waiting tasks, in order, until one does not fit."""
        if not self.waiting:
            return
        active = self._active()
        active_by_consumer = Counter(entry.consumer for entry in active)
        for entry in self.waiting.copy():
            is_at_limit = active_by_consumer[entry.consumer] == entry.consumer.parallel
            if is_at_limit or not self.is_awaited(entry):
                continue
            if not self._has_row_for_another(active):
                return
            # Which snapshots it needs depends on the next prompt, which is only a step away.
            if entry.consumer.has_backlog and entry is self.waiting[-1]:
                return
            # Waiting for another task's snapshot is quicker than prefilling the same tokens.
            sources = (other.cached for other in active if other.cached)
            if any(source.will_serve(entry.task.reusable_prompt) for source in sources):
                return
            try:
                self._start_with_evictions(entry, rows=len(active) + 1)
            except BonsaiError as error:
                if isinstance(error, OutOfMemoryError) and self.running:
                    self._max_active = len(active)
                    return
                entry.task.fail(error)
            else:
                active.append(entry)
                active_by_consumer[entry.consumer] += 1

    def _start_with_evictions(self, entry: Entry, rows: int) -> None:
        while True:
            try:
                self._start(entry)
                break
            except OutOfMemoryError:
                if not evict_one(self._evictions(rows)):
                    raise
        self._max_active = 0
        self.waiting.remove(entry)
        self.running.append(entry)

    def _unload_if_unsuited(self, need: ContextNeed) -> None:
        """Unloads the weights if they should be loaded again, smaller or faster, for this need."""
        if self._context or not self.prefix_cache:
            return
        engine = self.prefix_cache.engine
        if engine.would_reload_smaller(need):
            if self.running:
                raise OutOfMemoryError("the weights must be stored more compactly first")
            self.unload()
            return
        is_alone = not self.running and len(self.waiting) == 1 and not self.waiting[0].swapped
        is_slowed = is_alone and engine.would_reload_faster(need)
        self._slowed_requests = self._slowed_requests + 1 if is_slowed else 0
        if self._slowed_requests == _REQUESTS_BEFORE_FASTER_RELOAD:
            self.unload()

    def _start(self, entry: Entry) -> None:
        """Gives a task its sequence and drafters, or raises OutOfMemoryError."""
        task, swapped = entry.task, entry.swapped
        if task.has_sequence and not swapped:
            engine = self.load(task.need, task.progress).engine
            task.attach(task.sequence, [], can_verify=engine.base_batch_rows > 1)
            return

        need = ContextNeed(entry.grown_context(), entry.max_context) if swapped else task.need
        self._unload_if_unsuited(need)
        # A sequence that has run without the drafter lacks the drafter's KV cache.
        has_swapped = any(other.swapped for other in self.waiting.copy())
        prefix_cache = self.load(need._replace(rules_out_drafter=has_swapped), task.progress)
        engine = prefix_cache.engine
        if swapped:  # Its answer was promised this context.
            need = ContextNeed.exactly(entry.max_context)
        entry.max_context = min(need.wanted, engine.fit_context(self._with_users_context(need)))

        others = (other for other in self.waiting.copy() if other is not entry)
        awaited = islice(filter(self.is_awaited, others), COMPARED_PROMPTS)
        next_prompts = [other.task.reusable_prompt for other in awaited]
        # A lone task takes all its memory at once, so that no other program can take it halfway.
        is_alone = not (next_prompts or self.running or entry.consumer.expects_others)
        prompt = swapped.shared_prompt if swapped else task.reusable_prompt
        context = entry.grown_context(prefix_cache.cached_length(prompt))
        if is_alone:
            context = max(context, engine.context_before_reload(entry.max_context))
        if swapped:
            entry.cached = prefix_cache.swap_in(swapped, context)
            entry.swapped = None
        else:
            entry.cached = prefix_cache.acquire(prompt, context, task.marks, next_prompts)

        sequence = entry.cached.sequence
        drafters = self._drafters.for_sequence(engine, sequence) if self._drafters else []
        task.attach(sequence, drafters, can_verify=engine.base_batch_rows > 1)
        if not swapped:
            task.begin(entry.max_context)
