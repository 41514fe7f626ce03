"""Gives generations their sequences and jobs, and runs many of them at once, in order."""

from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from bonsai_run.decode import Decoder, Job
from bonsai_run.engine import Progress, ignore
from bonsai_run.errors import BonsaiError, OutOfMemoryError
from bonsai_run.generate import CUT_OFF, Generation
from bonsai_run.reuse import SequencePool, Slot, choose_cuts
from bonsai_run.speculate import Drafters

_WINDOW = 256  # lines from the oldest that is unfinished to the newest that has been read
_LOOK_AHEAD = 8  # lines that wait, and show where prompts will differ
_NEAR_END, _LONG_GAP = 256, 1024  # tokens: an unmarked long text is likely to be followed by another question

# The next generation of a batch. Unless it is told to wait it may give None; after the last it raises StopIteration.
Source = Callable[[bool], Generation | None]


class _Running(NamedTuple):
    generation: Generation
    job: Job
    slot: Slot


class Scheduler:
    """`context` is the user's, or 0 for as much as a prompt and its answer need."""

    def __init__(self, decoder: Decoder, pool: SequencePool, drafters: Drafters, context: int, limit: int) -> None:
        self.decoder = decoder
        self.pool = pool
        self._drafters = drafters
        self._context = context
        self._limit = limit
        self.running: list[_Running] = []
        self.resets = 0

    def close(self) -> None:
        """Ends all that runs, without waiting for the engine."""
        self.resets += 1
        for generation, _, slot in self.running:
            generation.close()
            slot.is_busy = False
        self.running.clear()

    def reset(self) -> None:
        self.close()
        self.decoder.drain()

    def _ends(self, generation: Generation, tokens: np.ndarray, waiting: list[Generation]) -> list[int]:
        prompt = generation.prompt
        ends = [
            *prompt.shared_ends,
            *self.pool.likely_ends(tokens, (np.array(g.prompt_tokens, np.int32) for g in waiting)),
        ]
        if not waiting:  # else the next prompts are known
            is_unmarked = prompt.last_turn_end - max(ends, default=0) > _LONG_GAP
            ends.append(prompt.last_turn_end)
            if is_unmarked:
                ends.append(prompt.last_turn_end - _NEAR_END)
        return ends

    def start(
        self, generation: Generation, waiting: list[Generation], keeps: bool = True, progress: Progress = ignore
    ) -> None:
        """It raises OutOfMemoryError if the generation does not fit beside those that run."""
        engine, length = self.decoder.engine, len(generation.prompt_tokens)
        wanted = min(length + generation.most_tokens, self._limit)
        context = min(wanted, engine.fit(self._context or generation.least_context, self._context or wanted))
        tokens = np.array(generation.prompt_tokens if generation.may_resume else [], np.int32)
        ends = self._ends(generation, tokens, waiting) if keeps and generation.may_resume else []
        slot = self.pool.take(tokens, context)
        sequence = slot.sequence
        request = generation.request
        guide = generation.guide
        slot.is_conversation = bool(request.messages)
        drafts = self._drafters.for_sequence(engine, sequence, guide if engine.verifies else None)
        pending = generation.prompt_tokens[len(sequence.tokens) :]
        job = Job(sequence, pending, 0, generation.draw, drafts=drafts, on_logits=request.on_logits, progress=progress)
        job.mask = guide.mask if guide else None
        job.pauses = dict.fromkeys(choose_cuts(ends, len(sequence.tokens), length, engine.grain), slot.keep)
        self.running.append(_Running(generation, job, slot))
        generation.start(job, context - length, partial(self.decoder.step, [job]))

    def step(self) -> None:
        self.decoder.step([job for _, job, _ in self.running])
        for entry in list(self.running):
            if not entry.generation.is_over:
                entry.generation.take_picks()
            if entry.generation.is_over and not entry.job.tickets:
                entry.slot.is_busy = False
                self.running.remove(entry)


class Batch:
    """Iterate over it for each generation once it and all before it are over. One that fails has an `error`."""

    def __init__(
        self, scheduler: Scheduler, source: Source, parallel: int | None, on_step: Callable[[], None] = ignore
    ) -> None:
        self._scheduler = scheduler
        self._source = source
        self._on_step = on_step
        self._parallel = min(parallel or _WINDOW, scheduler.decoder.engine.width)
        self._resets = scheduler.resets
        self._is_full = False
        self._is_read = False
        self._failure: Exception | None = None  # of the source, which waits for the lines before it
        self._waiting: deque[Generation] = deque()
        self._unreported: deque[Generation] = deque()

    def _read_ahead(self) -> None:
        """A line a step is enough, once two wait: the GPU does not wait for the tokenizer."""
        while not self._is_read and len(self._waiting) < _LOOK_AHEAD and len(self._unreported) < _WINDOW:
            try:
                if not (generation := self._source(not self._unreported)):
                    return
            except Exception as error:
                self._is_read = True
                self._failure = None if isinstance(error, StopIteration) else error
                return
            self._unreported.append(generation)
            if not generation.is_over:
                self._waiting.append(generation)
            if len(self._waiting) >= 2:
                return

    def _admit(self) -> None:
        """One at a time, so that each can use the snapshots of the one before."""
        running = self._scheduler.running
        if (
            not self._waiting
            or self._is_full
            or len(running) >= self._parallel
            or any(job.must_read for _, job, _ in running)
        ):
            return
        generation, *others = self._waiting
        try:
            self._scheduler.start(generation, others)
        except OutOfMemoryError as error:
            self._is_full = bool(running)
            if running:
                return
            generation.fail(str(error))
        self._waiting.popleft()

    def __iter__(self) -> Iterator[Generation]:
        scheduler = self._scheduler
        while self._unreported or not self._is_read:
            if scheduler.resets != self._resets:
                raise BonsaiError(CUT_OFF)
            self._read_ahead()
            self._admit()
            if count := len(scheduler.running):
                scheduler.step()
                self._is_full &= len(scheduler.running) == count
                self._on_step()
            while self._unreported and self._unreported[0].is_over and scheduler.resets == self._resets:
                yield self._unreported.popleft()
        if self._failure:
            raise self._failure
