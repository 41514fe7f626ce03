"""`bench`: prompt and decode speed as llama-bench measures them, speculation's rounds, and a step's timeline."""

import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from bonsai_run.cli import output
from bonsai_run.cli.commands import BenchOptions
from bonsai_run.cli.loading import check_settings, open_model
from bonsai_run.engine import STEP_ROWS, Engine, Sequence
from bonsai_run.errors import Json, require
from bonsai_run.model import Model
from bonsai_run.options.sampling import Sampled, SampleParams, Sampling
from bonsai_run.options.settings import Settings
from bonsai_run.scheduler.prefix_cache import SequencePool
from bonsai_run.scheduler.scheduler import Scheduler
from bonsai_run.scheduler.task import Task
from bonsai_run.speculate.drafters import Drafter, ModelDrafter
from bonsai_run.system import gpu_index

Rewind = Callable[[], list[Sequence]]
_PROMPT_TOKENS, _ROUNDS = 32, 16  # of the speculation tests
# Greedy text can fall into a loop, which would flatter the n-gram drafter.
_VARIED = Sampling(temperature=2, top_k=40, top_p=1)


@dataclass
class _Unpaced(Drafter):
    """Drafts in every step, whether or not that pays: what `_inner` drafts, or else wrong tokens."""

    _inner: Drafter | None
    cost = -float("inf")

    def draft(self, history: list[int], limit: int, room: int) -> list[int]:
        return self._inner.draft(history, limit, room) if self._inner else list(range(limit))


class _Rounds(Task):
    """Ends after that many steps that verify drafts."""

    def __init__(self, sequence: Sequence, anchor: int, rounds: int, drafter: Drafter | None = None) -> None:
        room = (rounds + 2) * STEP_ROWS
        super().__init__([anchor], room, sequence=sequence, decodes=True, drafters=[_Unpaced(drafter)])
        self._rounds = rounds

    def accept(self, results: list[Sampled | None]) -> None:
        super().accept(results)
        self._rounds -= 1
        if not self._rounds:
            self.finish()


def _random_tokens(model: Model, count: int) -> list[int]:
    return [*np.random.default_rng(0).integers(0, model.checkpoint.config.vocabulary, count).tolist()]


def _drafts(settings: Settings) -> bool:
    return settings.speculation.asks_for_drafts or settings.speculation.is_auto


def _load(model: Model, context: int, console: output.Console) -> Engine[Any]:
    require((context <= model.context, f"this needs {context} tokens of context but there are {model.context}"))
    return model.scheduler.load(context, context, console.progress)


@contextmanager
def _sequences_at(scheduler: Scheduler, past: list[int], context: int, count: int) -> Iterator[Rewind]:
    """Yields a function that returns sequences which have just read `past`."""
    engine = scheduler.load(context, context)
    with ExitStack() as stack:
        sequences = [stack.enter_context(closing(engine.open(context))) for _ in range(count)]
        snapshot = None
        if past:
            scheduler.run(Task(past, 0, sequence=sequences[0]))
            snapshot = sequences[0].snapshot()

        def rewind() -> list[Sequence]:
            for sequence in sequences:
                sequence.restore(snapshot, sequences[0]) if snapshot else sequence.clear()
            engine.synchronize()
            return sequences

        yield rewind


def _seconds(scheduler: Scheduler, tasks: list[Task]) -> float:
    start = time.perf_counter()
    scheduler.run(*tasks)
    return time.perf_counter() - start


def measure(model: Model, tests: BenchOptions, sampling: Sampling, console: output.Console) -> Iterator[Json]:
    """A prompt test ends with its first token. A decode test is that many steps, each token reaching the host."""
    checkpoint, params = model.checkpoint, SampleParams(sampling)
    sizes = [(size, 0, 1) for size in tests.prompts if size]
    sizes += [(0, size, n_parallel) for size in tests.counts if size for n_parallel in tests.widths]
    engine = _load(model, context := max(tests.depths) + max(tests.prompts + tests.counts), console)
    tokens, meter = _random_tokens(model, context), engine.meter()
    deviation = statistics.stdev if tests.repetitions > 1 else statistics.pstdev

    def seconds(sequences: list[Sequence], n_prompt: int, n_gen: int) -> float:
        prompt = tokens[len(sequences[0].tokens) :][: n_prompt or 1]
        tasks = [Task(prompt, n_gen or 1, params, sequence=own, decodes=not n_prompt) for own in sequences]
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
            "type_k": model.loader.settings.cache_type_k,
            "type_v": model.loader.settings.cache_type_v,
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
            "bandwidth_share": step_bytes and meter.bandwidth and step_bytes * rate / meter.bandwidth,
            **readings,
            "tokens_per_joule": readings["watts"] and rate / readings["watts"],
        }


def _for_reading(result: Json, with_sensors: bool) -> Json:
    def shown(key: str, form: str, unit: float = 1) -> str:
        return "" if result[key] is None else format(result[key] / unit, form)

    test = f"pp{result['n_prompt']}" if result["n_prompt"] else f"tg{result['n_gen']}"
    test += f" x {result['n_parallel']}" if result["n_parallel"] > 1 else ""
    return {
        "model": result["model_type"],
        "size GB": shown("model_size", ".2f", 1e9),
        "engine": result["engine"],
        "test": test + (f" @ d{result['n_depth']}" if result["n_depth"] else ""),
        "t/s": f"{result['avg_ts']:.1f} ± {result['stddev_ts']:.1f}",
        "GB/s": shown("gb_per_s", ".0f"),
        "of read limit": shown("bandwidth_share", ".0%"),
        "VRAM GB": shown("vram_bytes", ".2f", 1e9),
    } | {
        title: shown(key, form)
        for title, key, form in (("W", "watts", ".0f"), ("°C", "celsius", ".0f"), ("tok/J", "tokens_per_joule", ".2f"))
        if with_sensors
    }


def measure_drafting(model: Model, tests: BenchOptions, sampling: Sampling, console: output.Console) -> Iterator[Json]:
    """A token's time is that of all sequences over all their tokens. Rounds are timed for one sequence."""
    scheduler, drafters = model.scheduler, model.drafters
    context = max(tests.depths) + _PROMPT_TOKENS + max(*tests.counts, _ROUNDS * STEP_ROWS + 16)
    engine = _load(model, context, console)
    most = drafters.most(engine)
    sampling = sampling if sampling.temperature else _VARIED

    def per_token(ngram: Callable[[], list[Drafter]], count: int, sequences: list[Sequence], seed: int) -> float:
        tasks = []
        for index, sequence in enumerate(sequences):
            params = SampleParams(replace(sampling, seed=seed * len(sequences) + index))
            tasks.append(task := Task([anchor], count, params, sequence=sequence, decodes=True, drafters=ngram()))
            for drafter in task.drafters:
                drafter.finish(task.history)  # as while a prompt is being read
        return _seconds(scheduler, tasks) / count / len(sequences)

    def per_round(drafts: int, sequences: list[Sequence], _seed: int) -> float:
        drafter = ModelDrafter(engine, sequences[0], drafts) if drafts else None
        return _seconds(scheduler, [_Rounds(sequences[0], anchor, _ROUNDS, drafter)]) / _ROUNDS

    for depth, count, width in product(tests.depths, filter(None, tests.counts), tests.widths):
        *past, anchor = _random_tokens(model, depth + _PROMPT_TOKENS)
        order = {"plain token": partial(per_token, list, count)}
        if width == 1:
            order[f"verify {engine.width} tokens"] = partial(per_round, 0)
        if drafters.table:
            drafters.table.clear()
            for test in ("n-gram token, fresh text", "n-gram token, text seen before"):
                order[test] = partial(per_token, drafters.ngram, count)
        if most and width == 1:
            order[f"round of {most} drafts"] = partial(per_round, most)
        with _sequences_at(scheduler, past, context, width) as rewind:
            plain = 0.0
            for test, seconds in order.items():
                samples = [seconds(rewind(), seed) for seed in range(tests.repetitions + 1)][1:]  # the first warms up
                mean = statistics.mean(samples)
                plain = plain or mean
                yield {
                    "test": test,
                    "n_depth": depth,
                    "n_parallel": width,
                    "avg_ms": round(1000 * mean, 3),
                    "stddev_ms": round(1000 * statistics.pstdev(samples), 3),
                    "plain_steps": round(mean / plain, 3),
                    "avg_ts": round(1 / mean, 1) if seconds.func is per_token else None,
                }


def measure_timeline(model: Model, tests: BenchOptions, sampling: Sampling, console: output.Console) -> Iterator[Json]:
    """Of a plain step or, with speculation, of one that verifies."""
    from bonsai_run.gpu.meter import read_timeline

    depth, count, verifies = max(tests.depths), max(tests.counts), _drafts(model.loader.settings)
    context, params = depth + count + 3 * STEP_ROWS, SampleParams(sampling)
    with closing(model.loader.open_gpu_engine(context, context, console.progress, timed=True)) as engine:
        scheduler = Scheduler(lambda *_: SequencePool(engine))
        with _sequences_at(scheduler, _random_tokens(model, depth), context, max(tests.widths)) as rewind:
            scheduler.run(*(Task([0], count, params, sequence=own, decodes=True) for own in rewind()))
            if verifies:
                scheduler.run(_Rounds(rewind()[0], 0, 1))
            is_wide = engine.width > 1 and (verifies or max(tests.widths) > 1)
            yield from read_timeline(engine.rows if is_wide else engine.one_row)


def run(given: Json, console: output.Console) -> None:
    tests, settings, results = BenchOptions.among(given), check_settings({"types": ["none"]} | given), []
    drafts = _drafts(settings)
    has_work = any(tests.counts if tests.timeline or drafts else tests.prompts + tests.counts)
    require(
        (has_work, "there is nothing to measure; give -p or -n above 0"),
        (settings.speculation.lookup_cache is None, "bench would fill the --lookup-cache with random tokens; drop it"),
        (not tests.timeline or gpu_index(settings.device) is not None, "--timeline needs a GPU"),
    )
    chosen = measure_timeline if tests.timeline else measure_drafting if drafts else measure
    for file in (files := given.get("models", [None])):
        with open_model(given | {"models": file}, settings, console) as model:
            sampling = model.sampling(temperature=given.get("temperature"), top_k=given.get("top_k"))
            label = {"model_filename": file} if files[1:] else {}
            results += [label | result for result in chosen(model, tests, sampling, console)]
    console.end_line()
    if tests.form == "json":
        output.write_json(results, indent=2)
    elif tests.form == "csv":
        output.write_csv([{key: value for key, value in own.items() if key != "samples_ts"} for own in results])
    elif chosen is measure:
        with_sensors = any(result["watts"] or result["celsius"] for result in results)
        output.write_table([_for_reading(result, with_sensors) for result in results])
    else:
        output.write_table(results)
