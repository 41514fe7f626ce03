"""How far a job has come: its progress bar and its summary."""

import time
from dataclasses import dataclass, field
from datetime import timedelta

_BAR = 16  # characters
_MOST_NAMED = 20  # failed items


@dataclass
class Tally:
    unit: str  # "lines" or "files"
    total: int | None = None
    kept: int = 0  # from an earlier run
    done: int = 0
    tokens: int = 0
    failed: int = 0
    cut: int = 0  # by a limit that the user gave
    _names: list[str] = field(default_factory=list)
    _started: float = field(default_factory=time.monotonic)

    def fail(self, name: int | str) -> None:
        self.failed += 1
        if self.failed <= _MOST_NAMED:
            self._names.append(repr(name))

    def _rate(self) -> float:
        return self.done / max(time.monotonic() - self._started, 1e-9)

    def summary(self) -> str:
        seconds = max(time.monotonic() - self._started, 1e-9)
        kept = f" ({self.kept} kept)" if self.kept else ""
        count = f"{self.kept + self.done}{f'/{self.total}' if self.total else ''} {self.unit} done{kept}"
        return f"{count}, {self.failed} failed, {self._rate():.1f} {self.unit}/s, {self.tokens / seconds:.0f} tok/s"

    def progress(self) -> str:
        if not self.total:
            return self.summary()
        left = max(0, self.total - self.kept - self.done)
        filled = _BAR - -(-_BAR * left // self.total)
        time_left = f"{timedelta(seconds=round(left / self._rate()))} left, " if self.done else ""
        return f"[{'#' * filled:-<{_BAR}}] {time_left}{self.summary()}"

    def failures(self) -> str:
        more = f" and {self.failed - _MOST_NAMED} more" if self.failed > _MOST_NAMED else ""
        return f"{self.failed} of {self.kept + self.done} {self.unit} failed: {', '.join(self._names)}{more}"
