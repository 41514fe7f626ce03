"""The engines that tests run on: GPUs, capped ones and emulators."""

import os
from contextlib import closing
from functools import cache

import pytest

from bonsai_run.cpu.engine import CpuEngine
from bonsai_run.engine import KvTypes
from bonsai_run.errors import NoGpuError
from bonsai_run.gpu.abi import Card
from bonsai_run.gpu.engine import GpuEngine
from bonsai_run.gpu.plan import Plan
from tests.support import emulator

# A large card also stands in for small ones.
GPUS = {
    "gpu": None,
    "gpu-80-28": Card(80, 28, 101376),
    "gpu-80-84": Card(80, 84, 101376),
    "gpu-75-68": Card(75, 68, 65536),
    "gpu-70-28": Card(70, 28, 65536),
}
EMULATORS = {"emulator": Card(80, 3, 101376), "emulator-70": Card(70, 2, 65536)}
_MORE_EMULATORS = {
    "emulator-90": Card(90, 6, 232448),
    "emulator-75": Card(75, 2, 65536),
    "emulator-120": Card(80, 3, 101376),  # An RTX 50 runs tier 80 with bulk copies.
}  # for tests that name them


def devices(*names):
    """Runs a test on each of these devices, by default on all."""
    cases = [
        pytest.param(name, marks=[pytest.mark.gpu] * (name in GPUS))
        for name in names or (*EMULATORS, *GPUS)
    ]
    return pytest.mark.parametrize("device", cases, indirect=True)


@cache
def _open(name):
    from bonsai_run.gpu.driver import Device

    if name in GPUS:
        return Device(0, GPUS[name])
    architecture = int(name.partition("-")[2] or 80)
    return emulator.EmulatedDevice((EMULATORS | _MORE_EMULATORS)[name], architecture=architecture)


def open_or_skip(name):
    if name not in GPUS and not emulator.available():
        pytest.skip("the emulator needs g++")
    try:
        return _open(name)
    except NoGpuError as error:
        (pytest.fail if os.environ.get("BONSAI_REQUIRE_GPU") else pytest.skip)(
            f"needs a GPU: {error}"
        )


def engine_for(device, checkpoint, mega=True, kv=KvTypes(), multi_row=True, **options):
    """On the CPU if `device` is None."""
    if device is None:
        return closing(CpuEngine(checkpoint, kv, options.get("drafter")))
    return closing(
        GpuEngine(device, Plan(checkpoint, kv, **options), mega, multi_row, times_steps=False)
    )
