"""Steps of more than 8 rows and passes of many prompts, against lone runs, bit for bit."""

import re
from contextlib import closing

import numpy as np
import pytest

from bonsai_run.engine import WIDE_ROWS, KvTypes, Row
from bonsai_run.gpu.plan import Saving
from bonsai_run.options.sampling import SampleParams, Sampling
from bonsai_run.scheduler.batch import Tickets
from tests.support.devices import GPUS, devices, engine_for
from tests.support.loop import TOKENS, check_against_plain, force_logits, prefill, run, submit, task_on
from tests.support.models import CASES

pytestmark = pytest.mark.usefixtures("folds_early")
SAMPLED = Sampling(temperature=1.5, presence_penalty=0.5, seed=3)


def check_mixed(engine, prompts, counts, monkeypatch):
    """Returns the rows of each step, and the passages of each pass. Logprobs stand for the logits, which would keep
    prompts from sharing a pass and steps from running ahead."""

    def tasks():
        for index, (prompt, count) in enumerate(zip(prompts, counts, strict=True)):
            draw = SampleParams(Sampling(temperature=index % 3, presence_penalty=index % 2, seed=index), logprobs=4)
            task = task_on(engine.open(len(prompt) + count), prompt, count, draw)
            task.take = task.tokens.append
            yield task

    def alone(task):
        with closing(task.sequence):
            return run(engine, task)[0]

    want, widths, passes = list(map(alone, tasks())), [], []
    forward, read = engine.forward, engine.prefill
    with monkeypatch.context() as patch:
        patch.setattr(engine, "forward", lambda rows: (widths.append(len(rows)), forward(rows))[1])
        patch.setattr(engine, "prefill", lambda passages: (passes.append(len(passages)), read(passages))[1])
        patch.setattr("bonsai_run.scheduler.scheduler._STALL_SECONDS", 1e6)
        together = list(tasks())
        patch.setattr(Tickets, "prompt_rate", 1e6)  # so that all prompts are read before the first step
        got = run(engine, *together)
    for task in together:
        task.sequence.close()
    assert [index for index, own in enumerate(got) if own != want[index]] == []
    return widths, passes


def ragged(count, lengths):
    return [TOKENS[i : i + lengths[i % len(lengths)]] for i in range(count)]


@pytest.mark.parametrize(
    ("device", "name", "cache", "saving"),
    [
        ("emulator-90", "rotated-tied", "q8_0", Saving.COMPACT),
        ("emulator", "qwen3-Q1_0", "f16", Saving.NONE),
        ("emulator-70", "mixed-inputs", "q4_0", Saving.NONE),
    ],
    indirect=["device"],
)
def test_ragged_prompts_and_early_ends_emulated(device, name, cache, saving, checkpoint_of, monkeypatch):
    with engine_for(device, checkpoint_of(name), kv=KvTypes.named(cache, cache), saving=saving) as engine:
        widths, passes = check_mixed(engine, ragged(10, [1, 17, 2, 3]), [3, 4, *[2] * 8], monkeypatch)
    assert max(widths) > 8 and max(passes) == 8


@devices(*GPUS)
@pytest.mark.parametrize("name", [name for name in CASES if not re.search("long|deep|_g128", name)])
def test_every_model_at_every_width(name, device, checkpoint_of, monkeypatch):
    with engine_for(device, checkpoint_of(name)) as engine:
        widths, passes = check_mixed(engine, ragged(64, [1, 17, 70, 3, 16]), range(2, 66), monkeypatch)
    assert {1, 2, 8, 9, 16, 17, 32, 33, WIDE_ROWS} <= set(widths) and max(passes) == 32


@devices("gpu", "gpu-80-28", "gpu-75-68", "gpu-70-28")
@pytest.mark.parametrize("name", ["long-qwen3", "long-qwen35", "rotated-tied", "width-2-27B"])
@pytest.mark.parametrize("cache", ["f16", "q8_0", "q4_0"])
def test_cache_types_and_depths(name, cache, device, checkpoint_of, monkeypatch):
    saving, lengths = Saving.COMPACT if cache == "q8_0" else Saving.NONE, [60, 1, 127, 700, 33, 256, 5, 2500, 64]
    with engine_for(device, checkpoint_of(name), cache != "q4_0", KvTypes.named(cache, cache), saving=saving) as engine:
        widths, _ = check_mixed(engine, ragged(36, lengths), [14 + 7 * i % 19 for i in range(36)], monkeypatch)
    assert max(widths) > 32


@devices("emulator", *GPUS)
def test_drafts_that_come_true_grow(device, checkpoint_of, monkeypatch):
    is_emulated, widths = device.name == "emulator", []
    lengths = [(7, 7), (11, 15)] if is_emulated else [(7, 7), (15, 15), (31, 31), (63, 63), (40, 63), (7, 7), (0, 15)]
    for name, depth in [("qwen35-Q2_0", 1)] if is_emulated else [("rotated-tied", 50), ("long-qwen3", 2000)]:
        with engine_for(device, checkpoint_of(name)) as engine:
            forward = engine.forward
            monkeypatch.setattr(engine, "forward", lambda rows, own=forward: (widths.append(len(rows)), own(rows))[1])
            check_against_plain(engine, TOKENS[:depth], lengths, SAMPLED)
    assert max(widths) > 8 and (is_emulated or {16, 32, WIDE_ROWS} <= set(widths))


@devices("emulator", "gpu")
def test_a_log_is_right_after_a_halt_wherever_the_state_is_needed(device, checkpoint_of):
    """Without the kernel for several rows, two make a wide step. The last steps are queued before the halt is known."""
    with engine_for(device, checkpoint_of("qwen35-Q1_0"), mega=False, multi_row=False) as engine:
        plain, other = engine.open(20), engine.open(99)
        (tokens,) = run(engine, task_on(engine.open(20), [3], 10, SampleParams(SAMPLED), decodes=True))
        engine.widen(2)
        for kept in (2, 9) if device.name == "emulator" else range(1, 11):
            plain.clear()
            run(engine, task_on(plain, [3], kept, SampleParams(SAMPLED), decodes=True))
            halting, draw = engine.open(20), SampleParams(SAMPLED, halts=(tokens[kept - 1],))
            tickets = []
            for step in range(kept + 2):
                beside = [Row(other, 1, SampleParams())] if step <= kept or kept % 2 else []
                tickets.append(submit(engine, [*beside, Row(halting, None if step else 3, draw)]))
                if len(tickets) == engine.depth:
                    tickets.pop(0)()
            assert [ticket()[-1] for ticket in tickets][-2:] == [None, None] and halting.tokens == plain.tokens
            if kept % 3 == 2:
                halting.restore(halting.snapshot(), halting)
            for sequence in (plain, halting):
                prefill(engine, sequence, [7])
            assert np.array_equal(*(force_logits(engine, sequence, [8], read=0) for sequence in (plain, halting)))
