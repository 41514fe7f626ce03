"""A model as the GPU runs it: fused matrices, named buffers and a list of phases. Needs no GPU."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bonsai_run import gpu_abi as abi
from bonsai_run.drafter_plan import DraftPlan
from bonsai_run.errors import NoGpuError
from bonsai_run.file_checkpoint import Checkpoint
from bonsai_run.file_config import CONV_TAPS, EMBEDDING, OUTPUT_NORM, tensor_name
from bonsai_run.file_drafter import DraftModel
from bonsai_run.file_packs import Floats
from bonsai_run.gpu_abi import CacheType, Kind, Layout
from bonsai_run.kv import BYTES_PER_32, F16_CACHE, CacheTypes

CHUNK_BYTES = {Layout.BINARY: 576, Layout.TERNARY: 1088, Layout.TERNARY_G64: 1152}
HEAD_SERIAL = 1023  # attention layers take the numbers below


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


@dataclass(frozen=True)
class Matrix:
    """Tensors that share an input, as one run of tiles: end to end, or alternating."""

    first_tiles: dict[str, int]
    tile_stride: int
    tiles: int
    width: int
    rotation: int

    @property
    def columns(self) -> int:
        return ceil_div(self.width, abi.CHUNK_WIDTH)


@dataclass(frozen=True)
class Vector:
    """Floats that the host prepares, once it knows that they fit."""

    size: int
    values: Callable[[], np.ndarray]


@dataclass(frozen=True)
class Op:
    """A phase whose pointers are still names."""

    kind: Kind
    label: str
    pointers: dict[str, str | None]
    matrix: Matrix | None = None
    numbers: dict[str, int] = field(default_factory=dict)


def _require(holds: bool, what: str) -> None:
    if not holds:
        raise NoGpuError(f"the GPU kernels do not support this model's {what}")


class Plan:
    def __init__(
        self,
        checkpoint: Checkpoint,
        cache: CacheTypes = F16_CACHE,
        verifies: bool = False,
        drafter: DraftModel | None = None,
    ) -> None:
        self.cache, self.verifies, self.taps = cache, verifies, drafter.taps if drafter else ()
        self.drafter = drafter and DraftPlan(drafter, checkpoint)
        self.logs: dict[str, int] = {}
        self.checkpoint, self.config, self.rotation = checkpoint, checkpoint.config, checkpoint.rotation
        self.layout = checkpoint.pack.layout
        self.matrices: dict[str, Matrix] = {}
        self.vectors: dict[str, Vector] = {}
        self.recurrent: dict[str, int] = {}  # bytes that a new sequence zeroes
        self.caches: dict[str, CacheType] = {}
        self.handoffs: dict[str, int] = {}
        self.ops: list[Op] = []
        self._check_limits()

        c, rotated = self.config, self.rotation.embedding
        signs = self._vector("embedding signs", c.hidden, lambda: self.rotation.signs[c.hidden]) if rotated else None
        pointers = {"weights": EMBEDDING, "output": "stream", "gain": self._entry_gain(0), "table": signs}
        numbers = {"rotation": self.rotation.block * rotated}
        self._matrix(EMBEDDING)
        self.ops.append(Op(Kind.EMBED, "embed", pointers, Matrix({}, 1, c.hidden // 8, c.hidden, 0), numbers))
        self._tap(0)
        for layer, recurrent in enumerate(c.recurrent):
            (self._delta_net if recurrent else self._attention)(layer)
            gate, up, down = (tensor_name(layer, part) for part in ("ffn_gate", "ffn_up", "ffn_down"))
            self._product(Kind.SWIGLU, "gate and up", [gate, up], "stream", "gated", self._gain(down))
            self._product(Kind.RESIDUAL, "down", [down], "gated", "stream", self._entry_gain(layer + 1))
            self._tap(layer + 1)
        self._product(Kind.LOGITS, "head", [c.head], "stream", "logits", rows=c.vocabulary, serial=HEAD_SERIAL)
        self.ops.append(Op(Kind.PICK, "pick", {"input": "logits"}, numbers={"serial": HEAD_SERIAL}))

    def _check_limits(self) -> None:
        c, block = self.config, self.rotation.block
        _require(c.head_size in (128, 256), f"head size {c.head_size}")
        _require(c.heads // c.kv_heads <= abi.MAX_QUERY_GROUP, f"{c.heads // c.kv_heads} query heads per KV head")
        _require(c.rope_size % 16 == 0, f"RoPE size {c.rope_size}")
        _require(c.state_size == abi.DELTA_SIZE, f"state size {c.state_size}")
        _require(c.hidden <= abi.MAX_HIDDEN, f"width {c.hidden}")
        _require(not block or 256 <= block <= abi.THREADS * 8, f"rotation block {block}")

    def _tap(self, layer: int) -> None:
        """Has the last op keep what it passes to `layer`, if the drafter reads that."""
        if layer in self.taps:
            self.ops[-1].pointers["record"] = f"tap {self.taps.index(layer)}"

    def _vector(self, name: str, size: int, values: Callable[[], np.ndarray]) -> str:
        self.vectors[name] = Vector(size, values)
        return name

    def _joined(self, layer: int, *parts: str) -> str:
        tensors = [self.checkpoint.tensors[tensor_name(layer, part)] for part in parts]
        size = sum(tensor.rows * tensor.width for tensor in tensors)
        return self._vector(f"table {layer}", size, lambda: np.concatenate([t.floats().ravel() for t in tensors]))

    def _signs(self, reader: str) -> Floats:
        width = self.checkpoint.tensors[reader].width
        return self.rotation.signs[width] if reader in self.rotation.names else np.ones(width, np.float32)

    def _gain(self, reader: str, norm: str | None = None) -> str | None:
        """What the writer of a matrix's input multiplies it by: a norm's weights and the rotation's signs."""
        width = self.checkpoint.tensors[reader].width
        if norm:
            return self._vector(
                norm, width, lambda: self._signs(reader) * np.resize(self.checkpoint.vector(norm), width)
            )
        return (
            self._vector(f"signs {width}", width, lambda: self._signs(reader))
            if reader in self.rotation.names
            else None
        )

    def _entry_gain(self, layer: int) -> str | None:
        if layer == len(self.config.recurrent):
            return self._gain(self.config.head, OUTPUT_NORM)
        reader = "attn_qkv" if self.config.recurrent[layer] else "attn_q"
        return self._gain(tensor_name(layer, reader), tensor_name(layer, "attn_norm"))

    def _matrix(self, *names: str, alternate: bool = False) -> Matrix:
        tensors = [self.checkpoint.tensors[name] for name in names]
        tiles = [ceil_div(tensor.rows, abi.TILE_ROWS) for tensor in tensors]
        first_tiles = {name: i if alternate else sum(tiles[:i]) for i, name in enumerate(names)}
        rotated, width = {name in self.rotation.names for name in names}, tensors[0].width
        _require(len(rotated) == 1, f"rotation of only some of {', '.join(names)}")
        _require(width <= abi.MAX_WIDTH, f"width {width}")
        matrix = Matrix(
            first_tiles, len(names) if alternate else 1, sum(tiles), width, self.rotation.block * rotated.pop()
        )
        self.matrices[names[0]] = matrix
        return matrix

    def _product(
        self,
        kind: Kind,
        label: str,
        names: list[str],
        source: str,
        target: str,
        gain: str | None = None,
        **numbers: int,
    ) -> None:
        matrix = self._matrix(*names, alternate=kind == Kind.SWIGLU)
        pointers = {"weights": names[0], "input": source, "output": target, "gain": gain}
        self.handoffs[source] = max(self.handoffs.get(source, 0), 2 * matrix.width)
        if kind in (Kind.PROJECT, Kind.LOGITS):
            self.handoffs[target] = 4 * abi.TILE_ROWS * matrix.tiles
        self.ops.append(Op(kind, label, pointers, matrix, numbers))

    def _mixer_output(self, layer: int, label: str, name: str, source: str) -> None:
        gain = self._gain(tensor_name(layer, "ffn_gate"), tensor_name(layer, self.config.second_norm))
        self._product(Kind.RESIDUAL, label, [name], source, "stream", gain)

    def _attention(self, layer: int) -> None:
        *inputs, output = (tensor_name(layer, f"attn_{part}") for part in ("q", "k", "v", "output"))
        self._product(Kind.PROJECT, "attention input", inputs, "stream", "qkv")
        keys, values, serial = f"keys {layer}", f"values {layer}", {"serial": layer + 1}
        self.caches |= dict(zip((keys, values), self.cache, strict=True))
        norms = self._joined(layer, "attn_q_norm", "attn_k_norm")
        pointers: dict[str, str | None] = {"input": "qkv", "table": norms, "state": keys, "history": values}
        self.ops.append(Op(Kind.ATTEND, "attend", pointers, numbers=serial))
        pointers = {"input": "qkv", "output": "attended", "gain": self._gain(output)}
        self.ops.append(Op(Kind.MERGE, "merge", pointers, numbers=serial))
        self._mixer_output(layer, "attention output", output, "attended")

    def _delta_net(self, layer: int) -> None:
        c, tensors = self.config, self.checkpoint.tensors
        qkv, z, alpha, beta, output = (
            tensor_name(layer, part) for part in ("attn_qkv", "attn_gate", "ssm_alpha", "ssm_beta", "ssm_out")
        )

        def dense_gates() -> Floats:  # they read the stream, so they must undo its signs
            return np.stack([tensors[alpha].floats(), tensors[beta].floats()], axis=1) * self._signs(qkv)

        packed = tensors[alpha].type is tensors[beta].type is self.checkpoint.pack and qkv not in self.rotation.names
        self._product(Kind.PROJECT, "delta input", [qkv, z] + [alpha, beta] * packed, "stream", "qkvz")
        self.handoffs["qkvz"] = 4 * (c.conv_width + c.inner + 2 * ceil_div(c.value_heads, 8) * 8)
        if not packed:
            rows = self._vector(alpha, 2 * c.value_heads * c.hidden, dense_gates)
            self.ops.append(Op(Kind.GATES, "delta gates", {"input": "qkvz", "table": rows}))
        state, history = f"state {layer}", f"history {layer}"
        self.recurrent |= {state: 4 * c.inner * c.state_size, history: 4 * CONV_TAPS * 3 * c.inner}
        pointers = {
            "input": "qkvz",
            "output": "mixed",
            "gain": self._gain(output, tensor_name(layer, "ssm_norm")),
            "table": self._joined(layer, "ssm_conv1d", "ssm_a", "ssm_dt.bias"),
            "state": state,
            "history": history,
        }
        if self.verifies:
            pointers["record"] = log = f"log {layer}"
            self.logs[log] = c.value_heads * abi.VERIFY_TOKENS * abi.DELTA_LOG_BYTES
        regroup = self.rotation.regroup and output in self.rotation.names
        self.ops.append(Op(Kind.DELTA, "delta rule", pointers, numbers={"regroup": regroup}))
        self._mixer_output(layer, "delta output", output, "mixed")

    def tile_bytes(self, matrix: Matrix) -> int:
        return matrix.columns * CHUNK_BYTES[self.layout]

    def cache_sizes(self, context: int) -> dict[str, int]:
        blocks = self.config.kv_heads * context * self.config.head_size // 32
        return {name: blocks * BYTES_PER_32[kind] for name, kind in self.caches.items()}

    def step_bytes(self, position: int) -> int:
        """What one step must move through VRAM."""
        weights = sum(op.matrix.tiles * self.tile_bytes(op.matrix) for op in self.ops[1:] if op.matrix)
        vectors = sum(4 * vector.size for vector in self.vectors.values())
        return weights + vectors + 2 * sum(self.recurrent.values()) + sum(self.cache_sizes(position).values())


def encode(ops: list[Op], blocks: int, address: dict[str, int]) -> list[Any]:
    """The phases as the kernel reads them."""
    per_step = Counter(op.pointers.get("output") for op in ops)
    writes: Counter[str | None] = Counter()

    def tag(buffer: str | None) -> int:  # the parity of all writes so far, in an even step and in an odd one
        return writes[buffer] % 2 | (writes[buffer] + per_step[buffer]) % 2 << 1

    phases = []
    for op in ops:
        phase = abi.Phase(kind=op.kind, input_tag=tag(op.pointers.get("input")), stream_tag=tag("stream"))
        writes[op.pointers.get("output")] += 1
        phase.output_tag = tag(op.pointers.get("output"))
        if matrix := op.matrix:
            phase.width, phase.rotation, phase.columns = matrix.width, matrix.rotation, matrix.columns
            phase.reciprocal, phase.unit_tiles = 65536 // matrix.columns + 1, matrix.tile_stride
            phase.round_tiles = min(abi.ROUND_CHUNKS // matrix.columns, abi.THREADS // abi.TILE_ROWS) // 2 * 2
            phase.block_units, phase.extra_units = divmod(matrix.tiles // matrix.tile_stride, blocks)
        for name, value in ({key: address[name] for key, name in op.pointers.items() if name} | op.numbers).items():
            setattr(phase, name, value)
        phases.append(phase)
    return phases
