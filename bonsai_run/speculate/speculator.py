"""Chooses among a sequence's drafters, and pauses those that do not pay.

Costs and gains are given in tokens: a round costs what plain steps would have given in its time.
"""

import math
from dataclasses import dataclass

from bonsai_run.engine import STEP_ROWS, WIDE_ROWS, Drafts
from bonsai_run.speculate.drafters import Drafter
from bonsai_run.timing import DraftCosts

MAX_PAUSE = 256  # tokens
_FIRST_PAUSE = 16
_MAX_CREDIT = 8.0
# Over a whole answer, a drafter may lose this much, and this much more for each token. So two
# drafters that are always wrong slow an answer of 500 tokens down by less than 3%.
_FIRST_ALLOWANCE = 3.0
_ALLOWANCE_PER_TOKEN = 0.006


@dataclass
class Pace:
    """Pauses a drafter whose rounds give fewer tokens than plain steps would.

    Each pause is twice as long as the last, until the drafter has paid well again. It lasts longer
    if the answer as a whole cannot afford another loss yet.
    """

    first_length: int  # The history's length when the answer began.
    credit: float = 4.0  # The tokens that the drafter has gained lately.
    total: float = 0.0  # And over the whole answer.
    pause: int = _FIRST_PAUSE
    resume_at: int = 0  # The history's length at which the pause ends.

    def record(self, gain: float, history_length: int) -> None:
        self.total += gain
        self.credit = min(self.credit + gain, _MAX_CREDIT)
        if self.credit == _MAX_CREDIT:
            self.pause = _FIRST_PAUSE
        elif self.credit < 0:
            self.credit = 1.0
            self.resume_at = history_length + self.pause
            self.pause = min(2 * self.pause, MAX_PAUSE)
        if gain < 0:
            overdraft = -(self.total + gain) - _FIRST_ALLOWANCE
            affordable_at = self.first_length + math.ceil(overdraft / _ALLOWANCE_PER_TOKEN)
            self.resume_at = max(self.resume_at, affordable_at)


class Speculator:
    """Holds one sequence's drafters. The first that is not paused and has a draft wins."""

    def __init__(self, drafters: list[Drafter], history_length: int) -> None:
        self._paces = [(drafter, Pace(history_length)) for drafter in drafters]
        # How many drafts are worth a wider step. Each draft that comes true in full doubles this.
        self.earned_drafts = 0
        self._round: tuple[Drafter, Pace, DraftCosts] | None = None  # It is being verified.

    def _unpaused(self, history: list[int], costs: DraftCosts) -> list[tuple[Drafter, Pace]]:
        return [
            (drafter, pace)
            for drafter, pace in self._paces
            if not drafter.is_paced or (pace.resume_at <= len(history) and costs.is_known)
        ]

    def is_ready(self, history: list[int], costs: DraftCosts) -> bool:
        return any(drafter.is_ready(history) for drafter, _ in self._unpaused(history, costs))

    def draft(self, history: list[int], limit: int, room: int, costs: DraftCosts) -> Drafts:
        """Returns up to `limit` drafts for the next step. No guess may go over `room` tokens."""
        self.earned_drafts = 0
        for drafter, pace in self._unpaused(history, costs):
            drafts = drafter.draft(history, limit, room, costs)
            if drafts:
                self._round = drafter, pace, costs
                return drafts
            if drafter.is_paced and drafter.passes:
                pace.record(-costs.of_drafting(drafter.passes), len(history))
        return []

    def record(self, accepted: int, drafted: int, history_length: int) -> None:
        """Takes note of how many tokens of the last draft were accepted."""
        came_true = accepted == drafted and drafted >= STEP_ROWS - 1
        self.earned_drafts = min(2 * drafted + 1, WIDE_ROWS - 1) if came_true else 0
        assert self._round
        drafter, pace, costs = self._round
        if drafter.is_paced:
            cost = costs.of_drafting(drafter.passes) + costs.of_verifying(drafted)
            pace.record(accepted - cost, history_length)

    def learn(self, history: list[int]) -> None:
        for drafter, _ in self._paces:
            drafter.learn(history)
