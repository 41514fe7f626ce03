"""`bench`: times prefill and decoding as llama-bench does, or drafts, or the phases of a step."""

import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from bonsai_run.cli import output
from bonsai_run.cli.console import Console
from bonsai_run.cli.loading import open_model, read_settings
from bonsai_run.cli.subcommands import BenchOptions
from bonsai_run.engine import STEP_ROWS, ContextNeed, Drafts, Engine, SampleParams, Sequence
from bonsai_run.errors import Json, UsageError
from bonsai_run.model import Model
from bonsai_run.options.sampling import Sampling
from bonsai_run.options.settings import Settings
from bonsai_run.scheduler.scheduler import Scheduler
from bonsai_run.scheduler.task import FixedLength, Task
from bonsai_run.speculate.drafters import BlockDrafter, Drafter
from bonsai_run.system import gpu_index
from bonsai_run.timing import DraftCosts

Rewind = Callable[[], list[Sequence]]
_DRAFTING_PROMPT_TOKENS = 32
_ROUNDS = 16
_TOKENS_PER_ROUND = 2.5  # About what the published MTP blocks yield.
# Greedy text can fall into a loop, which would flatter the n-gram drafter.
_VARIED = Sampling(temperature=2, top_k=40, top_p=1)


@dataclass
class _AlwaysDrafting(Drafter):
    """Drafts in every step, even if that does not pay. Without `inner`, it drafts wrong tokens."""

    inner: Drafter | None
    rounds: int = 0
    is_paced = False

    def draft(self, history: list[int], limit: int, room: int, costs: DraftCosts) -> Drafts:
        self.rounds += 1
        return self.inner.draft(history, limit, room, costs) if self.inner else list(range(limit))


class _ShortHeadDrafter(BlockDrafter):
    """Drafts from the short head, whatever the tokens. A random model's would rule that out."""

    def _wants_short_head(self, history: list[int]) -> bool:
        return True


class _WholeHeadDrafter(BlockDrafter):
    def _wants_short_head(self, history: list[int]) -> bool:
        return False


class _FixedRounds(FixedLength):
    """Steers a task that ends once a drafter has drafted that many times."""

    def __init__(self, drafter: _AlwaysDrafting, rounds: int) -> None:
        super().__init__((rounds + 2) * STEP_ROWS)
        self._drafter = drafter
        self._rounds = rounds

    @property
    def has_stopped(self) -> bool:
        return self._drafter.rounds >= self._rounds


def _rounds_task(
    sequence: Sequence, anchor: int, rounds: int, inner: Drafter | None = None
) -> Task:
    drafter = _AlwaysDrafting(inner)
    steering = _FixedRounds(drafter, rounds)
    return Task([anchor], steering, sequence=sequence, decodes=True, drafters=[drafter])


def _random_tokens(model: Model, count: int) -> list[int]:
    tokens = np.random.default_rng(0).integers(0, model.checkpoint.config.vocabulary, count)
    return list(tokens.tolist())


def _uses_drafts(settings: Settings) -> bool:
    return settings.speculation.asks_for_drafts or settings.speculation.is_auto


def _load(model: Model, context: int, console: Console) -> Engine[Any]:
    if context > model.context:
        raise UsageError(f"this needs {context} tokens of context but there are {model.context}")
    return model.scheduler.load(ContextNeed.exactly(context), console.progress)


@contextmanager
def _sequences_at(
    scheduler: Scheduler, past: list[int], context: int, count: int
) -> Iterator[Rewind]:
    """Yields a function that returns `count` sequences, each rewound to the end of `past`."""
    engine = scheduler.load(ContextNeed.exactly(context))
    with ExitStack() as stack:
        opened = (closing(engine.open_sequence(context)) for _ in range(count))
        sequences = [stack.enter_context(sequence) for sequence in opened]
        snapshot = None
        if past:
            scheduler.run(Task(past, FixedLength(0), sequence=sequences[0]))
            snapshot = sequences[0].snapshot()

        def rewind() -> list[Sequence]:
            for sequence in sequences:
                if snapshot:
                    sequence.restore(snapshot, sequences[0])
                else:
                    sequence.clear()
            engine.synchronize()
            return sequences

        yield rewind


def _seconds(scheduler: Scheduler, tasks: list[Task]) -> float:
    start = time.perf_counter()
    scheduler.run(*tasks)
    return time.perf_counter() - start


def measure_rates(
    model: Model, tests: BenchOptions, sampling: Sampling, console: Console
) -> Iterator[Json]:
    """Times each prompt up to its first token, and each run of steps up to its last."""
    checkpoint, params = model.checkpoint, SampleParams(sampling)
    sizes = [(size, 0, 1) for size in tests.prompts if size]
    sizes += [(0, size, n_parallel) for size in tests.counts if size for n_parallel in tests.widths]
    context = max(tests.depths) + max(tests.prompts + tests.counts)
    engine = _load(model, context, console)
    tokens = _random_tokens(model, context)
    meter = engine.meter()
    deviation = statistics.stdev if tests.repetitions > 1 else statistics.pstdev

    def seconds(sequences: list[Sequence], n_prompt: int, n_gen: int) -> float:
        prompt = tokens[len(sequences[0].tokens) :][: n_prompt or 1]
        tasks = [
            Task(prompt, FixedLength(n_gen or 1), params, sequence=sequence, decodes=not n_prompt)
            for sequence in sequences
        ]
        return _seconds(model.scheduler, tasks)

    for depth, (n_prompt, n_gen, n_parallel) in product(tests.depths, sizes):
        with _sequences_at(model.scheduler, tokens[:depth], context, n_parallel) as rewind:
            seconds(rewind(), min(n_prompt, 1024), min(n_gen, 8))  # warm-up
            meter.start()
            samples = [seconds(rewind(), n_prompt, n_gen) for _ in range(tests.repetitions)]
            readings = meter.read(depth)
        rates = [(n_prompt + n_gen * n_parallel) / sample for sample in samples]
        rate = statistics.mean(rates)
        step_bytes = meter.step_bytes(depth + n_gen // 2) if n_gen and n_parallel == 1 else None
        yield {
            "model_filename": str(checkpoint.path),
            "model_type": f"{checkpoint.config.architecture} {checkpoint.pack.name}",
            "model_size": sum(tensor.data.size for tensor in checkpoint.tensors.values()),
            "gpu_info": model.loader.device.name if model.loader.device else "",
            "engine": engine.name,
            "type_k": model.settings.cache_type_k,
            "type_v": model.settings.cache_type_v,
            "n_prompt": n_prompt,
            "n_gen": n_gen,
            "n_depth": depth,
            "n_parallel": n_parallel,
            "avg_ns": round(1e9 * statistics.mean(samples)),
            "stddev_ns": round(1e9 * deviation(samples)),
            "avg_ts": rate,
            "stddev_ts": deviation(rates),
            "samples_ts": rates,
            "gb_per_s": step_bytes and step_bytes * rate / 1e9,
            "bandwidth_share": step_bytes
            and meter.bandwidth
            and step_bytes * rate / meter.bandwidth,
            **readings,
            "tokens_per_joule": readings["watts"] and rate / readings["watts"],
        }


def _table_row(result: Json, with_sensors: bool) -> Json:
    def shown(key: str, form: str, unit: float = 1) -> str:
        return "" if result[key] is None else format(result[key] / unit, form)

    test = f"pp{result['n_prompt']}" if result["n_prompt"] else f"tg{result['n_gen']}"
    test += f" x {result['n_parallel']}" if result["n_parallel"] > 1 else ""
    row = {
        "model": result["model_type"],
        "size GB": shown("model_size", ".2f", 1e9),
        "engine": result["engine"],
        "test": test + (f" @ d{result['n_depth']}" if result["n_depth"] else ""),
        "t/s": f"{result['avg_ts']:.1f} ± {result['stddev_ts']:.1f}",
        "GB/s": shown("gb_per_s", ".0f"),
        "of read limit": shown("bandwidth_share", ".0%"),
        "VRAM GB": shown("vram_bytes", ".2f", 1e9),
    }
    if with_sensors:
        row["W"] = shown("watts", ".0f")
        row["°C"] = shown("celsius", ".0f")
        row["tok/J"] = shown("tokens_per_joule", ".2f")
    return row


def measure_drafting(
    model: Model, tests: BenchOptions, sampling: Sampling, console: Console
) -> Iterator[Json]:
    """Times a token with and without n-gram drafts, and a lone sequence's round of drafts."""
    scheduler, drafters = model.scheduler, model.drafters
    longest_test = max(*tests.counts, _ROUNDS * STEP_ROWS + 16)
    context = max(tests.depths) + _DRAFTING_PROMPT_TOKENS + longest_test
    engine = _load(model, context, console)
    model_drafts = drafters.max_model_drafts(engine)
    sampling = sampling if sampling.temperature else _VARIED
    meter = engine.meter()
    heads: dict[str, type[BlockDrafter]] = {"": BlockDrafter}
    if engine.has_short_head:
        heads = {", short head": _ShortHeadDrafter, ", whole head": _WholeHeadDrafter}

    def per_token(with_ngram: bool, count: int, sequences: list[Sequence], seed: int) -> float:
        tasks = []
        for index, sequence in enumerate(sequences):
            params = SampleParams(sampling.changed(seed=seed * len(sequences) + index))
            task = Task([anchor], FixedLength(count), params, sequence=sequence, decodes=True)
            if with_ngram:
                task.drafters = drafters.ngram_drafters()
                task.drafters[0].learn(task.history)  # A real run does this during its prefill.
            tasks.append(task)
        return _seconds(scheduler, tasks) / count / len(sequences)

    def per_round(kind: type[BlockDrafter] | None, sequences: list[Sequence], _seed: int) -> float:
        drafter = kind(engine, sequences[0], model_drafts) if kind else None
        return _seconds(scheduler, [_rounds_task(sequences[0], anchor, _ROUNDS, drafter)]) / _ROUNDS

    for depth, count, width in product(tests.depths, filter(None, tests.counts), tests.widths):
        *past, anchor = _random_tokens(model, depth + _DRAFTING_PROMPT_TOKENS)
        timers = {"plain token": partial(per_token, False, count)}
        if width == 1:
            timers[f"verify {engine.base_batch_rows} tokens"] = partial(per_round, None)
        if drafters.table:
            drafters.table.clear()
            # The second test repeats the first one's seeds, and so its text.
            for test in ("n-gram token, fresh text", "n-gram token, text seen before"):
                timers[test] = partial(per_token, True, count)
        round_bytes = {}
        for label, kind in heads.items() if model_drafts and width == 1 else ():
            test = f"round of {model_drafts} drafts{label}"
            timers[test] = partial(per_round, kind)
            round_bytes[test] = meter.round_bytes(depth, model_drafts, kind is _ShortHeadDrafter)
        with _sequences_at(scheduler, past, context, width) as rewind:
            plain_seconds = 0.0
            for test, timer in timers.items():
                _warm_up, *samples = (
                    timer(rewind(), seed) for seed in range(tests.repetitions + 1)
                )
                mean = statistics.mean(samples)
                plain_seconds = plain_seconds or mean
                size = round_bytes.get(test)
                yield {
                    "test": test,
                    "n_depth": depth,
                    "n_parallel": width,
                    "avg_ms": round(1000 * mean, 3),
                    "stddev_ms": round(1000 * statistics.pstdev(samples), 3),
                    "plain_steps": round(mean / plain_seconds, 3),
                    "avg_ts": round(1 / mean, 1) if timer.func is per_token else None,
                    "round_gb": size and round(size / 1e9, 3),
                    f"derived_ts_at_{_TOKENS_PER_ROUND}": round(_TOKENS_PER_ROUND / mean, 1)
                    if test in round_bytes
                    else None,
                }


def measure_timeline(
    model: Model, tests: BenchOptions, sampling: Sampling, console: Console
) -> Iterator[Json]:
    """Times the phases of a plain step or, with speculation, of a step that verifies drafts."""
    from bonsai_run.gpu.meter import read_timeline

    depth, count, width = max(tests.depths), max(tests.counts), max(tests.widths)
    verifies = _uses_drafts(model.settings)
    context = depth + count + 3 * STEP_ROWS
    params = SampleParams(sampling)
    engine = model.loader.load_gpu_engine(
        ContextNeed.exactly(context), console.progress, timed=True
    )
    scheduler = Scheduler.for_engine(engine)
    past = _random_tokens(model, depth)
    with closing(engine), _sequences_at(scheduler, past, context, width) as rewind:
        tasks = [
            Task([0], FixedLength(count), params, sequence=sequence, decodes=True)
            for sequence in rewind()
        ]
        scheduler.run(*tasks)
        if verifies:
            scheduler.run(_rounds_task(rewind()[0], anchor=0, rounds=1))
        has_rows = engine.base_batch_rows > 1 and (verifies or width > 1)
        yield from read_timeline(engine.rows_step if has_rows else engine.one_row_step)


def run(given: Json, console: Console) -> None:
    tests = BenchOptions.from_given(given)
    settings = read_settings({"types": ["none"]} | given)
    if tests.timeline:
        measure = measure_timeline
    else:
        measure = measure_drafting if _uses_drafts(settings) else measure_rates
    if not any(tests.prompts + tests.counts if measure is measure_rates else tests.counts):
        raise UsageError("there is nothing to measure; give -p or -n above 0")
    if settings.speculation.lookup_cache is not None:
        raise UsageError("bench would fill the --lookup-cache with random tokens; drop it")
    if tests.timeline and gpu_index(settings.device) is None:
        raise UsageError("--timeline needs a GPU")

    results = []
    files = given.get("models", [None])
    for file in files:
        with open_model(given | {"models": file}, settings, console) as model:
            sampling = model.sampling(
                temperature=given.get("temperature"), top_k=given.get("top_k")
            )
            label = {"model_filename": file} if len(files) > 1 else {}
            results += [label | result for result in measure(model, tests, sampling, console)]
    console.end_line()
    if tests.form == "json":
        output.write_json(results, indent=2)
    elif tests.form == "csv":
        for result in results:
            result.pop("samples_ts", None)
        output.write_csv(results)
    elif measure is measure_rates:
        with_sensors = any(result["watts"] or result["celsius"] for result in results)
        output.write_table([_table_row(result, with_sensors) for result in results])
    else:
        output.write_table(results)
