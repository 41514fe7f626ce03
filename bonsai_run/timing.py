"""What each kind of step takes on the card in use. It paces drafts, and never changes a bit.

Cards differ too much for constants: a step of two rows costs 1.1 steps of one row on one card, and
3.6 on another.
"""

from collections import Counter, defaultdict, deque
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

_KEPT_SAMPLES = 4  # The least of these counts, because disturbances only ever add time.
_EAGER_SAMPLES = 3  # After this many of a kind,
_SAMPLING_PERIOD = 16  # only one in this many is timed.
_FIRST_DEPTH_CLASS = 1024  # Each later class of depths is twice as large as the one before.
_LEAST_SECONDS = 1e-6
# The CPU is not timed. Drafts gain nothing there, and these costs only make wrong ones pause.
_UNTIMED_PASS_COST = 0.2
_UNTIMED_VERIFY_COST = 0.5


class Work(Enum):
    PLAIN = auto()  # A decode step without drafts.
    VERIFY = auto()  # A decode step with drafts, and the host's delay before it.
    DRAFT = auto()  # One pass of the draft model.


class StepKind(NamedTuple):
    work: Work
    rows: int
    depth_class: int

    @classmethod
    def of(cls, work: Work, rows: int, depth: int) -> "StepKind":
        """`depth` is the mean length of the step's sequences."""
        return cls(work, rows, (depth // _FIRST_DEPTH_CLASS).bit_length())


class StepTimes:
    """Holds the latest times of each kind of step. Unless it `is_on`, none is timed."""

    def __init__(self, is_on: bool) -> None:
        self.is_on = is_on
        self._counts = Counter[StepKind]()
        self._samples: dict[StepKind, deque[float]] = defaultdict(
            lambda: deque(maxlen=_KEPT_SAMPLES)
        )
        self._seconds: dict[StepKind, float] = {}

    def is_due(self, kind: StepKind) -> bool:
        """Counts a step, and returns whether it should be timed."""
        if not self.is_on:
            return False
        self._counts[kind] += 1
        is_new = len(self._samples[kind]) < _EAGER_SAMPLES
        return is_new or self._counts[kind] % _SAMPLING_PERIOD == 0

    def record(self, kind: StepKind, seconds: float) -> None:
        self._samples[kind].append(max(seconds, _LEAST_SECONDS))
        self._seconds[kind] = min(self._samples[kind])

    def seconds(self, work: Work, rows: int, depth: int) -> float:
        """Returns a step's time, or that of the next narrower one that was timed, or else 0.

        The guess errs on the low side, so a kind that may be cheap is tried, and thereby timed.
        """
        depth_class = StepKind.of(work, rows, depth).depth_class
        for narrower in range(rows, 0, -1):
            seconds = self._seconds.get(StepKind(work, narrower, depth_class))
            if seconds:
                return seconds
        return 0.0

    def best_rows(self, choices: tuple[int, ...], depth: int) -> int:
        """Returns the choice whose plain step takes the least time for each row."""
        if not self.is_on:
            return max(choices)
        return min(choices, key=lambda rows: (self.seconds(Work.PLAIN, rows, depth) / rows, rows))


@dataclass
class DraftCosts:
    """What drafts cost a step of `tasks` tasks, in the tokens that plain steps would have given."""

    times: StepTimes
    tasks: int
    depth: int
    drafts: int = 0  # Of all tasks together. It is known once the step has been queued.

    @property
    def _plain_seconds(self) -> float:
        return self.times.seconds(Work.PLAIN, self.tasks, self.depth)

    @property
    def is_known(self) -> bool:
        """False until a plain step has been timed, since nothing can be compared before that."""
        return not self.times.is_on or self._plain_seconds > 0

    def _in_tokens(self, seconds: float) -> float:
        if seconds <= 0 or not self.is_known:
            return 0.0
        return self.tasks * seconds / self._plain_seconds

    def of_drafting(self, passes: int) -> float:
        if not self.times.is_on:
            return _UNTIMED_PASS_COST * passes
        return self._in_tokens(passes * self.times.seconds(Work.DRAFT, 1, self.depth))

    def of_verifying(self, drafts: int) -> float:
        """Returns one task's share. Until the step is queued, all tasks are taken to be alike."""
        if not self.times.is_on:
            return _UNTIMED_VERIFY_COST
        all_drafts = self.drafts or self.tasks * drafts
        seconds = self.times.seconds(Work.VERIFY, self.tasks + all_drafts, self.depth)
        return self._in_tokens(seconds - self._plain_seconds) * drafts / all_drafts
