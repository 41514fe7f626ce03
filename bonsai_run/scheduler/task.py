"""What the scheduler runs: one sequence, continued token by token."""

import time
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from bonsai_run.engine import NO_TOKEN, LogitsSink, Passage, Progress, Row, Sequence, ignore
from bonsai_run.errors import NotFiniteError
from bonsai_run.options.sampling import PLAIN, Mask, Sampled, SampleParams
from bonsai_run.scheduler.prefix_cache import Marks
from bonsai_run.speculate.drafters import Drafter, Speculator


@dataclass(eq=False)
class Reader:
    """Whoever waits for some tasks. The scheduler runs them only while their reader keeps asking."""

    parallel: int | None = None  # the most of its tasks that may run at once
    expects_others: bool = False  # tasks beside these, so that none should hold more memory than it uses
    until: int = 0  # the count of steps at which they pause
    thread: int = 0  # that asked last


class Task:
    """Continues `prompt` by up to `max_tokens`. A subclass steers it through `begin`, `take`, `masks` and `finish`.

    The scheduler finds it a sequence and drafters, unless it brings a `sequence`, which the prompt then follows. With
    `decodes`, a prompt of one token goes through a step, and not through prefill.
    """

    marks: Marks | None = None  # where to keep snapshots for later prompts
    prefill_tokens = 1 << 30  # at most, in one pass

    def __init__(
        self,
        prompt: list[int],
        max_tokens: int,
        params: SampleParams = PLAIN,
        *,
        sequence: Sequence | None = None,
        decodes: bool = False,
        drafters: Iterable[Drafter] = (),
        on_logits: LogitsSink | None = None,
        progress: Progress = ignore,
    ) -> None:
        self.params = replace(params, with_logits=on_logits is not None)
        self.sequence: Any = sequence
        self.drafters = list(drafters)
        self.progress = progress
        self.history = sequence.tokens + prompt if sequence else list(prompt)  # the last of these has not been run
        self.tokens: list[int] = []  # that it has generated
        self.room = max_tokens  # tokens that may still be sampled
        self.least_context = len(self.history) + bool(max_tokens)
        self.wanted_context = len(self.history) + max_tokens
        self.needs_prefill = not decodes
        self.in_flight = 0  # tickets that are out with rows of its own
        self.is_done = self.is_cancelled = False
        self.failure: BaseException | None = None
        self.started_at = self.first_token_at = 0.0
        self.sampled = self.drafted = self.accepted = 0
        self._on_logits = on_logits
        self._speculator: Speculator | None = None
        self._is_chained = True  # whether the device can hand a queued row's token on to the next row

    @cached_property
    def resumable(self) -> np.ndarray:
        """The tokens that a kept sequence may have read for it: none, if it wants every position's logits."""
        return np.array([] if self._on_logits else self.history, np.int32)

    def begin(self, context: int) -> None:
        """It is about to run for the first time, in that much context."""

    def take(self, sampled: Sampled) -> None:
        """The history has gained this token."""
        self.tokens.append(sampled.token)

    def masks(self, drafts: list[int]) -> list[Mask | None]:
        """Of the tokens that may follow the history, and each draft, if its `params` are masked."""
        return [None] * (1 + len(drafts))

    def finish(self) -> None:
        """Rows that are still queued run, but their tokens are dropped."""
        if self._speculator:
            self._speculator.finish(self.history)
        self._speculator, self.drafters = None, []
        self.is_done = True

    def fail(self, failure: BaseException) -> None:
        if not self.is_done:
            self.failure = failure
            Task.finish(self)

    def force(self, tokens: list[int]) -> None:
        """Appends tokens that the model did not sample. `room` or a halt must have kept later rows from running."""
        self.history += tokens
        self.needs_prefill = True

    def attach(self, sequence: Sequence, drafters: list[Drafter] | None) -> None:
        """`drafters` are added to its own. None means that the engine cannot verify drafts."""
        self.sequence = sequence
        self._speculator = Speculator(own) if drafters is not None and (own := self.drafters + drafters) else None

    @property
    def unread(self) -> int:
        return len(self.history) - len(self.sequence.tokens)

    def passage(self, count: int) -> Passage[Any]:
        """Up to that much more of the history, for the next pass."""
        start, length = len(self.sequence.tokens), len(self.history)
        end = start + min(count, self.prefill_tokens)
        self.started_at = self.started_at or time.perf_counter()
        if not self.first_token_at:
            self.progress("reading the prompt", start / length)
        self.needs_prefill = end < length
        self._is_chained = True
        params = None if self.needs_prefill else self.params
        return Passage(self.sequence, self.history[start:end], params, self._on_logits)

    @property
    def earned_drafts(self) -> int:
        """How many it may verify even if that widens the step."""
        return self._speculator.earned if self._speculator else 0

    @property
    def wants_row(self) -> bool:
        return self.in_flight < self.room and not self.needs_prefill

    def can_be_queued(self, spare: int) -> bool:
        """False if it needs its queued rows' token first: to draft, or because the device will not pass it on."""
        if not self.in_flight:
            return True
        return self._is_chained and not (spare and self._speculator and self._speculator.is_ready(self.history))

    def rows(self, spare: int, tasks: int) -> list[Row[Any]]:
        """Its next row, and up to `spare` drafts, for a step of that many `tasks`."""
        if self.in_flight:
            return [Row(self.sequence, None, self.params)]
        limit = min(spare, self.room - 1)
        drafts = (
            self._speculator.draft(self.history, limit, self.room - 1, tasks) if self._speculator and limit > 0 else []
        )
        self._is_chained = not drafts
        return [Row(self.sequence, token, self.params, i > 0) for i, token in enumerate((self.history[-1], *drafts))]

    def accept(self, results: list[Sampled | None]) -> None:
        """Takes what its rows of one step sampled."""
        self.first_token_at = self.first_token_at or time.perf_counter()
        kept = [sampled for sampled in results if sampled][: self.room]
        if self._speculator and len(results) > 1 and kept:
            self.drafted += len(results) - 1
            self.accepted += len(kept) - 1
            self._speculator.record(len(kept) - 1, len(results) - 1, len(self.history) + len(kept))
        for sampled in kept:
            if sampled.token == NO_TOKEN:
                raise NotFiniteError
            if self._on_logits and sampled.logits is not None:
                self._on_logits(sampled.logits[None])
            self.history.append(sampled.token)
            self.room -= 1
            self.sampled += 1
            self._is_chained &= sampled.token not in self.params.halts
            self.take(sampled)
            if self.is_done:
                return
        if not self.room and not self.needs_prefill:
            self.finish()
