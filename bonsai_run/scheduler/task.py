"""What the scheduler runs: a task, which continues one sequence token by token."""

import math
import time
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from bonsai_run.engine import (
    ARGMAX,
    NO_TOKEN,
    UNSEEN_DRAFT,
    ContextNeed,
    DecodeRow,
    Drafts,
    LogitsSink,
    Mask,
    MaskSource,
    PrefillChunk,
    Probe,
    Progress,
    QueuedDrafts,
    Sampled,
    SampleParams,
    ScoreQuery,
    Scores,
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
    has_backlog: bool = False  # If set, it broke off adding tasks to let a step run.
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
    probe: Probe | None  # If it is set, that is run next. It may change whenever `take` may force.
    longest_branch: int  # The most tokens that a probe runs behind the history.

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

    def take_scores(self, scores: list[Scores]) -> list[int]:
        """Takes the probe's scores, and returns any tokens that the sequence continues with."""

    def mask_source(self) -> MaskSource | None:
        """Returns what the next token's mask will come from, if that takes time."""
        return None

    def masks(self, drafts: list[int]) -> list[Mask | None]:
        """Returns the mask for the next token, and the mask after each draft."""


class FixedLength(Steering):
    """Steers a task that takes a fixed number of tokens as they come."""

    def __init__(self, count: int) -> None:
        self.tokens = []
        self.room = count
        self.probe: Probe | None = None
        self.longest_branch = 0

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

    def take_scores(self, scores: list[Scores]) -> list[int]:
        return []


class Probing(FixedLength):
    """Steers a task that runs some probes in turn, and samples nothing.

    Only the first may score the prompt itself, and it may have no branch.
    """

    def __init__(self, probes: list[Probe]) -> None:
        super().__init__(0)
        self.results: list[list[Scores]] = []
        self.longest_branch = max(len(probe.branch) for probe in probes)
        self._probes = iter(probes)
        self.probe = next(self._probes)

    def take_scores(self, scores: list[Scores]) -> list[int]:
        self.results.append(scores)
        self.probe = next(self._probes, None)
        return []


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
        least_context = len(self.history) + max(bool(steering.max_tokens), steering.longest_branch)
        most_tokens = steering.max_tokens + steering.longest_branch
        wanted_context = min(len(self.history) + most_tokens, max_context)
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
        self._scores: list[Scores] = []  # Of the probe that is under way.
        self._is_probe_queued = False
        self._is_marked = False  # True if the sequence can rewind to the end of the history.

    @property
    def has_sequence(self) -> bool:
        return self._sequence is not None

    @property
    def sequence(self) -> Sequence:
        assert self._sequence is not None
        return self._sequence

    @cached_property
    def reusable_prompt(self) -> np.ndarray:
        """The tokens that the prefix cache may supply. It runs the last, and any that matter."""
        probe = self.steering.probe
        end = 0 if self._on_logits else probe.first + 1 if probe else None
        return np.array(self.history[:end], np.int32)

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
        self._is_marked = False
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
        self.teach_drafters()
        self._speculator = None
        self.drafters = []
        self.is_done = True

    # Prefill

    @property
    def length(self) -> int:
        """The length of the history, with any branch behind it."""
        probe = self.steering.probe
        return len(self.history) + (len(probe.branch) if probe else 0)

    @property
    def tokens_to_prefill(self) -> int:
        return self.length - len(self.sequence.tokens)

    def leave_branch(self) -> None:
        """Undoes any branch that the sequence has run, or has begun to."""
        if self._is_marked and len(self.sequence.tokens) > len(self.history):
            self.sequence.rewind()
            self._scores = []

    def _query(self, probe: Probe, start: int, end: int) -> ScoreQuery | None:
        """Returns the part of a probe that falls between these positions."""
        first = max(start, probe.first)
        targets = probe.targets[first - probe.first : max(0, end - probe.first)]
        return (
            ScoreQuery(first - start, targets, probe.likeliest, self._scores) if targets else None
        )

    def next_chunk(self, count: int) -> PrefillChunk[Any]:
        """Returns the next `count` tokens of the history or a branch, or fewer, for a pass."""
        probe = self.steering.probe
        start = len(self.sequence.tokens)
        end = min(self.length, start + min(count, self._max_chunk_tokens or count))
        if not self.statistics.started_at:
            self.statistics.started_at = time.perf_counter()
        if not self.statistics.first_token_at:
            self.progress("reading the prompt", start / len(self.history))
        self.needs_prefill = end < self.length
        self._is_chained = True
        params = None if self.needs_prefill else self.params
        tokens, on_logits = self.history[start:end], self._on_logits
        if not probe:
            return PrefillChunk(self.sequence, tokens, params, on_logits)

        if probe.branch:
            tokens = probe.branch[start - len(self.history) : end - len(self.history)]
            on_logits = on_logits if probe.shows_logits else None
            if not self._is_marked:
                self.sequence.mark()
                self._is_marked = True
        self._is_probe_queued = not self.needs_prefill
        query = self._query(probe, start, end)
        if params and not probe.then_samples:
            return PrefillChunk(self.sequence, tokens, None, on_logits, query, ends_unsampled=True)
        return PrefillChunk(self.sequence, tokens, params, on_logits, query)

    def teach_drafters(self) -> None:
        """Lets the drafters take in the history."""
        if self._speculator:
            self._speculator.learn(self.history)

    def _accept_scores(self) -> None:
        scores, self._scores = self._scores, []
        self._is_probe_queued = False
        if any(math.isnan(logprob) for scored in scores for logprob in scored.logprobs):
            raise NotFiniteError
        tokens = self.steering.take_scores(scores)
        if not self._is_over:
            self.leave_branch()
            self._is_marked &= not tokens
            self.needs_prefill = bool(tokens or self.steering.probe)
        self.history += tokens

    # Decoding

    @property
    def earned_drafts(self) -> int:
        """How many drafts the task may verify even if that takes a wider step."""
        return self._speculator.earned_drafts if self._speculator else 0

    @property
    def wants_row(self) -> bool:
        if self.needs_prefill or self.steering.probe:
            return False
        return self.pending_steps < self.steering.room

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

    def next_drafts(self, max_drafts: int, costs: DraftCosts) -> Drafts:
        """Returns up to `max_drafts` drafts to follow the task's row in the next step."""
        room_for_drafts = self.steering.room - 1
        limit = min(max_drafts, room_for_drafts)
        if self.pending_steps or not self._speculator or limit <= 0:
            return []
        return self._speculator.draft(self.history, limit, room_for_drafts, costs)

    def next_rows(self, drafts: Drafts) -> list[DecodeRow[Any]]:
        """Returns the task's row for the next step, followed by one for each draft."""
        if self.pending_steps:
            return [DecodeRow(self.sequence, None, self.params)]
        self._is_chained = not drafts
        tokens = [UNSEEN_DRAFT] * len(drafts) if isinstance(drafts, QueuedDrafts) else drafts
        rows = [DecodeRow(self.sequence, self.history[-1], self.params)]
        rows += [DecodeRow(self.sequence, token, self.params, is_draft=True) for token in tokens]
        return rows

    def mask_source(self) -> MaskSource | None:
        return None if self.is_done else self.steering.mask_source()

    def masks(self, drafts: Drafts) -> list[Mask | None]:
        """Returns a mask or None for the task's row, and for each draft behind it."""
        # The steering of a task that is done belongs to the caller's thread.
        if self.is_done or not self.params.is_masked:
            return [None] * (1 + len(drafts))
        return self.steering.masks(list(drafts))

    @property
    def _is_over(self) -> bool:
        steering = self.steering
        return steering.has_stopped or not (steering.room or steering.probe)

    def accept(self, results: list[Sampled | None]) -> None:
        """Takes what the task's rows of one step sampled. A rejected draft's result is None."""
        if not self.statistics.first_token_at:
            self.statistics.first_token_at = time.perf_counter()
        probe = self.steering.probe
        if probe and self._is_probe_queued:
            self._accept_scores()
            results = results if probe.then_samples else []
        kept = [sampled for sampled in results if sampled][: self.steering.room]
        if len(results) > 1 and kept:
            self._record_drafts(accepted=len(kept) - 1, drafted=len(results) - 1)
        for sampled in kept:
            self._take(sampled)
            if self.steering.has_stopped or not self.steering.room:
                break
        if self._is_over:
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
        if tokens != [sampled.token] or self.steering.probe:
            self.needs_prefill = True
