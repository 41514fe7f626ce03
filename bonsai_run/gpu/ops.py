"""The records that a plan is made of: ops, and the matrices, vectors and buffers that they name."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum

import numpy as np

from bonsai_run.gpu import abi
from bonsai_run.gpu.abi import Layout, OpKind, ceil_div
from bonsai_run.gpu.sequence_plan import Plane


class Handoff(StrEnum):
    """The buffers through which the ops of a decode step pass a token's activations."""

    SCALED = "scaled"  # The residual, times the weights of the next norm.
    QKV = "qkv"  # Attention's queries, keys and values.
    ATTENDED = "attended"  # Attention's result.
    QKVZ = "qkvz"  # The delta net's queries, keys, values and gates.
    MIXED = "mixed"  # The delta net's result.
    GATED = "gated"  # The feed-forward's activations, after SwiGLU.
    LOGITS = "logits"


@dataclass(frozen=True)
class FusedMatrix:
    """Tensors that read the same input, stored as one list of tiles.

    The tensors lie end to end, or else their tiles alternate.
    """

    name: str  # The name of its first tensor, which also names its buffer.
    first_tiles: dict[str, int]  # Where each tensor starts.
    layout: Layout
    tile_stride: int  # From one tile of a tensor to that tensor's next.
    tiles: int
    width: int
    rotation: int  # The size of the Hadamard blocks of its input, or 0.

    @property
    def rows(self) -> int:
        return self.tiles * abi.TILE_ROWS

    @property
    def columns(self) -> int:
        """The number of chunks in each tile."""
        return ceil_div(self.width, abi.CHUNK_WIDTH)

    @property
    def tile_bytes(self) -> int:
        return self.columns * self.layout.chunk_bytes

    @property
    def size(self) -> int:
        return self.tiles * self.tile_bytes


@dataclass(frozen=True)
class FusedAdapter:
    """The adapters of a fused matrix's tensors, as one. `abi.Adapter` explains the fields."""

    a: str
    b: str
    shrunk: str
    rank: int
    rows: int
    alternates: bool
    slot_starts: tuple[int, ...]


@dataclass(frozen=True)
class Vector:
    """Floats to upload. The host computes them only once it knows that the model fits."""

    size: int
    values: Callable[[], np.ndarray]


@dataclass(frozen=True)
class Op:
    """One operation of a model. It names its buffers, and leaves unused names empty.

    `abi.Phase` and its members explain the fields.
    """

    kind: OpKind
    label: str  # For `bench --timeline`.
    matrix: FusedMatrix | None = None
    input: str = ""
    output: str = ""
    gain: str = ""
    signs: str = ""
    gates: str = ""
    adapter: FusedAdapter | None = None
    constants: str = ""
    log: str = ""
    norms: str = ""
    mean_keys: str = ""
    state: int = 0
    history: int = 0
    deferred: int = 0
    hidden_state: int = abi.NOT_SAVED
    keys: Plane | None = None
    values: Plane | None = None
    regroup: bool = False
    serial: int = 0

    @property
    def writes_residual(self) -> bool:
        return self.kind in (OpKind.EMBED, OpKind.RESIDUAL)


def with_shrinks(ops: list[Op]) -> list[Op]:
    """Returns a narrow step's phases for these ops: an adapter's A x comes before its matmul."""
    phases = []
    for op in ops:
        if op.adapter:
            label = f"{op.label}, A x"
            output = op.adapter.shrunk
            phases.append(Op(OpKind.SHRINK, label, op.matrix, op.input, output, adapter=op.adapter))
        phases.append(op)
    return phases
