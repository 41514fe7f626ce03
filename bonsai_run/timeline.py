"""Where a decode step's time goes, from the clock readings that the kernel leaves when asked to."""

import warnings
from collections import defaultdict
from typing import Any

import numpy as np

from bonsai_run import gpu_abi as abi
from bonsai_run.errors import BonsaiError
from bonsai_run.gpu_engine import GpuEngine
from bonsai_run.model import Model

STAGES = ("arrived", "prepared", "computed", "posted")


def measure_timeline(model: Model, depth: int, count: int) -> list[dict[str, Any]]:
    engine, _ = model.start(depth + count, timeline=True)
    if not isinstance(engine, GpuEngine):
        raise BonsaiError("--timeline needs a GPU, and no speculation")
    list(engine.run([0] * (depth + 1), count))
    return read_timeline(engine)


def read_timeline(engine: GpuEngine) -> list[dict[str, Any]]:
    """For each kind of phase in the last step: microseconds from the end of the phase before it until
    the median block, and the last block, passed each stage."""
    ops = engine.plan.ops
    marks = engine.read("timeline", np.int64, len(ops) * engine.geometry.blocks * abi.MARKS)
    marks = marks.reshape(len(ops), -1, abi.MARKS)
    times = np.where(marks >= marks[..., :1], marks - marks[0, :, 0].min(), np.nan) / 1000  # idle blocks leave old ones
    worked = np.isfinite(times[..., 1])
    times[~worked & worked.any(axis=1, keepdims=True)] = np.nan
    ends = np.concatenate([[0], np.nanmax(times[..., -1], axis=1)])
    by_label = defaultdict(list)
    for op, phase, start in zip(ops, times, ends, strict=False):
        by_label[op.label].append(phase[:, 1:] - start)

    rows = []
    with warnings.catch_warnings(action="ignore"):  # some phases skip some stages
        for label, phases in by_label.items():
            median, last = (statistic(phases, axis=1).mean(axis=0) for statistic in (np.nanmedian, np.nanmax))
            stages = {
                stage: f"{a:.2f} / {b:.2f}" if np.isfinite(b) else ""
                for stage, a, b in zip(STAGES, median, last, strict=True)
            }
            rows.append({"phase": label, "count": len(phases), **stages, "total_us": round(last[-1] * len(phases), 1)})
    return rows
