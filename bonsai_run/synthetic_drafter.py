"""Seeded random-weight drafters for a random model. They time a round; their drafts are never accepted."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from bonsai_run import file_packs as packs
from bonsai_run.cli_synth import RandomModel
from bonsai_run.file_config import Config
from bonsai_run.file_drafter import DFLASH, DSPARK, MTP, DraftModel, drafter_shapes
from bonsai_run.file_packs import Plain
from bonsai_run.file_writer import Table, config_metadata, write_gguf


@dataclass(frozen=True)
class RandomDrafter:
    """An MTP block is written into its target's file; the others into a file of their own."""

    model: DraftModel
    target: RandomModel
    rank: int = 256
    stored: Plain = packs.Q8_0  # or F32

    @classmethod
    def published(cls, kind: str, target: RandomModel) -> Self:
        c, layers = target.shape.config, len(target.shape.config.recurrent)
        if kind == MTP:
            return cls(DraftModel(MTP, Path(), replace(c, recurrent=(False,)), {}, (layers,), 7), target)
        depth, ffn, heads, kv_heads = (5, c.feed_forward, 32, 8) if kind == DFLASH else (6, c.hidden, 40, 4)
        config = Config(
            "qwen3", (False,) * depth, c.hidden, ffn, heads, kv_heads, 128, c.vocabulary, True, c.context, 128, 1e7
        )
        taps = tuple(layer * layers // 64 for layer in ((6, 20, 34, 48, 62) if kind == DFLASH else (2, 17, 32, 47, 62)))
        model = DraftModel(kind, Path(), config, {}, taps, 7, (2048,) * depth, c.vocabulary - 6, True, 16, 16)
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

        shapes = drafter_shapes(self.model, self.rank).items()
        own = {renamed(name): (shape, self.stored if len(shape) == 2 else packs.F32) for name, shape in shapes}
        return {**self.target.table, **own} if self.model.kind == MTP else own

    @cached_property
    def metadata(self) -> dict[str, Any]:
        model = self.model
        if model.kind == MTP:
            return self.target.metadata | {"qwen35.block_count": model.taps[0] + 1, "qwen35.nextn_predict_layers": 1}
        keys: dict[str, Any] = {"block_size": model.max_drafts + model.skips_anchor, "target_layers": list(model.taps)}
        if model.windows:
            keys |= {
                "attention.sliding_window": model.windows[0],
                "attention.sliding_window_pattern": [True] * len(model.windows),
            }
        if model.kind == DFLASH:
            keys |= {"conv_kernel_size": 2, "conv_group_size": model.conv_group, "attention.causal": False}
            keys |= {"selector_rank": self.rank, "selector_top_k": model.top_k}
        else:
            keys |= {"markov_rank": self.rank, "sample_from_anchor": not model.skips_anchor}
        metadata = config_metadata(replace(model.config, architecture="dflash")) | {
            f"dflash.{k}": v for k, v in keys.items()
        }
        metadata |= {key: value for key, value in self.target.metadata.items() if key.startswith("tokenizer.ggml")}
        return metadata | {"tokenizer.ggml.mask_token_id": model.mask_token}

    def data(self, name: str) -> np.ndarray:
        if self.model.kind == MTP and name in self.target.table:
            return self.target.data(name)
        shape, stored = self.table[name]
        # The previous token should sway a draft, and the convolutions stay near the identity.
        gain = math.sqrt(shape[0]) if name.startswith(("markov_w1", "selector_pre")) else 0.3 if "_conv_" in name else 1
        if stored is packs.F32:
            identity = np.array([[1], [0]], np.float32) if name.endswith("_conv_base") else 0
            return np.asarray(gain * self.target.plain(name, shape) + identity)
        random = self.target.generator(name)
        blocks = np.frombuffer(bytearray(random.bytes(stored.size(math.prod(shape)))), "<f2").reshape(-1, 17)
        blocks[:, 0] = gain / 74 / math.sqrt(shape[0])  # 74 is the deviation of a random byte
        return blocks

    def write(self, path: Path) -> Path:
        write_gguf(path, self.metadata, self.table, self.data)
        return path
