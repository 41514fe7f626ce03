"""Which files load, and how the others are refused."""

import contextlib
import math
import random
import struct
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

from bonsai_run.cpu.engine import CpuEngine
from bonsai_run.errors import BonsaiError
from bonsai_run.files import packs
from bonsai_run.files.checkpoint import open_checkpoint
from bonsai_run.files.container import parse
from bonsai_run.files.synth import SHAPES, RandomModel
from bonsai_run.files.writer import write_gguf
from bonsai_run.gpu.plan import Plan
from bonsai_run.system import DEMO
from bonsai_run.text.tokenizer import Tokenizer
from tests.support.loop import logits_of
from tests.support.models import CASES, edited

HYBRID, ROTATED = CASES["qwen35-PQ2_0"].model, CASES["rotated-tied"].model
UP, Q4_K = "blk.1.ffn_up.weight", packs.Plain("Q4_K", 12, 1)


def refusal(path):
    with pytest.raises(BonsaiError) as caught:
        open_checkpoint(path)
    assert str(path) in str(caught.value) and ";" in str(caught.value), (
        "it should name the file and a remedy"
    )
    return str(caught.value)


@pytest.mark.parametrize("name", packs.PACKS)
def test_pack_is_recognised(name, checkpoint_of):
    assert checkpoint_of(f"qwen3-{name}").pack is packs.PACKS[name]


@pytest.mark.parametrize(
    ("shape", "pack", "file_bytes", "header_bytes"),
    [
        ("27B", packs.Q1_0, 3_803_452_480, 10_992_704),
        ("2-2B", packs.PTQ1_0, 429_183_456, 10_999_008),
    ],
)
def test_shapes_add_up_to_the_published_sizes(shape, pack, file_bytes, header_bytes):
    sizes = [
        kind.size(math.prod(dims)) for dims, kind in RandomModel(SHAPES[shape], pack).table.values()
    ]
    assert sum(-(-size // 32) * 32 for size in sizes) == file_bytes - header_bytes


def test_one_seed_gives_one_file(tmp_path):
    files = [
        replace(HYBRID, seed=seed).write(tmp_path / "model.gguf").read_bytes() for seed in (1, 1, 2)
    ]
    assert files[0] == files[1] != files[2]


def test_mtp_block_is_skipped(tmp_path, checkpoint_of):
    names = [*ROTATED.metadata["prism.hadamard.weight_names"], "blk.3.ffn_up.weight"]
    keys = {
        "qwen35.block_count": 4,
        "qwen35.nextn_predict_layers": 1,
        "prism.hadamard.weight_names": names,
    }
    tensors = {
        "blk.3.nextn.eh_proj.weight": ((1024, 512), Q4_K),
        "blk.3.ffn_up.weight": ((512, 1536), Q4_K),
    }
    files = open_checkpoint(edited(tmp_path, ROTATED, keys, tensors)), checkpoint_of("rotated-tied")
    assert np.array_equal(*(logits_of(CpuEngine(checkpoint), [1, 2]) for checkpoint in files))


def test_listed_layer_kinds_override_the_interval(tmp_path):
    keys = {
        "qwen35.full_attention_interval": 4,
        "qwen35.attention.recurrent_layers": [True, False, True],
    }
    assert open_checkpoint(edited(tmp_path, keys=keys)).config.recurrent == (True, False, True)


def test_identity_signs(tmp_path):
    keys = {"prism.hadamard.sign_mode": "identity", "prism.hadamard.sign_values": None}
    assert all(
        (signs == 1).all()
        for signs in open_checkpoint(edited(tmp_path, ROTATED, keys)).rotation.signs.values()
    )


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"\n<!DOCTYPE html><html>", "web page"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "LFS pointer"),
        (b"PK\x03\x04", "not a GGUF"),
        (b"GGUF\0\0\0\3", "version"),
        (b"GGUF" + struct.pack("<IQQ", 3, 1 << 60, 0), "absurd number of tensors"),
        (b"GGUF" + struct.pack("<IQQ", 3, 0, 1 << 40), "absurd number of keys"),
        (b"GGUF" + struct.pack("<IQQQ", 3, 0, 1, 1 << 50), "absurd length"),
        (b"GGUF" + struct.pack("<IQQQIIQ", 3, 0, 1, 0, 9, 8, 1 << 40), "absurd number of strings"),
        (b"GGUF" + struct.pack("<IQQQIIQ", 3, 0, 1, 0, 9, 6, 1 << 62), "absurd length"),
    ],
)
def test_not_a_model(content, cause, tmp_path):
    (tmp_path / "file").write_bytes(content)
    assert cause in refusal(tmp_path / "file")


def test_folder_and_missing_file(tmp_path):
    (tmp_path / "inside.gguf").touch()
    assert "folder; pass a .gguf file in it: inside.gguf" in refusal(tmp_path)
    assert "No such file" in refusal(tmp_path / "absent.gguf")


@pytest.mark.parametrize("name", ["qwen3-Q2_0", "qwen3-Q2_0_g128", "qwen35-Q1_0"])
@pytest.mark.parametrize("length", [30, 2000, 100_000, -64])
def test_cut_download(name, length, checkpoint_of, tmp_path):
    (tmp_path / "file").write_bytes(checkpoint_of(name).path.read_bytes()[:length])
    assert "was cut" in refusal(tmp_path / "file")


@pytest.mark.parametrize(
    ("keys", "tensors", "cause"),
    [
        ({"general.architecture": "clip"}, {}, "vision projector"),
        ({"general.architecture": "dspark"}, {}, "drafter"),
        ({"general.architecture": "llama"}, {}, "architecture 'llama'"),
        ({"general.quantization_version": "TQ2_0_G128"}, {}, "TQ2_0_G128"),
        ({"qwen35.block_count": 1 << 30}, {}, "block_count"),
        ({"qwen35.embedding_length": "wide"}, {}, "embedding_length"),
        ({"qwen35.ssm.state_size": None}, {}, "lacks qwen35.ssm.state_size"),
        (
            {"qwen35.rope.scaling.type": "linear", "qwen35.rope.scaling.factor": 2.0},
            {},
            "rope.scaling.type",
        ),
        ({}, {UP: None}, f"{UP} is missing"),
        ({}, {UP: ((384, 128), packs.PQ2_0)}, "shape [384, 128], not [384, 640]"),
        ({}, {UP: ((384, 640), Q4_K)}, "whole number of Q4_K blocks"),
        ({}, {"output.weight": ((384, 301), packs.F16)}, "output.weight is blank"),
        ({}, {"blk.1.attn_q.bias": ((1536,), packs.F32)}, "attn_q.bias has no place"),
    ],
)
def test_wrong_model(keys, tensors, cause, tmp_path):
    assert cause in refusal(edited(tmp_path, HYBRID, keys, tensors))


def test_type_42_of_neither_size(tmp_path):
    odd = replace(packs.Q2_0, block_bytes=20)
    assert "neither" in refusal(
        edited(tmp_path, CASES["qwen35-Q2_0"].model, tensors={UP: ((384, 640), odd)})
    )


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("version", 3, "unknown prism.hadamard.version 3"),
        ("version", 1, "how the head is tied"),
        ("version", None, "lacks prism.hadamard.version"),
        ("transform", "fourier", "fourier"),
        ("axis", "output", "axis"),
        ("block_size", 1024, "block_size"),
        ("sign_mode", "seeded", "seeded"),
        ("sign_widths", [1024, 1024], "no signs for width [512, 1536]"),
        ("sign_values", [1] * 2047 + [0], "sign_values"),
        ("weight_names", ["blk.0.ssm_alpha.weight"], "ssm_alpha"),
        ("inverse_weight_names", [UP], "inverse_weight_names"),
    ],
)
def test_unknown_rotation(key, value, cause, tmp_path):
    assert cause in refusal(edited(tmp_path, ROTATED, {f"prism.hadamard.{key}": value}))


def test_any_header_is_read_back(tmp_path):
    for seed in range(30):
        random = np.random.default_rng(seed)
        text = "".join(map(chr, random.integers(1, 0x2FFF, random.integers(1, 40))))
        values = [
            int(random.integers(1 << 32)),
            0.5,
            bool(seed % 2),
            text,
            [text, "b"],
            random.integers(-9, 9, 5),
        ]
        keys = {f"key {i}": value for i, value in enumerate(values)}
        table = {
            f"t{i}": (tuple(random.integers(1, 6, i + 1).tolist()), packs.F32)
            for i in range(seed % 4 + 1)
        }
        arrays = {
            name: random.random(shape[::-1], np.float32) for name, (shape, _) in table.items()
        }
        write_gguf(tmp_path / "file", {"general.architecture": "x", **keys}, table, arrays.get)
        metadata, tensors, _ = parse(data := (tmp_path / "file").read_bytes())
        assert [metadata[f"key {i}"] for i in range(5)] == [*values[:4], [text.encode(), b"b"]]
        assert np.array_equal(metadata["key 5"], values[5])
        for name, info in tensors.items():
            assert info.shape == table[name][0] and data[info.offset :].startswith(
                arrays[name].tobytes()
            )


@pytest.mark.parametrize("odd_share", [0, 0.002, 0.5])
def test_long_lists_of_strings_are_read_back(odd_share):
    draw = random.Random(0)
    odd = [
        b"",
        b"\0",
        b"\0a",
        b"a\0",
        b"\1" + bytes(7) + b"a",
        b"a\xffb",
        b"a" * 255,
        b"b" * 256,
        b"c" * 257,
        bytes(9),
    ]
    texts = [
        draw.choice(odd) if draw.random() < odd_share else b"%d\xc4\xa0" % i for i in range(30_000)
    ]

    def string(text):
        return struct.pack("<Q", len(text)) + text

    entry = struct.pack("<IIQ", 9, 8, len(texts)) + b"".join(map(string, texts))
    data = b"GGUF" + struct.pack("<IQQ", 3, 0, 2) + string(b"a") + entry + string(b"b") + entry
    assert parse(data)[0] == {"a": texts, "b": texts}
    with pytest.raises(BonsaiError, match="ends inside its header"):
        parse(data[:-1])


def test_damaged_headers_load_or_are_refused_in_bounded_memory(tmp_path):
    original, random, loaded = DEMO.read_bytes(), np.random.default_rng(0), 0
    header_bytes = min(info.offset for info in parse(original)[1].values())
    tracemalloc.start()
    for _ in range(400):
        data = bytearray(original)
        for at in random.integers(4, header_bytes, random.integers(1, 3)):
            data[at] = random.choice([0, 1, 0x7F, 0xFF, random.integers(256)])
        (tmp_path / "file").unlink(missing_ok=True)
        (tmp_path / "file").write_bytes(data)
        with contextlib.suppress(BonsaiError):
            checkpoint = open_checkpoint(tmp_path / "file")
            Tokenizer(checkpoint.metadata, checkpoint.config.vocabulary).encode("Hello, tree")
            Plan(checkpoint)
            loaded += 1
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 0 < loaded < 400 and peak < 50e6


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"general.type": "adapter"}, "LoRA"),
        ({"split.count": 3}, "split GGUF"),
        ({"qwen35.rope.scale_linear": 4.0}, "rope.scale_linear"),
        ({"qwen35.rope.scaling.yarn_log_multiplier": 0.1}, "yarn_log_multiplier"),
        ({"qwen35.attention.head_count_kv": [1, 3, 1]}, "head_count_kv"),
        ({"qwen35.attention.head_count_kv": True}, "not of type int"),
    ],
)
def test_refused_by_name(keys, cause, tmp_path):
    assert cause in refusal(edited(tmp_path, keys=keys))


def test_counts_by_layer_and_neutral_keys(tmp_path, checkpoint_of):
    keys = {
        "qwen35.attention.head_count_kv": [0, 1, 0],
        "qwen35.rope.scale_linear": 1.0,
        "split.count": 0,
    }
    assert (
        open_checkpoint(edited(tmp_path, keys=keys)).config == checkpoint_of("qwen35-PQ2_0").config
    )


@pytest.mark.parametrize("name", ["qwen35-PQ2_0", "qwen3-Q1_0", "mixed-tables", "floats"])
@pytest.mark.parametrize("share", [0.1, 0.5, 0.9, 1])
def test_unfinished_and_resumed_downloads(name, share, checkpoint_of, tmp_path):
    whole = checkpoint_of(name).path.read_bytes()
    part = whole[: int(share * len(whole)) - 1]
    (tmp_path / "file").write_bytes(part + whole)
    assert "damaged" in refusal(tmp_path / "file")
    (tmp_path / "file").write_bytes(part.ljust(len(whole), b"\0"))
    assert share == 1 or "damaged" in refusal(tmp_path / "file")


def test_a_vocabulary_without_merges(checkpoint_of):
    metadata = checkpoint_of("qwen3-Q1_0").metadata
    with pytest.raises(BonsaiError, match="damaged"):
        Tokenizer(type(metadata)(metadata | {"tokenizer.ggml.merges": []}), 301)
