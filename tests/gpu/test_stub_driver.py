"""Faults and limits under the real bindings, on a driver whose kernels do nothing."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from bonsai_run.files import packs
from bonsai_run.files.synth import RandomModel
from tests.support.command import ENVIRONMENT, cli
from tests.support.models import cut

SOURCE = Path(__file__).parents[1] / "support" / "stub_driver.c"
ASK = ("--device", "cuda", "--ids", "1,2", "-n", "3", "--ignore-eos")


@pytest.fixture(scope="module")
def stub(tmp_path_factory):
    """The variables under which a command finds the stub, as an 8 GB RTX 30."""
    folder = tmp_path_factory.mktemp("stub")
    compiler = shutil.which("gcc") or pytest.skip("the stub needs gcc")
    flags = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", folder / "libcuda.so.1"]
    subprocess.run([compiler, *flags, SOURCE, "-ldl"], check=True)
    return {"LD_LIBRARY_PATH": str(folder), "BONSAI_SELF_TEST": "off"}


def test_the_self_test_refuses_a_card_that_computes_nothing(stub):
    out, err = cli("-m", "demo", "-p", "Hello", status=1, **stub | {"BONSAI_SELF_TEST": ""})
    assert not out and "failed its self-test" in err and "Stub, sm_86" in err


def test_a_kept_model_leaves_after_a_fault(stub, tmp_path):
    variables = stub | {"STUB_FAULT_FILE": str(tmp_path / "fault"), "BONSAI_KEEP_ALIVE": "1m"}
    first = cli("-m", "demo", *ASK, **variables)
    (tmp_path / "fault").touch()
    assert "a GPU kernel failed" in cli("-m", "demo", *ASK, status=1, **variables)[1]
    (tmp_path / "fault").unlink()
    assert cli("-m", "demo", *ASK, **variables) == first
    cli("stop", "-m", "demo")


def test_a_cap_on_pinned_memory_fails_no_run(stub, tmp_path):
    shape = cut("27B", 2, vocabulary=40_000, hidden=2048, feed_forward=512)
    path = RandomModel(shape, packs.PQ2_0).write(tmp_path / "model.gguf")
    options = ("-m", path, *ASK, "--compact", "on", "-v", "--prompt-cache", tmp_path / "cache")
    prompt = ("--ids", ",".join(["1"] * 2000))
    err = cli(*options, *prompt, **stub, STUB_PINNED="1000000", STUB_FREE="600000000")[1]
    assert "the embedding stays in VRAM, because the system refuses to pin 22 MB" in err
    assert (tmp_path / "cache").stat().st_size > 1e6 and "embedding's place" not in err
    assert "embedding's place" in cli(*options, **stub)[1]


def test_info_describes_the_card_that_is_present(stub):
    facts = json.loads(cli("info", "-m", "demo", "--json", **stub, STUB_FREE="700000000")[0])
    assert facts["free_bytes"] == 700_000_000 and facts["fits"]["f16"]["items"] == 0


@pytest.mark.parametrize(
    ("variables", "binaries"),
    [
        ({}, "sm_80.cubin sm_80.ptx"),
        ({"STUB_CC": "120"}, "sm_120.cubin"),
        ({"BONSAI_TARGETS": "75, 121"}, "sm_120.cubin sm_75.cubin sm_75.ptx"),
        ({"BONSAI_TARGETS": "all"}, 10),
        ({"STUB_CC": "61"}, 10),
    ],
)
def test_an_install_builds_for_the_cards_that_are_present(variables, binaries, stub):
    script = (
        "from bonsai_run.gpu.build import *; print(*(b.name('')[1:] for b in target_binaries()))"
    )
    environment = ENVIRONMENT | stub | variables
    names = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert binaries in (names.strip(), len(names.split()))
