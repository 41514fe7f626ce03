import os

import numpy as np
import pytest

import bonsai_run
from bonsai_run import cli_quality as quality
from bonsai_run import file_packs as packs
from bonsai_run import model
from bonsai_run.cli_synth import RandomModel
from bonsai_run.engine import ignore
from bonsai_run.file_checkpoint import open_checkpoint
from tests.conftest import devices
from tests.models import cut
from tests.test_cli import ANSWER, QUESTION, THINKING


def test_load_generate_close():
    with bonsai_run.load("demo", device="cpu") as demo:
        cut_off = demo.generate("Hello")
        next(cut_off)
        reply = demo.generate(QUESTION, sampling=bonsai_run.Sampling(temperature=0.1, seed=1))
        pieces = list(reply)
        assert len(pieces) > 5 and "".join(pieces) == reply.text == ANSWER and reply.reasoning == THINKING
        with pytest.raises(bonsai_run.BonsaiError, match="cut off"):
            next(cut_off)
    with pytest.raises(bonsai_run.BonsaiError, match="closed"):
        demo.generate("Hello")


def test_sampling_follows_the_files_advice_where_it_makes_sense():
    demo = bonsai_run.load("demo")
    demo.checkpoint.metadata.update(
        {"general.sampling.top_k": -1, "general.sampling.top_p": 0.5, "general.sampling.min_p": 0.5}
    )
    sampling = demo.sampling(top_p=None, min_p=0.25)
    assert (sampling.top_k, sampling.top_p, sampling.min_p) == (20, 0.5, 0.25)


def test_thinking_that_the_model_opens_itself_is_kept_apart():
    class Scripted:
        def reset(self, context):
            pass

        def run(self, *_):
            yield from demo.tokenizer.encode("<think>\nhm\n</think>\n\nUse <think> tags.<|im_end|>")

    demo = bonsai_run.load("demo", device="cpu")
    demo._engine = Scripted()
    reply = demo.generate("Hello", template="{{ messages[0].content }}")
    assert ("".join(reply), reply.reasoning) == ("Use <think> tags.", "hm")


@devices("emulator")
def test_demo_on_the_kernels_and_memory_is_returned(device, monkeypatch):
    monkeypatch.setattr(model, "open_device", lambda index: device)
    with bonsai_run.load("demo", device="cuda") as demo:
        assert quality.check(demo, ignore).passed
        assert "".join(demo.generate(QUESTION, reasoning=False)) == ANSWER
    assert not device.allocations


def test_outer_layers_are_the_files_own(tmp_path):
    shape = cut("2-4B", 11, hidden=512, feed_forward=512, heads=2, kv_heads=1, key_heads=2, value_heads=4)
    whole = open_checkpoint(RandomModel(shape, packs.Q1_0).write(tmp_path / "model.gguf"))
    outer = quality.outer_layers(whole)
    assert outer.tensors.keys() == outer.config.tensor_shapes().keys() and len(outer.config.recurrent) == 8
    assert outer.tensors["blk.7.ssm_out.weight"] is whole.tensors["blk.10.ssm_out.weight"]
    assert "blk.4.attn_q.weight" in outer.rotation.names


def test_check_fails_on_wrong_logits():
    logits = 2 * np.random.default_rng(0).standard_normal((40, 500), np.float32)
    assert quality.compare(logits + 3, logits).passed
    assert not quality.compare(logits + 0.2 * logits[::-1], logits).passed
    assert not quality.compare(logits * np.nan, logits).passed


@pytest.mark.skipif(
    not os.environ.get("BONSAI_REAL_8B"), reason="set BONSAI_REAL_8B to the path of Bonsai-8B-Q1_0.gguf"
)
@pytest.mark.parametrize("where", ["cpu", "auto"])
def test_real_8b_gives_llama_cpps_logits(where):
    rows = []
    with bonsai_run.load(os.environ["BONSAI_REAL_8B"], device=where) as real:
        reply = real.generate(
            "The quick brown fox jumps over the lazy dog", raw=True, max_tokens=0, on_logits=rows.append
        )
        list(reply)
    assert reply.prompt_tokens == [785, 3974, 13876, 38835, 34208, 916, 279, 15678, 5562]
    assert np.argsort(-rows[-1][-1])[:3].tolist() == [13, 1, 1189]
    assert rows[-1][-1][[13, 1, 1189]] == pytest.approx([13.424, 12.853, 12.268], abs=0.15)
