"""Cards and systems that CI lacks: their cubins, a mock driver, and Python without POSIX."""

import struct
import time
import types

import numpy as np
import pytest

from bonsai_run.errors import BonsaiError, NoGpuError
from bonsai_run.files import packs
from bonsai_run.gpu import build, fit, meter
from bonsai_run.gpu import driver as gpu_driver
from bonsai_run.gpu.abi import Card, Launch, ReadArgs
from tests.support.emulator import EmulatedDevice
from tests.support.loop import collecting_warnings
from tests.support.models import published_plan

# The low 12 bits of an instruction, from Volta to Blackwell.
SPILLS, TENSOR_CORES = (0x387, 0x983), (0x236, 0x237, 0x23C)
# The limits for any one kernel of a module, with all that it calls.
MOST_SPILLS = {
    90: {"decode": 10, "rows": 60, "wide": 190, "prefill": 40, "draft": 10},
    80: {"decode": 15, "rows": 130, "wide": 180, "prefill": 100, "draft": 10},
    100: {"decode": 10, "rows": 130, "wide": 160, "prefill": 135, "draft": 10},
    120: {"decode": 15, "rows": 100, "wide": 160, "prefill": 135, "draft": 10},
    75: {"decode": 35, "rows": 145, "wide": 60, "prefill": 70, "draft": 10},
    70: {"decode": 40, "rows": 195, "wide": 115, "prefill": 160, "draft": 25},
}


def opcodes(module, architecture):
    """For each kernel."""
    data = build.choose_binary(architecture).path(module).read_bytes()
    start, size, count, names_index = struct.unpack_from("<Q10xHHH", data, 0x28)
    sections = [struct.unpack_from("<I20xQQ", data, start + i * size) for i in range(count)]
    named = {
        data[sections[names_index][1] + name :].split(b"\0", 1)[0].decode(): rest
        for name, *rest in sections
    }
    return {
        name[6:]: np.frombuffer(data, "<u2", length // 2, offset)[::8] & 0xFFF
        for name, (offset, length) in named.items()
        if name.startswith(".text.")
    }


@pytest.mark.parametrize("architecture", build.CUBINS)
@pytest.mark.parametrize("module", build.MODULES)
def test_spills_stay_few(module, architecture):
    """A spill in a step costs more than its instructions: L1 is too small to keep it."""
    spills = {
        name: int(np.isin(code, SPILLS).sum())
        for name, code in opcodes(module, architecture).items()
    }
    assert spills and max(spills.values()) <= MOST_SPILLS[architecture][module], spills


def test_turing_prefills_on_tensor_cores_and_spills_nothing_between_them():
    kernels = {
        name: code
        for name, code in opcodes("prefill", 75).items()
        if name.startswith(("matmul", "flash"))
    }
    for name, code in kernels.items():
        multiplies = np.flatnonzero(np.isin(code, TENSOR_CORES))
        assert (
            len(multiplies) and not np.isin(code[multiplies[0] : multiplies[-1]], SPILLS).any()
        ), name
    assert any(np.isin(code, SPILLS).any() for code in opcodes("rows", 75).values()), (
        "the opcodes are others"
    )


def test_blackwell_has_bulk_copies_and_ampere_no_cache_hints():
    bulk_copy = 0x3BA
    has_them = {
        arch: bulk_copy in opcodes("decode", arch)["run_phases"] for arch in (80, 90, 100, 120)
    }
    assert has_them == {80: False, 90: True, 100: True, 120: True}
    ptx = "".join(build.Binary(80, 80, False).path(module).read_text() for module in build.MODULES)
    assert "cp.async.cg" in ptx and "cache_hint" not in ptx


@pytest.mark.parametrize("name", ["2-9B", "2-27B"])
def test_rotated_models_keep_seven_slots_in_99_kb(name):
    assert fit.fit_geometry(published_plan(name, packs.PQ2_0), Card(80, 28, 101376)).slots >= 7


class Driver:
    """Answers every call with success, and notes it."""

    def __init__(
        self, capability, integrated=False, refuses_cubins=False, compiles_for=0, version=13000
    ):
        self.calls, self.loaded, self.real = [], [], gpu_driver.cu
        attributes = {
            "MAJOR": capability // 10,
            "MINOR": capability % 10,
            "INTEGRATED": integrated,
            "OPTIN": 101376,
        }

        def load(image):
            if image.startswith(b"\x7fELF") and refuses_cubins:
                return (self.real.CUresult.CUDA_ERROR_NO_BINARY_FOR_GPU,)
            if not image.startswith(b"\x7fELF") and version < 12090:
                return (self.real.CUresult.CUDA_ERROR_UNSUPPORTED_PTX_VERSION,)
            time.sleep(compiles_for)
            self.loaded.append(image)
            return 0, 1

        self.answers = {
            "cuInit": lambda _: (0,),
            "cuDriverGetVersion": lambda: (0, version),
            "cuDeviceGetName": lambda *_: (0, b"Mock"),
            "cuDeviceGetAttribute": lambda key, _: (0, attributes.get(key.name.split("_")[-1], 16)),
            "cuMemGetInfo": lambda: (0, 1 << 20, 1 << 50),
            "cuModuleLoadData": load,
        }

    def __getattr__(self, name):
        if not name.startswith("cu"):
            return getattr(self.real, name)
        self.calls.append(name)
        return self.answers.get(name, lambda *_: (0, 1))


@pytest.fixture
def mock_card(monkeypatch):
    devices = []

    def open_card(*arguments, **options):
        monkeypatch.setattr(gpu_driver, "cu", driver := Driver(*arguments, **options))
        devices.append(gpu_driver.Device())
        return devices[-1], driver

    yield open_card
    for device in devices:
        device.close()


def launches_early(device, driver):
    device.launch(Launch("decode.read_all", 1, 32, 0, ReadArgs(), early=True), 0)
    return "cuLaunchKernelEx" in driver.calls


def test_a_b200_runs_everything_on_a_driver_that_cannot_read_our_ptx(mock_card):
    device, driver = mock_card(100, version=12080)
    device.kernel("timeline.run_phases")
    assert len(driver.loaded) == 2 and launches_early(device, driver)


@pytest.mark.parametrize("capability", [87, 121])
def test_a_refused_cubin_gives_way_to_ptx(capability, mock_card):
    device, driver = mock_card(capability, refuses_cubins=True)
    assert b".target sm_80" in driver.loaded[0] and not launches_early(device, driver), (
        "that PTX never waits"
    )


def test_it_is_an_error_if_the_ptx_is_refused_too(mock_card):
    with pytest.raises(NoGpuError, match="too old for these kernels"):
        mock_card(87, refuses_cubins=True, version=12060)


@pytest.mark.parametrize(
    ("capability", "seconds", "says"), [(130, 0.5, True), (130, 0, False), (89, 0.5, False)]
)
def test_a_slow_compilation_is_announced(capability, seconds, says, mock_card, monkeypatch):
    monkeypatch.setattr(gpu_driver, "_SLOW_SECONDS", 0.2)
    with collecting_warnings() as warnings:
        mock_card(capability, compiles_for=seconds)
    assert ("compiling" in "".join(warnings)) == says


@pytest.mark.parametrize("integrated", [False, True])
def test_unified_memory_counts_cached_files_as_free(integrated, mock_card):
    assert (mock_card(121, integrated=integrated)[0].free_bytes() > 1 << 20) == integrated


def test_sensors(monkeypatch):
    import cuda.bindings

    readings = iter([0, 1_000, 151_000])  # mJ
    nvml = types.SimpleNamespace(init_v2=list, device_get_handle_by_pci_bus_id_v2=len)
    nvml.device_get_total_energy_consumption = lambda _: next(readings)
    monkeypatch.setattr(cuda.bindings, "nvml", nvml, raising=False)
    monkeypatch.setattr(
        meter, "time", types.SimpleNamespace(perf_counter=iter([0, 9, 9.5]).__next__)
    )
    monkeypatch.setattr(meter, "read_bandwidth", bool)
    monkeypatch.setattr(EmulatedDevice, "read_nvml", gpu_driver.Device.read_nvml, raising=False)
    card_meter = meter.GpuMeter(types.SimpleNamespace(device=EmulatedDevice(None)), None)
    card_meter.start()
    assert card_meter.read(0) == {"vram_bytes": 0, "watts": 300, "celsius": None}


def test_an_integrated_card_spins_while_it_waits(mock_card):
    for integrated in (False, True):
        calls = mock_card(121, integrated=integrated)[1].calls
        assert ("cuDevicePrimaryCtxSetFlags" in calls) == integrated


@pytest.mark.parametrize(
    ("is_windows", "unused", "free"), [(True, 5, 5), (True, None, 1 << 20), (False, 5, 1 << 20)]
)
def test_windows_budget_counts_only_where_it_is_free(
    is_windows, unused, free, mock_card, monkeypatch
):
    monkeypatch.setattr("bonsai_run.system.has_windows_driver", lambda: is_windows)
    monkeypatch.setattr(gpu_driver.Device, "read_nvml", lambda *_: unused)
    assert mock_card(86)[0].free_bytes() == free


def test_a_card_that_the_install_left_out(mock_card, monkeypatch, tmp_path):
    for module in build.MODULES:
        (tmp_path / f"{module}.sm_80.ptx").write_text("the tier's PTX")
    monkeypatch.setattr(build, "DIRECTORY", tmp_path)
    monkeypatch.setattr(build, "is_checkout", bool)
    assert mock_card(120)[1].loaded == [b"the tier's PTX\0"]
    with pytest.raises(BonsaiError, match="BONSAI_TARGETS=75"):
        mock_card(75)


@pytest.mark.parametrize("card", [Card(80, 28, 101376, 3 << 20), Card(80, 82, 101376, 6 << 20)])
def test_prefetches_fit_the_cards_l2(card):
    plan = published_plan("2-27B", packs.PQ2_0)
    for geometry in (fit.fit_geometry(plan, card), fit.fit_rows_geometry(plan, card)):
        assert 0 < geometry.look_ahead_bytes * geometry.blocks <= card.l2_bytes / 2


def test_nvrtc_is_found_in_its_windows_wheel(monkeypatch):
    names = ("nvrtc64_120_0.alt.dll", "nvrtc-builtins64_129.dll", "nvrtc64_120_0.dll")
    files = [types.SimpleNamespace(name=name, locate=f"bin/{name}".__str__) for name in names]
    monkeypatch.setattr("importlib.metadata.files", lambda _: files)
    monkeypatch.setattr(build.ctypes, "CDLL", (loaded := []).append)
    build.load_nvrtc()
    assert loaded == [f"bin/{name}" for name in names[1:]]
