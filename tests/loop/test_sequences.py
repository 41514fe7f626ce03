"""Sequences grow, are copied and saved, stop, and share steps, all without changing a bit."""

from itertools import pairwise

import numpy as np
import pytest

from bonsai_run.engine import DecodeRow, KvTypes, SampleParams
from bonsai_run.errors import OutOfMemoryError
from bonsai_run.options.sampling import Sampling
from bonsai_run.speculate.drafters import BlockDrafter
from tests.support.devices import GPUS, devices, engine_for
from tests.support.drafters import DRAFTERS, open_pair
from tests.support.loop import (
    check_together,
    draft,
    force_logits,
    logits_of,
    prefill,
    run,
    submit,
    task_on,
)
from tests.support.models import CASES

pytestmark = pytest.mark.usefixtures("folds_early")
TOKENS = CASES["long-qwen35"].tokens
SAMPLED = Sampling(temperature=1.5, repeat_penalty=1.2, seed=3)


@devices("emulator", "gpu", "gpu-70-28")
@pytest.mark.parametrize("mega", [True, False])
def test_running_ahead_picks_the_best_logits(device, mega, checkpoint_of):
    with engine_for(device, checkpoint_of("rotated-tied"), mega) as engine:
        sequence, tokens = engine.open_sequence(20), [5, 6, 7]
        tokens += run(engine, task_on(sequence, tokens, 6))[0]
        tokens += run(engine, task_on(sequence, tokens[-1:], 2, decodes=True))[0]
        assert sequence.tokens == tokens[:-1]
        assert logits_of(engine, tokens, read=3).argmax(axis=1)[2:-1].tolist() == tokens[3:]


@devices("cpu", "emulator", "gpu", "gpu-80-28")
@pytest.mark.parametrize(
    ("name", "kv"), [("qwen35-Q2_0", ("q4_0", "f16")), ("qwen3-Q1_0", ("f16", "q8_0"))]
)
def test_grown_copied_rewound_and_saved(name, kv, device, checkpoint_of):
    def continued(sequence):
        return force_logits(engine, sequence, TOKENS[9:13], read=2).tobytes()

    def started(context):
        sequence = engine.open_sequence(context)
        prefill(engine, sequence, TOKENS[:5])
        earlier = sequence.snapshot()
        force_logits(engine, sequence, TOKENS[5:9], read=3)
        return sequence, earlier, sequence.snapshot()

    with engine_for(device, checkpoint_of(name), kv=KvTypes.named(*kv)) as engine:
        want, (sequence, earlier, snapshot) = continued(started(20)[0]), started(9)
        sequence.resize(200)
        assert continued(sequence) == want

        copy = engine.open_sequence(70)
        copy.restore(snapshot, sequence)
        sequence.restore(snapshot, sequence)
        assert (
            copy.tokens == sequence.tokens == TOKENS[:9]
            and continued(copy) == continued(sequence) == want
        )

        loaded = engine.open_sequence(300)
        for saved, start in ((earlier, 0), (snapshot, 5)):
            pieces = [piece.copy() for piece in sequence.save(saved, start)]
            loaded.load(
                TOKENS[start : saved.length],
                lambda index, array, pieces=pieces: np.copyto(array, pieces[index]),
            )
        assert continued(loaded) == want


@devices("emulator", "gpu")
def test_a_failed_growth_changes_nothing(device, tmp_path):
    def drafted(sequence):
        drafters, rows = [BlockDrafter(engine, sequence, 2)], []
        run(
            engine,
            task := task_on(
                sequence, [9], 4, decodes=True, drafters=drafters, on_logits=rows.append
            ),
        )
        assert task.statistics.drafted_tokens
        return np.concatenate(rows).tobytes(), draft(engine, sequence, 1, 2)

    target, model = open_pair(DRAFTERS["mtp-plain"], tmp_path)
    with engine_for(device, target, drafter=model) as engine:
        results = []
        for contexts in ((), (1 << 30, 200)):
            prefill(engine, sequence := engine.open_sequence(20), TOKENS[:4])
            results.append(drafted(sequence))
            if contexts:
                with pytest.raises(OutOfMemoryError):
                    sequence.resize(contexts[0])
            results.append(drafted(sequence))
            sequence.resize(max((20, *contexts[1:])))
            results.append(drafted(sequence))
    assert results[:3] == results[3:]


@devices("cpu", "emulator", "gpu")
@pytest.mark.parametrize("how", ["alone", "graph", "beside another", "as drafts"])
def test_a_stop_token_voids_the_rows_behind_it(how, device, checkpoint_of):
    with engine_for(device, checkpoint_of("qwen35-Q1_0"), how != "graph") as engine:
        plain, stopping, other = (
            engine.open_sequence(20),
            engine.open_sequence(20),
            engine.open_sequence(20),
        )
        (sampled,) = run(engine, task_on(plain, [3], 2, SampleParams(SAMPLED), decodes=True))
        draw, beside = (
            SampleParams(SAMPLED, stop_tokens=(0, sampled[1])),
            [DecodeRow(other, 1, SampleParams())] * (how == "beside another"),
        )
        if how == "as drafts":
            ahead = run(engine, task_on(other, [3], 3, SampleParams(SAMPLED), decodes=True))[0]
            results = submit(
                engine,
                [DecodeRow(stopping, token, draw, i > 0) for i, token in enumerate((3, *ahead))],
            ).collect()
        else:
            steps = [
                submit(engine, [*beside, DecodeRow(stopping, token, draw)])
                for token in (3, None, None, None)
            ]
            results = [step.collect()[-1] for step in steps]
        assert [result and result.token for result in results] == [
            *sampled,
            None,
            None,
        ] and stopping.tokens == plain.tokens
        assert np.array_equal(
            *(force_logits(engine, sequence, [8, 9], read=0) for sequence in (plain, stopping))
        )


@devices("cpu", "emulator")
@pytest.mark.parametrize(("name", "drafts"), [("rotated-tied", True), ("qwen3-Q1_0", False)])
def test_sequences_share_steps_emulated(name, drafts, device, checkpoint_of):
    with engine_for(device, checkpoint_of(name)) as engine:
        check_together(engine, [3, 1, 9], [7, 4, 3], drafts)


@devices(*GPUS)
@pytest.mark.parametrize(
    "name", ["long-qwen3", "long-qwen35", "rotated-tied", "qwen35-Q2_0", "width-2-27B"]
)
@pytest.mark.parametrize("kv", ["f16", "q8_0", "q4_0"])
def test_sequences_share_steps(kv, name, device, checkpoint_of):
    with engine_for(device, checkpoint_of(name), kv=KvTypes.named(kv, kv)) as engine:
        check_together(
            engine, [60, 1, 127, 700, 33, 256, 5, 64, 90, 2], [12, 3, 9, 20, 1, 7, 7, 30, 4, 6]
        )
        check_together(engine, [120, 61, 300], [30, 9, 14], drafts=True)


def check_cuts(engine, length, cuts):
    def logits(*bounds):
        sequence, rows = engine.open_sequence(length + 2), []
        for start, end in pairwise(sorted({0, *bounds, length})):
            prefill(engine, sequence, TOKENS[start:end], rows.append)
        last = rows[-1][-1].tobytes() + force_logits(engine, sequence, [1, 2], read=0).tobytes()
        sequence.close()
        return last

    whole = logits()
    assert [
        bounds
        for bounds in cuts
        if logits(*(cut - cut % engine.alignment for cut in bounds)) != whole
    ] == []


@devices("cpu", "emulator")
@pytest.mark.parametrize(("name", "kv"), [("rotated-tied", "q8_0"), ("qwen3-Q1_0", "f16")])
def test_a_prompt_may_be_cut_at_aligned_places_emulated(name, kv, device, checkpoint_of):
    with engine_for(device, checkpoint_of(name), kv=KvTypes.named(kv, kv)) as engine:
        check_cuts(
            engine, *((35, [(17, 34)]) if device else (200, [(1,), (63, 64, 65), (130,), (199,)]))
        )


@devices("gpu", "gpu-80-84", "gpu-75-68", "gpu-70-28")
@pytest.mark.parametrize(
    "name", ["long-qwen3", "long-qwen35", "rotated-tied", "width-2-27B", "width-8B"]
)
@pytest.mark.parametrize("kv", ["f16", "q8_0", "q4_0"])
def test_a_prompt_may_be_cut_at_aligned_places(kv, name, device, checkpoint_of):
    edges = [
        (edge + side,) for edge in (2, 16, 32, 64, 128, 512, 1024, 1098) for side in (-1, 0, 1)
    ]
    with engine_for(device, checkpoint_of(name), kv=KvTypes.named(kv, kv)) as engine:
        check_cuts(engine, 1100, [*edges, (3, 70, 71, 400, 1090)])
