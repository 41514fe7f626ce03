"""Seeded random-weight models and drafters in the published shapes, for tests and benchmarks."""

import itertools
import math
import string
import zlib
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from bonsai_run.files import packs, rotation
from bonsai_run.files.config import EMBEDDING, OUTPUT, OUTPUT_NORM, Config, tensor_name
from bonsai_run.files.drafter import DraftModel, drafter_shapes
from bonsai_run.files.packs import Bytes, Pack, Plain
from bonsai_run.files.writer import Table, config_metadata, write_gguf
from bonsai_run.options.settings import DFLASH, DSPARK, MTP
from bonsai_run.text import tokenizer
from bonsai_run.text.tokenizer import END_THINK, THINK

POOL_BLOCKS = 262_139  # a prime, so that no two rows line up
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n<think>\n{% if enable_thinking is false %}{{ '\\n</think>\\n\\n' }}{% endif %}"
)


def qwen3(layers: int, hidden: int, ffn: int, heads: int, context: int, base: float, tied: bool) -> Config:
    kinds = (False,) * layers
    return Config("qwen3", kinds, hidden, ffn, heads, 8, 128, 151669, tied, context, 128, base, 4.0, context // 4)


def qwen35(layers: int, hidden: int, ffn: int, heads: int, kv_heads: int, value_heads: int, tied: bool) -> Config:
    kinds = tuple(layer % 4 != 3 for layer in range(layers))
    config = Config("qwen35", kinds, hidden, ffn, heads, kv_heads, 256, 248320, tied, 262144, 64, 1e7)
    return replace(config, key_heads=16, value_heads=value_heads)


@dataclass(frozen=True)
class Shape:
    config: Config
    rotation_block: int = 0
    gate_type: Plain | None = None  # of ssm_alpha and ssm_beta; None: the file's pack


SHAPES = {
    "1.7B": Shape(qwen3(28, 2048, 6144, 16, 32768, 1e6, tied=True)),
    "4B": Shape(qwen3(36, 2560, 9728, 32, 32768, 5e6, tied=True)),
    "8B": Shape(qwen3(36, 4096, 12288, 32, 65536, 1e6, tied=False)),
    "27B": Shape(qwen35(64, 5120, 17408, 24, 4, 48, tied=False)),
    "2-2B": Shape(qwen35(24, 2048, 6144, 8, 2, 16, tied=True), 512, packs.F32),
    "2-4B": Shape(qwen35(32, 2560, 9216, 16, 4, 32, tied=True), 512, packs.F32),
    "2-9B": Shape(qwen35(32, 4096, 12288, 16, 4, 32, tied=False), 4096, packs.F32),
    "2-27B": Shape(qwen35(64, 5120, 17408, 24, 4, 48, tied=False), 1024, packs.BF16),
}


def vocabulary_metadata(config: Config, merges: list[tuple[str, str]] | None = None) -> dict[str, Any]:
    """Every byte, then the merges (by default, ever longer runs of letters), then the chat tokens."""
    control = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    tags = [THINK, END_THINK]
    letters = tokenizer.ALPHABET[32] + string.ascii_lowercase
    runs = ("".join(run) for length in itertools.count(2) for run in itertools.product(letters, repeat=length))
    merges = merges or [(run[:-1], run[-1]) for run in itertools.islice(runs, config.vocabulary - 256 - 5)]
    normal = tokenizer.ALPHABET + [left + right for left, right in merges]
    types = [tokenizer.NORMAL] * len(normal) + [tokenizer.CONTROL] * 3 + [tokenizer.USER_DEFINED] * 2
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "qwen35" if config.hybrid else "qwen2",
        "tokenizer.ggml.tokens": normal + control + tags,
        "tokenizer.ggml.token_type": types,
        "tokenizer.ggml.merges": [f"{left} {right}" for left, right in merges],
        "tokenizer.ggml.bos_token_id": len(normal),
        "tokenizer.ggml.eos_token_id": len(normal) + 2,
        "tokenizer.ggml.add_bos_token": False,
        "tokenizer.chat_template": CHAT_TEMPLATE,
    }


@dataclass(frozen=True)
class RandomModel:
    shape: Shape
    pack: Pack
    seed: int = 0
    outliers: bool = False  # a few residual channels hundreds of times the rest, as in trained models

    def generator(self, name: str) -> np.random.Generator:
        return np.random.default_rng([self.seed, zlib.crc32(name.encode())])

    @cached_property
    def table(self) -> Table:
        def stored(name: str) -> Pack | Plain:
            if name.endswith((".ssm_alpha.weight", ".ssm_beta.weight")):
                return self.shape.gate_type or self.pack
            return self.pack if name == EMBEDDING or rotation.can_rotate(name) else packs.F32

        return {name: (shape, stored(name)) for name, shape in self.shape.config.tensor_shapes().items()}

    @cached_property
    def metadata(self) -> dict[str, Any]:
        config, block = self.shape.config, self.shape.rotation_block
        metadata = config_metadata(config) | {"general.name": "random weights", "general.quantization_version": 2}
        metadata |= {"general.file_type": self.pack.file_type} | vocabulary_metadata(config)
        if block:
            names = [name for name in self.table if rotation.can_rotate(name)]
            widths = sorted({self.table[name][0][0] for name in names})
            keys: dict[str, Any] = {"version": 1 + config.tied, "tied_output": config.tied, "block_size": block}
            keys |= {"transform": rotation.TRANSFORM, "axis": rotation.AXIS, "sign_mode": "explicit"}
            keys |= {"sign_widths": widths, "sign_values": self.generator("signs").choice([-1, 1], sum(widths))}
            keys |= {"weight_names": names, "inverse_weight_names": [EMBEDDING], "gdn_v_grouped": True}
            metadata |= {rotation.PREFIX + key: value for key, value in keys.items()}
        return metadata

    @cached_property
    def _pool(self) -> Bytes:
        """Blocks that every matrix draws from: fresh codes for 27 billion weights would take minutes."""
        most = max(math.prod(shape) for shape, _ in self.table.values()) // self.pack.group
        size = (min(POOL_BLOCKS, 4 * most + 1), self.pack.group)
        random = self.generator("codes")
        binary = self.pack is packs.Q1_0
        values = random.integers(0, 2, size, np.int8) * 2 - 1 if binary else random.integers(-1, 2, size, np.int8)
        return self.pack.encode(values.astype(np.int8), np.ones(size[0], np.float16))

    def _packed(self, name: str, width: int, rows: int) -> Bytes:
        random = self.generator(name)
        count = width * rows // self.pack.group
        pool = self._pool
        # Small output projections keep a deep random model from amplifying rounding errors.
        writes_residual = any(part in name for part in ("attn_output", "ssm_out", "ffn_down"))
        gain = {EMBEDDING: 0.2 * math.sqrt(width), OUTPUT: 2}.get(name, 0.2 if writes_residual else 1)
        levels = (gain / math.sqrt(width) * np.linspace(0.6, 1.6, 256)).astype("<f2")
        scales = levels[random.integers(0, 256, count, np.uint8)]
        if self.outliers and name == tensor_name(0, "ffn_down"):
            scales.reshape(rows, -1)[random.choice(rows, 3, replace=False)] *= 1000
        if name == EMBEDDING and count > len(pool):  # or nearly every row would meet itself in the head, and win
            pool = pool[::-1]
        start = int(random.integers(len(pool)))
        whole, rest = divmod(count + start, len(pool))
        pieces = [pool] * whole + [pool[:rest]]
        blocks = np.concatenate([pieces[0][start:], *pieces[1:]])
        blocks.view("<f2")[:, self.pack.scale_bytes.start // 2] = scales
        return blocks

    def plain(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        noise = self.generator(name).standard_normal(shape[::-1], np.float32)
        if name.endswith("ssm_a"):
            return -np.exp(noise - 2)
        if name.endswith("norm.weight"):
            tied_head = name == OUTPUT_NORM and self.shape.config.tied
            return (1 + 0.2 * noise) * (10 / math.sqrt(shape[0]) if tied_head else 1)
        return noise / math.sqrt(shape[0]) if len(shape) == 2 else noise

    def data(self, name: str) -> np.ndarray:
        shape, stored = self.table[name]
        if isinstance(stored, Pack):
            return self._packed(name, *shape)
        values = self.plain(name, shape)
        return (values.view(np.uint32) >> 16).astype("<u2") if stored is packs.BF16 else values

    def write(self, path: Path) -> Path:
        return write_gguf(path, self.metadata, self.table, self.data)


@dataclass(frozen=True)
class RandomDrafter:
    """It times a round; its drafts are never accepted. An MTP block goes into its target's file."""

    model: DraftModel
    target: RandomModel
    stored: Plain = packs.Q8_0  # or F32

    @classmethod
    def published(cls, kind: str, target: RandomModel) -> Self:
        c, layers = target.shape.config, len(target.shape.config.recurrent)
        if kind == MTP:
            return cls(DraftModel(MTP, replace(c, recurrent=(False,)), {}, (layers,), 7), target)
        depth, ffn, heads, kv_heads = (5, c.feed_forward, 32, 8) if kind == DFLASH else (6, c.hidden, 40, 4)
        config = Config(
            "qwen3", (False,) * depth, c.hidden, ffn, heads, kv_heads, 128, c.vocabulary, True, c.context, 128, 1e7
        )
        taps = tuple(layer * layers // 64 for layer in ((6, 20, 34, 48, 62) if kind == DFLASH else (2, 17, 32, 47, 62)))
        model = DraftModel(kind, config, {}, taps, 7, (2048,) * depth, c.vocabulary - 6, True, 16, 16, rank=256)
        if kind == DSPARK:
            model = replace(model, max_drafts=4, windows=(), skips_anchor=False, log_snr=True)
        return cls(model, target)

    @cached_property
    def table(self) -> Table:
        def renamed(name: str) -> str:
            if self.model.kind != MTP:
                return name
            part = name.removeprefix("blk.0.").replace("output_norm", "nextn.shared_head_norm")
            return f"blk.{self.model.taps[0]}.{part}"

        shapes = drafter_shapes(self.model).items()
        own = {renamed(name): (shape, self.stored if len(shape) == 2 else packs.F32) for name, shape in shapes}
        return {**self.target.table, **own} if self.model.kind == MTP else own

    @cached_property
    def metadata(self) -> dict[str, Any]:
        model = self.model
        if model.kind == MTP:
            return self.target.metadata | {"qwen35.block_count": model.taps[0] + 1, "qwen35.nextn_predict_layers": 1}
        keys: dict[str, Any] = {"block_size": model.max_drafts + model.skips_anchor, "target_layers": list(model.taps)}
        if model.windows:
            keys["attention.sliding_window"] = model.windows[0]
            keys["attention.sliding_window_pattern"] = [True] * len(model.windows)
        if model.kind == DFLASH:
            keys |= {"conv_kernel_size": 2, "conv_group_size": model.conv_group, "attention.causal": False}
            keys |= {"selector_rank": model.rank, "selector_top_k": model.top_k}
        else:
            keys |= {"markov_rank": model.rank, "sample_from_anchor": not model.skips_anchor}
        metadata = config_metadata(replace(model.config, architecture="dflash"))
        metadata |= {f"dflash.{key}": value for key, value in keys.items()}
        metadata |= {key: value for key, value in self.target.metadata.items() if key.startswith("tokenizer.ggml")}
        return metadata | {"tokenizer.ggml.mask_token_id": model.mask_token}

    def data(self, name: str) -> np.ndarray:
        if self.model.kind == MTP and name in self.target.table:
            return self.target.data(name)
        shape, stored = self.table[name]
        # The previous token should sway a draft, and the convolutions stay near the identity.
        gain = 0.3 if "_conv_" in name else 1
        if name.startswith(("markov_w1", "selector_pre")):
            gain = math.sqrt(shape[0])
        if stored is packs.F32:
            identity = np.array([[1], [0]], np.float32) if name.endswith("_conv_base") else 0
            return np.asarray(gain * self.target.plain(name, shape) + identity)
        random = self.target.generator(name)
        blocks = np.frombuffer(bytearray(random.bytes(stored.size(math.prod(shape)))), "<f2").reshape(-1, 17)
        blocks[:, 0] = gain / 74 / math.sqrt(shape[0])  # 74 is the deviation of a random byte
        return blocks

    def write(self, path: Path) -> Path:
        return write_gguf(path, self.metadata, self.table, self.data)
