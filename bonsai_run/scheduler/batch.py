"""The steps and passes that the engine has queued, and the tasks that wait for each."""

import time
from collections import deque
from itertools import islice
from typing import NamedTuple

from bonsai_run.engine import Ticket
from bonsai_run.scheduler.task import Task


class Queued(NamedTuple):
    ticket: Ticket
    shares: list[tuple[Task, int]]  # each task's count of results
    prompt_tokens: int
    since: float


class Tickets(deque[Queued]):
    prompt_rate = 0.0  # tokens a second, in the last pass
    _collected_at = 0.0

    def collect(self, keep: int = 0) -> None:
        """Hands the oldest results to their tasks, until only that many tickets are out."""
        while len(self) > keep:
            ticket, shares, prompt_tokens, since = self.popleft()
            results = iter(ticket())
            since = max(since, self._collected_at)
            self._collected_at = time.perf_counter()
            if prompt_tokens:
                self.prompt_rate = prompt_tokens / (self._collected_at - since)
            for task, count in shares:
                own = list(islice(results, count))
                task.in_flight -= 1
                try:
                    if not task.is_done:
                        task.accept(own)
                except Exception as error:  # one task's trouble must not end its neighbours
                    task.fail(error)
