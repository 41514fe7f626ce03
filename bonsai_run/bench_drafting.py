"""Measures speculation. Rounds are timed whole, whether or not their drafts are accepted."""

import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from bonsai_run.draft_ngram import NgramDrafter
from bonsai_run.engine import Engine
from bonsai_run.gpu_abi import VERIFY_TOKENS
from bonsai_run.model import Model
from bonsai_run.sampling import GREEDY, Sampling
from bonsai_run.speculate import ModelDrafter, Speculator

_PROMPT_TOKENS, _ROUNDS = 32, 16


def _varied(seed: int) -> Sampling:
    """Greedy text can fall into a loop, which would flatter the n-gram drafter."""
    return Sampling(temperature=2, top_k=40, top_p=1, seed=seed)


def measure_drafting(model: Model, depth: int, count: int, repetitions: int) -> Iterator[dict[str, Any]]:
    speculator, context = model.start(depth + _PROMPT_TOKENS + max(count + 1, _ROUNDS * VERIFY_TOKENS + 1))
    assert isinstance(speculator, Speculator)
    prompt = np.random.default_rng(0).integers(0, model.checkpoint.config.vocabulary, depth + _PROMPT_TOKENS).tolist()

    def per_token(engine: Engine, seed: int) -> float:
        engine.reset(context)
        tokens = engine.run(prompt, count + 1, _varied(seed))
        next(tokens)
        start = time.perf_counter()
        list(tokens)
        return (time.perf_counter() - start) / count

    def per_round(draft: Callable[[list[int]], list[int]], _run: int) -> float:
        speculator.reset(context)
        history = prompt + list(speculator.run(prompt, 1))
        start = time.perf_counter()
        for _ in range(_ROUNDS):
            history += speculator.verifier.verify([history[-1], *draft(history)], GREEDY)[0]
        return (time.perf_counter() - start) / _ROUNDS

    def timed(seconds: Callable[[int], float]) -> list[float]:
        return [seconds(run) for run in range(repetitions + 1)][1:]  # the first warms up

    plain = timed(lambda run: per_token(speculator.engine, run))

    def row(test: str, samples: list[float], is_per_token: bool = False) -> dict[str, Any]:
        mean, deviation = statistics.mean(samples), statistics.pstdev(samples)
        return {
            "test": test,
            "n_depth": depth,
            "avg_ms": round(1000 * mean, 3),
            "stddev_ms": round(1000 * deviation, 3),
            "plain_steps": round(mean / statistics.mean(plain), 3),
            "avg_ts": round(1 / mean, 1) if is_per_token else None,
        }

    yield row("plain token", plain, True)
    yield row(f"verify {VERIFY_TOKENS} tokens", timed(partial(per_round, lambda history: history[1 - VERIFY_TOKENS :])))
    for drafter in speculator.drafters:
        if isinstance(drafter, ModelDrafter):
            draft = partial(drafter.draft, limit=drafter.most)
            yield row(f"round of {drafter.most} drafts", timed(partial(per_round, draft)))
        elif isinstance(drafter, NgramDrafter):
            alone = Speculator(speculator.engine, speculator.verifier, [drafter])
            yield row("n-gram token, fresh text", timed(partial(per_token, alone)), True)
            yield row("n-gram token, text seen before", timed(partial(per_token, alone)), True)
