"""Measures prompt and decode speed as llama-bench does."""

import statistics
import time
from collections.abc import Iterator
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import numpy as np

from bonsai_run import gpu_abi as abi
from bonsai_run.engine import Engine
from bonsai_run.gpu_engine import GpuEngine
from bonsai_run.model import Model
from bonsai_run.sampling import GREEDY, Sampling
from bonsai_run.speculate import Speculator

if TYPE_CHECKING:
    from bonsai_run.gpu_driver import Device

Row = dict[str, Any]


def read_bandwidth(device: "Device") -> float:
    """The card's bytes a second when it does nothing but read."""
    size, passes = min(2 << 30, device.memory()[0] // 2), 8
    with ExitStack() as stack:
        stack.callback(device.free, data := device.allocate(size))
        stack.callback(device.free, stream := device.stream())
        kernel, job, seconds = device.kernel("decode.read_all"), abi.Read(data, size // 16, data), []
        for _ in range(3):
            start = time.perf_counter()
            for _ in range(passes):
                device.launch(kernel, 2 * device.card.multiprocessors, 1024, 0, job, stream)
            device.synchronize(stream)
            seconds.append(time.perf_counter() - start)
    return size * passes / min(seconds)


def _seconds(engine: Engine, context: int, past: list[int], prompt: list[int], count: int, sampling: Sampling) -> float:
    engine.reset(context)
    if past:
        list(engine.run(past, 0))
    start = time.perf_counter()
    list(engine.run(prompt, count, sampling))
    return time.perf_counter() - start


def measure(
    model: Model,
    prompts: list[int],
    counts: list[int],
    depths: list[int],
    repetitions: int,
    sampling: Sampling = GREEDY,
) -> Iterator[Row]:
    """A prompt test ends with its first token. A decode test is that many steps, each token reaching the host."""
    checkpoint = model.checkpoint
    tests = [(size, 0) for size in prompts if size] + [(0, size) for size in counts if size]
    engine, context = model.start(max(depths) + max(prompts + counts))
    engine = engine.engine if isinstance(engine, Speculator) else engine  # these tests never speculate
    gpu = engine if isinstance(engine, GpuEngine) else None
    bandwidth = read_bandwidth(gpu.device) if gpu else None
    tokens = np.random.default_rng(0).integers(0, checkpoint.config.vocabulary, context).tolist()
    for depth in depths:
        for n_prompt, n_gen in tests:
            prompt = tokens[depth : depth + (n_prompt or 1)]
            _seconds(engine, context, [], prompt[: 2 * abi.BATCH], min(n_gen, 8) or 1, sampling)  # warm-up
            samples = [
                _seconds(engine, context, tokens[:depth], prompt, n_gen or 1, sampling) for _ in range(repetitions)
            ]
            rates = [(n_prompt + n_gen) / seconds for seconds in samples]
            rate = statistics.mean(rates)
            traffic = gpu.plan.step_bytes(depth + n_gen // 2) * rate if gpu and n_gen else None
            yield {
                "model_filename": str(checkpoint.path),
                "model_type": f"{checkpoint.config.architecture} {checkpoint.pack.name}",
                "model_size": sum(tensor.data.size for tensor in checkpoint.tensors.values()),
                "gpu_info": gpu.device.name if gpu else "",
                "engine": engine.name,
                "type_k": model.cache[0].name.lower(),
                "type_v": model.cache[1].name.lower(),
                "n_prompt": n_prompt,
                "n_gen": n_gen,
                "n_depth": depth,
                "avg_ns": round(1e9 * statistics.mean(samples)),
                "stddev_ns": round(1e9 * _deviation(samples)),
                "avg_ts": rate,
                "stddev_ts": _deviation(rates),
                "samples_ts": rates,
                "gb_per_s": traffic and traffic / 1e9,
                "bandwidth_share": traffic and bandwidth and traffic / bandwidth,
                "vram_bytes": gpu.vram_in_use() if gpu else None,
            }


def _deviation(values: list[float]) -> float:
    return statistics.stdev(values) if len(values) > 1 else 0.0


def for_reading(row: Row) -> Row:
    def shown(key: str, form: str, unit: float = 1) -> str:
        return "" if row[key] is None else format(row[key] / unit, form)

    test = f"pp{row['n_prompt']}" if row["n_prompt"] else f"tg{row['n_gen']}"
    return {
        "model": row["model_type"],
        "size GB": shown("model_size", ".2f", 1e9),
        "engine": row["engine"],
        "test": test + (f" @ d{row['n_depth']}" if row["n_depth"] else ""),
        "t/s": f"{row['avg_ts']:.1f} ± {row['stddev_ts']:.1f}",
        "GB/s": shown("gb_per_s", ".0f"),
        "of read limit": shown("bandwidth_share", ".0%"),
        "VRAM GB": shown("vram_bytes", ".2f", 1e9),
    }
