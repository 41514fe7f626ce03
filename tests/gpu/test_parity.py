"""Compares logits with those that llama.cpp gives for the same weights: see `tools/oracle.py`."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import cycle

import numpy as np
import pytest

from bonsai_run.cpu.engine import CpuEngine
from bonsai_run.files.checkpoint import open_checkpoint
from bonsai_run.files.packs import PQ2_0, PTQ1_0, Q1_0, Q2_0, Pack
from bonsai_run.files.synth import RandomModel
from bonsai_run.gpu import fit, folding
from bonsai_run.gpu.abi import LAYOUTS, Card
from bonsai_run.gpu.plan import Plan
from bonsai_run.options.sampling import GREEDY
from tests.support.devices import GPUS, devices, engine_for
from tests.support.loop import check_against_plain, logits_of
from tests.support.models import (
    CASES,
    KEPT_LOGITS,
    SMALL_HYBRID,
    SMALL_ROTATED,
    published_plan,
    relative_error,
)


def error_against_llama(name, logits, oracle):
    assert np.isfinite(logits).all()
    return relative_error(logits[CASES[name].compared, :KEPT_LOGITS], oracle[name])


def check_parity(name, logits, oracle):
    ratio = error_against_llama(name, logits, oracle) / oracle[f"{name} error"]
    print(f"{name}: {ratio:.2f} times llama.cpp's own error")
    assert ratio < (2 if CASES[name].model.outliers else 1.5)


@pytest.mark.parametrize("name", CASES)
def test_reference(name, checkpoint_of, oracle):
    assert (
        error_against_llama(
            name, logits_of(CpuEngine(checkpoint_of(name)), CASES[name].tokens), oracle
        )
        < 1e-3
    )


ROTATED = [name for name, case in CASES.items() if case.model.shape.rotation_block]


@devices("cpu", "emulator", "gpu")
@pytest.mark.parametrize("name", ROTATED)
def test_rotated_files_agree_with_llama_cpp_on_the_same_file(name, device, checkpoint_of, oracle):
    """llama.cpp applies the rotation itself here, so no F32 twin of our making comes in."""
    if device and device.name == "emulator" and not CASES[name].small:
        pytest.skip("too large for the emulator")
    with engine_for(device, checkpoint_of(name)) as engine:
        logits = logits_of(engine, CASES[name].tokens, read=16)
    error = relative_error(logits[CASES[name].compared, :KEPT_LOGITS], oracle[f"{name} rotated"])
    # Both sides round, so their difference is up to the sum of two errors of about this size.
    assert error < 2 * relative_error(oracle[f"{name} rotated"], oracle[name])


@pytest.mark.parametrize("name", ["qwen3-PQ2_0", "rotated-tied"])
def test_reference_gives_the_same_in_a_batch_and_token_by_token(name, checkpoint_of):
    reference, tokens = CpuEngine(checkpoint_of(name)), CASES[name].tokens
    assert relative_error(logits_of(reference, tokens, read=2), logits_of(reference, tokens)) < 1e-5


@devices(*GPUS)
@pytest.mark.parametrize("name", CASES)
def test_both_engines(name, device, checkpoint_of, oracle):
    runs, tokens = [], CASES[name].tokens
    for mega in (True, False):
        with engine_for(device, checkpoint_of(name), mega) as engine:
            runs += [logits_of(engine, tokens, read=0) for _ in range(1 + mega)]
    check_parity(name, runs[0], oracle)
    assert np.array_equal(runs[0], runs[1]), "a second run differs"
    assert np.array_equal(runs[0], runs[2]), "the graph differs from the megakernel"


@devices(*GPUS)
@pytest.mark.parametrize("name", CASES)
def test_prefill(name, device, checkpoint_of, oracle):
    with engine_for(device, checkpoint_of(name)) as engine:
        runs = [logits_of(engine, CASES[name].tokens) for _ in range(2)]
    check_parity(name, runs[0], oracle)
    assert np.array_equal(*runs), "a second run differs"


@devices("gpu")
@pytest.mark.parametrize("name", ROTATED)
def test_rotated_prompts_err_less_than_llama_cpp(name, device, checkpoint_of, oracle, monkeypatch):
    """In the deep model, as in a real one, nearly all layers are folded."""
    ratios = []
    for layers in (fit.UNFOLDED_LAYERS, (0,) * 4):
        monkeypatch.setattr(fit, "UNFOLDED_LAYERS", layers)
        with engine_for(device, checkpoint_of(name)) as engine:
            logits = logits_of(engine, CASES[name].tokens)
        ratios.append(error_against_llama(name, logits, oracle) / oracle[f"{name} error"])
    print(
        f"{name}: {ratios[0]:.2f} times llama.cpp's own error, "
        f"and {ratios[1]:.2f} with the first layers folded too"
    )
    assert ratios[0] < 1 and ratios[1] < 1.5


@devices(*GPUS)
@pytest.mark.parametrize("name", ["long-qwen3", "long-qwen35"])
def test_prefill_then_decode_around_every_edge(name, device, checkpoint_of, oracle):
    edges = [
        edge + step for edge in (3, 8, 16, 32, 64, 128, 256, 384, 512, 1024) for step in (-1, 0, 1)
    ] + [514, 515]
    tokens = CASES[name].tokens[: max(edges) + 8]
    want = logits_of(CpuEngine(checkpoint_of(name)), tokens)
    with engine_for(device, checkpoint_of(name)) as engine:
        for length in edges:
            got, around = (
                logits_of(engine, tokens[: length + 8], read=length),
                slice(max(0, length - 8), length + 8),
            )
            assert relative_error(got[around], want[around]) < 1.5 * oracle[f"{name} error"], length


@devices("emulator")
@pytest.mark.parametrize(
    "name", [name for name, case in CASES.items() if case.small and "_g128" not in name]
)
def test_emulated_prefill_then_decode(name, device, checkpoint_of, oracle):
    with engine_for(device, checkpoint_of(name)) as engine:
        check_parity(name, logits_of(engine, CASES[name].tokens, read=16), oracle)


@devices("emulator-90", "emulator-120")
def test_bulk_copies_give_the_same_bits_in_both_engines_and_in_rows(device, checkpoint_of):
    checkpoint, runs = checkpoint_of("qwen35-Q1_0"), []
    for mega in (False, True):
        with engine_for(device, checkpoint, mega) as engine:
            streams = engine.geometry.slots >= 16 and engine.geometry.blocks >= 6
            assert streams == (device.architecture == 90) and checkpoint.config.value_heads == 6
            runs.append(logits_of(engine, [3, 1, 4], read=0))
            check_against_plain(engine, [7], [(1, 2)], GREEDY)
    assert np.array_equal(*runs)


@devices("emulator", "gpu-80-28")
def test_rings_with_one_feeder_and_with_two_give_the_same_bits(device, checkpoint_of, monkeypatch):
    """Two warps take turns only at an even count of slots."""
    checkpoint, runs = checkpoint_of("qwen35-PQ2_0"), []
    fitted = fit.fit_geometry(Plan(checkpoint), device.card)
    for slots in (4, 6, 7, 8):
        monkeypatch.setattr(
            fit, "fit_geometry", lambda *_, slots=slots: replace(fitted, slots=slots)
        )
        with engine_for(device, checkpoint, multi_row=False) as engine:
            assert engine.geometry.slots == slots
            runs.append(logits_of(engine, [3, 1, 4], read=0).tobytes())
    assert len(set(runs)) == 1


@dataclass(frozen=True)
class MixedPacks(RandomModel):
    """The tensors take turns at the packs."""

    @cached_property
    def table(self):
        packs = cycle([Q1_0, PQ2_0, Q1_0, Q2_0, PTQ1_0, Q1_0, Q1_0])
        return {
            name: (shape, next(packs) if kind is self.pack else kind)
            for name, (shape, kind) in super().table.items()
        }

    def data(self, name):
        kind = self.table[name][1]
        return RandomModel(self.shape, kind if isinstance(kind, Pack) else self.pack).data(name)


@devices("emulator", *GPUS)
def test_each_matrix_has_its_own_layout(device, tmp_path, oracle):
    checkpoint = open_checkpoint(MixedPacks(SMALL_HYBRID, PQ2_0).write(tmp_path / "model.gguf"))
    tokens = CASES["qwen35-PQ2_0"].tokens[:12]
    with engine_for(device, checkpoint) as engine:
        assert {matrix.layout for matrix in engine.plan.matmuls} == set(LAYOUTS[:3])
        error = relative_error(
            logits_of(engine, tokens, read=8), logits_of(CpuEngine(checkpoint), tokens)
        )
        check_against_plain(engine, [7], [(2, 7)], GREEDY)
    assert error < 1.5 * oracle["qwen35-PQ2_0 error"]


@dataclass(frozen=True)
class Spread(RandomModel):
    """In the matrices named by `part`, a row's scales vary `spread` times."""

    spread: float = 1
    has_fourth_code: bool = False
    part: str = "blk."

    def data(self, name):
        blocks = super().data(name)
        if self.table[name][1] is self.pack and self.part in name:
            scales, random = blocks.view("<f2")[:, 0], self.generator("spread")
            factors = random.choice(np.geomspace(1, self.spread, 4), len(blocks))
            scales[:] = scales.mean(dtype=float) * factors / np.sqrt(np.mean(factors**2))
            blocks[:, 2] |= 3 * self.has_fourth_code
        return blocks


@devices("emulator-90", "gpu")
@pytest.mark.usefixtures("folds_early")
@pytest.mark.parametrize(
    ("spread", "has_fourth_code"), [(4, False), (30, False), (4, True), (30, True)]
)
def test_scales_that_vary_widely_are_not_folded(
    spread, has_fourth_code, device, tmp_path, oracle, monkeypatch
):
    path = Spread(SMALL_ROTATED, PQ2_0, spread=spread, has_fourth_code=has_fourth_code).write(
        tmp_path / "model.gguf"
    )
    checkpoint, tokens, errors = open_checkpoint(path), CASES["rotated-tied"].tokens[:16], []
    for limit in (folding.MAX_ERROR, 1):
        monkeypatch.setattr(folding, "MAX_ERROR", limit)
        monkeypatch.setattr(folding, "MAX_TILE_ERROR", 4 * limit)
        with engine_for(device, checkpoint) as engine:
            errors.append(
                relative_error(logits_of(engine, tokens), logits_of(CpuEngine(checkpoint), tokens))
            )
    print(f"{spread} times: {errors[0]:.4f}, and {errors[1]:.4f} if all are folded")
    assert errors[0] < oracle["rotated-tied error"] and errors[0] < errors[1]


@devices("emulator-90", "gpu")
@pytest.mark.usefixtures("folds_early")
def test_each_matrix_is_judged_by_its_own_scales(device, tmp_path):
    path = Spread(SMALL_ROTATED, PQ2_0, spread=30, part="blk.1.ffn_down").write(
        tmp_path / "model.gguf"
    )
    with engine_for(device, open_checkpoint(path)) as engine:
        kernels = [
            launch.kernel for launch in engine.short_passes.body(8) if "matmul" in launch.kernel
        ]
    assert [index for index, kernel in enumerate(kernels) if "folded" not in kernel] == [7]


def test_the_first_layers_and_the_head_are_never_folded():
    plan = published_plan("2-27B", PQ2_0)
    folded = fit.foldable_matrices(plan, Card(90, 132, 232448))
    layers = [matrix.name.split(".")[1] for matrix in plan.matmuls if matrix not in folded]
    assert layers == [*"000011112233", "weight"]
