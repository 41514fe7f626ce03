"""LoRA adapters through the command and `load`: their options, their identity, and bad files."""

import json
from pathlib import Path

import numpy as np
import pytest

import bonsai_run
from bonsai_run.errors import BonsaiError, UsageError
from bonsai_run.files import packs
from bonsai_run.files.checkpoint import open_checkpoint
from bonsai_run.files.synth_adapter import RandomAdapter
from bonsai_run.files.writer import write_gguf
from bonsai_run.system import DEMO
from tests.support.command import CPU, QUESTION, as_json, cli

CONFIG = open_checkpoint(DEMO).config
ASK = ("-p", QUESTION, "-n", "3", "--logprobs", "2", "--reasoning", "off")
DOWN = "blk.0.ffn_down.weight"


def write(path, seed=0):
    return RandomAdapter(CONFIG, 2, seed=seed, strength=0.3).write(Path(path))


def logprobs(*options, **keywords):
    return as_json(*ASK, *options, **keywords)["logprobs"]


def in_python(lora):
    with bonsai_run.load("demo", device="cpu", lora=lora) as model:
        reply = model.generate(QUESTION, max_tokens=3, logprobs=2, reasoning=False)
        reply.read()
        return json.loads(json.dumps(reply.logprobs))


def test_the_flags_mean_what_the_keyword_does(tmp_path):
    first, second = write(tmp_path / "a, b.gguf"), write(tmp_path / "c.gguf", seed=1)
    flags = ("--lora", '"a, b.gguf",c.gguf', "--lora-scaled", f"{second}:-0.5", "--lora", second)
    want = in_python([first, str(second), second, (second, -0.5)])
    assert logprobs(*CPU, *flags, cwd=tmp_path) == want != in_python([first, second])
    assert in_python(first) == in_python([(first, 1)]) != in_python(None) == in_python([(first, 0)])


def test_a_kept_model_has_the_adapter_of_each_call(demo, tmp_path):
    def kept(*options):
        return logprobs(*demo, "--keep-alive", "5", *options, cwd=tmp_path)

    path = write(tmp_path / "tuned.gguf")
    answers = [kept("--lora", "tuned.gguf"), kept("--lora-scaled", "tuned.gguf:2"), kept()]
    write(path, seed=1)
    answers.append(kept("--lora", "tuned.gguf"))
    cli("stop")
    assert len({json.dumps(answer) for answer in answers}) == 4
    assert answers[-1] == logprobs(*demo, "--lora", path)


def test_a_prompt_cache_is_reused_only_with_the_same_adapter(tmp_path):
    def reused(lora):
        with bonsai_run.load("demo", device="cpu", lora=lora, prompt_cache=tmp_path / "c") as model:
            reply = model.generate("Why?", documents=["A small tree. " * 9], max_tokens=1)
            reply.read()
            return reply.timings["cache_n"] > 0

    one, copy, other = (
        write(tmp_path / name, seed) for name, seed in zip("abd", (0, 0, 1), strict=True)
    )
    assert list(map(reused, [one, copy, [(one, 2)], other, None, None, one])) == [
        False,
        True,
        False,
        False,
        False,
        True,
        False,
    ]


def test_a_job_is_resumed_only_with_the_same_adapter(tmp_path):
    def run(*options, status):
        job = ("--raw", "-n", "1", "--lines", "-", "-o", "out", "--resume")
        cli(*CPU, *job, *options, stdin=b"a\n", cwd=tmp_path, status=status)
        return (tmp_path / "out").read_bytes()

    write(tmp_path / "tuned.gguf")
    first = run("--lora", "tuned.gguf", status=0)
    assert run("--lora-scaled", "tuned.gguf:1", status=0) == first
    assert run("--lora-scaled", "tuned.gguf:2", status=1) == run(status=1) == first


def test_the_other_commands_take_adapters(demo, tmp_path):
    lora = ("--lora", write(tmp_path / "tuned.gguf"))
    plain, tuned = (json.loads(cli("info", *demo, "--json", *each)[0]) for each in ((), lora))
    assert tuned["adapter_rank"] == 2 and tuned["adapted_matrices"] > plain["adapted_matrices"] == 0
    assert tuned["vram_bytes"] > plain["vram_bytes"]
    scoring = ("perplexity", *demo, "-f", "-", "-c", "8")
    assert len({cli(*scoring, *each, stdin=QUESTION.encode() * 3)[0] for each in ((), lora)}) == 2
    assert "tg2" in cli("bench", *demo, *lora, "-p", "0", "-n", "2", "-r", "1")[0]
    if "cpu" not in demo:
        assert cli("check", *demo, *lora)[0].endswith("pass\n")


def test_synth_writes_an_adapter_in_the_published_form(tmp_path):
    cli("synth", tmp_path / "a.gguf", "--shape", "2-2B", "--adapter", "outputs", "--rank", "1")
    from gguf import GGUFReader

    shapes = {each.name: each.shape.tolist() for each in GGUFReader(tmp_path / "a.gguf").tensors}
    assert len(shapes) == 24 * 2 * 2 and shapes[f"{DOWN}.lora_a"] == [6144, 1]


def pair(name, width, rows, value=0.0):
    return {
        f"{name}.lora_a": np.full((2, width), value, "<f4"),
        f"{name}.lora_b": np.ones((rows, 2), "<f4"),
    }


GOOD = pair(DOWN, CONFIG.feed_forward, CONFIG.hidden)


def write_tensors(path, tensors, keys=()):
    metadata = RandomAdapter(CONFIG, 2).metadata | dict(keys)
    types = {4: packs.F32, 2: packs.F16}
    table = {name: (each.shape[::-1], types[each.itemsize]) for name, each in tensors.items()}
    return write_gguf(path, metadata, table, tensors.get)


@pytest.mark.parametrize(
    ("tensors", "keys", "cause"),
    [
        (GOOD, {"general.architecture": "llama"}, "is for llama, and the model is qwen35"),
        (GOOD, {"general.type": "model"}, "no LoRA adapter"),
        (GOOD, {"adapter.type": "control_vector"}, "control_vector"),
        (GOOD, {"adapter.alora.invocation_tokens": [1, 2]}, "activated LoRA"),
        (GOOD, {"adapter.lora.alpha": float("nan")}, "alpha is not finite"),
        (dict([GOOD.copy().popitem()]), {}, f"lacks {DOWN}.lora_a"),
        (pair(DOWN, 64, CONFIG.hidden), {}, rf"{DOWN} has shapes \[64, 2\]"),
        (pair(DOWN, CONFIG.feed_forward, 64), {}, rf"{DOWN} has shapes .* \[2, 64\]"),
        (pair(DOWN, CONFIG.feed_forward, CONFIG.hidden, np.inf), {}, "lora_a has values that"),
        (pair(DOWN, CONFIG.feed_forward, CONFIG.hidden, np.nan), {}, "lora_a has values that"),
        (GOOD | {f"{DOWN}.lora_b": np.full((256, 2), -np.inf, "<f2")}, {}, "lora_b has values"),
        (GOOD | pair("blk.40.ffn_up.weight", 8, 8), {}, "blk.40.ffn_up.weight, which the model"),
        (GOOD | pair("token_embd.weight", 8, 8), {}, "token_embd.weight, which is not applied"),
        (GOOD | pair("blk.0.ssm_conv1d.weight", 4, 8), {}, "ssm_conv1d.weight, which is not"),
        (GOOD | {"output_norm.weight": np.ones(8, "<f4")}, {}, "output_norm.weight is no part"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_adapter_is_refused_before_the_weights_load(tensors, keys, cause, tmp_path):
    path = write_tensors(tmp_path / "bad.gguf", tensors, keys)
    with pytest.raises(BonsaiError, match=cause):
        bonsai_run.load("demo", lora=[write(tmp_path / "good.gguf"), (path, 0)])


def test_a_cut_file_and_a_peft_folder_are_refused(tmp_path):
    path = write(tmp_path / "cut.gguf")
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(BonsaiError, match="cut"):
        bonsai_run.load("demo", lora=path)
    path.unlink()
    for name in ("adapter_config.json", "adapter_model.safetensors"):
        (tmp_path / name).write_text("{}")
    for peft in (tmp_path, tmp_path / name):
        with pytest.raises(BonsaiError, match=r"convert_lora_to_gguf\.py"):
            bonsai_run.load("demo", lora=peft)


def test_pairs_on_an_mtp_block_change_no_text(tmp_path):
    block = pair(
        f"blk.{len(CONFIG.recurrent)}.ffn_down.weight", CONFIG.feed_forward, CONFIG.hidden, 1
    )
    assert in_python(write_tensors(tmp_path / "block.gguf", block)) == in_python(None)


def test_without_alpha_the_scale_is_the_users_alone(tmp_path):
    tensors = pair(DOWN, CONFIG.feed_forward, CONFIG.hidden, 0.01)
    none, four = (
        write_tensors(tmp_path / f"{alpha}", tensors, {"adapter.lora.alpha": alpha})
        for alpha in (0.0, 4.0)
    )
    assert in_python([(none, 2)]) == in_python(four) != in_python(none)


@pytest.mark.parametrize("lora", [3, [("a",)], [("a", "1")], [("a", float("nan"))], {"a": 1}])
def test_other_values_of_the_keyword_are_refused(lora):
    with pytest.raises(UsageError, match="a list of paths and"):
        bonsai_run.load("demo", lora=lora)


def test_mistakes_on_the_command_line_name_their_cause(tmp_path):
    path = write(tmp_path / "tuned.gguf")
    assert "takes FILE:SCALE" in cli(*CPU, *ASK, "--lora-scaled", path, "0.5", status=2)[1]
    assert "pass it as --lora" in cli("-m", path, *ASK, status=1)[1]
