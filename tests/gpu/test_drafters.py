"""A wrong drafter still gives the right text, so these compare its scores and tokens."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest
from gguf import GGMLQuantizationType, quants

from bonsai_run.cpu.drafter import ABSENT, ReferenceDrafter
from bonsai_run.cpu.reference import Reference, SequenceState, hadamard
from bonsai_run.engine import DecodeRow, PrefillChunk, SampleParams
from bonsai_run.errors import BonsaiError
from bonsai_run.files import packs
from bonsai_run.files.config import EMBEDDING, OUTPUT
from bonsai_run.files.drafter import open_drafter
from bonsai_run.files.rotation import PREFIX
from bonsai_run.files.synth import RandomDrafter, RandomModel
from bonsai_run.files.writer import write_gguf
from bonsai_run.gpu import abi, encode
from bonsai_run.gpu.abi import Launch
from bonsai_run.gpu.prefill import PassBuilder
from bonsai_run.gpu.step import write_tables
from bonsai_run.options.settings import DFLASH, DSPARK, MTP
from tests.support.devices import devices, engine_for
from tests.support.drafters import DRAFTERS, PROMPTS, draft_count, open_pair, small
from tests.support.loop import draft, prefill, run, submit, task_on
from tests.support.models import (
    CASES,
    KINDS,
    cut,
    edited,
    published_plan,
    random_blocks,
    relative_error,
)
from tests.tools.oracle_drafts import DATA

MAX_ROUNDING = 0.05  # The most that rounding inputs to int8 may excuse of a drafter's error.


MAX_FOUR_BIT_ERROR = 0.15  # Against the weights as a file has them in more bits.


def in_q8_0(name):
    return replace(DRAFTERS[name], stored=packs.Q8_0)


def as_in_vram(engine):
    """Returns the engine's drafter, with `gguf` doing the rounding to 4 bits."""
    plan = engine.plan.drafter
    tensors = dict(plan.model.tensors)
    for matrix in plan.matrices.values():
        for name in matrix.first_tiles if matrix.layout == abi.FOUR_BIT else ():
            if tensors[name].type is not packs.Q4_0:
                data = quants.quantize(tensors[name].floats(), GGMLQuantizationType.Q4_0)
                tensors[name] = replace(tensors[name], type=packs.Q4_0, data=data)
    return replace(plan.model, tensors=tensors)


def reference_hidden_states(target, model, tokens):
    inputs = {}
    reference = Reference(target)
    reference.layers(
        SequenceState(target.config, len(tokens)), 0, reference.embed(tokens), inputs.__setitem__
    )
    return np.hstack([inputs[layer] for layer in model.target_layers])


class Int8Drafter(ReferenceDrafter):
    """Rounds each matmul's input as a step does, which shows what that must cost."""

    def project(self, x, name):
        groups = x.reshape(-1, abi.GROUP)
        scales = np.abs(groups).max(axis=1, keepdims=True) / 127 + 1e-30
        return super().project((np.rint(groups / scales) * scales).reshape(x.shape), name)


def reference_after(target, model, tokens, hidden_states=None, kind=ReferenceDrafter):
    drafter = kind(model, Reference(target), len(tokens) + 16)
    drafter.feed(
        0,
        tokens,
        reference_hidden_states(target, model, tokens) if hidden_states is None else hidden_states,
    )
    return drafter


@pytest.mark.parametrize("name", DRAFTERS)
def test_reference_drafts_as_llama_cpp_does(name, tmp_path):
    pair, count = open_pair(DRAFTERS[name], tmp_path), draft_count(DRAFTERS[name])
    drafts = [
        reference_after(*pair, prompt[:-1]).draft(len(prompt) - 1, prompt[-1], count)
        for prompt in PROMPTS
    ]
    assert drafts == json.loads(DATA.read_text())[name]


def check_draft(engine, sequence, history, count):
    """The reference starts from the device's hidden states, so only the drafter's error remains."""
    target, model, length = engine.plan.checkpoint, as_in_vram(engine), len(history) - 1
    hidden_states = reference_hidden_states(target, model, history[:-1])
    kept = abi.PREFILL_TOKENS - abi.STEP_ROWS  # rejected drafts overwrite the oldest
    for position in range(max(0, length - kept), length):
        saved = engine.stream.read(sequence.hidden_states(position), np.float32)
        assert relative_error(saved, hidden_states[position]) < 0.05
        hidden_states[position] = saved
    reference = reference_after(target, model, history[:-1], hidden_states)
    rounded = reference_after(target, model, history[:-1], hidden_states, Int8Drafter)

    # Only the head's last launch leaves its logits: one row for MTP, and else up to a step's rows.
    at_once = 1 if model.kind == MTP else abi.STEP_ROWS
    for first in range(0, count, at_once):
        size = min(count, first + at_once)
        drafts = draft(engine, sequence, history[-1], size)
        for variant in (reference, rounded):
            variant.draft(length, history[-1], size, forced=drafts)
        wanted, in_int8 = (
            variant.logits if model.kind == DFLASH else variant.scores
            for variant in (reference, rounded)
        )
        rounding = min(MAX_ROUNDING, max(map(relative_error, in_int8, wanted)))
        for j in range(first, size):
            row = engine.stream.read(engine.rows_step.logits(j - first), np.float32)
            assert relative_error(row, want := wanted[j]) < 0.02 + rounding
            if model.kind != DFLASH:
                assert drafts[j] == row.argmax()
                continue
            # Its scores are never stored, but the reference can redo them from these logits.
            scores = reference.block_scores(reference.states[j], row, [history[-1], *drafts][j])
            assert scores[drafts[j]] > scores.max() - (0.03 + rounding) * want.std()


def check_drafter(device, pair, prompt, count):
    target, model = pair
    with engine_for(device, target, drafter=model) as engine:
        sequence = engine.open_sequence(len(prompt) + 24)
        for _ in range(1 + (len(prompt) > 100)):  # a second sequence must not see the first
            sequence.clear()
            history = prompt + run(engine, task_on(sequence, prompt, 1))[0]
            check_draft(engine, sequence, history, count)
        history += run(engine, task_on(sequence, history[-1:], 2, decodes=True))[0]
        sampled = submit(
            engine,
            [
                DecodeRow(sequence, token, SampleParams(), i > 0)
                for i, token in enumerate((history[-1], 1, 2))
            ],
        ).collect()
        history += [result.token for result in sampled if result]
        check_draft(engine, sequence, history, count)


@devices("emulator", "emulator-90", "gpu", "gpu-80-28", "gpu-70-28")
@pytest.mark.parametrize("name", ["mtp-rotated", "dflash-rotated", "dspark-snr-plain"])
def test_kernels_draft_as_the_reference_does(name, device, tmp_path):
    check_drafter(
        device, open_pair(in_q8_0(name), tmp_path), PROMPTS[1], draft_count(DRAFTERS[name])
    )


@devices("emulator", "emulator-90", "emulator-70", "gpu", "gpu-75-68")
def test_the_published_type_is_kept_exactly_for_few_tokens_and_many(device, tmp_path):
    drafter = replace(DRAFTERS["mtp-rotated"], stored=packs.Q4_0)
    check_drafter(device, open_pair(drafter, tmp_path), CASES["long-qwen35"].tokens[:45], 2)


@devices("emulator", "gpu")
def test_rounding_an_mtp_block_to_four_bits_errs_by_less_than_the_stated_cap(device, tmp_path):
    target, model = open_pair(DRAFTERS["mtp-rotated"], tmp_path)
    with engine_for(device, target, drafter=model) as engine:
        prefill(engine, sequence := engine.open_sequence(20), PROMPTS[0][:9])
        draft(engine, sequence, 7, 1)
        row = engine.stream.read(engine.rows_step.logits(0), np.float32)
    reference = reference_after(target, model, PROMPTS[0][:9])
    reference.draft(9, 7, 1)
    assert relative_error(row, reference.scores[0]) < MAX_FOUR_BIT_ERROR


def test_a_draft_of_the_published_block_reads_few_bytes():
    plan = published_plan("2-27B", packs.PTQ1_0, drafter_kind=MTP).drafter
    assert plan.pass_bytes(uses_short_head=True) <= 0.36e9 < plan.pass_bytes(uses_short_head=False)
    assert sum(matrix.size for matrix in plan.matrices.values()) <= 0.27e9


@devices("emulator", "gpu")
def test_a_block_of_16(device, tmp_path):
    drafter = replace(small(DFLASH, "qwen35-PQ2_0", max_drafts=15), stored=packs.Q8_0)
    target, model = open_pair(drafter, tmp_path)
    assert model.max_drafts == 15
    check_drafter(device, (target, model), PROMPTS[0][:5], 15)


def test_the_9bs_dflash_is_planned():
    drafter = published_plan("2-9B", packs.PTQ1_0, drafter_kind=DFLASH).drafter
    assert drafter.projections["fc.weight"].matrix.width == 32768
    assert (len(drafter.layers), drafter.model.max_drafts) == (6, 15)


@devices("gpu", "gpu-75-68")
def test_the_9bs_dflash_fills_turings_shared_memory(device, tmp_path):
    target = RandomModel(cut("2-9B", 8, feed_forward=4096), packs.PQ2_0)
    drafter = RandomDrafter.published(DFLASH, target)
    config = replace(drafter.model.config, recurrent=(False,))
    model = replace(drafter.model, config=config, target_layers=tuple(range(8)), windows=(2048,))
    check_drafter(device, open_pair(replace(drafter, model=model), tmp_path), PROMPTS[2], 2)


@devices("gpu", "gpu-80-28")
@pytest.mark.parametrize("name", ["mtp-plain", "dflash-plain"])
def test_a_long_pass_feeds_a_drafter_as_short_ones_do(name, device, tmp_path):
    target, model = open_pair(in_q8_0(name), tmp_path)
    prompts = [CASES["long-qwen35"].tokens[:600], PROMPTS[1]]
    runs = []
    for is_long in (False, True):
        with engine_for(device, target, drafter=model) as engine:
            sequences = [engine.open_sequence(len(prompt) + 9) for prompt in prompts]
            if is_long:
                engine.reserve_prefill(abi.LONG_PASS_TOKENS)
                step = engine.prefill(list(map(PrefillChunk, sequences, prompts, (None, None))))
                step.sample([])
                step.collect()
            else:
                engine.reserve_prefill = lambda tokens: None
                run(engine, *map(task_on, sequences, prompts, (0, 0)))
            for sequence in sequences:
                drafts = draft(engine, sequence, 7, 2)
                logits = engine.stream.read(engine.rows_step.logits(0), np.float32)
                runs.append((drafts, logits.tobytes()))
    assert runs[:2] == runs[2:]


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
        drafter = replace(
            drafter, model=replace(drafter.model, config=config, target_layers=(0, 1, 2))
        )
    check_drafter(
        device,
        open_pair(drafter, tmp_path),
        PROMPTS[0],
        2 if kind == MTP else drafter.model.max_drafts,
    )


def write_old_dspark(drafter, path):
    """Writes the published layout, with other names, layers counted from one less, and tables."""
    old = {
        "enc.output_norm": "hidden_norm",
        "markov_w1": "markov_head_a",
        "markov_w2": "markov_head_b",
    }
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
        key.replace("dflash.", "dspark."): value
        for key, value in drafter.metadata.items()
        if "tokenizer" not in key
    }
    keys["dspark.dspark.target_layers"] = [layer - 1 for layer in keys.pop("dspark.target_layers")]
    keys |= {
        "general.architecture": "dspark",
        "dspark.dspark.mask_token_id": drafter.model.mask_token,
    }

    def data(name):
        return (
            drafter.data(names[name])
            if name in names
            else np.zeros(448, "f4")
            if "conf" in name
            else target.data(name)
        )

    write_gguf(path, keys, table, data)
    return path


@devices("emulator", "gpu")
def test_old_dspark_layout(device, tmp_path):
    target, new = open_pair(DRAFTERS["dspark-snr-plain"], tmp_path)
    old = open_drafter(
        target, write_old_dspark(DRAFTERS["dspark-snr-plain"], tmp_path / "old.gguf")
    )
    assert old.tensors[EMBEDDING].type is packs.Q2_0_LEGACY
    drafts = [
        reference_after(target, model, PROMPTS[0]).draft(len(PROMPTS[0]), 5, 4)
        for model in (old, new)
    ]
    assert drafts[0] == drafts[1]
    check_drafter(device, (target, old), PROMPTS[0][:5], 4)


@devices("emulator", "gpu")
@pytest.mark.parametrize("kind", packs.ON_GPU, ids=lambda kind: kind.name)
def test_weights_convert_as_gguf_decodes_them(kind, device, checkpoint_of):
    data = (
        random_blocks(kind, (512, 3), np.random.default_rng(0), 0.05).view(np.uint8).reshape(3, -1)
    )
    with engine_for(device, checkpoint_of("qwen3-Q1_0")) as engine:
        stream, (source, chunk, output) = (
            engine.stream,
            (engine.buffers[name] for name in ("activations", "parts", "mixer")),
        )
        stream.write(source, data)
        blocks, layout = (
            abi.Blocks(source.address, kind.type_id, kind.group, kind.block_bytes, kind.scale_at),
            abi.EIGHT_BIT,
        )
        stream.launch(
            Launch(
                "decode.repack",
                1,
                32,
                0,
                abi.RepackArgs(blocks, chunk.address, layout.id, 3, 512, 1),
            )
        )
        (sequence := engine.open_sequence(3)).write_tokens([0, 1, 2])
        write_tables(stream, engine.buffers["table"], encode.table([sequence.row(0)]))
        builder = PassBuilder(engine.plan, device.card, engine.buffers, {}, 3)
        matrix = abi.Matrix(
            chunk.address, layout.id, chunk_bytes=layout.chunk_bytes, width=512, columns=1
        )
        builder.embed(matrix, None, abi.Vectors(output.address, 512), 0, 3)
        stream.launch(*builder.launches)
        got = stream.read(output, np.float32, 1536)
    assert relative_error(got.reshape(3, -1), kind.dequantise(data)) <= (
        0.01 if kind.scale_at < 0 else 0
    )


@pytest.mark.parametrize(
    ("keys", "tensors", "cause"),
    [
        ({"general.architecture": "qwen3"}, {}, "not a DFlash2, DSpark or MTP drafter"),
        ({"dflash.embedding_length": 512}, {}, "it is 512 wide and the model 384"),
        ({"dflash.target_layers": [1, 9]}, {}, r"reads layers \[1, 9\]"),
        ({"dflash.block_size": None}, {}, "lacks dflash.block_size"),
        ({"dflash.logit_scale": 2.0}, {}, "another family"),
        ({"tokenizer.ggml.mask_token_id": 301}, {}, "mask token"),
        ({"tokenizer.ggml.tokens": ["a"] * 301}, {}, "vocabulary differs"),
        ({}, {"selector_successor.weight": ((64, 500), packs.F32)}, r"shape \[64, 500\]"),
        ({}, {"fc.weight": None}, "fc.weight is missing"),
        ({}, {"fc.weight": ((768, 384), packs.Plain("I32", 26, 4))}, "type 26"),
        ({}, {"selector_hidden.weight": None, "selector_successor.weight": None}, "DFlash 1"),
        ({}, {"d2t": ((301,), packs.F32)}, "d2t table"),
    ],
)
def test_drafter_that_does_not_fit(keys, tensors, cause, tmp_path, checkpoint_of):
    with pytest.raises(BonsaiError, match=cause):
        open_drafter(
            checkpoint_of("qwen35-PQ2_0"), edited(tmp_path, DRAFTERS["dflash-plain"], keys, tensors)
        )


def rewritten(drafter, path, change, extra=()):
    """`change` maps a tensor's name, shape and type to a new shape and type, or to None to drop it.

    `extra` has the shape, type and data of further tensors.
    """
    table = {name: entry for name, old in drafter.table.items() if (entry := change(name, *old))}
    extra = dict(extra)

    def data(name):
        if name in extra:
            return extra[name][2]
        shape, kind = table[name]
        return (
            drafter.data(name)
            if table[name] == drafter.table[name]
            else random_blocks(kind, shape, np.random.default_rng(0), 0.05)
        )

    write_gguf(
        path, drafter.metadata, table | {name: entry[:2] for name, entry in extra.items()}, data
    )
    return path


@devices("emulator", "gpu")
@pytest.mark.parametrize("name", ["dflash-rotated", "dspark-rotated"])
def test_a_short_head_and_other_types(name, device, tmp_path):
    drafter, extra = DRAFTERS[name], short_head(KINDS["Q5_K"])
    tokens = extra["d2t"][2]

    def change(name, shape, kind):
        if name == "markov_w2.weight":
            return (shape[0], len(tokens)), packs.Q8_0
        return shape, KINDS["Q2_K"] if "ffn_up" in name else KINDS[
            "Q5_0"
        ] if "attn_v" in name else kind

    target = open_pair(drafter, tmp_path)[0]
    model = open_drafter(target, rewritten(drafter, tmp_path / "short.gguf", change, extra))
    with engine_for(device, target, drafter=model) as engine:
        prefill(engine, sequence := engine.open_sequence(20), PROMPTS[0][:5])
        drafts, reference = (
            draft(engine, sequence, 7, 3),
            reference_after(target, as_in_vram(engine), PROMPTS[0][:5]),
        )
        row = engine.stream.read(engine.rows_step.logits(0), np.float32)
    reference.draft(5, 7, 3, forced=drafts)
    want = reference.logits[0] if model.kind == DFLASH else reference.scores[0]
    assert set(drafts) <= set(tokens) and relative_error(row[tokens], want[tokens]) < 0.05


def rotated_twins(drafter, folder, pattern, extra=()):
    """Returns a drafter whose matching tensors are rotated, and a twin with them turned back."""
    target, block = open_pair(drafter, folder)[0], 256
    table = drafter.table | {name: entry[:2] for name, entry in dict(extra).items()}
    data = {
        name: dict(extra)[name][2] if name in dict(extra) else drafter.data(name) for name in table
    }
    names = [
        name for name, (shape, _) in table.items() if len(shape) == 2 and re.search(pattern, name)
    ]
    keys = {key: value for key, value in drafter.target.metadata.items() if key.startswith(PREFIX)}
    if drafter.model.kind == MTP:
        block, signs = target.rotation.block, dict(target.rotation.signs)
    else:
        signs = {}
        keys |= {PREFIX + "weight_names": [], PREFIX + "block_size": block}
        keys[PREFIX + "inverse_weight_names"] = [name for name in names if name == EMBEDDING]
    for width in {table[name][0][0] for name in names} - signs.keys():
        signs[width] = np.random.default_rng(width).choice([-1, 1], width)
    keys[PREFIX + "weight_names"] = keys[PREFIX + "weight_names"] + [
        name for name in names if name != EMBEDDING
    ]
    keys |= {
        PREFIX + "sign_widths": list(signs),
        PREFIX + "sign_values": np.hstack([*signs.values()]).astype(int),
    }
    keys = {key: value for key, value in keys.items() if not isinstance(value, list) or value}
    write_gguf(folder / "rotated.gguf", drafter.metadata | keys, table, data.get)
    for name in names:
        (width, rows), kind = table[name]
        weights = kind.dequantise(np.asarray(data[name]).view(np.uint8).reshape(rows, -1))
        table[name], data[name] = (
            ((width, rows), packs.F32),
            (hadamard(weights, block) * signs[width]).astype("<f4"),
        )
    write_gguf(folder / "turned.gguf", drafter.metadata, table, data.get)
    return target, *(
        open_drafter(target, folder / f"{name}.gguf") for name in ("rotated", "turned")
    )


def short_head(kind):
    tokens = np.arange(299, 0, -3, dtype="<i8")
    head = random_blocks(kind, (512, len(tokens)), np.random.default_rng(1), 0.1)
    return {
        OUTPUT: ((512, len(tokens)), kind, head),
        "d2t": ((len(tokens),), packs.Plain("I64", 27, 8), tokens),
    }


DRAFTERS_EMBEDDING = {
    EMBEDDING: (
        (512, 301),
        packs.Q8_0,
        random_blocks(packs.Q8_0, (512, 301), np.random.default_rng(2), 0.2),
    )
}


@devices("emulator", "gpu", "gpu-80-28")
@pytest.mark.parametrize(
    ("name", "pattern", "extra"),
    [
        ("mtp-rotated", r"^blk\.3\.", {}),
        ("dflash-rotated", "^output", short_head(packs.PQ2_0)),
        (
            "dflash-rotated",
            r"^fc|attn_[qkv]\.|ffn_|conv_proj|selector_hidden|embd",
            DRAFTERS_EMBEDDING,
        ),
    ],
    ids=["an MTP block", "a short head", "layers and a tied embedding"],
)
def test_rotated_drafters(name, pattern, extra, device, tmp_path):
    target, model, twin = rotated_twins(in_q8_0(name), tmp_path, pattern, extra)
    assert model.rotation.names and not twin.rotation.names
    ours, theirs = (reference_after(target, variant, PROMPTS[0][:5]) for variant in (model, twin))
    assert ours.draft(5, 7, 3) == theirs.draft(5, 7, 3)
    want, got = (np.nan_to_num(variant.scores, neginf=0).clip(-1e3) for variant in (theirs, ours))
    assert np.allclose(got, want, atol=1e-3)
    with engine_for(device, target, drafter=model) as engine:
        prefill(engine, sequence := engine.open_sequence(20), PROMPTS[0][:5])
        draft(engine, sequence, 7, 1)
        row = engine.stream.read(engine.rows_step.logits(0), np.float32)
        rounded = reference_after(target, as_in_vram(engine), PROMPTS[0][:5])
    rounded.draft(5, 7, 1)
    want = rounded.logits[0] if model.kind == DFLASH else rounded.scores[0]
    assert relative_error(row[want > ABSENT], want[want > ABSENT]) < 0.05


CONFIDENCE_HEAD = {
    "conf_proj.weight": (
        (448, 1),
        packs.F32,
        np.random.default_rng(3).normal(0, 0.05, 448).astype("<f4"),
    ),
    "conf_proj.bias": ((1,), packs.F32, np.float32([0.5])),
}


@devices("emulator", "gpu")
@pytest.mark.parametrize(
    ("name", "extra"),
    [
        ("mtp-plain", {}),
        ("dflash-plain", {}),
        ("dspark-plain", {}),
        ("dspark-plain", CONFIDENCE_HEAD),
    ],
)
def test_a_draft_ends_before_its_first_unlikely_token(name, extra, device, tmp_path):
    target = open_pair(drafter := in_q8_0(name), tmp_path)[0]
    model = open_drafter(
        target, rewritten(drafter, tmp_path / "rewritten.gguf", lambda _, *entry: entry, extra)
    )
    with engine_for(device, target, drafter=model) as engine:
        reference = reference_after(target, as_in_vram(engine), PROMPTS[0][:5])
        prefill(engine, sequence := engine.open_sequence(20), PROMPTS[0][:5])
        reference.draft(5, 7, 3, forced=(drafts := draft(engine, sequence, 7, 3)))
        probabilities = reference.probabilities(7, drafts)
        assert draft(engine, sequence, 7, 3, 0.85 * min(probabilities)) == drafts
        cut = draft(engine, sequence, 7, 3, 1.15 * min(probabilities))
    assert cut == drafts[: len(cut)] and len(cut) <= np.argmin(probabilities)
    assert probabilities[len(cut)] < 1.3 * min(probabilities)


def test_an_mtp_block_in_a_file_of_its_own(tmp_path, checkpoint_of):
    drafter, target = DRAFTERS["mtp-plain"], checkpoint_of("qwen35-PQ2_0")
    path = rewritten(
        drafter,
        tmp_path / "block.gguf",
        lambda name, *entry: entry if name.startswith("blk.3.") else None,
    )
    drafts = reference_after(target, open_drafter(target, path), PROMPTS[0][:-1]).draft(
        len(PROMPTS[0]) - 1, PROMPTS[0][-1], 3
    )
    assert drafts == json.loads(DATA.read_text())["mtp-plain"][0]


def test_model_without_an_mtp_block(checkpoint_of):
    with pytest.raises(BonsaiError, match="no MTP block"):
        open_drafter(checkpoint_of("qwen35-PQ2_0"), None)
