"""Steps of more than 8 rows and passes of many prompts, against lone runs, bit for bit."""

import re
from contextlib import closing

import numpy as np
import pytest

from bonsai_run.engine import WIDE_ROWS, DecodeRow, KvTypes, SampleParams
from bonsai_run.gpu.plan import COMPACT_EVICTIONS
from bonsai_run.options.sampling import Sampling
from bonsai_run.scheduler.batch import PendingBatches
from bonsai_run.scheduler.task import Task
from tests.support.devices import GPUS, devices, engine_for
from tests.support.loop import (
    TOKENS,
    KeepingLogprobs,
    check_against_plain,
    force_logits,
    prefill,
    record_calls,
    run,
    submit,
    task_on,
)
from tests.support.models import CASES

pytestmark = pytest.mark.usefixtures("folds_early")
SAMPLED = Sampling(temperature=1.5, presence_penalty=0.5, seed=3)


def check_mixed(engine, prompts, counts, monkeypatch):
    """Returns the rows of each step, and the prefill chunks of each pass.

    Logprobs stand for the logits, which would keep prompts from sharing a pass.
    """

    def tasks():
        for index, (prompt, count) in enumerate(zip(prompts, counts, strict=True)):
            draw = SampleParams(
                Sampling(temperature=index % 3, presence_penalty=index % 2, seed=index), logprobs=4
            )
            sequence = engine.open_sequence(len(prompt) + count)
            yield Task(prompt, KeepingLogprobs(count), draw, sequence=sequence)

    def alone(task):
        with closing(task.sequence):
            return run(engine, task)[0]

    want = list(map(alone, tasks()))
    with monkeypatch.context() as patch:
        widths = record_calls(patch, engine, "decode")
        passes = record_calls(patch, engine, "prefill")
        patch.setattr("bonsai_run.scheduler.scheduler._MAX_STALL_SECONDS", 1e6)
        together = list(tasks())
        patch.setattr(
            PendingBatches, "prefill_rate", 1e6
        )  # All prompts then come before the first step.
        got = run(engine, *together)
    for task in together:
        task.sequence.close()
    assert [index for index, tokens in enumerate(got) if tokens != want[index]] == []
    return widths, passes


def ragged(count, lengths):
    return [TOKENS[i : i + lengths[i % len(lengths)]] for i in range(count)]


@pytest.mark.parametrize(
    ("device", "name", "cache", "evicted"),
    [
        ("emulator-90", "rotated-tied", "q8_0", COMPACT_EVICTIONS),
        ("emulator", "qwen3-Q1_0", "f16", frozenset()),
        ("emulator-120", "rotated-tied", "f16", frozenset()),
        ("emulator-70", "mixed-inputs", "q4_0", frozenset()),
    ],
    indirect=["device"],
)
def test_ragged_prompts_and_early_ends_emulated(
    device, name, cache, evicted, checkpoint_of, monkeypatch
):
    with engine_for(
        device, checkpoint_of(name), kv=KvTypes.named(cache, cache), evicted=evicted
    ) as engine:
        widths, passes = check_mixed(
            engine, ragged(10, [1, 17, 2, 3]), [3, 4, *[2] * 8], monkeypatch
        )
    assert max(widths) > 8 and max(passes) == 8


@devices(*GPUS)
@pytest.mark.parametrize("name", [name for name in CASES if not re.search("long|deep|_g128", name)])
def test_every_model_at_every_width(name, device, checkpoint_of, monkeypatch):
    with engine_for(device, checkpoint_of(name)) as engine:
        widths, passes = check_mixed(
            engine, ragged(64, [1, 17, 70, 3, 16]), range(2, 66), monkeypatch
        )
    assert {1, 2, 8, 9, 16, 17, 32, 33, WIDE_ROWS} <= set(widths) and max(passes) == 32


@devices("gpu", "gpu-80-28", "gpu-75-68", "gpu-70-28")
@pytest.mark.parametrize("name", ["long-qwen3", "long-qwen35", "rotated-tied", "width-2-27B"])
@pytest.mark.parametrize("cache", ["f16", "q8_0", "q4_0"])
def test_cache_types_and_depths(name, cache, device, checkpoint_of, monkeypatch):
    evicted, lengths = (
        COMPACT_EVICTIONS if cache == "q8_0" else frozenset(),
        [60, 1, 127, 700, 33, 256, 5, 2500, 64],
    )
    with engine_for(
        device, checkpoint_of(name), cache != "q4_0", KvTypes.named(cache, cache), evicted=evicted
    ) as engine:
        widths, _ = check_mixed(
            engine, ragged(36, lengths), [14 + 7 * i % 19 for i in range(36)], monkeypatch
        )
    assert max(widths) > 32


@devices("emulator", *GPUS)
def test_drafts_that_come_true_grow(device, checkpoint_of, monkeypatch):
    is_emulated, widths = device.name == "emulator", []
    lengths = (
        [(7, 7), (11, 15)]
        if is_emulated
        else [(7, 7), (15, 15), (31, 31), (63, 63), (40, 63), (7, 7), (0, 15)]
    )
    for name, depth in (
        [("qwen35-Q2_0", 1)] if is_emulated else [("rotated-tied", 50), ("long-qwen3", 2000)]
    ):
        with engine_for(device, checkpoint_of(name)) as engine:
            record_calls(monkeypatch, engine, "decode", lambda rows: widths.append(len(rows)))
            check_against_plain(engine, TOKENS[:depth], lengths, SAMPLED)
    assert max(widths) > 8 and (is_emulated or {16, 32, WIDE_ROWS} <= set(widths))


@devices("emulator", "gpu")
def test_a_log_is_right_after_a_stop_token_wherever_the_state_is_needed(device, checkpoint_of):
    """Without `multi_row`, two rows make a wide step. The last steps are queued behind the stop."""
    with engine_for(device, checkpoint_of("qwen35-Q1_0"), mega=False, multi_row=False) as engine:
        plain, other = engine.open_sequence(20), engine.open_sequence(99)
        (tokens,) = run(
            engine, task_on(engine.open_sequence(20), [3], 10, SampleParams(SAMPLED), decodes=True)
        )
        engine.reserve_batch(2)
        for kept in (2, 9) if device.name == "emulator" else range(1, 11):
            plain.clear()
            run(engine, task_on(plain, [3], kept, SampleParams(SAMPLED), decodes=True))
            stopping, draw = (
                engine.open_sequence(20),
                SampleParams(SAMPLED, stop_tokens=(tokens[kept - 1],)),
            )
            pending = []
            for step in range(kept + 2):
                beside = [DecodeRow(other, 1, SampleParams())] if step <= kept or kept % 2 else []
                pending.append(
                    submit(engine, [*beside, DecodeRow(stopping, None if step else 3, draw)])
                )
                if len(pending) == engine.max_pending_steps:
                    pending.pop(0).collect()
            assert [step.collect()[-1] for step in pending][-2:] == [
                None,
                None,
            ] and stopping.tokens == plain.tokens
            if kept % 3 == 2:
                stopping.restore(stopping.snapshot(), stopping)
            for sequence in (plain, stopping):
                prefill(engine, sequence, [7])
            assert np.array_equal(
                *(force_logits(engine, sequence, [8], read=0) for sequence in (plain, stopping))
            )
