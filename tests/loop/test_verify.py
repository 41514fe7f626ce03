"""Verification against plain decoding, bit for bit, with drafts forced to fail at every length."""

import re

import pytest

from bonsai_run.engine import KvTypes
from bonsai_run.options.sampling import GREEDY, Sampling
from tests.support.devices import GPUS, devices, engine_for
from tests.support.loop import check_against_plain
from tests.support.models import CASES

SAMPLED = Sampling(temperature=1.5, presence_penalty=0.5, seed=3)


EVERY_LENGTH = (
    [(right, 7) for right in range(8)] + [(size, size) for size in range(1, 7)] + [(0, 1), (1, 3)]
)


@devices(*GPUS)
@pytest.mark.parametrize("name", [name for name in CASES if not re.search("long|deep|_g128", name)])
def test_every_model(name, device, checkpoint_of):
    with engine_for(device, checkpoint_of(name)) as engine:
        check_against_plain(engine, CASES[name].tokens, EVERY_LENGTH, SAMPLED)


@devices("gpu", "gpu-80-28", "gpu-70-28")
@pytest.mark.parametrize("name", ["long-qwen3", "long-qwen35"])
@pytest.mark.parametrize(
    "cache", [("f16", "f16"), ("q8_0", "q8_0"), ("q4_0", "q4_0")], ids="-".join
)
def test_cache_types_and_depths(name, cache, device, checkpoint_of):
    for mega, depth in ((True, 100), (True, 1000), (False, 4400)):
        with engine_for(device, checkpoint_of(name), mega, KvTypes.named(*cache)) as engine:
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
    with engine_for(device, checkpoint_of(name), kv=KvTypes.named(cache, cache)) as engine:
        check_against_plain(engine, [7], [(2, 7), (7, 7), (0, 2)], SAMPLED)
