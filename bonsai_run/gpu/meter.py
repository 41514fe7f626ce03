"""Reads a card's bandwidth, its sensors and a step's timeline, for `bench`."""

import time
import warnings
from collections import defaultdict
from typing import Any

import numpy as np

from bonsai_run.engine import Meter
from bonsai_run.gpu import abi
from bonsai_run.gpu.memory import Stream
from bonsai_run.gpu.plan import Plan
from bonsai_run.gpu.step import NarrowStep

_LEAST_SECONDS = 0.5  # The energy counter moves only about ten times a second.
_DIE_SENSOR = 0  # NVML_TEMPERATURE_GPU, whose name varies between versions of the bindings.


def read_bandwidth(stream: Stream) -> float:
    """Returns the card's bytes a second when it does nothing but read."""
    data = stream.allocate(min(2 << 30, (stream.limit() - stream.held) // 2))
    passes = 8
    seconds = []
    args = abi.ReadArgs(data.address, data.size // 16, data.address)
    launch = abi.Launch("decode.read_all", 2 * stream.device.card.multiprocessors, 1024, 0, args)
    for _ in range(3):
        start = time.perf_counter()
        stream.launch(*[launch] * passes)
        stream.synchronize()
        seconds.append(time.perf_counter() - start)
    stream.free(data)
    return data.size * passes / min(seconds)


class GpuMeter(Meter):
    """Reads sensors through NVML. Loading that lets the card go idle, so make a meter early."""

    def __init__(self, stream: Stream, plan: Plan) -> None:
        self._device = stream.device
        self._plan = plan
        self.start()
        self.bandwidth = read_bandwidth(stream)

    def start(self) -> None:
        self._joules = self._energy()
        self._started = time.perf_counter()

    def _energy(self) -> float | None:
        return self._device.read_nvml(
            lambda nvml, card: nvml.device_get_total_energy_consumption(card) / 1000
        )

    def _watts(self) -> float | None:
        """Returns the whole card's mean power since `start`."""
        joules = self._energy()
        seconds = time.perf_counter() - self._started
        if (
            joules is None
            or self._joules is None
            or seconds < _LEAST_SECONDS
            or joules <= self._joules
        ):
            return None
        return (joules - self._joules) / seconds

    def read(self, depth: int) -> dict[str, float | None]:
        celsius = self._device.read_nvml(
            lambda nvml, card: nvml.device_get_temperature_v(card, _DIE_SENSOR)
        )
        # Only the benchmark needs a snapshot, so it is not counted.
        snapshot = self._plan.sequence.snapshot_bytes if depth else 0
        return {
            "vram_bytes": self._device.used_bytes() - snapshot,
            "watts": self._watts(),
            "celsius": celsius,
        }

    def step_bytes(self, position: int) -> int:
        return self._plan.step_bytes(position)

    def round_bytes(self, position: int, drafts: int, uses_short_head: bool) -> int:
        return self._plan.round_bytes(position, drafts, uses_short_head)


def read_timeline(step: NarrowStep) -> list[dict[str, Any]]:
    """Returns the timeline of the last step, averaged over the phases of each kind.

    Times are in microseconds from the end of the phase before, until the median block and the last
    block passed each mark.
    """
    ops = step.ops
    count = len(ops) * step.geometry.blocks * abi.MARKS
    marks = step.stream.read(step.buffers["timeline"], np.int64, count)
    marks = marks.reshape(len(ops), -1, abi.MARKS)
    is_fresh = marks >= marks[..., :1]  # A block that had no work leaves its old marks.
    times = np.where(is_fresh, marks - marks[0, :, 0].min(), np.nan) / 1000
    worked = np.isfinite(times[..., 1])
    times[~worked & worked.any(axis=1, keepdims=True)] = np.nan
    ends = np.concatenate([[0], np.nanmax(times[..., -1], axis=1)])
    by_label = defaultdict(list)
    for op, phase, start in zip(ops, times, ends, strict=False):
        by_label[op.label].append(phase[:, 1:] - start)

    results = []
    with warnings.catch_warnings(action="ignore"):  # Some phases skip some marks.
        for label, phases in by_label.items():
            median = np.nanmedian(phases, axis=1).mean(axis=0)
            last = np.nanmax(phases, axis=1).mean(axis=0)
            by_mark = {
                mark.name.lower(): f"{a:.2f} / {b:.2f}" if np.isfinite(b) else ""
                for mark, a, b in zip(list(abi.Mark)[1:], median, last, strict=True)
            }
            total = round(last[-1] * len(phases), 1)
            results.append({"phase": label, "count": len(phases), **by_mark, "total_us": total})
    return results
