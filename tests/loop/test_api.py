import gc
import os
import shutil
from dataclasses import replace

import numpy as np
import pytest

import bonsai_run
from bonsai_run.system import DEMO
from tests.support.command import ANSWER, QUESTION, THINKING
from tests.support.devices import devices
from tests.support.models import CASES


def test_load_generate_close():
    with bonsai_run.load("demo", device="cpu") as demo:
        earlier = demo.generate("Hello")
        next(earlier)
        reply = demo.generate(QUESTION, sampling=bonsai_run.Sampling(temperature=0.1, seed=1))
        pieces = list(reply)
        assert (
            len(pieces) > 5
            and "".join(pieces) == reply.text == ANSWER
            and reply.reasoning == THINKING
        )
        assert earlier.read() == demo.generate("Hello").text
        unread = demo.generate("Hello")
    for late in (unread.read, lambda: demo.generate("Hello")):
        with pytest.raises(bonsai_run.BonsaiError, match="closed"):
            late()


def test_sampling_follows_the_files_advice_where_it_makes_sense():
    demo = bonsai_run.load("demo")
    demo.checkpoint.metadata.update(
        {"general.sampling.top_k": -1, "general.sampling.top_p": 0.5, "general.sampling.min_p": 0.5}
    )
    sampling = demo.sampling(top_p=None, min_p=0.25)
    assert (sampling.top_k, sampling.top_p, sampling.min_p) == (20, 0.5, 0.25)


def test_thinking_that_the_model_opens_itself_is_kept_apart(says):
    demo = bonsai_run.load("demo", device="cpu")
    says(demo, "<think>\nhm\n</think>\n\nUse <think> tags.<|im_end|>")
    reply = demo.generate("Hello", template="{{ messages[0].content }}")
    assert ("".join(reply), reply.reasoning) == ("Use <think> tags.", "hm")


@devices("emulator", "gpu")
@pytest.mark.parametrize("how", ["closed", "dropped", "dropped in mid-answer"])
def test_memory_is_returned(how, device, on_device, monkeypatch):
    held, allocate, free = set(), device.allocate, device.free
    monkeypatch.setattr(
        device, "allocate", lambda size: (held.add(address := allocate(size)), address)[1]
    )
    monkeypatch.setattr(
        device, "free", lambda thing: (isinstance(thing, int) and held.remove(thing), free(thing))
    )
    gc.disable()  # it must not wait for the collector
    try:
        demo = bonsai_run.load(
            "demo", device=on_device, speculation=bonsai_run.Speculation(["draft-mtp"])
        )
        reply = demo.generate(QUESTION, reasoning=False, max_tokens=6)
        assert ANSWER.startswith(next(reply)) and held
        if how == "closed":
            demo.close()
        elif how == "dropped":
            del demo
            assert ANSWER.startswith(reply.read()) and len(reply.tokens) == 6
        else:
            del demo, reply
        assert not held
    finally:
        gc.enable()


@devices("cpu", "emulator", "gpu")
def test_the_file_that_was_opened_is_the_one_that_runs(device, on_device, tmp_path):
    def logits(loaded):
        rows = []
        with loaded:
            loaded.generate([1, 2, 3], max_tokens=0, on_logits=rows.append).read()
        return rows[0]

    first, second = (replace(CASES["qwen3-Q1_0"].model, seed=seed) for seed in (1, 2))
    path = first.write(tmp_path / "model.gguf")
    want, opened = (
        logits(bonsai_run.load(path, device=on_device)),
        bonsai_run.load(path, device=on_device),
    )
    second.write(path)  # by a rename
    assert np.array_equal(logits(opened), want)
    opened = bonsai_run.load(path, device=on_device)
    shutil.copyfile(first.write(tmp_path / "other.gguf"), path)  # in place
    with pytest.raises(bonsai_run.BonsaiError, match="overwritten after it was opened"):
        logits(opened)


@devices("emulator", "gpu")
def test_once_loaded_the_file_no_longer_matters(device, on_device, tmp_path):
    path = shutil.copy(DEMO, tmp_path)
    options = dict(
        speculation=bonsai_run.Speculation(["draft-mtp"]), prompt_cache=tmp_path / "cache"
    )
    with (
        pytest.warns(match="not written"),
        bonsai_run.load(path, device=on_device, **options) as model,
    ):
        model.generate([1], max_tokens=0).read()
        os.truncate(path, 0)
        assert (
            model.generate(QUESTION * 2, reasoning=False, choices=["A bonsai"]).read() == "A bonsai"
        )


def test_arguments_work_or_are_refused(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    shutil.copy(DEMO, tmp_path)
    with bonsai_run.load("~/demo.gguf", device="cpu") as demo:
        assert (
            demo.generate(QUESTION, reasoning="off", max_tokens=0).prompt_tokens
            == demo.generate(QUESTION, reasoning=False).prompt_tokens
        )
        assert demo.generate(QUESTION, stop=(text for text in ["tree"])).read() == "A bonsai is a "
        assert demo.generate(QUESTION, on_logits=lambda rows: rows.fill(0)).read() == ANSWER
        assert demo.generate(np.array([1, 2]), max_tokens=np.int64(0)).prompt_tokens == [1, 2]
        for wrong in (
            {"prompt": b"Hi"},
            {"prompt": [1.5]},
            {"reasoning": "no"},
            {"stop": [1]},
            {"max_tokens": "3"},
            {"system": b"Hi"},
            {"temperature": "warm"},
            {"no_such_option": 1},
        ):
            with pytest.raises(bonsai_run.BonsaiError):
                demo.generate(**{"prompt": "Hi"} | wrong)


@pytest.mark.skipif(
    not os.environ.get("BONSAI_REAL_8B"),
    reason="set BONSAI_REAL_8B to the path of Bonsai-8B-Q1_0.gguf",
)
@pytest.mark.parametrize("where", ["cpu", "auto"])
def test_real_8b_gives_llama_cpps_logits(where):
    rows = []
    with bonsai_run.load(os.environ["BONSAI_REAL_8B"], device=where) as real:
        reply = real.generate(
            "The quick brown fox jumps over the lazy dog",
            raw=True,
            max_tokens=0,
            on_logits=rows.append,
        )
        list(reply)
    assert reply.prompt_tokens == [785, 3974, 13876, 38835, 34208, 916, 279, 15678, 5562]
    assert np.argsort(-rows[-1][-1])[:3].tolist() == [13, 1, 1189]
    assert rows[-1][-1][[13, 1, 1189]] == pytest.approx([13.424, 12.853, 12.268], abs=0.15)
