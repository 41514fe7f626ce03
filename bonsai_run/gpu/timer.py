"""Times some of the engine's steps as they run, for `timing.StepTimes`."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

from bonsai_run.gpu.memory import Stream
from bonsai_run.timing import StepKind, StepTimes, Work

# A longer wait is a pause of the caller's. Counting it would turn drafts off for later answers too.
_MAX_HOST_DELAY_SECONDS = 0.02


class Timing(NamedTuple):
    """A step that is being timed between two events."""

    kind: StepKind
    start: Any
    end: Any
    extra_seconds: float  # How long the device waited for the host before it, less any setting up.
    passes: int = 1


class StepTimer:
    def __init__(self, stream: Stream, times: StepTimes) -> None:
        self._stream = stream
        self._device = stream.device
        self._times = times
        self._spare_events: list[Any] = []
        self._idle_since: float | None = None  # It is None while drafts keep the device busy.

    def _event(self) -> Any:
        if self._spare_events:
            return self._spare_events.pop()
        return self._stream.adopt(self._device.event(is_timed=True))

    def _hosts_delay(self) -> float:
        """Returns how long the device has waited for the host to prepare this step."""
        if self._idle_since is None:
            return 0.0
        seconds = time.perf_counter() - self._idle_since
        return seconds if seconds < _MAX_HOST_DELAY_SECONDS else 0.0

    def start(self, kind: StepKind, is_warm: bool) -> Timing | None:
        """Starts timing a step if one of its kind is due.

        A step that has just been set up is not `is_warm`, and the delay before it does not count.
        """
        if not self._times.is_due(kind):
            return None
        # Plain steps are queued ahead, but drafts need the tokens of the step before.
        delay = self._hosts_delay() if kind.work is not Work.PLAIN and is_warm else 0.0
        timing = Timing(kind, self._event(), self._event(), delay)
        self._device.record(timing.start, self._stream.handle)
        return timing

    def stop(self, timing: Timing | None) -> None:
        if timing:
            self._device.record(timing.end, self._stream.handle)

    def collect(self, timing: Timing | None) -> None:
        """Takes note that a step or a pass has ended, and of its time if it was timed."""
        self._idle_since = time.perf_counter()
        if timing:
            seconds = self._device.seconds_between(timing.start, timing.end)
            self._times.record(timing.kind, (seconds + timing.extra_seconds) / timing.passes)
            self._spare_events += [timing.start, timing.end]

    def time_drafting(self, queue: Callable[[], None], passes: int, depth: int) -> Timing | None:
        """Calls a function that queues passes of a draft model, and times those if that is due."""
        setup_seconds = self._device.setup_seconds
        timing = self.start(StepKind.of(Work.DRAFT, 1, depth), is_warm=True)
        queue()
        self.stop(timing)
        self._idle_since = None
        setup_seconds = self._device.setup_seconds - setup_seconds
        return timing and timing._replace(
            extra_seconds=timing.extra_seconds - setup_seconds, passes=passes
        )
