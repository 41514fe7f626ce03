"""A draft model as the GPU runs it. Planning needs no GPU."""

from ctypes import sizeof
from dataclasses import replace
from functools import partial

import numpy as np

from bonsai_run.cpu.drafter import ABSENT, noise_levels
from bonsai_run.engine import KvTypes
from bonsai_run.files.checkpoint import Checkpoint
from bonsai_run.files.config import EMBEDDING, OUTPUT, OUTPUT_NORM
from bonsai_run.files.drafter import TABLES, DraftModel, is_projection
from bonsai_run.files.packs import Floats
from bonsai_run.gpu import abi
from bonsai_run.gpu.abi import OpKind
from bonsai_run.gpu.layers import Layers, input_signs
from bonsai_run.gpu.ops import FusedMatrix, Op, Vector
from bonsai_run.options.settings import DSPARK

HEAD_GAIN = "head gain"  # The drafter's last norm, times the signs of the target's head.
SHORT_HEAD = "short head"
SHORT_HEAD_TILES = 8192
_JOINING_PROJECTIONS = ("fc.weight", "nextn.eh_proj.weight")


def signed_gain(gain: str, width: int) -> str:
    """Names a gain times the rotation's signs, or the signs alone if `gain` is empty."""
    return f"signs {width} {gain}"


class DraftPlan(Layers):
    """A drafter's layers, the `tables` that it looks tokens up in, and its other `projections`."""

    def __init__(self, model: DraftModel, target: Layers, head: FusedMatrix) -> None:
        super().__init__(model.checkpoint, KvTypes(), target.sequence)
        self.model = model
        self.layers = self._plan_layers()
        self.tables: dict[str, FusedMatrix] = {}
        self.projections: dict[str, Op] = {}
        self._add_other_tensors()
        self._add_signed_gains()
        self._add_derived_vectors(target.checkpoint)
        self._target_head = head
        self.short_head = self._short_head()
        rows = model.max_drafts + 1
        self.scratch = {  # The bytes of each buffer that only drafters need.
            "dynamic": 4 * rows * (4 * self.config.hidden // max(1, model.conv_group)),
            "selector": 4 * rows * model.rank,
            "draft candidates": sizeof(abi.Candidate) * rows * model.candidates,
            "rope_turns": 4 * self.config.rope_size,
            "head tiles": 4 * SHORT_HEAD_TILES,
        }

    def _short_head(self) -> Op | None:
        """Plans a matmul by some tiles of the target's head, if reading all would cost much more.

        DSpark has none, because it adds a second head's scores for all tokens.
        """
        is_long = self._target_head.tiles > 1.5 * SHORT_HEAD_TILES
        if self.model.kind == DSPARK or OUTPUT in self.projections or not is_long:
            return None
        matrix = replace(self._target_head, name=SHORT_HEAD, tiles=SHORT_HEAD_TILES)
        self.handoffs[SHORT_HEAD] = 4 * matrix.rows
        return Op(OpKind.PROJECT, SHORT_HEAD, matrix, output=SHORT_HEAD)

    def pass_bytes(self, uses_short_head: bool) -> int:
        """Returns the bytes of weights that one pass reads."""
        size = sum(matrix.size for matrix in self.matmuls)
        if uses_short_head and self.short_head and self.short_head.matrix:
            return size + self.short_head.matrix.size
        return size if OUTPUT in self.projections else size + self._target_head.size

    def _choose_layout(self, names: tuple[str, ...]) -> abi.Layout:
        """Gives large matrices at most 4 bits. Drafts need not be exact, and cost their bytes."""
        layout = super()._choose_layout(names)
        is_in_layer = names[0].startswith("blk.") and "_conv_" not in names[0]
        is_large = is_in_layer or names[0] in _JOINING_PROJECTIONS
        return abi.FOUR_BIT if layout == abi.EIGHT_BIT and is_large else layout

    def _gain(self, reader: str, norm: str = "") -> str:
        """Names the norm alone. Its output may have two readers, so each applies its signs."""
        return norm

    def _head_gain(self) -> str:
        return OUTPUT_NORM

    def _add_other_tensors(self) -> None:
        in_layers = {name for matrix in self.matrices.values() for name in matrix.first_tiles}
        for name, tensor in self.model.tensors.items():
            if name in TABLES:
                table = self._matrix(name, layout=None if name == EMBEDDING else abi.EIGHT_BIT)
                is_rotated = name == EMBEDDING and self.rotation.embedding
                self.tables[name] = replace(
                    table, rotation=self.rotation.block if is_rotated else 0
                )
            elif is_projection(name, tensor):
                if name not in in_layers:
                    self.projections[name] = self._matmul(OpKind.PROJECT, name, [name], "", name)
            elif "log_snr" not in name:  # The host turns those into the vector of noise levels.
                values = partial(self.checkpoint.vector, name)
                self._vector(name, tensor.rows * tensor.width, values)

    def _add_signed_gains(self) -> None:
        def times(signs: Floats, norm: Vector) -> Floats:
            return np.asarray(signs * norm.values())

        norms = {name: norm for name, norm in self.vectors.items() if name.endswith("norm.weight")}
        matrices = (*self.matmuls, *self.tables.values())
        for width in {matrix.width for matrix in matrices if matrix.rotation}:
            signs = self.rotation.signs[width]
            self._vector(signed_gain("", width), width, signs.copy)
            for name, norm in norms.items():
                if norm.size == width:
                    self._vector(signed_gain(name, width), width, partial(times, signs, norm))

    def _add_derived_vectors(self, target: Checkpoint) -> None:
        hidden = self.config.hidden
        vocabulary = self.config.vocabulary
        head_signs = input_signs(target, target.config.head)
        self._vector(HEAD_GAIN, hidden, lambda: head_signs * self.checkpoint.vector(OUTPUT_NORM))
        self._vector("target norm", hidden, partial(target.vector, OUTPUT_NORM))
        head_tokens = self.model.head_tokens
        if head_tokens is not None:
            self._vector("head tokens", len(head_tokens), lambda: head_tokens)
            self._vector("absent", vocabulary, lambda: np.full(vocabulary, ABSENT))
        if self.model.log_snr:
            size = (self.model.max_drafts + 1) * hidden
            self._vector("noise", size, partial(noise_levels, self.model))
