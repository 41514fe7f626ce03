"""The seeded LoRA adapters that tests share, each with its model."""

from typing import NamedTuple

from bonsai_run.files import packs
from bonsai_run.files.adapter import with_adapters
from bonsai_run.files.checkpoint import open_checkpoint
from bonsai_run.files.synth_adapter import TARGETS, RandomAdapter
from tests.support.models import CASES

EVERYTHING = ""  # The head too, unless it is tied.


class Adapted(NamedTuple):
    base: str
    adapters: list[tuple[int, str, float]]  # Each one's rank, matrices and scale.

    @property
    def case(self):
        return CASES[self.base]

    def write_adapters(self, folder):
        """Returns each file with its scale. Every other one is F32."""
        config = self.case.model.shape.config
        files = []
        for seed, (rank, targets, scale) in enumerate(self.adapters):
            stored = (packs.F16, packs.F32)[seed % 2]
            adapter = RandomAdapter(config, rank, targets, seed, strength=0.3, stored=stored)
            files.append((str(adapter.write(folder / f"adapter-{seed}.gguf")), scale))
        return files

    def open(self, folder):
        base = open_checkpoint(self.case.model.write(folder / "model.gguf"))
        return with_adapters(base, self.write_adapters(folder))


ADAPTED = {
    "published": Adapted("rotated-tied", [(1, TARGETS["outputs"], 1)]),
    "everything": Adapted("rotated-untied", [(16, EVERYTHING, 1)]),
    # Within a fused matrix, ranks differ and some tensors have no pair. The gates are packed.
    "several": Adapted(
        "qwen35-Q2_0",
        [(3, "attn_[qv]\\.|ssm_beta|0.ffn_up", 0.5), (9, "attn_(v|gate)|1.ffn_gate|ssm_out", -1.5)],
    ),
    "rank 128": Adapted("qwen3-Q1_0", [(128, TARGETS["all"], 1), (2, "attn_k", 1)]),
    "published width": Adapted("width-2-27B", [(16, EVERYTHING, 1)]),
}
