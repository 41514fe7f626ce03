"""Planning, memory and the run loop."""

import re
import types
from pathlib import Path

import numpy as np
import pytest

from bonsai_run import file_packs as packs
from bonsai_run import gpu_driver as driver
from bonsai_run import gpu_fit as budget
from bonsai_run import model, targets
from bonsai_run.cli_synth import SHAPES, RandomModel
from bonsai_run.engine import logits_of
from bonsai_run.errors import BonsaiError, NoGpuError
from bonsai_run.file_checkpoint import Checkpoint, Tensor, open_checkpoint
from bonsai_run.file_rotation import Rotation, can_rotate
from bonsai_run.gpu_fit import Card
from bonsai_run.gpu_plan import Plan
from bonsai_run.reference import Reference
from tests.conftest import devices, engine_for
from tests.emulator import EmulatedDevice
from tests.models import CASES, relative_error

CARDS = [Card(90, 132, 232448), Card(80, 108, 166912), Card(80, 170, 101376), Card(80, 28, 101376), Card(70, 40, 65536)]


def published_plan(name, pack):
    """A plan for a whole published model, without its gigabytes."""
    shape, tensors = SHAPES[name], {}
    for tensor, (dims, kind) in RandomModel(shape, pack).table.items():
        tensors[tensor] = Tensor(kind, dims[0], 0, np.broadcast_to(np.uint8(0), ((*dims, 1)[1], kind.size(dims[0]))))
    rotated = frozenset(name for name in tensors if shape.rotation_block and can_rotate(name))
    return Plan(Checkpoint(Path(name), 0, {}, shape.config, pack, Rotation(shape.rotation_block, rotated), tensors))


@pytest.mark.parametrize("card", CARDS, ids=str)
@pytest.mark.parametrize("pack", [packs.Q1_0, packs.Q2_0, packs.PQ2_0], ids=lambda pack: pack.name)
def test_every_shape_fits_every_card(card, pack):
    for name in SHAPES:
        geometry = budget.fit_geometry(plan := published_plan(name, pack), card)
        for fitted in (geometry, budget.fit_verify_geometry(plan, card)):
            assert fitted.shared_bytes <= card.shared_bytes and (fitted.slots >= 4 or card.tier < 80)
        assert 0.9 * card.multiprocessors <= geometry.blocks <= card.multiprocessors


def test_largest_context_is_the_one_named():
    plan = published_plan("27B", packs.PQ2_0)
    geometry = budget.fit_geometry(plan, CARDS[0])
    with pytest.raises(BonsaiError, match=r"need 14.\d+ GB and 8.00 GB are free") as caught:
        budget.fit_context(plan, geometry, 8 * 10**9, 100_000, 100_000)
    largest = int(re.search(r"-c (\d+)", str(caught.value))[1])
    assert budget.vram_needed(plan, geometry, largest) <= 8e9 < budget.vram_needed(plan, geometry, largest + 2)
    assert budget.fit_context(plan, geometry, 8 * 10**9, 10, 100_000) == largest


def test_too_little_vram_is_found_before_the_upload(monkeypatch):
    device = EmulatedDevice(CARDS[3], vram=budget.SLACK_BYTES + 10_000_000)
    monkeypatch.setattr(model, "open_device", lambda index: device)
    with (
        model.load("demo", context=30_000) as demo,
        pytest.raises(BonsaiError, match="largest context that fits is -c"),
    ):
        demo.generate("Hello")
    assert not device.allocations


@pytest.mark.parametrize(
    ("capability", "tier", "file"),
    [
        (70, 70, "sm_70.cubin"),
        (75, 70, "sm_75.cubin"),
        (89, 80, "sm_80.cubin"),
        (90, 90, "sm_90.cubin"),
        (100, 80, "sm_80.ptx"),
        (121, 80, "sm_120.cubin"),
        (130, 80, "sm_80.ptx"),
    ],
)
def test_each_card_gets_kernels_that_were_built(capability, tier, file):
    target = targets.choose(capability)
    assert (target.tier, target.path("decode").name) == (tier, f"decode.{file}")
    assert all(target.path(module).exists() for module in targets.MODULES + targets.PTX_ONLY)


def test_cuda_folder_holds_no_python():
    assert not list((Path(__file__).parents[1] / "cuda").glob("**/*.py")), "it would hide the `cuda` package"


def _no_library(_):
    raise RuntimeError("Failed to dlopen libcuda.so.1")


@pytest.mark.parametrize(
    ("calls", "cause"),
    [
        ({"cuInit": _no_library}, "no NVIDIA driver"),
        ({"cuInit": lambda _: (driver.cu.CUresult.CUDA_ERROR_NO_DEVICE,)}, "offers no GPU"),
        ({"cuDriverGetVersion": lambda: (0, 11080)}, r"too old \(CUDA 11.8\)"),
        ({"cuDeviceGet": _no_library}, "cuDeviceGet is missing"),
        ({"cuDeviceGetCount": lambda: (0, 1)}, "no GPU cuda:1; this machine has 1"),
        (
            {"cuDeviceGet": lambda _: (driver.cu.CUresult.CUDA_ERROR_UNSUPPORTED_PTX_VERSION,)},
            "too old for these kernels",
        ),
    ],
)
def test_unusable_driver(calls, cause, monkeypatch):
    working = {"cuInit": lambda _: (0,), "cuDriverGetVersion": lambda: (0, 13000), "cuDeviceGetCount": lambda: (0, 2)}
    monkeypatch.setattr(driver, "cu", types.SimpleNamespace(CUresult=driver.cu.CUresult, **(working | calls)))
    with pytest.raises(NoGpuError, match=cause):
        driver.Device(1)


@devices("emulator", "gpu", "gpu-70-28")
@pytest.mark.parametrize("mega", [True, False])
def test_running_ahead_picks_the_best_logits(device, mega, checkpoint_of):
    with engine_for(device, checkpoint_of("rotated-tied"), mega) as engine:
        engine.reset(20)
        next(engine.run([9], 10))  # abandoned with steps in the queue
        engine.reset(20)
        tokens = [5, 6, 7, *engine.run([5, 6, 7], 6)]
        tokens += engine.run(tokens[-1:], 2)
        assert logits_of(engine, tokens, batched=3).argmax(axis=1)[2:-1].tolist() == tokens[3:]


def damaged(case, folder, tensor, change):
    checkpoint = open_checkpoint(CASES[case].model.write(folder / "model.gguf"))
    stored = checkpoint.tensors[tensor]
    data = np.memmap(checkpoint.path, np.uint8, "r+", stored.offset, stored.data.shape)
    change(data)
    data.flush()
    return checkpoint


@devices("emulator", "gpu")
def test_code_3_is_twice_the_scale(device, tmp_path, oracle):
    checkpoint = damaged("qwen3-PQ2_0", tmp_path, "token_embd.weight", lambda data: data[:, 2:20].fill(0xFF))
    with engine_for(device, checkpoint) as engine:
        error = relative_error(
            logits_of(engine, [1, 2, 3, 4], batched=2), logits_of(Reference(checkpoint), [1, 2, 3, 4])
        )
    assert error < 1.5 * oracle["qwen3-PQ2_0 error"]


@devices("emulator", "gpu", "gpu-70-28")
@pytest.mark.parametrize("part", ["0.attn_qkv", "1.attn_k", "1.attn_v", "2.ffn_gate", "2.ffn_down"])
@pytest.mark.parametrize("case", ["qwen35-PQ2_0", "rotated-untied"])
def test_non_finite_logits_are_an_error(case, part, device, tmp_path):
    checkpoint = damaged(case, tmp_path, f"blk.{part}.weight", lambda data: data[3, :2].fill(0xFF))
    with engine_for(device, checkpoint) as gpu:
        for engine in (gpu, Reference(checkpoint)):
            for prompt in ([1], [1, 2]):
                engine.reset(8)
                with pytest.raises(BonsaiError, match="not finite"):
                    next(engine.run(prompt, 1))
