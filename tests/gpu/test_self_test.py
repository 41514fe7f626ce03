"""The self-test, with a fault planted in each kind of step."""

import shutil

import numpy as np
import pytest

import bonsai_run
from bonsai_run import self_test
from bonsai_run.errors import BonsaiError, GpuFaultError
from bonsai_run.self_test import SelfTest, StepPath
from tests.support.devices import GPUS, devices
from tests.support.loop import collecting_warnings, record_calls

PROMPTS = [[5, 6 + index] for index in range(9)]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.delenv("BONSAI_SELF_TEST")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "temporary"))
    return tmp_path / "cache"


def path_of(launch):
    module, kernel = launch.kernel.split(".")
    if kernel == "run_phases":
        return StepPath.MEGA if launch.cooperative else StepPath.GRAPH
    if kernel == "run_rows":
        return StepPath.ROWS
    if kernel.startswith("matmul"):
        return StepPath.PREFILL if module.endswith("prefill") else StepPath.WIDE
    return None


def plant(monkeypatch, device, *faulty):
    """Makes these paths' kernels slightly wrong, and returns a list of all paths that run."""
    launch, used = device.launch, []

    def launch_wrongly(job, stream):
        used.append(path := path_of(job))
        if path in faulty and hasattr(job.argument, "step"):
            job.argument.step.eps = 0.02
        elif path in faulty and job.argument.matrix.tiles > 1:
            argument = type(job.argument).from_buffer_copy(job.argument)
            argument.matrix.weights += argument.matrix.chunk_bytes * (len(used) % 2)
            job = type(job)(**vars(job) | {"argument": argument})
        launch(job, stream)

    monkeypatch.setattr(device, "launch", launch_wrongly)
    return used


def answers(on_device, **settings):
    with bonsai_run.load("demo", device=on_device, **settings) as model:
        replies = model.generate_many(PROMPTS, max_tokens=2, ignore_eos=True, logprobs=1)
        alone = model.generate([7], max_tokens=2, ignore_eos=True, logprobs=1)
        alone.read()
        return [reply.logprobs for reply in (*replies, alone)]


@devices("emulator", *GPUS)
def test_the_kernels_of_adapters_are_tested_apart(device, cache, monkeypatch):
    assert SelfTest(device).passes(StepPath.PREFILL)
    with monkeypatch.context() as patch:
        patch.setattr("bonsai_run.gpu.adapter._in_bf16", lambda x: np.zeros(x.shape, np.uint16))
        assert not SelfTest(device, with_adapter=True).passes(StepPath.PREFILL)
    assert SelfTest(device).passes(StepPath.PREFILL)
    shutil.rmtree(cache)
    monkeypatch.setattr(self_test, "_MAX_ERROR", self_test._MAX_ERROR / 2)
    assert all(map(SelfTest(device, with_adapter=True).passes, StepPath))


@devices("emulator", "emulator-120", *GPUS)
def test_a_right_card_passes_with_room_to_spare_and_is_tested_once(device, monkeypatch):
    monkeypatch.setattr(self_test, "_MAX_ERROR", self_test._MAX_ERROR / 2)
    assert all(map(SelfTest(device).passes, StepPath))
    launches = record_calls(monkeypatch, device, "launch", id)
    assert all(map(SelfTest(device).passes, StepPath)) and not launches


@devices("emulator", "gpu")
@pytest.mark.parametrize("faulty", [StepPath.MEGA, StepPath.ROWS, StepPath.WIDE])
def test_a_wrong_path_is_avoided(faulty, device, on_device, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("BONSAI_SELF_TEST", "off")
        want = answers(on_device)
    used = plant(monkeypatch, device, faulty)
    assert not SelfTest(device).passes(faulty) and faulty in used
    used.clear()
    with collecting_warnings() as warnings:
        assert answers(on_device) == want
    assert faulty not in used and f"failed its self-test in {faulty}" in "".join(warnings)


@devices("emulator", "gpu")
@pytest.mark.parametrize("kernel", ["wide.attend_splits", "wide.attend_shared"])
def test_a_fault_in_either_kernel_of_wide_attention_is_caught(kernel, device, monkeypatch):
    launch = device.launch

    def launch_the_others(job, stream):
        if job.kernel != kernel:
            launch(job, stream)

    monkeypatch.setattr(device, "launch", launch_the_others)
    assert not SelfTest(device).passes(StepPath.WIDE)


@devices("emulator", "gpu")
@pytest.mark.parametrize(
    ("faulty", "engine"),
    [
        ([StepPath.PREFILL], None),
        ([StepPath.GRAPH], "graph"),
        ([StepPath.MEGA, StepPath.GRAPH], None),
    ],
)
def test_a_card_with_no_right_path_is_refused(faulty, engine, device, on_device, monkeypatch):
    plant(monkeypatch, device, *faulty)
    with pytest.raises(BonsaiError, match=f"self-test in {faulty[0]}; please report"):
        answers(on_device, engine=engine)


@devices("emulator")
def test_a_wrong_sampler_is_caught(device, monkeypatch):
    launch = device.launch

    def launch_wrongly(job, stream):
        if job.kernel == "decode.sample":
            job.argument.vocabulary = 2
        launch(job, stream)

    monkeypatch.setattr(device, "launch", launch_wrongly)
    assert not SelfTest(device).passes(StepPath.PREFILL)


@devices("emulator")
def test_a_path_that_crashes_is_avoided_by_the_next_run(device, monkeypatch):
    def crash(*_):
        raise GpuFaultError("a GPU kernel failed")

    monkeypatch.setattr(self_test.GpuEngine, "decode", crash)
    with pytest.raises(GpuFaultError, match="the next run avoids it"):
        SelfTest(device).passes(StepPath.WIDE)
    assert not SelfTest(device).passes(StepPath.WIDE)


@devices("emulator")
def test_the_record(device, cache, tmp_path, monkeypatch):
    runs = []
    monkeypatch.setattr(SelfTest, "_run", lambda _, path: runs.append(path) or True)

    def is_tested():
        runs.clear()
        return SelfTest(device).passes(StepPath.MEGA) and bool(runs)

    cache.write_text("A file is in the folder's place.")
    assert [is_tested(), is_tested()] == [True, False]
    (record,) = (tmp_path / "temporary").glob("*/self-test-1-*.json")
    assert np.equal(record.parent.stat().st_mode & 0o777, 0o700)
    record.write_text("[")
    assert [is_tested(), is_tested()] == [True, False]
    monkeypatch.setattr("bonsai_run.system.driver_stamp", lambda: "another driver")
    assert is_tested()
    monkeypatch.setattr(device, "identity", "another build")
    assert is_tested()
