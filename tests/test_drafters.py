"""A wrong drafter still gives the right text, so these compare its scores and tokens."""

import json
from dataclasses import replace

import numpy as np
import pytest

from bonsai_run import file_packs as packs
from bonsai_run import gpu_abi as abi
from bonsai_run.cli_synth import RandomModel
from bonsai_run.errors import BonsaiError
from bonsai_run.file_config import EMBEDDING, OUTPUT
from bonsai_run.file_drafter import DFLASH, DSPARK, MTP, open_drafter
from bonsai_run.file_writer import write_gguf
from bonsai_run.gpu_drafter import GpuDrafter
from bonsai_run.gpu_prefill import Launch
from bonsai_run.gpu_step import GpuVerifier
from bonsai_run.reference import Reference
from bonsai_run.reference_drafter import ReferenceDrafter
from bonsai_run.sampling import GREEDY
from bonsai_run.synthetic_drafter import RandomDrafter
from tests.conftest import devices, engine_for
from tests.drafters import DRAFTERS, PROMPTS, draft_count, open_pair
from tests.models import CASES, cut, relative_error
from tests.oracle_drafts import DATA
from tests.test_checkpoint import edited


def in_q8_0(name):
    """The device keeps this type exactly, which leaves only bf16's rounding in a comparison."""
    return replace(DRAFTERS[name], stored=packs.Q8_0)


def reference_after(target, model, tokens):
    reference = Reference(target)
    drafter = ReferenceDrafter(model, reference)
    reference.reset(len(tokens) + 8), drafter.reset(len(tokens) + 8)
    reference.forward(tokens)
    return drafter


@pytest.mark.parametrize("name", DRAFTERS)
def test_reference_drafts_as_llama_cpp_does(name, tmp_path):
    pair, count = open_pair(DRAFTERS[name], tmp_path), draft_count(DRAFTERS[name])
    drafts = [reference_after(*pair, prompt[:-1]).draft(prompt[-1], count) for prompt in PROMPTS]
    assert drafts == json.loads(DATA.read_text())[name]


def check_draft(engine, drafter, history, count):
    """The reference reads the device's own taps, after checking them, so only the drafter's error remains."""
    model, vocabulary, length = drafter.model, drafter.config.vocabulary, len(history) - 1
    reference = reference_after(engine.plan.checkpoint, model, history[:-1])
    kept = min(length, abi.BATCH)
    taps = engine.read("tap 0", np.float32, abi.TAP_ROWS * len(model.taps) * model.config.hidden)
    taps = taps.reshape(abi.TAP_ROWS, -1)[np.arange(length - kept, length) % abi.TAP_ROWS]
    assert all(error < 0.05 for error in map(relative_error, taps, reference.target.taps[0][-kept:]))
    reference.target.taps[0][-kept:] = taps

    for size in range(1, count + 1) if model.kind == MTP else [count]:  # MTP keeps only its last row of logits
        drafts = drafter.draft(history[-1], size)
        reference.draft(history[-1], size, forced=drafts)
        rows = [
            engine.device.read(drafter.logits(j)[0], np.empty(vocabulary, "f4"), engine.stream) for j in range(size)
        ]
        for j, row in zip([size - 1] if model.kind == MTP else range(size), rows, strict=False):
            want = reference.logits[j] if model.kind == DFLASH else reference.scores[j]
            assert relative_error(row, want) < 0.02
            scores = reference.scores[j]
            if model.kind == DFLASH:  # its scores are never stored, but the reference can redo them from these logits
                scores = reference.block_scores(reference.states[j], row, ([history[-1], *drafts])[j])
            assert scores[drafts[j]] > scores.max() - 0.03 * want.std()


def check_drafter(device, pair, prompt, count):
    target, model = pair
    with engine_for(device, target, verifies=True, drafter=model) as engine:
        drafter = GpuDrafter(engine.plan.drafter, engine)
        for _ in range(1 + (len(prompt) > 100)):  # a second sequence must not see the first
            engine.reset(len(prompt) + 24), drafter.reset(len(prompt) + 24)
            history = [*prompt, *engine.run(prompt, 1)]
            check_draft(engine, drafter, history, count)
        history += engine.run(history[-1:], 2)
        history += GpuVerifier(engine).verify([history[-1], 1, 2], GREEDY)[0]
        check_draft(engine, drafter, history, count)


@devices("emulator", "gpu", "gpu-80-28", "gpu-70-28")
@pytest.mark.parametrize("name", ["mtp-rotated", "dflash-rotated", "dspark-snr-plain"])
def test_kernels_draft_as_the_reference_does(name, device, tmp_path):
    check_drafter(device, open_pair(in_q8_0(name), tmp_path), PROMPTS[1], draft_count(DRAFTERS[name]))


@devices("gpu")
@pytest.mark.parametrize("name", DRAFTERS)
def test_kernels_after_a_long_prompt(name, device, tmp_path):
    check_drafter(device, open_pair(in_q8_0(name), tmp_path), CASES["long-qwen35"].tokens[:1101], 2)


@devices("gpu")
@pytest.mark.parametrize("kind", [MTP, DFLASH, DSPARK])
def test_published_widths(kind, device, tmp_path):
    drafter = RandomDrafter.published(kind, RandomModel(cut("2-27B", 2), packs.PQ2_0))
    if kind != MTP:
        config = replace(drafter.model.config, recurrent=(False,))
        drafter = replace(drafter, model=replace(drafter.model, config=config, taps=(0, 1, 2)))
    check_drafter(device, open_pair(drafter, tmp_path), PROMPTS[0], 2 if kind == MTP else drafter.model.max_drafts)


def write_old_dspark(drafter, path):
    """The published layout: other names and keys, layers counted from one less, and tables of its own."""
    old = {"enc.output_norm": "hidden_norm", "markov_w1": "markov_head_a", "markov_w2": "markov_head_b"}
    old |= {name: name for name in ("fc", "log_snr_fc1", "log_snr_fc2")}
    names = {}
    for name in drafter.table:
        stem, suffix = name.rsplit(".", 1)
        names[f"dspark.{old[stem]}.{suffix}" if stem in old else name] = name
    target = replace(drafter.target, pack=packs.Q2_0_LEGACY)
    table = {new: drafter.table[name] for new, name in names.items()}
    table |= {"dspark.confidence_head.weight": ((448,), packs.F32)} | {
        name: target.table[name] for name in (OUTPUT, EMBEDDING)
    }
    keys = {
        key.replace("dflash.", "dspark."): value for key, value in drafter.metadata.items() if "tokenizer" not in key
    }
    keys["dspark.dspark.target_layers"] = [layer - 1 for layer in keys.pop("dspark.target_layers")]
    keys |= {"general.architecture": "dspark", "dspark.dspark.mask_token_id": drafter.model.mask_token}

    def data(name):
        return (
            drafter.data(names[name]) if name in names else np.zeros(448, "f4") if "conf" in name else target.data(name)
        )

    write_gguf(path, keys, table, data)
    return path


@devices("emulator", "gpu")
def test_old_dspark_layout(device, tmp_path):
    target, new = open_pair(DRAFTERS["dspark-snr-plain"], tmp_path)
    old = open_drafter(target, write_old_dspark(DRAFTERS["dspark-snr-plain"], tmp_path / "old.gguf"))
    assert old.tensors[EMBEDDING].type is packs.Q2_0_LEGACY
    drafts = [reference_after(target, model, PROMPTS[0]).draft(5, 4) for model in (old, new)]
    assert drafts[0] == drafts[1]
    check_drafter(device, (target, old), PROMPTS[0][:5], 4)


@devices("emulator", "gpu")
@pytest.mark.parametrize("kind", [*packs.READABLE.values(), packs.Q2_0], ids=lambda kind: kind.name)
def test_weights_convert_as_gguf_decodes_them(kind, device, checkpoint_of):
    data = np.random.default_rng(0).integers(0, 256, (3, kind.size(512)), np.uint8)
    scale_at = {"Q4_1": [1, 3], "Q4_K": [1, 3], "Q6_K": [209], "PTQ1_0": [27], "F32": [3]}.get(kind.name, [1])
    high_bytes = data.reshape(-1, kind.block_bytes)
    high_bytes[:, scale_at] = high_bytes[:, scale_at] & 0x83 | 0x38  # keeps every float finite and normal
    with engine_for(device, checkpoint_of("qwen3-Q1_0")) as engine:
        engine.write("wide", data)
        target = abi.Dense(engine.address["parts"], engine.address["mixer"], 3, 512)
        job = abi.Convert(engine.address["wide"], target, kind.type_id, kind.group, kind.block_bytes)
        engine.launch([Launch("draft.convert", 6, 256, 0, job)])
        codes, scales = engine.read("parts", np.uint8, 1536), engine.read("mixer", np.float16, 48)
    got = (codes.reshape(-1, 32) - 128.0) * scales[:, None]
    assert relative_error(got.reshape(3, -1), kind.dequantise(data)) < 0.01


@pytest.mark.parametrize(
    ("keys", "tensors", "cause"),
    [
        ({"general.architecture": "qwen3"}, {}, "not a DFlash2 or DSpark drafter"),
        ({"dflash.embedding_length": 512}, {}, "it is 512 wide and the model 384"),
        ({"dflash.target_layers": [1, 9]}, {}, r"reads layers \[1, 9\]"),
        ({"dflash.block_size": None}, {}, "lacks dflash.block_size"),
        ({"dflash.logit_scale": 2.0}, {}, "another family"),
        ({"tokenizer.ggml.mask_token_id": 301}, {}, "mask token"),
        ({"tokenizer.ggml.tokens": ["a"] * 301}, {}, "vocabulary differs"),
        ({}, {"selector_successor.weight": ((64, 500), packs.F32)}, r"shape \[64, 500\]"),
        ({}, {"fc.weight": None}, "fc.weight is missing"),
        ({}, {"fc.weight": ((768, 384), packs.Plain("Q5_K", 13, 176, 256))}, "stored as Q5_K"),
        ({}, {"d2t": ((301,), packs.F32)}, "d2t has no place"),
    ],
)
def test_drafter_that_does_not_fit(keys, tensors, cause, tmp_path, checkpoint_of):
    with pytest.raises(BonsaiError, match=cause):
        open_drafter(checkpoint_of("qwen35-PQ2_0"), edited(tmp_path, DRAFTERS["dflash-plain"], keys, tensors))


def test_model_without_an_mtp_block(checkpoint_of):
    with pytest.raises(BonsaiError, match="no MTP block"):
        open_drafter(checkpoint_of("qwen35-PQ2_0"), None)
