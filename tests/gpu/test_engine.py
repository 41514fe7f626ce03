"""Planning, memory and the driver."""

import re
import shutil
import threading
import types
from dataclasses import replace
from pathlib import Path

import pytest

from bonsai_run import loader, model
from bonsai_run.cpu.engine import CpuEngine
from bonsai_run.engine import ContextNeed
from bonsai_run.errors import BonsaiError, NoGpuError
from bonsai_run.files import packs
from bonsai_run.files.synth import SHAPES
from bonsai_run.gpu import build, driver, fit
from bonsai_run.gpu.abi import Card
from bonsai_run.gpu.vram import SLACK_BYTES, VramUse, vram_needed
from bonsai_run.options.request import Request
from bonsai_run.options.settings import Speculation
from tests.support.devices import devices, engine_for
from tests.support.drafters import DRAFTERS
from tests.support.emulator import EmulatedDevice
from tests.support.loop import collecting_warnings, logits_of, record_calls, run, task_on
from tests.support.models import damaged, published_plan, relative_error

CARDS = [
    Card(90, 132, 232448),
    Card(80, 108, 166912),
    Card(80, 170, 101376),
    Card(80, 28, 101376),
    Card(75, 40, 65536),
    Card(70, 80, 98304),
]


@pytest.mark.parametrize("card", CARDS, ids=str)
@pytest.mark.parametrize("pack", [packs.Q1_0, packs.Q2_0, packs.PQ2_0], ids=lambda pack: pack.name)
def test_every_shape_fits_every_card(card, pack):
    for name in SHAPES:
        geometry = fit.fit_geometry(plan := published_plan(name, pack), card)
        for fitted, least in ((geometry, 4), (fit.fit_rows_geometry(plan, card), 2)):
            assert fitted.shared_bytes <= card.shared_bytes and (
                fitted.slots >= least or card.tier < 80
            )
        assert 0.9 * card.multiprocessors <= geometry.blocks <= card.multiprocessors


def test_largest_context_is_the_one_named():
    plan = published_plan("27B", packs.PTQ1_0)
    budget = VramUse(plan, CARDS[0])
    with pytest.raises(BonsaiError, match=r"need 14.\d+ GB and 8.00 GB are free") as caught:
        budget.fit_context(8 * 10**9, ContextNeed.exactly(100_000))
    largest = int(re.search(r"context=(\d+)", str(caught.value))[1])
    assert 8e9 - 25e6 < sum(vram_needed(plan, CARDS[0], largest)) < 8e9 - 10e6


class Drifting(EmulatedDevice):
    """As on a real card, loading kernels takes memory that nobody allocated."""

    def kernel(self, name):
        self.vram = self.settled
        return super().kernel(name)


def small_card(monkeypatch, spare, card=CARDS[3]):
    device = Drifting(card, vram=SLACK_BYTES + spare)
    device.settled = device.vram - (40 << 20)
    monkeypatch.setattr(loader, "open_device", lambda *_: device)
    return device


@devices("emulator")
def test_too_little_vram_is_found_before_the_upload_and_the_advice_works(device, monkeypatch):
    card = small_card(monkeypatch, 20_000_000, device.card)
    with (
        model.load("demo", context=32_000) as demo,
        pytest.raises(BonsaiError, match="largest that fits") as caught,
    ):
        demo.generate("Hello")
    assert not card.allocations and card.vram > card.settled
    with model.load("demo", context=int(re.search(r"context=(\d+)", str(caught.value))[1])) as demo:
        for _ in range(2):
            assert demo.generate("Hello", reasoning=False, max_tokens=1).read() == "Hello"


def test_auto_falls_back_to_the_cpu_and_lets_go_of_the_gpu(monkeypatch):
    card = small_card(monkeypatch, 1 << 30, Card(80, 3, 30_000))
    with collecting_warnings() as warnings, model.load("demo") as demo:
        assert demo.generate("Hello", reasoning=False).read().startswith("Hello!")
        assert demo.vram is None and not card.allocations
    assert len(warnings) == 1 and "running on the CPU" in warnings[0]


@devices("emulator")
@pytest.mark.parametrize("cause", ["cannot verify drafts", "head size of 64"])
def test_a_drafter_that_the_kernels_cannot_run_is_left_out(cause, device, monkeypatch, tmp_path):
    drafter = DRAFTERS["dflash-plain"]
    small_card(monkeypatch, 1 << 30, device.card).cooperative = "head" in cause
    if "head" in cause:
        config = replace(drafter.model.config, head_size=64, rope_size=64)
        drafter = replace(drafter, model=replace(drafter.model, config=config))
    path, speculation = (
        drafter.target.write(tmp_path / "model"),
        Speculation(draft_model=drafter.write(tmp_path / "drafter")),
    )
    with pytest.warns(match=cause), model.load(path, speculation=speculation) as loaded:
        (reply := loaded.generate([1], max_tokens=3, ignore_eos=True)).read()
        assert len(reply.tokens) == 3 and loaded.vram and not loaded.scheduler.engine.max_drafts


@devices("emulator", "gpu")
def test_the_graph_runs_a_batch_without_a_cooperative_launch(device, on_device, monkeypatch):
    cooperative = record_calls(monkeypatch, device, "launch", lambda launch: launch.cooperative)
    with model.load("demo", device=on_device, engine="graph") as demo:
        replies = list(demo.generate_many([[1], [2], [3]], max_tokens=3, ignore_eos=True))
    assert (
        [len(reply.tokens) for reply in replies] == [3] * 3 and cooperative and not any(cooperative)
    )


def test_a_changed_source_has_other_binaries(tmp_path, monkeypatch):
    def names():
        for cached in (build._digest, build._source, build._headers_of):
            cached.cache_clear()
        return {module: build.BINARIES[0].path(module).name for module in build.MODULES}

    before = names()
    with monkeypatch.context() as patch:
        patch.setattr(build, "SOURCES", shutil.copytree(build.SOURCES, tmp_path / "cuda"))
        with open(tmp_path / "cuda" / "prompt" / "halves.cuh", "a") as file:
            file.write("\n")
        assert [module for module, name in names().items() if name != before[module]] == [
            "prefill",
            "draft",
        ]
        patch.setattr(build, "_header", lambda: "")
        assert not set(names().values()) & set(before.values())
    assert names() == before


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
    binary = build.choose_binary(capability)
    assert (binary.tier, binary.name("decode")) == (tier, f"decode.{file}")
    assert all(binary.path(module).exists() for module in build.MODULES + build.OPTIONAL_MODULES)


@devices("emulator")
def test_a_long_text_is_tokenised_during_the_upload(device, monkeypatch):
    def encode_prompt(*arguments):
        overlapped.append(uploading.wait(30))
        return encode(*arguments)

    card, uploading, overlapped, encode = (
        small_card(monkeypatch, 1 << 30, device.card),
        threading.Event(),
        [],
        model.encode_prompt,
    )
    monkeypatch.setattr(card, "stream", uploading.set)
    monkeypatch.setattr(model, "encode_prompt", encode_prompt)
    monkeypatch.setattr(model, "LONG_TEXT", 4)
    with model.load("demo", context=2) as demo, pytest.raises(BonsaiError, match="the prompt has"):
        demo.generate("Hello")
    assert overlapped == [True] and not card.allocations


@devices("emulator")
def test_a_job_reads_the_items_that_have_arrived_during_the_upload(device, on_device):
    prompts, asked = [[1], None, [2]], []

    def next_generation(wait):
        asked.append((demo.scheduler.engine is None, wait))
        if not prompts:
            raise StopIteration
        prompt = prompts.pop(0)
        return prompt and demo.prepare(Request(prompt=prompt, max_tokens=1))

    with model.load("demo", device=on_device) as demo:
        done = list(demo.start_many(Request(), next_generation, None, while_loading=True))
    assert asked[:2] == [(True, False)] * 2
    assert [(each.prompt_tokens, len(each.tokens)) for each in done] == [([1], 1), ([2], 1)]


def test_cuda_folder_holds_no_python():
    assert not list((Path(__file__).parents[2] / "cuda").glob("**/*.py")), (
        "it would hide the `cuda` package"
    )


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
    working = {
        "cuInit": lambda _: (0,),
        "cuDriverGetVersion": lambda: (0, 13000),
        "cuDeviceGetCount": lambda: (0, 2),
    }
    monkeypatch.setattr(
        driver, "cu", types.SimpleNamespace(CUresult=driver.cu.CUresult, **(working | calls))
    )
    with pytest.raises(NoGpuError, match=cause):
        driver.Device(1)


@devices("emulator", "gpu")
def test_code_3_is_twice_the_scale(device, tmp_path, oracle):
    checkpoint = damaged(
        "qwen3-PQ2_0", tmp_path, "token_embd.weight", lambda data: data[:, 2:20].fill(0xFF)
    )
    with engine_for(device, checkpoint) as engine:
        error = relative_error(
            logits_of(engine, [1, 2, 3, 4], read=2), logits_of(CpuEngine(checkpoint), [1, 2, 3, 4])
        )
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
                    run(
                        engine,
                        task_on(engine.open_sequence(8), prompt, 1, decodes=len(prompt) == 1),
                    )
