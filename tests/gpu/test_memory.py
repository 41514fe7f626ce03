"""A short tour of every kernel, for `make sanitize` to watch."""

from dataclasses import replace

import numpy as np
import pytest

from bonsai_run.engine import KvTypes, SampleParams
from bonsai_run.gpu.plan import COMPACT_EVICTIONS
from bonsai_run.options.sampling import Sampling
from bonsai_run.speculate.drafters import BlockDrafter
from tests.support.adapters import ADAPTED
from tests.support.devices import devices, engine_for
from tests.support.drafters import DRAFTERS, open_pair
from tests.support.loop import TOKENS, Forced, run, task_on
from tests.support.sharing import check_readers

pytestmark = pytest.mark.usefixtures("folds_early")


@devices("gpu", "gpu-80-28", "gpu-75-68", "gpu-70-28")
@pytest.mark.parametrize("name", ["qwen3-Q1_0", "mixed-inputs", "rotated-tied"])
@pytest.mark.parametrize("cache", [("f16", "f16"), ("q4_0", "q8_0")], ids="-".join)
def test_tour_to_the_end_of_the_context(name, cache, device, checkpoint_of):
    runs = []
    for mega, evicted in ((True, COMPACT_EVICTIONS), (False, frozenset())):
        with engine_for(
            device, checkpoint_of(name), mega, KvTypes.named(*cache), evicted=evicted
        ) as engine:
            draw = SampleParams(Sampling(temperature=1, repeat_penalty=1.1), logprobs=20)
            tasks = [
                task_on(engine.open_sequence(length + 4), [*range(301 - length, 301)], 5, draw)
                for length in (123, 59)[: 1 + mega]
            ]
            tasks[0].params = replace(draw, is_masked=True)
            tasks[0].masks = lambda drafts: [np.full(10, 0x55555555, np.uint32)]
            runs.append(run(engine, *tasks)[0])
    assert runs[0] == runs[1] and len(runs[0]) == 5


@devices("gpu", "gpu-70-28")
@pytest.mark.parametrize("name", ["mtp-plain", "dflash-rotated", "dspark-snr-plain"])
def test_tour_with_a_drafter(name, device, tmp_path):
    target, model = open_pair(DRAFTERS[name], tmp_path)
    with engine_for(device, target, drafter=model) as engine:
        plain, drafted, prompt = engine.open_sequence(78), engine.open_sequence(78), list(range(70))
        drafters = [BlockDrafter(engine, drafted, model.max_drafts)]
        runs = [
            run(engine, task_on(plain, prompt, 9)),
            run(engine, task_on(drafted, prompt, 9, drafters=drafters)),
        ]
    assert runs[0] == runs[1]


@devices("gpu", "gpu-80-28", "gpu-75-68", "gpu-70-28")
@pytest.mark.parametrize(("name", "cache"), [("mixed-inputs", "f16"), ("rotated-tied", "q4_0")])
def test_tour_of_packed_prompts_and_wide_steps(name, cache, device, checkpoint_of):
    def tasks():
        return [
            task_on(engine.open_sequence(62), TOKENS[i : i + 62 - count], count + 1)
            for i, count in enumerate(counts)
        ]

    counts = [9, *[2 + i // 12 for i in range(33)]]
    with engine_for(device, checkpoint_of(name), kv=KvTypes.named(cache, cache)) as engine:
        first, *_ = run(engine, *tasks())
        drafted = tasks()[:10]
        drafted[0].drafters.append(Forced(drafted[0].history + first, []))
        assert run(engine, *drafted)[0] == first and drafted[0].statistics.accepted_tokens
        drafted[0].sequence.resize(300)


@devices("gpu", "gpu-80-28", "gpu-70-28")
@pytest.mark.parametrize("name", ["everything", "several"])
def test_tour_with_adapters(name, device, tmp_path):
    def tasks():
        return [task_on(engine.open_sequence(9), TOKENS[i : i + 4], 5 - i // 3) for i in range(10)]

    with engine_for(device, ADAPTED[name].open(tmp_path)) as engine:
        assert run(engine, *tasks())[0] == run(engine, tasks()[0])[0]


@devices("gpu", "gpu-70-28")
def test_tour_of_a_shared_prefix(device, checkpoint_of, monkeypatch):
    monkeypatch.setattr("bonsai_run.gpu.engine._MUCH_SHARED_TOKENS", 1)
    with engine_for(device, checkpoint_of("rotated-tied")) as engine:
        check_readers(engine, edge=128, count=8, steps=3)
