"""Counts a job's finished items, for its progress bar and its summary."""

import math
import time
from dataclasses import dataclass, field
from datetime import timedelta

from bonsai_run.cli.frontend import ItemOutcome

_BAR_WIDTH = 16
_MAX_NAMED_FAILURES = 20


@dataclass
class JobProgress:
    unit: str  # "lines", "rows" or "files"
    total: int | None = None
    kept: int = 0  # Items whose answers come from an earlier run.
    done: int = 0
    tokens: int = 0
    failed: int = 0
    cut: int = 0  # Answers that the user's own limit cut.
    _failed_names: list[str] = field(default_factory=list)
    _started_at: float = field(default_factory=time.monotonic)

    def add(self, name: int | str, outcome: ItemOutcome) -> None:
        self.done += 1
        self.tokens += outcome.token_count
        self.cut += outcome.is_cut_by_user
        if outcome.error:
            self.failed += 1
            if self.failed <= _MAX_NAMED_FAILURES:
                self._failed_names.append(repr(name))

    def _per_second(self, count: int) -> float:
        return count / max(time.monotonic() - self._started_at, 1e-9)

    def summary(self) -> str:
        of_total = f"/{self.total}" if self.total else ""
        kept = f" ({self.kept} kept)" if self.kept else ""
        return (
            f"{self.kept + self.done}{of_total} {self.unit} done{kept}, {self.failed} failed, "
            f"{self._per_second(self.done):.1f} {self.unit}/s, "
            f"{self._per_second(self.tokens):.0f} tok/s"
        )

    def bar(self) -> str:
        """Returns the summary, behind a bar and the time left if the total is known."""
        if not self.total:
            return self.summary()
        left = max(0, self.total - self.kept - self.done)
        filled = _BAR_WIDTH - math.ceil(_BAR_WIDTH * left / self.total)
        time_left = ""
        if self.done:
            time_left = f"{timedelta(seconds=round(left / self._per_second(self.done)))} left, "
        return f"[{'#' * filled:-<{_BAR_WIDTH}}] {time_left}{self.summary()}"

    def failures(self) -> str:
        """Returns the message that names the failed items."""
        unnamed = self.failed - len(self._failed_names)
        names = ", ".join(self._failed_names) + (f" and {unnamed} more" if unnamed else "")
        return f"{self.failed} of {self.kept + self.done} {self.unit} failed: {names}"
