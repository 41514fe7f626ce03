"""Verification against plain decoding, bit for bit, with drafts forced to fail at every length."""

from contextlib import closing

import numpy as np
import pytest

from bonsai_run.decode import Job, run
from bonsai_run.engine import Draw
from bonsai_run.kv import parse_types
from bonsai_run.sampling import GREEDY, Sampling
from bonsai_run.speculate import Drafts
from tests.conftest import GPUS, devices, engine_for
from tests.support.models import CASES

SAMPLED = Sampling(temperature=1.5, presence_penalty=0.5, seed=3)


class Forced:
    """Drafts the true continuation, spoiled after as many tokens as `lengths` says in turn."""

    cost = -9  # never paused

    def __init__(self, truth, lengths):
        self.truth, self.lengths = truth, iter(lengths)

    def finish(self, history):
        pass

    def is_ready(self, history):
        return True

    def draft(self, history, limit, room):
        right, size = next(self.lengths, (7, 7))
        return [token ^ (i == right) for i, token in enumerate(self.truth[len(history) :][: min(size, limit)])]


def check_against_plain(engine, prompt, lengths, sampling):
    count, runs = 3 + sum(right + 1 for right, _ in lengths), []
    truth = list(prompt)
    for drafts in (None, Drafts(Forced(truth, lengths))):
        with closing(engine.open(len(prompt) + count + 1)) as sequence:
            rows, draw = [], Draw(sampling)
            (tokens,) = run(engine, Job(sequence, prompt, count, draw, drafts=drafts, on_logits=rows.append))
            # A plain step on the state that is left.
            tokens += run(engine, Job(sequence, tokens[-1:], 1, draw, decodes=True, on_logits=rows.append))[0]
        truth += tokens
        runs.append((tokens, np.concatenate(rows)))
    assert runs[0][0] == runs[1][0]
    assert np.array_equal(runs[0][1], runs[1][1])
    assert drafts.accepted == 1 + sum(right for right, _ in lengths)


EVERY_LENGTH = [(right, 7) for right in range(8)] + [(size, size) for size in range(1, 7)] + [(0, 1), (1, 3)]


@devices(*GPUS)
@pytest.mark.parametrize("name", [name for name in CASES if "long" not in name and "_g128" not in name])
def test_every_model(name, device, checkpoint_of):
    with engine_for(device, checkpoint_of(name), verifies=True) as engine:
        check_against_plain(engine, CASES[name].tokens, EVERY_LENGTH, SAMPLED)


@devices("gpu", "gpu-80-28", "gpu-70-28")
@pytest.mark.parametrize("name", ["long-qwen3", "long-qwen35"])
@pytest.mark.parametrize("cache", [("f16", "f16"), ("q8_0", "q8_0"), ("q4_0", "q4_0")], ids="-".join)
def test_cache_types_and_depths(name, cache, device, checkpoint_of):
    for mega, depth in ((True, 100), (True, 1000), (False, 4400)):
        with engine_for(device, checkpoint_of(name), mega, parse_types(*cache), verifies=True) as engine:
            check_against_plain(engine, CASES[name].tokens[:depth], EVERY_LENGTH, GREEDY)


@pytest.mark.parametrize(
    ("device", "name", "cache"),
    [
        ("emulator", "qwen3-Q1_0", "f16"),
        ("emulator", "qwen35-Q2_0", "q4_0"),
        ("emulator", "rotated-tied", "q8_0"),
        ("emulator", "mixed-inputs", "f16"),
        ("emulator-70", "qwen3-PQ2_0", "f16"),
    ],
    indirect=["device"],
)
def test_emulated(device, name, cache, checkpoint_of):
    with engine_for(device, checkpoint_of(name), kv=parse_types(cache, cache), verifies=True) as engine:
        check_against_plain(engine, [7], [(2, 7), (7, 7), (0, 2)], SAMPLED)
