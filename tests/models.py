"""The seeded models that tests share, and the tokens that they are fed."""

from dataclasses import dataclass, replace

import numpy as np

from bonsai_run import file_packs as packs
from bonsai_run.cli_synth import SHAPES, RandomModel, Shape


def cut(name, layers, vocabulary=301, block=None, gate_type=None, **changes):
    """A published shape with few layers. A hybrid's alternate between delta net and attention."""
    shape = SHAPES[name]
    kinds = tuple(shape.config.hybrid and layer % 2 == 0 for layer in range(layers))
    config = replace(shape.config, recurrent=kinds, vocabulary=vocabulary, **changes)
    return Shape(config, block or shape.rotation_block, gate_type or shape.gate_type)


SMALL_QWEN3 = cut("4B", 2, hidden=384, feed_forward=640, heads=4, kv_heads=2)
_HYBRID = dict(hidden=384, feed_forward=640, heads=3, kv_heads=1, key_heads=2, value_heads=6)
SMALL_HYBRID = cut("27B", 3, **_HYBRID)
_ROTATED = dict(hidden=512, feed_forward=1536, heads=2, kv_heads=1, key_heads=2, value_heads=4)
SMALL_ROTATED = cut("2-4B", 3, **_ROTATED)


@dataclass(frozen=True)
class Case:
    model: RandomModel
    positions: int = 24
    small: bool = True  # quick enough for the emulator

    @property
    def tokens(self):
        return np.random.default_rng(7).integers(0, self.model.shape.config.vocabulary, self.positions).tolist()

    @property
    def compared(self):
        """The positions whose logits are kept."""
        return np.linspace(0, self.positions - 1, 24).astype(int)


CASES = {
    **{f"qwen3-{name}": Case(RandomModel(SMALL_QWEN3, pack)) for name, pack in packs.PACKS.items()},
    **{f"qwen35-{name}": Case(RandomModel(SMALL_HYBRID, pack)) for name, pack in packs.PACKS.items()},
    "qwen35-bf16-gates": Case(RandomModel(cut("27B", 3, gate_type=packs.BF16, **_HYBRID), packs.PQ2_0)),
    "rotated-tied": Case(RandomModel(SMALL_ROTATED, packs.PTQ1_0)),
    "rotated-untied": Case(RandomModel(cut("2-27B", 3, block=256, **_ROTATED), packs.Q2_0)),
    "outliers-qwen3": Case(RandomModel(SMALL_QWEN3, packs.Q1_0, outliers=True)),
    "outliers-qwen35": Case(RandomModel(SMALL_HYBRID, packs.PQ2_0, outliers=True)),
    "long-qwen3": Case(RandomModel(SMALL_QWEN3, packs.PQ2_0), 4500, small=False),
    "long-qwen35": Case(RandomModel(SMALL_HYBRID, packs.Q1_0), 4500, small=False),
    **{
        f"width-{name}": Case(RandomModel(cut(name, 2, vocabulary=1203), pack), small=False)
        for name, pack in zip(SHAPES, [*packs.PACKS.values(), packs.Q2_0, packs.PQ2_0, packs.PTQ1_0], strict=True)
    },
    "width-27B-1bit": Case(RandomModel(cut("27B", 2, vocabulary=1203), packs.Q1_0), small=False),
    "outliers-27B": Case(RandomModel(cut("27B", 2, vocabulary=1203), packs.PQ2_0, outliers=True), small=False),
}
KEPT_LOGITS = 301  # of each compared position


def relative_error(got, want):
    """NaN anywhere gives NaN, which fails every `<`."""
    return float(np.linalg.norm(np.asarray(got, np.float64) - want) / np.linalg.norm(np.asarray(want, np.float64)))
