"""The token loop. Jobs turn into rows, rows share steps, and steps stay queued unless a draft needs the last token."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np

from bonsai_run.engine import NO_TOKEN, Draw, Engine, LogitsSink, Pick, Progress, Row, Sequence, Ticket, ignore
from bonsai_run.errors import NotFiniteError
from bonsai_run.files.packs import Floats
from bonsai_run.sampling import Mask
from bonsai_run.speculate import Drafts


class Job:
    """One sequence being continued. Between steps its owner takes the `picks`, and may change `room`.

    `pending` tokens are read as a prompt, unless `decodes` says that its one token goes through a step.
    """

    def __init__(
        self,
        sequence: Sequence,
        pending: list[int],
        room: int,
        draw: Draw | None = None,
        *,
        decodes: bool = False,
        drafts: Drafts | None = None,
        on_logits: LogitsSink | None = None,
        progress: Progress = ignore,
    ) -> None:
        self.sequence = sequence
        self.drafts = drafts
        self.on_logits = on_logits
        self.progress = progress
        self.draw = replace(draw or Draw(), with_logits=on_logits is not None)
        self.history = sequence.tokens + pending  # the last of these has not been run
        self.must_read = not decodes
        self.room = room  # picks that may still be made
        self.picks: deque[Pick] = deque()
        self.picked = 0  # that the owner has taken
        self.tickets = 0  # that are out with rows of this job's
        self.awaits_pick = False  # that the device will not pass on to a queued row by itself
        self.started_at = self.first_pick_at = 0.0
        self.mask: Callable[[list[int], list[int]], Mask] | None = None  # of what follows the history and some drafts
        self.pauses: dict[int, Callable[[], None]] = {}  # what to do when reading has reached each of these lengths

    @property
    def is_busy(self) -> bool:
        return self.must_read or self.room > 0 or not self.first_pick_at

    def end(self) -> None:
        """Rows that are still queued run, but give no picks."""
        self.room, self.must_read = 0, False
        if self.drafts:
            self.drafts.finish(self.history)

    def force(self, tokens: list[int]) -> None:
        """Appends tokens that the model did not pick. No later pick may be under way: `room` or a halt sees to that."""
        self.history += tokens
        self.must_read, self.progress = True, ignore

    def can_be_queued(self, spare: int) -> bool:
        if not self.tickets:
            return True
        return not self.awaits_pick and not (spare and self.drafts and self.drafts.is_ready(self.history))

    def read(self, engine: Engine) -> None:
        start, end = len(self.sequence.tokens), len(self.history)
        self.must_read = False
        self.awaits_pick = False
        self.started_at = self.started_at or time.perf_counter()

        def report(first: int, last: int, what: str, share: float) -> None:
            self.progress(what, (first - start + share * (last - first)) / (end - start))

        for first, last in pairwise((start, *self.pauses, end)):
            engine.read(self.sequence, self.history[first:last], self.on_logits, partial(report, first, last))
            self.pauses.pop(last, ignore)()

    def row(self, token: int | None, drafts: list[int], settle: Callable[[], None]) -> Row:
        """`drafts` end with this row's own token. `settle` collects the steps before it."""

        def mask() -> Mask:
            settle()
            assert self.mask
            return self.mask(self.history, drafts)

        return Row(self.sequence, token, self.draw, mask if self.mask else None)

    def rows(self, spare: int, jobs: int, settle: Callable[[], None]) -> list[Row]:
        if self.tickets:
            return [self.row(None, [], settle)]
        limit = min(spare, self.room - 1)
        draft = self.drafts.draft(self.history, limit, self.room - 1, jobs) if self.drafts and limit else []
        self.awaits_pick = bool(draft)
        return [self.row(token, draft[:index], settle) for index, token in enumerate((self.history[-1], *draft))]

    def accept(self, results: list[Pick | None]) -> None:
        self.tickets -= 1
        self.first_pick_at = self.first_pick_at or time.perf_counter()
        picks = [pick for pick in results if pick][: self.room]
        for pick in picks:
            self.picks.append(pick)
            if pick.token == NO_TOKEN:
                self.room = 0
                return
            self.history.append(pick.token)
            self.room -= 1
            self.awaits_pick |= pick.token in self.draw.halts
        if self.drafts and len(results) > 1 and picks:
            self.drafts.record(self.history, len(results) - 1, len(picks))

    def next_pick(self) -> Pick:
        """The oldest pick that the owner has not seen. Its logits go to `on_logits`."""
        pick, self.picked = self.picks.popleft(), self.picked + 1
        if pick.token == NO_TOKEN:
            raise NotFiniteError
        if self.on_logits and pick.logits is not None:
            self.on_logits(pick.logits[None])
        return pick


class Decoder:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._queue: deque[tuple[Ticket, list[tuple[Job, int]]]] = deque()  # with each job's count of rows

    def step(self, jobs: list[Job]) -> None:
        """Queues what it can for these jobs, then waits for the oldest step."""
        # A place that falls free is wasted in every step that is already queued.
        depth = self.engine.depth if len(jobs) == 1 else min(2, self.engine.depth)
        while len(self._queue) < depth and (self._read(jobs) or self._submit(jobs)):
            if any(job.picks for job in jobs):  # a mask has waited for them
                return
        if self._queue:
            self._collect()

    def drain(self) -> None:
        while self._queue:
            self._collect()

    def _read(self, jobs: list[Job]) -> bool:
        if not (job := next((job for job in jobs if job.must_read and not job.tickets), None)):
            return False
        try:
            job.read(self.engine)
        except NotFiniteError:
            self._enqueue(lambda: [Pick(NO_TOKEN)], [(job, 1)])
            job.room, job.awaits_pick = 1, True
        else:  # with no room too: it times the prompt
            self._enqueue(self.engine.pick(job.row(None, [], self.drain)), [(job, 1)])
        return True

    def _submit(self, jobs: list[Job]) -> bool:
        """A step costs much the same however full it is, so all jobs wait for one that needs its last pick."""
        wanting = [job for job in jobs if job.tickets < job.room and not job.must_read]
        wanting = sorted(wanting, key=lambda job: (job.tickets, -job.room))[: self.engine.width]
        spare = self.engine.width - len(wanting)
        if not wanting or not all(job.can_be_queued(spare) for job in wanting):
            return False
        rows: list[Row] = []
        shares = []
        for index, job in enumerate(wanting):
            own = job.rows(-(-spare // (len(wanting) - index)), len(wanting), self.drain)
            spare -= len(own) - 1
            rows += own
            shares.append((job, len(own)))
        self._enqueue(self.engine.submit(rows), shares)
        return True

    def _enqueue(self, ticket: Ticket, shares: list[tuple[Job, int]]) -> None:
        self._queue.append((ticket, shares))
        for job, _ in shares:
            job.tickets += 1

    def _collect(self) -> None:
        ticket, shares = self._queue.popleft()
        results = ticket()
        for job, count in shares:
            job.accept(results[:count])
            del results[:count]


def run(engine: Engine, *jobs: Job) -> list[list[int]]:
    """Takes jobs to their end, and returns each one's tokens."""
    decoder, tokens = Decoder(engine), [list[int]() for _ in jobs]
    while any(job.is_busy for job in jobs):
        decoder.step(list(jobs))
        for job, own in zip(jobs, tokens, strict=True):
            own += [job.next_pick().token for _ in range(len(job.picks))]
    return tokens


def force_logits(
    engine: Engine, sequence: Sequence, tokens: list[int], read: int, progress: Progress = ignore
) -> Floats:
    """Appends tokens, and returns a row of logits for each. The first `read` go in as a prompt, the rest by steps."""
    rows: list[Floats] = []
    if read:
        engine.read(sequence, tokens[:read], rows.append, progress)
    for token in tokens[read:]:
        run(engine, Job(sequence, [token], 1, decodes=True, on_logits=rows.append))
    return np.concatenate(rows)


def logits_of(engine: Engine, tokens: list[int], read: int | None = None, progress: Progress = ignore) -> Floats:
    """The same for a new sequence, by default all as a prompt."""
    sequence = engine.open(len(tokens))
    try:
        return force_logits(engine, sequence, tokens, len(tokens) if read is None else read, progress)
    finally:
        sequence.close()
