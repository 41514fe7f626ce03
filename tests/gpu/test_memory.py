"""A short tour of every kernel, for `make sanitize` to watch."""

import numpy as np
import pytest

from bonsai_run.decode import Job, run
from bonsai_run.engine import Draw
from bonsai_run.gpu.plan import Saving
from bonsai_run.kv import parse_types
from bonsai_run.sampling import Sampling
from bonsai_run.speculate import Drafts, ModelDrafter
from tests.conftest import devices, engine_for
from tests.support.drafters import DRAFTERS, open_pair


@devices("gpu", "gpu-80-28", "gpu-75-68", "gpu-70-28")
@pytest.mark.parametrize("name", ["qwen3-Q1_0", "mixed-inputs", "rotated-tied"])
@pytest.mark.parametrize("cache", [("f16", "f16"), ("q4_0", "q8_0")], ids="-".join)
def test_tour_to_the_end_of_the_context(name, cache, device, checkpoint_of):
    runs = []
    for mega, saving in ((True, Saving.COMPACT), (False, Saving.NONE)):
        with engine_for(device, checkpoint_of(name), mega, parse_types(*cache), saving=saving) as engine:
            draw = Draw(Sampling(temperature=1, repeat_penalty=1.1), logprobs=20)
            jobs = [
                Job(engine.open(length + 4), [*range(301 - length, 301)], 5, draw) for length in (123, 59)[: 1 + mega]
            ]
            jobs[0].mask = lambda history, drafts: np.full(10, 0x55555555, np.uint32)
            runs.append(run(engine, *jobs)[0])
    assert runs[0] == runs[1] and len(runs[0]) == 5


@devices("gpu", "gpu-70-28")
@pytest.mark.parametrize("name", ["mtp-plain", "dflash-rotated", "dspark-snr-plain"])
def test_tour_with_a_drafter(name, device, tmp_path):
    target, model = open_pair(DRAFTERS[name], tmp_path)
    with engine_for(device, target, verifies=True, drafter=model) as engine:
        plain, drafted, prompt = engine.open(78), engine.open(78), list(range(70))
        drafts = Drafts(ModelDrafter(engine, drafted, model.max_drafts))
        runs = [run(engine, Job(plain, prompt, 9)), run(engine, Job(drafted, prompt, 9, drafts=drafts))]
    assert runs[0] == runs[1]
