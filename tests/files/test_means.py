"""`--kv-mean-center`, and `perplexity --kv-mean-out`."""

import os
from dataclasses import replace

import numpy as np
import pytest
from gguf import GGUFReader, GGUFWriter

import bonsai_run
from bonsai_run.cli.perplexity import Scorer
from bonsai_run.cpu.engine import CpuEngine
from bonsai_run.cpu.reference import Reference, SequenceState, hadamard
from bonsai_run.engine import KvTypes, ignore
from bonsai_run.errors import BonsaiError
from bonsai_run.files import packs
from bonsai_run.files.checkpoint import open_checkpoint
from bonsai_run.files.means import with_means, write_means
from bonsai_run.system import DEMO
from tests.support.command import ANSWER, CPU, QUESTION, cli
from tests.support.devices import devices, engine_for
from tests.support.loop import logits_of, prefill
from tests.support.models import CASES, relative_error

Q4_KEYS, TEXT = KvTypes.named("q4_0", "f16"), f"{QUESTION} {ANSWER} " * 3


def measured(path, device="cpu", **options):
    with bonsai_run.load("demo", device=device, **options) as model:
        scorer = Scorer(model, ignore, str(path))
        scorer.measure(TEXT, 16, 2, None)
        scorer.write_means()
        return np.stack([*with_means(model.checkpoint, path, hadamard).mean_keys.values()])


@devices("cpu", "emulator", "gpu")
@pytest.mark.parametrize(
    ("kind", "most"), [("f16", 0.02), ("q8_0", 0.02), ("q4_0", 0.1)]
)  # as one key errs
def test_the_file_holds_the_mean_of_the_rotated_keys(kind, most, device, on_device, tmp_path):
    model = bonsai_run.load("demo", device="cpu")
    config, tokens, keys = model.checkpoint.config, model.tokenizer.encode(TEXT), []
    for start in (0, 16):  # a window's last token is never read
        reference = Reference(model.checkpoint)
        reference.layers(
            memory := SequenceState(config, 15), 0, reference.embed(tokens[start : start + 15])
        )
        keys.append(memory.kv[::2])
    want = hadamard(np.mean(keys, axis=(0, 3)), config.head_size)
    path = tmp_path / "means"
    assert relative_error(measured(path, on_device, cache_type_k=kind), want) < most
    if kind == "q4_0":
        again = measured(tmp_path / "again", on_device, cache_type_k=kind, kv_mean_center=path)
        assert relative_error(again, want) < most


@devices("cpu", "emulator", "gpu", "gpu-70-28")
def test_keys_lose_their_mean_before_they_are_rounded(device, checkpoint_of):
    """A mean that is far off ruins the rounding. Without rounding, no mean changes anything."""
    plain, tokens = checkpoint_of("qwen3-PQ2_0"), CASES["qwen3-PQ2_0"].tokens[:6]
    shape = (len(plain.config.recurrent), plain.config.kv_heads, plain.config.head_size)
    means = 3 * np.random.default_rng(0).standard_normal(shape, np.float32)
    centred, want = (
        replace(plain, mean_keys=dict(enumerate(means))),
        logits_of(CpuEngine(plain), tokens),
    )
    stored = []
    for checkpoint in (plain, centred):
        with engine_for(device, checkpoint) as engine:
            assert relative_error(logits_of(engine, tokens, read=3), want) < 0.03
        with engine_for(device, checkpoint, kv=Q4_KEYS) as engine:
            prefill(engine, sequence := engine.open_sequence(8), tokens)
            stored.append(engine.mean_keys(sequence))
    assert relative_error(stored[0] - stored[1], means) < 0.1


def test_the_format_is_the_forks(tmp_path):
    """Its files have two keys and no more."""
    means = measured(tmp_path / "ours")
    reader, writer = GGUFReader(tmp_path / "ours"), GGUFWriter(tmp_path / "theirs", "")
    assert (
        reader.fields["general.type"].contents() == "kv-mean-center"
        and reader.fields["kv_mean_center.k_rot"].contents()
    )
    writer.kv_data[0].clear()
    writer.add_type("kv-mean-center")
    writer.add_bool("kv_mean_center.k_rot", True)
    for tensor, mean in zip(reader.tensors, means, strict=True):
        assert tensor.name.startswith("kv_bar.blk.") and np.array_equal(tensor.data, mean.ravel())
        writer.add_tensor(tensor.name, mean.ravel())
    for write in (
        writer.write_header_to_file,
        writer.write_kv_data_to_file,
        writer.write_tensors_to_file,
        writer.close,
    ):
        write()
    assert cli(*CPU, "-p", QUESTION, "-ctk", "q4_0", "--kv-mean-center", tmp_path / "theirs") == (
        ANSWER + "\n",
        "",
    )


def test_means_from_before_the_rotation_are_rotated(tmp_path):
    want, checkpoint = measured(path := tmp_path / "means"), bonsai_run.load("demo").checkpoint
    write_means(path, checkpoint, hadamard(want, checkpoint.config.head_size))  # which undoes it
    path.write_bytes(path.read_bytes().replace(b"k_rot\7\0\0\0\1", b"k_rot\7\0\0\0\0"))
    assert (
        relative_error(np.stack([*with_means(checkpoint, path, hadamard).mean_keys.values()]), want)
        < 1e-5
    )


def test_a_file_serves_all_packs_of_its_model_and_no_other(tmp_path):
    model = CASES["qwen3-PQ2_0"].model
    original, repacked, other = (
        open_checkpoint(replace(model, **change).write(tmp_path / f"{i}.gguf"))
        for i, change in enumerate(({}, {"pack": packs.PTQ1_0}, {"seed": 9}))
    )
    shape = (len(original.config.recurrent), original.config.kv_heads, original.config.head_size)
    write_means(path := tmp_path / "means", original, np.ones(shape, np.float32))
    assert with_means(repacked, path, hadamard).mean_keys[0].shape == shape[1:]
    for checkpoint in (other, bonsai_run.load("demo").checkpoint):
        with pytest.raises(BonsaiError, match="another model"):
            with_means(checkpoint, path, hadamard)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda data: data.replace(b"k_rot", b"other"), "rotation"),
        (lambda data: data.replace(b"version\4\0\0\0\1", b"version\4\0\0\0\2"), "version 2"),
        (lambda data: data[:-40], "damaged"),
        (lambda data: data[:-4] + b"\xff" * 4, "damaged"),
        (lambda data: data.replace(b"kv_bar", b"weight"), "no mean keys"),
    ],
)
def test_refusals(change, cause, tmp_path):
    measured(path := tmp_path / "means")
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(BonsaiError, match=cause):
        bonsai_run.load("demo", cache_type_k="q4_0", kv_mean_center=path)


def test_a_mutated_file_is_used_or_refused(tmp_path):
    measured(path := tmp_path / "means")
    data, checkpoint, refused = path.read_bytes(), bonsai_run.load("demo").checkpoint, 0
    for seed in range(int(os.environ.get("BONSAI_FUZZ", 200))):
        random, mutated = np.random.default_rng(seed), np.frombuffer(data, np.uint8).copy()
        places = random.integers(0, 400, 1 + seed % 3)  # the header
        mutated[places] = random.choice([0, 1, 4, 6, 7, 8, 9, 255, seed % 256], len(places))
        path.write_bytes(mutated[: None if seed % 7 else random.integers(len(data))].tobytes())
        try:
            assert all(
                np.isfinite(mean).all()
                for mean in with_means(checkpoint, path, hadamard).mean_keys.values()
            )
        except BonsaiError:
            refused += 1
    assert refused


def test_the_command_line(tmp_path):
    (text := tmp_path / "text").write_text(TEXT)
    (model := tmp_path / "model.gguf").write_bytes(before := DEMO.read_bytes())
    command, means = (
        ("perplexity", "-m", model, "--device", "cpu", "-f", text, "-c", "16", "--kv-mean-out"),
        tmp_path / "means",
    )
    assert cli(*command, means) == cli(*command, means) and means.read_bytes().startswith(b"GGUF")
    assert all("would overwrite" in cli(*command, name, status=2)[1] for name in (model, text))
    assert model.read_bytes() == before
    assert "-ctk q4_0" in cli(*CPU, "-p", "a", "--kv-mean-center", means, status=2)[1]
    question = (
        *CPU,
        "-sys",
        "Oak. " * 30,
        "-p",
        "a",
        "-n",
        "1",
        "-rea",
        "off",
        "-ctk",
        "q4_0",
        "--prompt-cache",
        tmp_path / "cache",
    )
    cli(*question)
    assert "rebuilt" in cli(*question, "--kv-mean-center", means)[1]
