import os
import signal
import tempfile
from functools import cache

import numpy as np
import pytest

from bonsai_run.files.checkpoint import open_checkpoint
from tests.support.command import ENVIRONMENT, cli
from tests.support.devices import open_or_skip
from tests.support.models import CASES
from tests.tools.oracle import DATA

# A shell's background job ignores Ctrl-C, and so would the commands that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def _private_sockets():
    """Keeps the tests from meeting the user's kept models, and from leaving any."""
    with tempfile.TemporaryDirectory() as folder:
        ENVIRONMENT["XDG_RUNTIME_DIR"] = ENVIRONMENT["XDG_CACHE_HOME"] = folder
        # Commands do test the card. In this process, tests count launches and bytes.
        os.environ["BONSAI_SELF_TEST"] = "off"
        yield
        cli("stop")


@pytest.fixture(params=["plain", "kept"])
def keeps(request, monkeypatch):
    """Runs a test's commands as they are, and again through a kept model."""
    if request.param == "kept":
        monkeypatch.setitem(ENVIRONMENT, "BONSAI_KEEP_ALIVE", "5")
    return request.param == "kept"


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


@pytest.fixture
def on_device(device, monkeypatch):
    """Makes `load` open the test's device, and gives the name to ask for."""
    monkeypatch.setattr("bonsai_run.loader.open_device", lambda *_: device)
    if device:
        monkeypatch.setattr(device, "close", lambda: None)  # other tests share it
    return "cuda" if device else "cpu"


@pytest.fixture
def folds_early(monkeypatch):
    """Small rotated models would otherwise end before the layers that prefill in int8."""
    monkeypatch.setattr("bonsai_run.gpu.fit.UNFOLDED_LAYERS", (0,) * 4)


@pytest.fixture
def says(monkeypatch):
    """Makes the CPU sample the tokens of a text."""

    def script(model, text):
        tokens = iter(model.tokenizer.encode(text))
        monkeypatch.setattr("bonsai_run.cpu.engine.sample_token", lambda *_: next(tokens))

    return script


@pytest.fixture(
    params=["cpu", *(pytest.param(name, marks=pytest.mark.gpu) for name in ("mega", "graph"))]
)
def demo(request):
    """Options that run the demo on each engine."""
    if request.param == "cpu":
        return ("-m", "demo", "--device", "cpu")
    open_or_skip("gpu")
    return ("-m", "demo", "--device", "cuda", f"--{request.param}")
