"""Times some of the engine's steps as they run, for `timing.StepTimes`."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from bonsai_run.gpu.memory import Stream
from bonsai_run.timing import StepKind, StepTimes, Work


class Timing(NamedTuple):
    """A step that is being timed between two events."""

    kind: StepKind
    start: Any
    end: Any
    idle_seconds: float  # How long the device waited for the host before the step.


class StepTimer:
    def __init__(self, stream: Stream, times: StepTimes) -> None:
        self._stream = stream
        self._device = stream.device
        self._times = times
        self._spare_events: list[Any] = []
        self._idle_since = 0.0

    def _event(self) -> Any:
        if self._spare_events:
            return self._spare_events.pop()
        return self._stream.adopt(self._device.event(is_timed=True))

    def start(self, kind: StepKind, is_warm: bool) -> Timing | None:
        """Starts timing a step if one of its kind is due.

        A step that has just been set up is not `is_warm`, and the delay before it does not count.
        """
        if not self._times.is_due(kind):
            return None
        # Plain steps are queued ahead, but drafts need the tokens of the step before.
        waits_for_host = kind.work is Work.VERIFY and is_warm
        idle_seconds = time.perf_counter() - self._idle_since if waits_for_host else 0.0
        timing = Timing(kind, self._event(), self._event(), idle_seconds)
        self._device.record(timing.start, self._stream.handle)
        return timing

    def stop(self, timing: Timing | None) -> None:
        if timing:
            self._device.record(timing.end, self._stream.handle)

    def collect(self, timing: Timing | None) -> None:
        """Takes note that a step has ended, and of its time if it was timed."""
        self._idle_since = time.perf_counter()
        if timing:
            seconds = self._device.seconds_between(timing.start, timing.end)
            self._times.record(timing.kind, seconds + timing.idle_seconds)
            self._spare_events += [timing.start, timing.end]

    @contextmanager
    def drafting(self, passes: int, depth: int) -> Iterator[None]:
        """Times a block that drafts and waits, without the time that it spends on setting up."""
        start = time.perf_counter() - self._device.setup_seconds
        yield
        self._idle_since = time.perf_counter()
        seconds = self._idle_since - self._device.setup_seconds - start
        if self._times.is_on:
            self._times.record(StepKind.of(Work.DRAFT, 1, depth), seconds / passes)
