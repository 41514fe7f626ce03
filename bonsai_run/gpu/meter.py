"""What `bench` reads off a card: its bandwidth, its sensors where NVML offers them, and a step's timeline."""

import time
import warnings
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np

from bonsai_run.engine import Meter
from bonsai_run.gpu import abi
from bonsai_run.gpu.memory import Stream
from bonsai_run.gpu.plan import Plan
from bonsai_run.gpu.step import Step

_LEAST_SECONDS = 0.5  # the energy counter moves about ten times a second
_DIE_SENSOR = 0  # NVML_TEMPERATURE_GPU, by number so as not to depend on the bindings' name for it


def read_bandwidth(stream: Stream) -> float:
    """The card's bytes a second when it does nothing but read."""
    data = stream.allocate(min(2 << 30, (stream.limit() - stream.held) // 2))
    passes = 8
    seconds = []
    args = abi.ReadArgs(data.address, data.size // 16, data.address)
    for _ in range(3):
        start = time.perf_counter()
        stream.launch(*[abi.Launch("decode.read_all", 2 * stream.device.card.multiprocessors, 1024, 0, args)] * passes)
        stream.synchronize()
        seconds.append(time.perf_counter() - start)
    stream.free(data)
    return data.size * passes / min(seconds)


class GpuMeter(Meter):
    """Making one loads NVML, which takes long enough for the card to go idle."""

    def __init__(self, stream: Stream, plan: Plan) -> None:
        self._device = stream.device
        self._plan = plan
        self.start()
        self.bandwidth = read_bandwidth(stream)

    def start(self) -> None:
        self._joules, self._started = self._energy(), time.perf_counter()

    def _read(self, reading: Callable[[Any, int], float]) -> float | None:
        try:
            from cuda.bindings import nvml

            nvml.init_v2()
            return reading(nvml, nvml.device_get_handle_by_pci_bus_id_v2(self._device.bus_id()))
        except Exception:  # older bindings, no library, or a card without the sensor: each has a class of its own
            return None

    def _energy(self) -> float | None:
        return self._read(lambda nvml, card: nvml.device_get_total_energy_consumption(card) / 1000)

    def _watts(self) -> float | None:
        """The whole card's mean since the start."""
        joules = self._energy()
        seconds = time.perf_counter() - self._started
        if joules is None or self._joules is None or seconds < _LEAST_SECONDS or joules <= self._joules:
            return None
        return (joules - self._joules) / seconds

    def read(self, depth: int) -> dict[str, float | None]:
        celsius = self._read(lambda nvml, card: nvml.device_get_temperature_v(card, _DIE_SENSOR))
        snapshot = self._plan.sequence.snapshot_bytes if depth else 0  # which only the benchmark needs
        return {"vram_bytes": self._device.in_use() - snapshot, "watts": self._watts(), "celsius": celsius}

    def step_bytes(self, position: int) -> int:
        return self._plan.step_bytes(position)


def read_timeline(step: Step) -> list[dict[str, Any]]:
    """For each kind of phase in the last step: microseconds from the end of the phase before it until
    the median block, and the last block, passed each stage."""
    ops = step.ops
    marks = step.stream.read(step.buffers["timeline"], np.int64, len(ops) * step.geometry.blocks * abi.MARKS)
    marks = marks.reshape(len(ops), -1, abi.MARKS)
    times = np.where(marks >= marks[..., :1], marks - marks[0, :, 0].min(), np.nan) / 1000  # idle blocks leave old ones
    worked = np.isfinite(times[..., 1])
    times[~worked & worked.any(axis=1, keepdims=True)] = np.nan
    ends = np.concatenate([[0], np.nanmax(times[..., -1], axis=1)])
    by_label = defaultdict(list)
    for op, phase, start in zip(ops, times, ends, strict=False):
        by_label[op.label].append(phase[:, 1:] - start)

    results = []
    with warnings.catch_warnings(action="ignore"):  # some phases skip some stages
        for label, phases in by_label.items():
            median, last = (statistic(phases, axis=1).mean(axis=0) for statistic in (np.nanmedian, np.nanmax))
            stages = {
                stage.name.lower(): f"{a:.2f} / {b:.2f}" if np.isfinite(b) else ""
                for stage, a, b in zip(list(abi.Stage)[1:], median, last, strict=True)
            }
            total = round(last[-1] * len(phases), 1)
            results.append({"phase": label, "count": len(phases), **stages, "total_us": total})
    return results
