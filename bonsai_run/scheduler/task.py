"""What the scheduler runs: a task, which continues one sequence token by token."""

import time
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from bonsai_run.engine import (
    ARGMAX,
    NO_TOKEN,
    ContextNeed,
    DecodeRow,
    LogitsSink,
    Mask,
    PrefillChunk,
    Progress,
    Sampled,
    SampleParams,
    Sequence,
    ignore,
)
from bonsai_run.errors import NotFiniteError
from bonsai_run.scheduler.prefix_cache import SnapshotMarks
from bonsai_run.speculate.drafters import Drafter
from bonsai_run.speculate.speculator import Speculator
from bonsai_run.timing import DraftCosts


@dataclass(eq=False)
class Consumer:
    """A caller that waits for some tasks. They run only while it keeps asking for steps."""

    parallel: int | None = None  # The most of its tasks that may run at once.
    expects_others: bool = False  # If set, its tasks take memory only as they grow.
    pause_at_step: int = 0  # From this step on, its tasks wait for it to ask again.
    thread: int = 0  # The thread that asked last.

    @property
    def has_asked(self) -> bool:
        return self.pause_at_step > 0


class Steering(Protocol):
    """Decides what becomes of a task's sampled tokens, and when the task ends.

    `FixedLength` is the simplest kind, and `text.answer.Answer` steers a user's request. The
    methods run in the stepping thread, so they must be quick and must not call user code.
    """

    tokens: list[int]  # All that has been generated.
    room: int  # How many tokens may be sampled before `take` must see one. At 0, the task ends.

    @property
    def max_tokens(self) -> int:
        """The most tokens that the task may generate, given enough context."""

    @property
    def has_stopped(self) -> bool:
        """True if the task is to end now, although there is room."""

    def begin(self, context_room: int) -> list[int]:
        """Learns how many tokens fit behind the prompt, and returns any that must come first."""

    def take(self, sampled: Sampled) -> list[int]:
        """Takes a sampled token, and returns the tokens that the sequence continues with.

        That is usually just the sampled one. Others may be forced only after a stop token or when
        `room` was 1, because no later row can have run then.
        """

    def masks(self, drafts: list[int]) -> list[Mask | None]:
        """Returns the mask for the next token, and the mask after each draft."""

    def may_stop_next(self) -> bool:
        """Returns whether the next token is likely to be the last, so no row should run ahead."""


class FixedLength(Steering):
    """Steers a task that takes a fixed number of tokens as they come."""

    def __init__(self, count: int) -> None:
        self.tokens = []
        self.room = count

    @property
    def max_tokens(self) -> int:
        return len(self.tokens) + self.room

    @property
    def has_stopped(self) -> bool:
        return False

    def begin(self, context_room: int) -> list[int]:
        return []

    def take(self, sampled: Sampled) -> list[int]:
        self.tokens.append(sampled.token)
        self.room -= 1
        return [sampled.token]

    def masks(self, drafts: list[int]) -> list[Mask | None]:
        return [None] * (1 + len(drafts))

    def may_stop_next(self) -> bool:
        return False


@dataclass
class TaskStatistics:
    """What a task's timings are made from. The times are those of `time.perf_counter`."""

    prompt_tokens: int
    cached_tokens: int = 0  # Prompt tokens that the prefix cache supplied.
    sampled_tokens: int = 0
    started_at: float = 0.0
    first_token_at: float = 0.0
    ended_at: float = 0.0
    has_drafters: bool = False
    drafted_tokens: int = 0
    accepted_tokens: int = 0


class Task:
    """Continues a prompt until its steering ends it.

    The scheduler finds the task a sequence and drafters. A task may bring a `sequence` instead,
    whose tokens the prompt then follows. With `decodes`, a prompt of one token goes through a
    decode step and not through prefill.
    """

    def __init__(
        self,
        prompt: list[int],
        steering: Steering,
        params: SampleParams = ARGMAX,
        *,
        sequence: Sequence | None = None,
        decodes: bool = False,
        max_context: int = 1 << 62,
        marks: SnapshotMarks | None = None,
        drafters: Iterable[Drafter] = (),
        progress: Progress = ignore,
        on_logits: LogitsSink | None = None,
        max_chunk_tokens: int | None = None,
    ) -> None:
        self.steering = steering
        self.params = replace(params, with_logits=on_logits is not None)
        self.marks = marks
        self.drafters = list(drafters)
        self.progress = progress
        # All tokens so far. The sequence has not run the last of them yet.
        self.history = sequence.tokens + prompt if sequence else list(prompt)
        least_context = len(self.history) + bool(steering.max_tokens)
        wanted_context = min(len(self.history) + steering.max_tokens, max_context)
        self.need = ContextNeed(least_context, wanted_context)
        self.statistics = TaskStatistics(len(self.history))

        self.needs_prefill = not decodes
        self.pending_steps = 0  # Steps with a row of this task that have not been collected.
        self.is_done = False
        self.is_cancelled = False
        self.failure: BaseException | None = None

        self._sequence = sequence
        self._on_logits = on_logits
        self._max_chunk_tokens = max_chunk_tokens
        self._speculator: Speculator | None = None
        self._is_chained = True  # True if the device can pass a row's token on to the next row.

    @property
    def has_sequence(self) -> bool:
        return self._sequence is not None

    @property
    def sequence(self) -> Sequence:
        assert self._sequence is not None
        return self._sequence

    @cached_property
    def reusable_prompt(self) -> np.ndarray:
        """The tokens that the prefix cache may supply: none, if all their logits are wanted."""
        return np.array([] if self._on_logits else self.history, np.int32)

    def timings(self) -> dict[str, float]:
        """Returns the `timings` of `--json`, for a task that has ended."""
        statistics = self.statistics
        prompt_seconds = statistics.first_token_at - statistics.started_at
        decode_seconds = statistics.ended_at - statistics.first_token_at
        prefilled = statistics.prompt_tokens - statistics.cached_tokens
        decoded = max(0, statistics.sampled_tokens - 1)  # The first token comes with the prompt.
        timings = {
            "prompt_n": statistics.prompt_tokens,
            "cache_n": statistics.cached_tokens,
            "prompt_ms": 1000 * prompt_seconds,
            "prompt_per_second": prefilled / prompt_seconds,
            "predicted_n": len(self.steering.tokens),
            "predicted_ms": 1000 * decode_seconds if decoded else 0.0,
            "predicted_per_second": decoded / decode_seconds if decoded else 0.0,
        }
        if statistics.has_drafters:
            timings["draft_n"] = statistics.drafted_tokens
            timings["draft_n_accepted"] = statistics.accepted_tokens
        return timings

    # Starting and ending

    def attach(self, sequence: Sequence, drafters: list[Drafter], can_verify: bool) -> None:
        """Gives the task a sequence, and the drafters to use after its own."""
        self._sequence = sequence
        all_drafters = self.drafters + drafters
        self._speculator = None
        if can_verify and all_drafters:
            self._speculator = Speculator(all_drafters, len(self.history))
        self.statistics.has_drafters = self._speculator is not None

    def detach(self) -> None:
        self._sequence = None

    def begin(self, context: int) -> None:
        """Prepares the task for its first step, in a sequence that may grow to `context`."""
        self.statistics.cached_tokens = len(self.sequence.tokens)
        self.history += self.steering.begin(context - len(self.history))

    def cancel(self) -> None:
        """Marks the task for the next step to end. It takes no lock, so finalisers may call it."""
        self.is_cancelled = True

    def fail(self, failure: BaseException) -> None:
        if not self.is_done:
            self.failure = failure
            self._finish()

    def _finish(self) -> None:
        """Ends the task. Its queued rows still run, but their tokens are dropped."""
        self.statistics.ended_at = time.perf_counter()
        if self._speculator:
            self._speculator.learn(self.history)
        self._speculator = None
        self.drafters = []
        self.is_done = True

    # Prefill

    @property
    def tokens_to_prefill(self) -> int:
        return len(self.history) - len(self.sequence.tokens)

    def next_chunk(self, count: int) -> PrefillChunk[Any]:
        """Returns the next `count` tokens of the history, or fewer, for a prefill pass."""
        start = len(self.sequence.tokens)
        end = start + min(count, self._max_chunk_tokens or count)
        if not self.statistics.started_at:
            self.statistics.started_at = time.perf_counter()
        if not self.statistics.first_token_at:
            self.progress("reading the prompt", start / len(self.history))
        self.needs_prefill = end < len(self.history)
        self._is_chained = True
        params = None if self.needs_prefill else self.params
        return PrefillChunk(self.sequence, self.history[start:end], params, self._on_logits)

    # Decoding

    @property
    def earned_drafts(self) -> int:
        """How many drafts the task may verify even if that takes a wider step."""
        return self._speculator.earned_drafts if self._speculator else 0

    @property
    def wants_row(self) -> bool:
        if self.needs_prefill or self.pending_steps >= self.steering.room:
            return False
        return not (self.pending_steps and self.steering.may_stop_next())

    def can_queue_row(self, spare_rows: int, costs: DraftCosts) -> bool:
        """Returns False if the task must see its pending tokens before it queues another row.

        It must if the device will not pass the last token on, or if it is about to draft.
        """
        if not self.pending_steps:
            return True
        if not self._is_chained:
            return False
        if not spare_rows or not self._speculator:
            return True
        return not self._speculator.is_ready(self.history, costs)

    def next_rows(self, max_drafts: int, costs: DraftCosts) -> list[DecodeRow[Any]]:
        """Returns the task's row for the next step, followed by up to `max_drafts` drafts."""
        if self.pending_steps:
            return [DecodeRow(self.sequence, None, self.params)]
        room_for_drafts = self.steering.room - 1
        limit = min(max_drafts, room_for_drafts)
        drafts = []
        if self._speculator and limit > 0:
            drafts = self._speculator.draft(self.history, limit, room_for_drafts, costs)
        self._is_chained = not drafts
        rows = [DecodeRow(self.sequence, self.history[-1], self.params)]
        rows += [DecodeRow(self.sequence, token, self.params, is_draft=True) for token in drafts]
        return rows

    def masks(self, drafts: list[int]) -> list[Mask | None]:
        """Returns a mask or None for the task's row, and for each draft behind it."""
        if self.is_done:  # Its steering now belongs to the caller's thread.
            return [None] * (1 + len(drafts))
        return self.steering.masks(drafts)

    def accept(self, results: list[Sampled | None]) -> None:
        """Takes what the task's rows of one step sampled. A rejected draft's result is None."""
        if not self.statistics.first_token_at:
            self.statistics.first_token_at = time.perf_counter()
        kept = [sampled for sampled in results if sampled][: self.steering.room]
        if len(results) > 1 and kept:
            self._record_drafts(accepted=len(kept) - 1, drafted=len(results) - 1)
        for sampled in kept:
            self._take(sampled)
            if self.steering.has_stopped or not self.steering.room:
                break
        if self.steering.has_stopped or not self.steering.room:
            self._finish()

    def _record_drafts(self, accepted: int, drafted: int) -> None:
        self.statistics.drafted_tokens += drafted
        self.statistics.accepted_tokens += accepted
        if self._speculator:
            self._speculator.record(accepted, drafted, len(self.history) + accepted + 1)

    def _take(self, sampled: Sampled) -> None:
        if sampled.token == NO_TOKEN:
            raise NotFiniteError
        if self._on_logits and sampled.logits is not None:
            self._on_logits(sampled.logits[None])
        self.statistics.sampled_tokens += 1
        if sampled.token in self.params.stop_tokens:
            self._is_chained = False
        tokens = self.steering.take(sampled)
        self.history += tokens
        if tokens != [sampled.token]:
            self.needs_prefill = True
