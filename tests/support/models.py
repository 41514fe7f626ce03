"""The seeded models that tests share, and the tokens that they are fed."""

import math
import re
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

import numpy as np

from bonsai_run.files import packs
from bonsai_run.files.checkpoint import Checkpoint, Tensor, open_checkpoint
from bonsai_run.files.drafter import drafter_shapes
from bonsai_run.files.rotation import Rotation, can_rotate
from bonsai_run.files.synth import SHAPES, PublishedShape, RandomDrafter, RandomModel
from bonsai_run.files.vocabulary import USER_DEFINED
from bonsai_run.files.writer import write_gguf
from bonsai_run.gpu.plan import Plan


def cut(name, layers, vocabulary=301, block=None, gate_type=None, **changes):
    """A published shape with few layers. A hybrid's alternate between delta net and attention."""
    shape = SHAPES[name]
    kinds = tuple(shape.config.hybrid and layer % 2 == 0 for layer in range(layers))
    config = replace(shape.config, recurrent=kinds, vocabulary=vocabulary, **changes)
    return PublishedShape(config, block or shape.rotation_block, gate_type or shape.gate_type)


# Each type's id, the fp16 factors of a block by their offset, and a weight's size with those.
GGML_TYPES = {
    "Q4_0": (2, {0: 1}, 4.6),
    "Q4_1": (3, {0: 1, 2: -7.5}, 4.6),
    "Q5_0": (6, {0: 1}, 9),
    "Q8_0": (8, {0: 1}, 74),
    "Q2_K": (10, {80: 1, 82: 1.5}, 14),
    "Q3_K": (11, {108: 1}, 45),
    "Q4_K": (12, {0: 1, 2: 7.5}, 260),
    "Q5_K": (13, {0: 1, 2: 15.5}, 530),
    "Q6_K": (14, {208: 1}, 1400),
    "IQ4_XS": (23, {0: 1}, 1200),
}
KINDS = {name: packs.type_of(entry[0]) for name, entry in GGML_TYPES.items()} | {
    k.name: k for k in packs.ON_GPU
}


def random_blocks(kind, shape, random, deviation):
    """A matrix of any type, whose weights are about that large."""
    width, rows = shape
    if isinstance(kind, packs.Pack):
        return RandomModel(PublishedShape(SHAPES["4B"].config), kind)._packed(
            f"ssm_out {random.integers(99)}", width, rows
        )
    if kind.group == 1:
        values = deviation * random.standard_normal((rows, width), np.float32)
        return (
            (values.view("<u4") >> 16).astype("<u2")
            if kind is packs.BF16
            else values.astype(f"<f{kind.block_bytes}")
        )
    _, places, size = GGML_TYPES[kind.name]
    blocks = np.frombuffer(bytearray(random.bytes(kind.size(width * rows))), "<f2").reshape(
        -1, kind.block_bytes // 2
    )
    blocks[:, [place // 2 for place in places]] = np.array([*places.values()]) * deviation / size
    return blocks


@dataclass(frozen=True)
class Retyped(RandomModel):
    """Keeps the tensors whose names hold some text in another type, as community uploads do."""

    types: tuple[tuple[str, str], ...] = ()

    @cached_property
    def table(self):
        table = RandomModel.table.func(self)
        for part, kind in self.types:
            table |= {
                name: (shape, KINDS[kind])
                for name, (shape, _) in table.items()
                if re.search(part, name)
            }
        return table

    def data(self, name):
        shape, kind = self.table[name]
        if not any(re.search(part, name) for part, _ in self.types):
            return super().data(name)
        gain = 0.2 if re.search("attn_output|ssm_out|ffn_down", name) else 1
        return random_blocks(
            kind, shape, self.generator(name), 0.2 if "embd" in name else gain / shape[0] ** 0.5
        )


def retyped(shape, pack, **types):
    """`types` gives a pattern of tensor names for each type."""
    return Retyped(shape, pack, types=tuple((part, kind) for kind, part in types.items()))


SMALL_QWEN3 = cut("4B", 2, hidden=384, feed_forward=640, heads=4, kv_heads=2)
_HYBRID = dict(hidden=384, feed_forward=640, heads=3, kv_heads=1, key_heads=2, value_heads=6)
SMALL_HYBRID = cut("27B", 3, **_HYBRID)
_ROTATED = dict(hidden=512, feed_forward=1536, heads=2, kv_heads=1, key_heads=2, value_heads=4)
SMALL_ROTATED = cut("2-4B", 3, **_ROTATED)
_DEEP = PublishedShape(replace(SHAPES["2-27B"].config, vocabulary=301, **_ROTATED), 512, packs.BF16)
_UNTIED = cut("27B", 2, **_ROTATED)


@dataclass(frozen=True)
class Case:
    model: RandomModel
    positions: int = 24
    small: bool = True  # quick enough for the emulator

    @property
    def tokens(self):
        return (
            np.random.default_rng(7)
            .integers(0, self.model.shape.config.vocabulary, self.positions)
            .tolist()
        )

    @property
    def compared(self):
        """The positions whose logits are kept."""
        return np.linspace(0, self.positions - 1, 24).astype(int)


CASES = {
    **{f"qwen3-{name}": Case(RandomModel(SMALL_QWEN3, pack)) for name, pack in packs.PACKS.items()},
    **{
        f"qwen35-{name}": Case(RandomModel(SMALL_HYBRID, pack))
        for name, pack in packs.PACKS.items()
    },
    "qwen35-bf16-gates": Case(
        RandomModel(cut("27B", 3, gate_type=packs.BF16, **_HYBRID), packs.PQ2_0)
    ),
    "rotated-tied": Case(RandomModel(SMALL_ROTATED, packs.PTQ1_0)),
    "rotated-untied": Case(RandomModel(cut("2-27B", 3, block=256, **_ROTATED), packs.Q2_0)),
    "outliers-qwen3": Case(RandomModel(SMALL_QWEN3, packs.Q1_0, outliers=True)),
    "outliers-qwen35": Case(RandomModel(SMALL_HYBRID, packs.PQ2_0, outliers=True)),
    "mixed-tables": Case(
        retyped(_UNTIED, packs.Q2_0, Q4_K="embd", Q6_K="^output.w", Q2_K="ffn_down", Q1_0="ssm_out")
    ),
    "mixed-inputs": Case(
        retyped(
            _UNTIED,
            packs.Q2_0,
            Q5_K="attn_k.w",
            Q3_K="0.ffn_up",
            Q8_0="attn_gate",
            IQ4_XS="ssm_out",
            Q4_0="ssm_beta",
        )
    ),
    "mixed-rotated": Case(
        retyped(
            cut("2-27B", 2, block=256, **_ROTATED),
            packs.Q2_0,
            Q4_K="embd",
            Q5_0="ffn_down",
            TQ1_0="ffn_gate",
        )
    ),
    "floats": Case(
        retyped(
            SMALL_QWEN3, packs.Q2_0, F16="embd|attn_(.|output).w|ffn_(gate|up)", BF16="ffn_down"
        )
    ),
    **{
        kind.name: Case(
            RandomModel(cut("4B", 2, hidden=256, feed_forward=768, heads=4, kv_heads=2), kind)
        )
        for kind in (packs.TQ1_0, packs.TQ2_0)
    },
    "long-qwen3": Case(RandomModel(SMALL_QWEN3, packs.PQ2_0), 4500, small=False),
    "long-qwen35": Case(RandomModel(SMALL_HYBRID, packs.Q1_0), 4500, small=False),
    "rotated-deep": Case(RandomModel(_DEEP, packs.PQ2_0), small=False),
    **{
        f"width-{name}": Case(RandomModel(cut(name, 2, vocabulary=1203), pack), small=False)
        for name, pack in zip(
            SHAPES, [*packs.PACKS.values(), packs.Q2_0, packs.PQ2_0, packs.PTQ1_0], strict=True
        )
    },
    "width-27B-1bit": Case(RandomModel(cut("27B", 2, vocabulary=1203), packs.Q1_0), small=False),
    "outliers-27B": Case(
        RandomModel(cut("27B", 2, vocabulary=1203), packs.PQ2_0, outliers=True), small=False
    ),
}
KEPT_LOGITS = 301  # of each compared position


def relative_error(got, want):
    """NaN anywhere gives NaN, which fails every `<`."""
    return float(
        np.linalg.norm(np.asarray(got, np.float64) - want)
        / np.linalg.norm(np.asarray(want, np.float64))
    )


def write_scripted(path, *chains, **keys):
    """Writes a model that follows each token of a chain with the next, whatever came before.

    A text that the vocabulary lacks becomes a token.
    """
    shape = cut("8B", 1, vocabulary=384, hidden=384, feed_forward=128, heads=1, kv_heads=1)
    model, size = RandomModel(shape, packs.PQ2_0), shape.config.vocabulary
    names, types, merges = (
        list(model.metadata[f"tokenizer.ggml.{key}"]) for key in ("tokens", "token_type", "merges")
    )

    def token_of(text):
        if len(text) > 1 and text not in names:
            merges.pop()
            names[256 + len(merges)], types[256 + len(merges)] = text, USER_DEFINED
        return ord(text) if len(text) == 1 else names.index(text)

    before, after = zip(
        *(pair for chain in chains for pair in pairwise(map(token_of, chain))), strict=True
    )

    def data(name):
        dims, kind = model.table[name]
        if kind is packs.F32:
            return np.ones(dims[::-1], np.float32)
        values = (
            np.eye(size, dtype=np.int8)
            if name == "token_embd.weight"
            else np.zeros(dims[::-1], np.int8)
        )
        if name == "output.weight":
            values[after, before] = 1
        return kind.encode(
            values.reshape(-1, kind.group), np.ones(values.size // kind.group, np.float16)
        )

    vocabulary = {
        "tokenizer.ggml.tokens": names,
        "tokenizer.ggml.token_type": types,
        "tokenizer.ggml.merges": merges,
    }
    write_gguf(path, model.metadata | vocabulary | keys, model.table, data)
    return path


def _without_data(table):
    """Returns tensors of the right sizes that take no memory."""
    return {
        name: Tensor(
            kind, dims[0], 0, np.broadcast_to(np.uint8(0), ((*dims, 1)[1], kind.size(dims[0])))
        )
        for name, (dims, kind) in table.items()
    }


def published_plan(name, pack, drafter_kind=None, **options):
    """A plan for a whole published model, without its gigabytes."""
    shape = SHAPES[name]
    model = RandomModel(shape, pack)
    tensors = _without_data(model.table)
    rotated = frozenset(name for name in tensors if shape.rotation_block and can_rotate(name))
    if drafter_kind:
        block = RandomDrafter.published(drafter_kind, model).model
        shapes = drafter_shapes(block).items()
        table = {name: (dims, packs.Q8_0 if dims[1:] else packs.F32) for name, dims in shapes}
        options |= {
            "drafter": replace(block, tensors=_without_data(table), container=object()),
            "is_drafter_optional": True,
        }
    signs = {tensors[name].width: np.ones(tensors[name].width) for name in rotated}
    rotation = Rotation(shape.rotation_block, rotated, signs=signs)
    checkpoint = Checkpoint(None, shape.config, rotation, tensors)
    return Plan(checkpoint, **options)


def damaged(case, folder, tensor, change):
    checkpoint = open_checkpoint(CASES[case].model.write(folder / "model.gguf"))
    stored = checkpoint.tensors[tensor]
    data = np.memmap(checkpoint.path, np.uint8, "r+", stored.offset, stored.data.shape)
    change(data)
    data.flush()
    return open_checkpoint(checkpoint.path)


def edited(folder, model=CASES["qwen35-PQ2_0"].model, keys=(), tensors=()):
    """A file with some keys and table entries changed; None removes one."""
    metadata = {
        key: value for key, value in (model.metadata | dict(keys)).items() if value is not None
    }
    table = {name: entry for name, entry in (model.table | dict(tensors)).items() if entry}

    def data(name):
        shape, kind = table[name]
        return (
            np.zeros(kind.size(math.prod(shape)), np.uint8) if name in tensors else model.data(name)
        )

    write_gguf(folder / "edited.gguf", metadata, table, data)
    return folder / "edited.gguf"
