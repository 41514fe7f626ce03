"""The record of one queued step, and the queue of those whose results are still to come."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from bonsai_run.engine import Drafts, Mask, PendingStep
from bonsai_run.scheduler.task import Task


class BatchMember(NamedTuple):
    """A task that gets a token from a step, with the drafts that the step verifies for it."""

    task: Task
    drafts: Drafts


@dataclass
class Batch:
    """A prefill pass or decode step that the engine has queued, and the tasks that wait for it."""

    step: PendingStep
    members: list[BatchMember]
    prefill_tokens: int = 0  # It is 0 for a decode step.
    queued_at: float = 0.0

    @property
    def is_masked(self) -> bool:
        return any(member.task.params.is_masked for member in self.members)

    def masks(self) -> list[Mask | None]:
        sources = [source for task, _ in self.members if (source := task.mask_source())]
        if sources:
            sources[0].compute_with(sources[1:])
        return [mask for task, drafts in self.members for mask in task.masks(drafts)]


class PendingBatches:
    """The batches that have been queued and not collected, with the oldest first."""

    prefill_rate = 0.0  # Tokens a second, in the last prefill pass that was collected.

    def __init__(self) -> None:
        self._batches: deque[Batch] = deque()
        self._last_collected_at = 0.0

    def __len__(self) -> int:
        return len(self._batches)

    def add(self, batch: Batch) -> None:
        """Queues the batch's sampling, and keeps the batch until it is collected."""
        for member in batch.members:
            member.task.pending_steps += 1
        # A mask depends on the tokens before it. The device computes logits in the meantime.
        if batch.is_masked:
            self.collect()
        batch.step.sample(batch.masks())
        self._batches.append(batch)

    def collect(self, keep: int = 0) -> None:
        """Hands the oldest batches' results to their tasks, until only `keep` batches are left."""
        while len(self._batches) > keep:
            self._collect(self._batches.popleft())

    def _collect(self, batch: Batch) -> None:
        results = iter(batch.step.collect())
        started_at = max(batch.queued_at, self._last_collected_at)
        self._last_collected_at = time.perf_counter()
        if batch.prefill_tokens:
            self.prefill_rate = batch.prefill_tokens / (self._last_collected_at - started_at)
        for task, drafts in batch.members:
            task_results = list(islice(results, 1 + len(drafts)))
            task.pending_steps -= 1
            try:
                if not task.is_done:
                    task.accept(task_results)
            except Exception as error:  # One task's trouble must not end the others.
                task.fail(error)

    def collect_while(self, is_wanted: Callable[[Task], bool]) -> None:
        """Collects the oldest batches, for as long as they hold only tasks that are wanted."""
        while self._batches and all(is_wanted(member.task) for member in self._batches[0].members):
            self._collect(self._batches.popleft())

    def clear(self) -> None:
        """Forgets all batches without waiting for them."""
        self._batches.clear()
