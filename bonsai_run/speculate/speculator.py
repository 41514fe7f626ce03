"""Chooses among a sequence's drafters, and pauses those that do not pay.

Costs and gains are given in plain decode steps, each of which is worth one token.
"""

from dataclasses import dataclass

from bonsai_run.engine import STEP_ROWS, WIDE_ROWS
from bonsai_run.speculate.drafters import VERIFY_COST, Drafter

MAX_PAUSE = 256  # tokens
_FIRST_PAUSE = 16
_MAX_CREDIT = 8.0
_DOUBLING_DEPTH = 65536  # At this many tokens of context, attention has doubled a round's cost.


@dataclass
class Pace:
    """Pauses a drafter whose rounds give fewer tokens than plain steps would.

    Each pause is twice as long as the last, until the drafter has paid well again.
    """

    credit: float = 4.0  # The tokens that the drafter has gained lately.
    pause: int = _FIRST_PAUSE
    resume_at: int = 0  # The history's length at which the pause ends.

    def record(self, gain: float, history_length: int) -> None:
        self.credit = min(self.credit + gain, _MAX_CREDIT)
        if self.credit == _MAX_CREDIT:
            self.pause = _FIRST_PAUSE
        elif self.credit < 0:
            self.credit = 1.0
            self.resume_at = history_length + self.pause
            self.pause = min(2 * self.pause, MAX_PAUSE)


class Speculator:
    """Holds one sequence's drafters. The first that is not paused and has a draft wins."""

    def __init__(self, drafters: list[Drafter]) -> None:
        self._paced = [(drafter, Pace()) for drafter in drafters]
        # How many drafts are worth a wider step. Each draft that comes true in full doubles this.
        self.earned_drafts = 0
        self._round_pace = Pace()  # These two describe the draft that is being verified.
        self._round_cost = 0.0

    def _unpaused(self, history: list[int]) -> list[tuple[Drafter, Pace]]:
        return [(drafter, pace) for drafter, pace in self._paced if pace.resume_at <= len(history)]

    def is_ready(self, history: list[int]) -> bool:
        return any(drafter.is_ready(history) for drafter, _ in self._unpaused(history))

    def draft(self, history: list[int], limit: int, room: int, tasks_in_step: int) -> list[int]:
        """Returns up to `limit` drafts for the next step. No guess may go over `room` tokens."""
        self.earned_drafts = 0
        depth_factor = 1 + min(len(history) / _DOUBLING_DEPTH, 1)
        for drafter, pace in self._unpaused(history):
            drafts = drafter.draft(history, limit, room)
            # Every task of the step waits for the drafting.
            cost = tasks_in_step * drafter.cost
            # Verifying costs extra only where the step would otherwise have had one row.
            if drafts and tasks_in_step == 1:
                cost += VERIFY_COST * (1 + len(drafts) // STEP_ROWS)
            cost *= depth_factor
            if drafts:
                self._round_pace = pace
                self._round_cost = cost
                return drafts
            if drafter.cost > 0:
                pace.record(-cost, len(history))
        return []

    def record(self, accepted: int, drafted: int, history_length: int) -> None:
        """Takes note of how many tokens of the last draft were accepted."""
        came_true = accepted == drafted and drafted >= STEP_ROWS - 1
        self.earned_drafts = min(2 * drafted + 1, WIDE_ROWS - 1) if came_true else 0
        self._round_pace.record(accepted - self._round_cost, history_length)

    def learn(self, history: list[int]) -> None:
        for drafter, _ in self._paced:
            drafter.learn(history)
