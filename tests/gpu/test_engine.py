"""Planning, memory and the driver."""

import re
import types
from pathlib import Path

import numpy as np
import pytest

from bonsai_run import model
from bonsai_run.cpu.engine import CpuEngine
from bonsai_run.decode import Job, logits_of, run
from bonsai_run.errors import BonsaiError, NoGpuError
from bonsai_run.files import packs
from bonsai_run.files.checkpoint import Checkpoint, Tensor, open_checkpoint
from bonsai_run.files.rotation import Rotation, can_rotate
from bonsai_run.files.synth import SHAPES, RandomModel
from bonsai_run.gpu import build as gpu_build
from bonsai_run.gpu import driver as gpu_driver
from bonsai_run.gpu import fit as gpu_fit
from bonsai_run.gpu.abi import Card
from bonsai_run.gpu.plan import Plan
from bonsai_run.gpu.vram import SLACK_BYTES, Budget, vram_needed
from bonsai_run.speculate import Speculation
from tests.conftest import devices, engine_for
from tests.support.emulator import EmulatedDevice
from tests.support.models import CASES, relative_error

CARDS = [
    Card(90, 132, 232448),
    Card(80, 108, 166912),
    Card(80, 170, 101376),
    Card(80, 28, 101376),
    Card(75, 40, 65536),
    Card(70, 80, 98304),
]


def published_plan(name, pack, **options):
    """A plan for a whole published model, without its gigabytes."""
    shape, tensors = SHAPES[name], {}
    for tensor, (dims, kind) in RandomModel(shape, pack).table.items():
        tensors[tensor] = Tensor(kind, dims[0], 0, np.broadcast_to(np.uint8(0), ((*dims, 1)[1], kind.size(dims[0]))))
    rotated = frozenset(name for name in tensors if shape.rotation_block and can_rotate(name))
    return Plan(Checkpoint(None, shape.config, Rotation(shape.rotation_block, rotated), tensors), **options)


@pytest.mark.parametrize("card", CARDS, ids=str)
@pytest.mark.parametrize("pack", [packs.Q1_0, packs.Q2_0, packs.PQ2_0], ids=lambda pack: pack.name)
def test_every_shape_fits_every_card(card, pack):
    for name in SHAPES:
        geometry = gpu_fit.fit_geometry(plan := published_plan(name, pack), card)
        for fitted, least in ((geometry, 4), (gpu_fit.fit_rows_geometry(plan, card), 2)):
            assert fitted.shared_bytes <= card.shared_bytes and (fitted.slots >= least or card.tier < 80)
        assert 0.9 * card.multiprocessors <= geometry.blocks <= card.multiprocessors


def test_largest_context_is_the_one_named():
    plan = published_plan("27B", packs.PTQ1_0)
    budget = Budget(plan, CARDS[0])
    with pytest.raises(BonsaiError, match=r"need 14.\d+ GB and 8.00 GB are free") as caught:
        budget.context(8 * 10**9, 100_000, 100_000)
    largest = int(re.search(r"-c (\d+)", str(caught.value))[1])
    assert 8e9 - 25e6 < sum(vram_needed(plan, CARDS[0], largest)) < 8e9 - 10e6


class Drifting(EmulatedDevice):
    """As on a real card, loading kernels takes memory that nobody allocated."""

    def kernel(self, name):
        self.vram = self.settled
        return super().kernel(name)


def small_card(monkeypatch, spare, card=CARDS[3]):
    device = Drifting(card, vram=SLACK_BYTES + spare)
    device.settled = device.vram - (40 << 20)
    monkeypatch.setattr(model, "open_device", lambda *_: device)
    return device


@devices("emulator")
def test_too_little_vram_is_found_before_the_upload_and_the_advice_works(device, monkeypatch):
    card = small_card(monkeypatch, 20_000_000, device.card)
    with model.load("demo", context=32_000) as demo, pytest.raises(BonsaiError, match="context that fits") as caught:
        demo.generate("Hello")
    assert not card.allocations and card.vram > card.settled
    with model.load("demo", context=int(str(caught.value).split()[-1])) as demo:
        for _ in range(2):
            assert demo.generate("Hello", reasoning=False, max_tokens=1).read() == "Hello"


@pytest.mark.parametrize(("shared_bytes", "types"), [(30_000, ()), (70_000, ("ngram-mod",))])
def test_auto_falls_back_to_the_cpu_and_lets_go_of_the_gpu(shared_bytes, types, monkeypatch):
    card, warnings = small_card(monkeypatch, 1 << 30, Card(80, 3, shared_bytes)), []
    with model.load("demo", speculation=Speculation(types), warn=warnings.append) as demo:
        assert demo.generate("Hello", reasoning=False).read().startswith("Hello!")
        assert demo.gpu is None and not card.allocations
    assert len(warnings) == 1 and ("too few for speculation" in warnings[0]) == bool(types)


@pytest.mark.parametrize(
    ("capability", "tier", "file"),
    [
        (70, 70, "sm_70.cubin"),
        (75, 75, "sm_75.cubin"),
        (89, 80, "sm_80.cubin"),
        (90, 90, "sm_90.cubin"),
        (100, 80, "sm_100.cubin"),
        (121, 80, "sm_120.cubin"),
        (130, 80, "sm_80.ptx"),
    ],
)
def test_each_card_gets_kernels_that_were_built(capability, tier, file):
    target = gpu_build.choose_target(capability)
    assert (target.tier, target.path("decode").name) == (tier, f"decode.{file}")
    assert all(target.path(module).exists() for module in gpu_build.MODULES + gpu_build.TIMED_MODULES)


@devices("emulator")
@pytest.mark.parametrize("spare", [1 << 30, 20_000_000])
def test_a_long_text_is_tokenised_during_the_upload_if_it_is_sure_to_fit(spare, device, monkeypatch):
    def encode_prompt(*arguments):
        uploading.append(bool(card.allocations))
        return encode(*arguments)

    card, uploading, encode = small_card(monkeypatch, spare, device.card), [], model.encode_prompt
    monkeypatch.setattr(model, "encode_prompt", encode_prompt)
    monkeypatch.setattr(model, "_LONG_TEXT", 4)
    with model.load("demo") as demo:
        assert demo.generate("Hello", reasoning=False, max_tokens=1).read() == "Hello"
    assert uploading == [spare > 1e9]
    with model.load("demo", context=2) as demo, pytest.raises(BonsaiError, match="the prompt has"):
        demo.generate("Hello")
    assert not card.allocations


def test_cuda_folder_holds_no_python():
    assert not list((Path(__file__).parents[2] / "cuda").glob("**/*.py")), "it would hide the `cuda` package"


def _no_library(_):
    raise RuntimeError("Failed to dlopen libcuda.so.1")


@pytest.mark.parametrize(
    ("calls", "cause"),
    [
        ({"cuInit": _no_library}, "no NVIDIA driver"),
        ({"cuInit": lambda _: (gpu_driver.cu.CUresult.CUDA_ERROR_NO_DEVICE,)}, "offers no GPU"),
        ({"cuDriverGetVersion": lambda: (0, 11080)}, r"too old \(CUDA 11.8\)"),
        ({"cuDeviceGet": _no_library}, "cuDeviceGet is missing"),
        ({"cuDeviceGetCount": lambda: (0, 1)}, "no GPU cuda:1; this machine has 1"),
        (
            {"cuDeviceGet": lambda _: (gpu_driver.cu.CUresult.CUDA_ERROR_UNSUPPORTED_PTX_VERSION,)},
            "too old for these kernels",
        ),
    ],
)
def test_unusable_driver(calls, cause, monkeypatch):
    working = {"cuInit": lambda _: (0,), "cuDriverGetVersion": lambda: (0, 13000), "cuDeviceGetCount": lambda: (0, 2)}
    monkeypatch.setattr(gpu_driver, "cu", types.SimpleNamespace(CUresult=gpu_driver.cu.CUresult, **(working | calls)))
    with pytest.raises(NoGpuError, match=cause):
        gpu_driver.Device(1)


def damaged(case, folder, tensor, change):
    checkpoint = open_checkpoint(CASES[case].model.write(folder / "model.gguf"))
    stored = checkpoint.tensors[tensor]
    data = np.memmap(checkpoint.path, np.uint8, "r+", stored.offset, stored.data.shape)
    change(data)
    data.flush()
    return open_checkpoint(checkpoint.path)


@devices("emulator", "gpu")
def test_code_3_is_twice_the_scale(device, tmp_path, oracle):
    checkpoint = damaged("qwen3-PQ2_0", tmp_path, "token_embd.weight", lambda data: data[:, 2:20].fill(0xFF))
    with engine_for(device, checkpoint) as engine:
        error = relative_error(logits_of(engine, [1, 2, 3, 4], read=2), logits_of(CpuEngine(checkpoint), [1, 2, 3, 4]))
    assert error < 1.5 * oracle["qwen3-PQ2_0 error"]


@devices("emulator", "gpu", "gpu-70-28")
@pytest.mark.parametrize("part", ["0.attn_qkv", "1.attn_k", "1.attn_v", "2.ffn_gate", "2.ffn_down"])
@pytest.mark.parametrize("case", ["qwen35-PQ2_0", "rotated-untied"])
def test_non_finite_logits_are_an_error(case, part, device, tmp_path):
    checkpoint = damaged(case, tmp_path, f"blk.{part}.weight", lambda data: data[3, :2].fill(0xFF))
    with engine_for(device, checkpoint) as gpu:
        for engine in (gpu, CpuEngine(checkpoint)):
            for prompt in ([1], [1, 2]):
                with pytest.raises(BonsaiError, match="not finite"):
                    run(engine, Job(engine.open(8), prompt, 1, decodes=len(prompt) == 1))
