"""`bench`: prompt and decode speed as llama-bench measures them, speculation's rounds, and a step's timeline."""

import statistics
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from bonsai_run.decode import Job, run
from bonsai_run.engine import Draw, Engine, Row, Sequence
from bonsai_run.errors import BonsaiError
from bonsai_run.gpu import abi
from bonsai_run.gpu.engine import GpuEngine
from bonsai_run.gpu.memory import Stream
from bonsai_run.gpu.plan import Op
from bonsai_run.gpu.sensors import Sensors
from bonsai_run.gpu.step import Step
from bonsai_run.model import Model, Needs
from bonsai_run.sampling import GREEDY, Sampling
from bonsai_run.speculate import Drafts

Result = dict[str, Any]
STAGES = ("arrived", "prepared", "computed", "posted")
_PROMPT_TOKENS, _ROUNDS = 32, 16  # of the speculation tests


@dataclass(frozen=True)
class Tests:
    prompts: list[int]
    counts: list[int]
    depths: list[int]
    repetitions: int
    sampling: Sampling = GREEDY
    parallel: tuple[int, ...] = (1,)  # counts of sequences that decode at once


def read_bandwidth(stream: Stream) -> float:
    """The card's bytes a second when it does nothing but read."""
    data = stream.allocate(min(2 << 30, (stream.limit() - stream.held) // 2))
    passes = 8
    seconds = []
    job = abi.Read(data.address, data.size // 16, data.address)
    for _ in range(3):
        start = time.perf_counter()
        stream.launch(*[abi.Launch("decode.read_all", 2 * stream.device.card.multiprocessors, 1024, 0, job)] * passes)
        stream.synchronize()
        seconds.append(time.perf_counter() - start)
    stream.free(data)
    return data.size * passes / min(seconds)


def _random_tokens(model: Model, count: int) -> list[int]:
    return [*np.random.default_rng(0).integers(0, model.checkpoint.config.vocabulary, count).tolist()]


@contextmanager
def _sequences_at(
    engine: Engine, past: list[int], context: int, count: int = 1
) -> Iterator[Callable[[], list[Sequence]]]:
    """Yields a function that returns sequences which have just read `past`."""
    with ExitStack() as stack:
        sequences = [stack.enter_context(closing(engine.open(context))) for _ in range(count)]
        snapshot = None
        if past:
            run(engine, Job(sequences[0], past, 0))
            snapshot = sequences[0].snapshot()

        def rewind() -> list[Sequence]:
            for sequence in sequences:
                if snapshot:
                    sequence.restore(snapshot, sequences[0])
                else:
                    sequence.clear()
            if isinstance(engine, GpuEngine):
                engine.stream.synchronize()
            return sequences

        yield rewind


def _seconds(engine: Engine, *jobs: Job) -> float:
    start = time.perf_counter()
    run(engine, *jobs)
    return time.perf_counter() - start


def measure(model: Model, tests: Tests) -> Iterator[Result]:
    """A prompt test ends with its first token. A decode test is that many steps, each token reaching the host."""
    checkpoint, draw = model.checkpoint, Draw(tests.sampling)
    sizes = [(size, 0, 1) for size in tests.prompts if size]
    sizes += [(0, size, n_parallel) for size in tests.counts if size for n_parallel in tests.parallel]
    engine = model.engine(context := max(tests.depths) + max(tests.prompts + tests.counts))
    gpu = engine if isinstance(engine, GpuEngine) else None
    tokens = _random_tokens(model, context)
    sensors = Sensors(gpu.device.bus_id()) if gpu else None
    bandwidth = read_bandwidth(gpu.stream) if gpu else None

    def seconds(sequences: list[Sequence], n_prompt: int, n_gen: int) -> float:
        prompt = tokens[len(sequences[0].tokens) :][: n_prompt or 1]
        return _seconds(engine, *(Job(own, prompt, n_gen or 1, draw, decodes=not n_prompt) for own in sequences))

    for depth in tests.depths:
        for n_prompt, n_gen, n_parallel in sizes:
            with _sequences_at(engine, tokens[:depth], context, n_parallel) as rewind:
                seconds(rewind(), min(n_prompt, 2 * abi.PREFILL_TOKENS), min(n_gen, 8))  # warm-up
                if sensors:
                    sensors.restart()
                samples = [seconds(rewind(), n_prompt, n_gen) for _ in range(tests.repetitions)]
                watts, celsius = (sensors.watts(), sensors.celsius()) if sensors else (None, None)
                vram = gpu.device.in_use() - gpu.plan.sequence.snapshot_bytes * bool(depth) if gpu else None
            rates = [(n_prompt + n_gen * n_parallel) / sample for sample in samples]
            rate = statistics.mean(rates)
            traffic = gpu.plan.step_bytes(depth + n_gen // 2) * rate if gpu and n_gen and n_parallel == 1 else None
            yield {
                "model_filename": str(checkpoint.path),
                "model_type": f"{checkpoint.config.architecture} {checkpoint.pack.name}",
                "model_size": sum(tensor.data.size for tensor in checkpoint.tensors.values()),
                "gpu_info": gpu.device.name if gpu else "",
                "engine": engine.name,
                "type_k": model.kv.keys.name.lower(),
                "type_v": model.kv.values.name.lower(),
                "n_prompt": n_prompt,
                "n_gen": n_gen,
                "n_depth": depth,
                "n_parallel": n_parallel,
                "avg_ns": round(1e9 * statistics.mean(samples)),
                "stddev_ns": round(1e9 * _deviation(samples)),
                "avg_ts": rate,
                "stddev_ts": _deviation(rates),
                "samples_ts": rates,
                "gb_per_s": traffic and traffic / 1e9,
                "bandwidth_share": traffic and bandwidth and traffic / bandwidth,
                "vram_bytes": vram,
                "watts": watts,
                "celsius": celsius,
                "tokens_per_joule": watts and rate / watts,
            }


def _deviation(values: list[float]) -> float:
    return statistics.stdev(values) if len(values) > 1 else 0.0


def for_reading(rows: list[Result]) -> list[Result]:
    with_sensors = any(row["watts"] or row["celsius"] for row in rows)
    return [_for_reading(row, with_sensors) for row in rows]


def _for_reading(row: Result, with_sensors: bool) -> Result:
    def shown(key: str, form: str, unit: float = 1) -> str:
        return "" if row[key] is None else format(row[key] / unit, form)

    test = f"pp{row['n_prompt']}" if row["n_prompt"] else f"tg{row['n_gen']}"
    test += f" x {row['n_parallel']}" if row["n_parallel"] > 1 else ""
    return {
        "model": row["model_type"],
        "size GB": shown("model_size", ".2f", 1e9),
        "engine": row["engine"],
        "test": test + (f" @ d{row['n_depth']}" if row["n_depth"] else ""),
        "t/s": f"{row['avg_ts']:.1f} ± {row['stddev_ts']:.1f}",
        "GB/s": shown("gb_per_s", ".0f"),
        "of read limit": shown("bandwidth_share", ".0%"),
        "VRAM GB": shown("vram_bytes", ".2f", 1e9),
    } | {
        title: shown(key, form)
        for title, key, form in (("W", "watts", ".0f"), ("°C", "celsius", ".0f"), ("tok/J", "tokens_per_joule", ".2f"))
        if with_sensors
    }


def measure_drafting(model: Model, tests: Tests) -> Iterator[Result]:
    """Rounds are timed whole, whether or not their drafts are accepted."""
    depth = max(tests.depths)
    count = max(tests.counts)
    drafters = model.drafters
    *past, anchor = _random_tokens(model, depth + _PROMPT_TOKENS)
    engine = model.engine(context := len(past) + 1 + max(count, _ROUNDS * abi.STEP_ROWS + drafters.most))

    def per_token(with_ngram: bool, sequence: Sequence, seed: int) -> float:
        # Greedy text can fall into a loop, which would flatter the n-gram drafter.
        draw = Draw(Sampling(temperature=2, top_k=40, top_p=1, seed=seed))
        job = Job(
            sequence, [anchor], count, draw, decodes=True, drafts=Drafts(*drafters.ngram()) if with_ngram else None
        )
        if job.drafts:
            job.drafts.finish(job.history)  # as while a prompt is being read
        seconds = _seconds(engine, job)
        job.end()
        return seconds / count

    def per_round(draft: Callable[[Sequence, int], list[int]], sequence: Sequence, _seed: int) -> float:
        start, token = time.perf_counter(), anchor
        for _ in range(_ROUNDS):
            rows = [Row(sequence, own, Draw()) for own in (token, *draft(sequence, token))[: engine.width]]
            token = [pick for pick in engine.submit(rows)() if pick][-1].token
        return (time.perf_counter() - start) / _ROUNDS

    order = {"plain token": partial(per_token, False)}
    order |= {f"verify {engine.width} tokens": partial(per_round, lambda _, token: past[: engine.width])}

    if drafters.table:
        order |= dict.fromkeys(("n-gram token, fresh text", "n-gram token, text seen before"), partial(per_token, True))
    if drafters.most:
        order[f"round of {drafters.most} drafts"] = partial(per_round, partial(engine.draft, count=drafters.most))
    with _sequences_at(engine, past, context) as rewind:
        plain = 0.0
        for test, seconds in order.items():
            samples = [seconds(rewind()[0], seed) for seed in range(tests.repetitions + 1)][1:]  # the first warms up
            mean = statistics.mean(samples)
            plain = plain or mean
            yield {
                "test": test,
                "n_depth": depth,
                "avg_ms": round(1000 * mean, 3),
                "stddev_ms": round(1000 * statistics.pstdev(samples), 3),
                "plain_steps": round(mean / plain, 3),
                "avg_ts": round(1 / mean, 1) if seconds.func is per_token else None,
            }


def measure_timeline(model: Model, tests: Tests) -> list[Result]:
    """Of a plain step or, with speculation, of one that verifies."""
    depth, count = max(tests.depths), max(tests.counts)
    with closing(model.open_engine(Needs(context := depth + count + abi.STEP_ROWS), timed=True)) as engine:
        if not isinstance(engine, GpuEngine):
            raise BonsaiError("--timeline needs a GPU")
        with _sequences_at(engine, _random_tokens(model, depth), context, max(tests.parallel)) as rewind:
            sequences = rewind()
            if engine.plan.verifies:
                for _ in range(count):
                    engine.submit([Row(sequences[0], token, Draw()) for token in range(engine.width)])()
            else:
                run(engine, *(Job(sequence, [0], count, decodes=True) for sequence in sequences))
            if engine.plan.verifies or len(sequences) > 1:
                return _read_timeline(engine, engine.rows, engine.plan.ops[:-1])
            return _read_timeline(engine, engine.one_row, engine.plan.ops)


def _read_timeline(engine: GpuEngine, step: Step, ops: list[Op]) -> list[Result]:
    """For each kind of phase in the last step: microseconds from the end of the phase before it until
    the median block, and the last block, passed each stage."""
    marks = engine.stream.read(engine.buffers["timeline"], np.int64, len(ops) * step.geometry.blocks * abi.MARKS)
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
