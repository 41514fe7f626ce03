"""Compares models that have LoRA adapters with llama.cpp: see `tools/oracle_adapters.py`."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from bonsai_run.cpu.engine import CpuEngine
from bonsai_run.engine import KvTypes
from bonsai_run.files import packs
from bonsai_run.files.adapter import with_adapters, with_pairs
from bonsai_run.files.synth_adapter import RandomAdapter
from bonsai_run.gpu import fit
from bonsai_run.gpu.plan import COMPACT_EVICTIONS, Plan
from bonsai_run.gpu.vram import vram_needed
from bonsai_run.options.sampling import GREEDY
from bonsai_run.speculate.drafters import BlockDrafter
from tests.support.adapters import ADAPTED, EVERYTHING
from tests.support.devices import GPUS, devices, engine_for
from tests.support.drafters import DRAFTERS, open_pair
from tests.support.loop import (
    TOKENS,
    check_against_plain,
    check_together,
    logits_of,
    prefill,
    run,
    task_on,
)
from tests.support.models import KEPT_LOGITS, published_plan, relative_error
from tests.tools.oracle_adapters import DATA

pytestmark = pytest.mark.usefixtures("folds_early")
ORACLE = dict(np.load(DATA))
SMALL = [name for name, adapted in ADAPTED.items() if adapted.case.small]


@pytest.fixture(scope="module")
def adapted(tmp_path_factory):
    return cache(lambda name: ADAPTED[name].open(tmp_path_factory.mktemp("adapted")))


def error_of(engine, name, against="", **options):
    logits = logits_of(engine, ADAPTED[name].case.tokens, **options)
    return relative_error(logits[:, :KEPT_LOGITS], ORACLE[name + against])


def llama_cpps_error(name):
    return ORACLE[f"{name} error"]


@pytest.mark.parametrize("name", SMALL)
def test_the_reference_agrees_with_a_merged_twin_and_with_llama_cpp(name, adapted):
    engine = CpuEngine(adapted(name))
    assert error_of(engine, name) < 1e-3
    assert error_of(engine, name, " applied") < 1.5 * llama_cpps_error(name)
    plain = CpuEngine(replace(adapted(name), updates={}))
    assert error_of(plain, name) > 5 * llama_cpps_error(name), "the adapter does too little"


def test_heads_in_the_wrong_order_are_noticed(adapted):
    right = adapted("published")
    wrong = {name: replace(update, input_order=None) for name, update in right.updates.items()}
    error = error_of(CpuEngine(replace(right, updates=wrong)), "published", " applied")
    assert error > 3 * llama_cpps_error("published")


def check_parity(engine, name, read):
    ratio = error_of(engine, name, read=read) / llama_cpps_error(name)
    print(f"{name}: {ratio:.2f} times llama.cpp's own error")
    assert ratio < 1.5


@pytest.mark.parametrize(
    ("device", "name"),
    [("emulator", "published"), ("emulator", "several"), ("emulator-90", "everything")],
    indirect=["device"],
)
def test_parity_emulated(device, name, adapted):
    with engine_for(device, adapted(name)) as engine:
        check_parity(engine, name, read=20)


@devices(*GPUS)
@pytest.mark.parametrize("name", ADAPTED)
def test_parity_in_prompts_and_in_both_engines(name, device, adapted, monkeypatch):
    if name not in SMALL:
        monkeypatch.undo()  # It runs as it would for a user. The next test folds its layers.
    runs = []
    for mega in (True, False):
        with engine_for(device, adapted(name), mega) as engine:
            check_parity(engine, name, read=None if mega else 0)
            runs.append(logits_of(engine, ADAPTED[name].case.tokens, read=0))
    assert np.array_equal(*runs)


@devices("gpu")
def test_an_adapter_adds_little_to_the_error_of_folding(device, adapted, checkpoint_of, oracle):
    """Each error is in units of llama.cpp's on the same rotated file."""
    name = "published width"
    base, case = ADAPTED[name].base, ADAPTED[name].case
    with engine_for(device, adapted(name)) as engine:
        error = error_of(engine, name) / relative_error(ORACLE[f"{name} applied"], ORACLE[name])
    with engine_for(device, checkpoint_of(base)) as engine:
        logits = logits_of(engine, case.tokens)[case.compared, :KEPT_LOGITS]
    unit = relative_error(oracle[f"{base} rotated"], oracle[base])
    assert error < 1.15 * relative_error(logits, oracle[base]) / unit


@devices("emulator")
def test_every_kind_of_step_gives_the_same_bits_emulated(device, adapted):
    with engine_for(device, adapted("everything")) as engine:
        runs = []
        for rows in (1, 2, 9):
            logits = []
            tasks = [
                task_on(engine.open_sequence(2), [5], 1, decodes=True) for _ in range(rows - 1)
            ]
            last = task_on(engine.open_sequence(2), [7], 1, decodes=True, on_logits=logits.append)
            run(engine, *tasks, last)
            runs.append(logits[0].tobytes())
    assert len(set(runs)) == 1


@devices(*GPUS)
@pytest.mark.parametrize("name", ADAPTED)
def test_every_kind_of_step_gives_the_same_bits(name, device, adapted):
    options = dict(kv=KvTypes.named("q4_0", "q8_0"), evicted=COMPACT_EVICTIONS)
    with engine_for(device, adapted(name), **options) as engine:
        check_against_plain(engine, TOKENS[:5], [(7, 7), (1, 3), (0, 1)], GREEDY)
        lengths = [1 + i % 5 for i in range(34)]
        check_together(engine, lengths, [7 - i // 6 for i in range(34)], drafts=True)


@devices(*GPUS)
@pytest.mark.parametrize("name", ["everything", "several", "published width"])
def test_a_prompts_bits_do_not_depend_on_where_it_is_cut(name, device, adapted):
    with engine_for(device, adapted(name)) as engine:
        whole = logits_of(engine, TOKENS[:700])
        pieces = []
        sequence = engine.open_sequence(700)
        for end in (16, 48, 192, 700):
            prefill(engine, sequence, TOKENS[len(sequence.tokens) : end], pieces.append)
    assert np.array_equal(np.concatenate(pieces), whole)


@devices("cpu", "emulator", "gpu")
def test_a_scale_of_zero_gives_the_plain_models_bits(device, checkpoint_of, tmp_path):
    plain = checkpoint_of("rotated-tied")
    ((path, _),) = ADAPTED["published"].write_adapters(tmp_path)
    runs = []
    for checkpoint in (plain, *(with_adapters(plain, [(path, scale)]) for scale in (0, 1))):
        with engine_for(device, checkpoint) as engine:
            runs.append(logits_of(engine, TOKENS[:3], read=2).tobytes())
    assert runs[0] == runs[1] != runs[2]


@devices("emulator", "gpu")
def test_a_draft_model_changes_no_token(device, tmp_path):
    target, model = open_pair(DRAFTERS["mtp-plain"], tmp_path)
    target = with_pairs(target, [RandomAdapter(target.config, 2, "^output|ssm_out").pairs()])
    with engine_for(device, target, drafter=model) as engine:
        plain, drafted = engine.open_sequence(12), engine.open_sequence(12)
        task = task_on(drafted, TOKENS[:3], 4, drafters=[BlockDrafter(engine, drafted, 2)])
        assert run(engine, task) == run(engine, task_on(plain, TOKENS[:3], 4))
    assert task.statistics.drafted_tokens


@devices("emulator")
def test_the_vram_that_is_planned_holds_an_adapter(device, adapted):
    checkpoint = adapted("rank 128")
    with_adapter, plain = (
        vram_needed(Plan(each), device.card, 1).weights
        for each in (checkpoint, replace(checkpoint, updates={}))
    )
    with engine_for(device, checkpoint) as engine:
        assert engine.vram().weights == with_adapter > 2 * plain


def test_an_adapter_leaves_a_steps_geometry_alone():
    plain = published_plan("2-27B", packs.PTQ1_0)
    pairs = RandomAdapter(plain.config, 1, EVERYTHING).pairs()
    plan = Plan(with_pairs(plain.checkpoint, [pairs]))
    assert len(plan.adapters) == len(plan.matmuls)
    assert fit.fit_geometry(plan, GPUS["gpu-80-28"]) == fit.fit_geometry(plain, GPUS["gpu-80-28"])
