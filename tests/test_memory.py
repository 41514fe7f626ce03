"""A short tour of every kernel, for `make sanitize` to watch."""

import pytest

from bonsai_run.gpu_drafter import GpuDrafter
from bonsai_run.gpu_step import GpuVerifier
from bonsai_run.kv import parse_types
from bonsai_run.sampling import Sampling
from bonsai_run.speculate import ModelDrafter, Speculator
from tests.conftest import devices, engine_for
from tests.drafters import DRAFTERS, open_pair


@devices("gpu", "gpu-80-28", "gpu-70-28")
@pytest.mark.parametrize("name", ["qwen3-Q1_0", "qwen35-Q2_0", "rotated-tied"])
@pytest.mark.parametrize("cache", [("f16", "f16"), ("q4_0", "q8_0")], ids="-".join)
def test_tour_to_the_end_of_the_context(name, cache, device, checkpoint_of):
    runs = []
    for mega in (True, False):
        with engine_for(device, checkpoint_of(name), mega, parse_types(*cache)) as engine:
            engine.reset(133)
            runs.append(list(engine.run(range(170, 301), 3, Sampling(temperature=1, repeat_penalty=1.1))))
    assert runs[0] == runs[1] and len(runs[0]) == 3


@devices("gpu", "gpu-70-28")
@pytest.mark.parametrize("name", ["mtp-plain", "dflash-rotated", "dspark-snr-plain"])
def test_tour_with_a_drafter(name, device, tmp_path):
    target, model = open_pair(DRAFTERS[name], tmp_path)
    with engine_for(device, target, verifies=True, drafter=model) as engine:
        drafter = ModelDrafter(GpuDrafter(engine.plan.drafter, engine), model.max_drafts)
        runs = []
        for runner in (engine, Speculator(engine, GpuVerifier(engine), [drafter])):
            runner.reset(78)
            runs.append(list(runner.run(range(70), 9)))
    assert runs[0] == runs[1]
