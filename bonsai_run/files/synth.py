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
from bonsai_run.files.vocabulary import ALPHABET, CONTROL, END_THINK, NORMAL, THINK, USER_DEFINED
from bonsai_run.files.writer import TensorTable, config_metadata, write_gguf
from bonsai_run.options.settings import DFLASH, DSPARK, MTP

POOL_BLOCKS = 262_139  # A prime, so that no two rows line up.
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}"
    "<|im_start|>assistant\n<think>\n"
    "{% if enable_thinking is false %}{{ '\\n</think>\\n\\n' }}{% endif %}"
)


def qwen3(
    layers: int, hidden: int, ffn: int, heads: int, context: int, base: float, tied: bool
) -> Config:
    return Config(
        architecture="qwen3",
        recurrent=(False,) * layers,
        hidden=hidden,
        feed_forward=ffn,
        heads=heads,
        kv_heads=8,
        head_size=128,
        vocabulary=151669,
        tied=tied,
        context=context,
        rope_size=128,
        rope_base=base,
        yarn_factor=4.0,
        yarn_context=context // 4,
    )


def qwen35(
    layers: int, hidden: int, ffn: int, heads: int, kv_heads: int, value_heads: int, tied: bool
) -> Config:
    return Config(
        architecture="qwen35",
        recurrent=tuple(layer % 4 != 3 for layer in range(layers)),
        hidden=hidden,
        feed_forward=ffn,
        heads=heads,
        kv_heads=kv_heads,
        head_size=256,
        vocabulary=248320,
        tied=tied,
        context=262144,
        rope_size=64,
        rope_base=1e7,
        key_heads=16,
        value_heads=value_heads,
    )


@dataclass(frozen=True)
class PublishedShape:
    config: Config
    rotation_block: int = 0
    gate_type: Plain | None = None  # The type of ssm_alpha and ssm_beta, if not the file's pack.
    has_long_dflash: bool = False  # Its DFlash2 drafter has 6 layers, 8 taps and a block of 16.


SHAPES = {
    "1.7B": PublishedShape(qwen3(28, 2048, 6144, 16, 32768, 1e6, tied=True)),
    "4B": PublishedShape(qwen3(36, 2560, 9728, 32, 32768, 5e6, tied=True)),
    "8B": PublishedShape(qwen3(36, 4096, 12288, 32, 65536, 1e6, tied=False)),
    "27B": PublishedShape(qwen35(64, 5120, 17408, 24, 4, 48, tied=False)),
    "2-2B": PublishedShape(qwen35(24, 2048, 6144, 8, 2, 16, tied=True), 512, packs.F32),
    "2-4B": PublishedShape(qwen35(32, 2560, 9216, 16, 4, 32, tied=True), 512, packs.F32),
    "2-9B": PublishedShape(
        qwen35(32, 4096, 12288, 16, 4, 32, tied=False), 4096, packs.F32, has_long_dflash=True
    ),
    "2-27B": PublishedShape(qwen35(64, 5120, 17408, 24, 4, 48, tied=False), 1024, packs.BF16),
}


def vocabulary_metadata(
    config: Config, merges: list[tuple[str, str]] | None = None
) -> dict[str, Any]:
    """Returns a vocabulary of every byte, then the merges, then the chat tokens.

    By default, the merges are ever longer runs of letters.
    """
    control = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    tags = [THINK, END_THINK]
    letters = ALPHABET[32] + string.ascii_lowercase
    runs = (
        "".join(run)
        for length in itertools.count(2)
        for run in itertools.product(letters, repeat=length)
    )
    merges = merges or [
        (run[:-1], run[-1]) for run in itertools.islice(runs, config.vocabulary - 256 - 5)
    ]
    normal = ALPHABET + [left + right for left, right in merges]
    types = [NORMAL] * len(normal) + [CONTROL] * 3 + [USER_DEFINED] * 2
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
    """A model whose weights depend only on the seed and on each tensor's name."""

    shape: PublishedShape
    pack: Pack
    seed: int = 0
    outliers: bool = False  # Makes a few residual channels very large, as trained models have.

    def generator(self, name: str) -> np.random.Generator:
        return np.random.default_rng([self.seed, zlib.crc32(name.encode())])

    @cached_property
    def table(self) -> TensorTable:
        def stored(name: str) -> Pack | Plain:
            if name.endswith((".ssm_alpha.weight", ".ssm_beta.weight")):
                return self.shape.gate_type or self.pack
            return self.pack if name == EMBEDDING or rotation.can_rotate(name) else packs.F32

        return {
            name: (shape, stored(name)) for name, shape in self.shape.config.tensor_shapes().items()
        }

    @cached_property
    def metadata(self) -> dict[str, Any]:
        config = self.shape.config
        block = self.shape.rotation_block
        metadata = config_metadata(config) | {
            "general.name": "random weights",
            "general.quantization_version": 2,
        }
        metadata |= {"general.file_type": self.pack.file_type} | vocabulary_metadata(config)
        if block:
            names = [name for name in self.table if rotation.can_rotate(name)]
            widths = sorted({self.table[name][0][0] for name in names})
            keys = {
                "version": 1 + config.tied,
                "tied_output": config.tied,
                "block_size": block,
                "transform": rotation.TRANSFORM,
                "axis": rotation.AXIS,
                "sign_mode": "explicit",
                "sign_widths": widths,
                "sign_values": self.generator("signs").choice([-1, 1], sum(widths)),
                "weight_names": names,
                "inverse_weight_names": [EMBEDDING],
                "gdn_v_grouped": True,
            }
            metadata |= {rotation.PREFIX + key: value for key, value in keys.items()}
        return metadata

    @cached_property
    def _pool(self) -> Bytes:
        """The blocks that every matrix draws from. Fresh codes for a 27B would take minutes."""
        most = max(math.prod(shape) for shape, _ in self.table.values()) // self.pack.group
        size = (min(POOL_BLOCKS, 4 * most + 1), self.pack.group)
        random = self.generator("codes")
        if self.pack is packs.Q1_0:
            values = random.integers(0, 2, size, np.int8) * 2 - 1
        else:
            values = random.integers(-1, 2, size, np.int8)
        return self.pack.encode(values.astype(np.int8), np.ones(size[0], np.float16))

    def _packed(self, name: str, width: int, rows: int) -> Bytes:
        random = self.generator(name)
        count = width * rows // self.pack.group
        pool = self._pool
        # Small output projections keep a deep random model from amplifying rounding errors.
        writes_residual = any(part in name for part in ("attn_output", "ssm_out", "ffn_down"))
        gain = {EMBEDDING: 0.2 * math.sqrt(width), OUTPUT: 2}.get(
            name, 0.2 if writes_residual else 1
        )
        levels = (gain / math.sqrt(width) * np.linspace(0.6, 1.6, 256)).astype("<f2")
        scales = levels[random.integers(0, 256, count, np.uint8)]
        if self.outliers and name == tensor_name(0, "ffn_down"):
            scales.reshape(rows, -1)[random.choice(rows, 3, replace=False)] *= 1000
        # Otherwise nearly every token's row would meet itself in the head, and win.
        if name == EMBEDDING and count > len(pool):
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
    """A drafter for timing rounds, whose drafts are never accepted.

    An MTP block is written into its target's file.
    """

    model: DraftModel
    target: RandomModel
    stored: Plain = packs.Q8_0  # It may also be Q4_0 or F32.

    @classmethod
    def published(cls, kind: str, target: RandomModel) -> Self:
        """Returns a drafter in the shape of the published one of that kind."""
        config = target.shape.config
        layers = len(config.recurrent)
        if kind == MTP:
            block = DraftModel(MTP, replace(config, recurrent=(False,)), {}, (layers,), 7)
            return cls(block, target, packs.Q4_0)
        is_dflash = kind == DFLASH
        is_long = is_dflash and target.shape.has_long_dflash
        depth = 5 if is_dflash and not is_long else 6
        layers_of_64 = (6, 20, 34, 48, 62) if is_dflash else (2, 17, 32, 47, 62)
        taps = range(4, 64, 8) if is_long else layers_of_64
        draft_config = Config(
            architecture="qwen3",
            recurrent=(False,) * depth,
            hidden=config.hidden,
            feed_forward=config.feed_forward if is_dflash else config.hidden,
            heads=32 if is_dflash else 40,
            kv_heads=8 if is_dflash else 4,
            head_size=128,
            vocabulary=config.vocabulary,
            tied=True,
            context=config.context,
            rope_size=128,
            rope_base=1e7,
        )
        model = DraftModel(
            kind,
            draft_config,
            tensors={},
            target_layers=tuple(layer * layers // 64 for layer in taps),
            max_drafts=15 if is_long else 7,
            windows=(2048,) * depth,
            mask_token=config.vocabulary - 6,
            conv_group=16,
            top_k=16,
            rank=256,
        )
        if kind == DSPARK:
            model = replace(model, max_drafts=4, windows=(), skips_anchor=False, log_snr=True)
        return cls(model, target)

    @cached_property
    def table(self) -> TensorTable:
        def renamed(name: str) -> str:
            if self.model.kind != MTP:
                return name
            part = name.removeprefix("blk.0.").replace("output_norm", "nextn.shared_head_norm")
            return f"blk.{self.model.target_layers[0]}.{part}"

        shapes = drafter_shapes(self.model).items()
        table = {
            renamed(name): (shape, self.stored if len(shape) == 2 else packs.F32)
            for name, shape in shapes
        }
        return {**self.target.table, **table} if self.model.kind == MTP else table

    @cached_property
    def metadata(self) -> dict[str, Any]:
        model = self.model
        if model.kind == MTP:
            return self.target.metadata | {
                "qwen35.block_count": model.target_layers[0] + 1,
                "qwen35.nextn_predict_layers": 1,
            }
        keys: dict[str, Any] = {
            "block_size": model.max_drafts + model.skips_anchor,
            "target_layers": list(model.target_layers),
        }
        if model.windows:
            keys["attention.sliding_window"] = model.windows[0]
            keys["attention.sliding_window_pattern"] = [True] * len(model.windows)
        if model.kind == DFLASH:
            keys |= {
                "conv_kernel_size": 2,
                "conv_group_size": model.conv_group,
                "attention.causal": False,
            }
            keys |= {"selector_rank": model.rank, "selector_top_k": model.top_k}
        else:
            keys |= {"markov_rank": model.rank, "sample_from_anchor": not model.skips_anchor}
        metadata = config_metadata(replace(model.config, architecture="dflash"))
        metadata |= {f"dflash.{key}": value for key, value in keys.items()}
        metadata |= {
            key: value
            for key, value in self.target.metadata.items()
            if key.startswith("tokenizer.ggml")
        }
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
        blocks = np.frombuffer(
            bytearray(random.bytes(stored.size(math.prod(shape)))), "<f2"
        ).reshape(-1, stored.block_bytes // 2)
        deviation = 4.6 if stored is packs.Q4_0 else 74  # Of a random nibble, or byte.
        # The scales keep their random signs, because codes alone have a mean of -1/2.
        blocks[:, 0] = np.copysign(gain / deviation / math.sqrt(shape[0]), blocks[:, 0])
        return blocks

    def write(self, path: Path) -> Path:
        return write_gguf(path, self.metadata, self.table, self.data)
