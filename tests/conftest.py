import os
import signal
from contextlib import closing
from functools import cache

import numpy as np
import pytest

from bonsai_run.cpu.engine import CpuEngine
from bonsai_run.errors import NoGpuError
from bonsai_run.files.checkpoint import open_checkpoint
from bonsai_run.gpu.abi import Card
from bonsai_run.gpu.engine import GpuEngine
from bonsai_run.gpu.plan import Plan
from bonsai_run.kv import F16_KV
from tests.support import emulator
from tests.support.models import CASES
from tests.tools.oracle import DATA

# A shell's background job ignores Ctrl-C, and so would the commands that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)

# A large card also stands in for small ones.
GPUS = {
    "gpu": None,
    "gpu-80-28": Card(80, 28, 101376),
    "gpu-80-84": Card(80, 84, 101376),
    "gpu-75-68": Card(75, 68, 65536),
    "gpu-70-28": Card(70, 28, 65536),
}
EMULATORS = {"emulator": Card(80, 3, 101376), "emulator-70": Card(70, 2, 65536)}
_MORE_EMULATORS = {"emulator-90": Card(90, 6, 232448), "emulator-75": Card(75, 2, 65536)}  # for tests that name them


def devices(*names):
    """Runs a test on each of these devices, by default on all."""
    cases = [pytest.param(name, marks=[pytest.mark.gpu] * (name in GPUS)) for name in names or (*EMULATORS, *GPUS)]
    return pytest.mark.parametrize("device", cases, indirect=True)


@cache
def _open(name):
    from bonsai_run.gpu.driver import Device

    return Device(0, GPUS[name]) if name in GPUS else emulator.EmulatedDevice((EMULATORS | _MORE_EMULATORS)[name])


def open_or_skip(name):
    if name not in GPUS and not emulator.available():
        pytest.skip("the emulator needs g++")
    try:
        return _open(name)
    except NoGpuError as error:
        (pytest.fail if os.environ.get("BONSAI_REQUIRE_GPU") else pytest.skip)(f"needs a GPU: {error}")


@pytest.fixture
def device(request):
    return None if request.param == "cpu" else open_or_skip(request.param)


@pytest.fixture(scope="session")
def checkpoint_of(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return cache(lambda name: open_checkpoint(CASES[name].model.write(folder / f"{name}.gguf")))


@pytest.fixture(scope="session")
def oracle():
    return dict(np.load(DATA))


def engine_for(device, checkpoint, mega=True, kv=F16_KV, **speculation):
    """On the CPU if `device` is None."""
    if device is None:
        return closing(CpuEngine(checkpoint, kv, speculation.get("drafter")))
    return closing(GpuEngine(device, Plan(checkpoint, kv, **speculation), mega))


@pytest.fixture
def on_device(device, monkeypatch):
    """Makes `load` open the test's device, and gives the name to ask for."""
    monkeypatch.setattr("bonsai_run.model.open_device", lambda *_: device)
    if device:
        monkeypatch.setattr(device, "close", lambda: None)  # other tests share it
    return "cuda" if device else "cpu"


@pytest.fixture
def says(monkeypatch):
    """Makes the CPU's next picks those of a text."""

    def script(model, text):
        tokens = iter(model.tokenizer.encode(text))
        monkeypatch.setattr("bonsai_run.cpu.engine.draw_token", lambda *_: next(tokens))

    return script


@pytest.fixture(params=["cpu", *(pytest.param(name, marks=pytest.mark.gpu) for name in ("mega", "graph"))])
def demo(request):
    """Options that run the demo on each engine."""
    if request.param == "cpu":
        return ("-m", "demo", "--device", "cpu")
    open_or_skip("gpu")
    return ("-m", "demo", "--device", "cuda", f"--{request.param}")
