"""Seeded random LoRA adapters, for tests, benchmarks and the card's self-test."""

import math
import re
import zlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from bonsai_run.files import packs
from bonsai_run.files.adapter import A_SUFFIX, ALPHA, B_SUFFIX, can_adapt
from bonsai_run.files.checkpoint import Factors, Tensor
from bonsai_run.files.config import Config
from bonsai_run.files.writer import TensorTable, write_gguf

# Patterns for the matrices that get a pair. The published adapters have the first.
TARGETS = {"outputs": r"\.(ffn_down|ssm_out|attn_output)\.", "all": r"^blk\."}
_ALPHA = 16.0


@dataclass(frozen=True)
class RandomAdapter:
    """An adapter that changes each matrix's product by about `strength` of its input's size."""

    config: Config
    rank: int
    targets: str = TARGETS["all"]
    seed: int = 0
    strength: float = 0.1
    stored: packs.Plain = packs.F16  # It may also be F32.

    @cached_property
    def table(self) -> TensorTable:
        table = {}
        for name, shape in self.config.tensor_shapes().items():
            if can_adapt(name) and re.search(self.targets, name):
                width, rows = shape
                table[name + A_SUFFIX] = ((width, self.rank), self.stored)
                table[name + B_SUFFIX] = ((self.rank, rows), self.stored)
        return table

    @property
    def metadata(self) -> dict[str, Any]:
        return {
            "general.architecture": self.config.architecture,
            "general.type": "adapter",
            "adapter.type": "lora",
            ALPHA: _ALPHA,
        }

    def data(self, name: str) -> np.ndarray:
        (width, rows), stored = self.table[name]
        random = np.random.default_rng([self.seed, zlib.crc32(name.encode())])
        gain = 1 if name.endswith(A_SUFFIX) else self.strength * self.rank / _ALPHA
        values = random.standard_normal((rows, width), np.float32) * (gain / math.sqrt(width))
        return values.astype(f"<f{stored.block_bytes}")

    def pairs(self) -> dict[str, Factors]:
        """Returns the pairs that its file would give."""

        def tensor(name: str) -> Tensor:
            data = self.data(name)
            return Tensor(self.table[name][1], data.shape[1], 0, data.view(np.uint8))

        targets = (name.removesuffix(A_SUFFIX) for name in self.table if name.endswith(A_SUFFIX))
        return {
            name: Factors(tensor(name + A_SUFFIX), tensor(name + B_SUFFIX), _ALPHA / self.rank)
            for name in targets
        }

    def write(self, path: Path) -> Path:
        return write_gguf(path, self.metadata, self.table, self.data)
