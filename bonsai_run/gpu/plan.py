"""A model as the GPU runs it: fused matrices, named buffers, a list of ops and a sequence's shape. Needs no GPU."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import partial
from typing import Any

import numpy as np

from bonsai_run.cpu.drafter import ABSENT, noise_levels
from bonsai_run.errors import NoGpuError
from bonsai_run.files.checkpoint import Checkpoint
from bonsai_run.files.config import CONV_KERNEL, EMBEDDING, OUTPUT_NORM, Config, tensor_name
from bonsai_run.files.drafter import DraftModel
from bonsai_run.files.packs import Floats, Pack
from bonsai_run.gpu import abi
from bonsai_run.gpu.abi import Buffer, Kind, Layout, ceil_div
from bonsai_run.kv import F16_KV, KvType, KvTypes

HEAD_SERIAL = 1023  # attention layers take the numbers below
FEED_TOKENS = 64  # positions that a drafter takes in at once
DRAFTER_TAP_POSITIONS = abi.PREFILL_TOKENS + 1  # it falls at most that far behind, and MTP looks one back


class Saving(IntEnum):
    """Of VRAM. Each includes those before it."""

    NONE = 0
    EMBEDDING = 1  # stays in the host's memory, unless it is the head too
    COMPACT = 2  # ternary matrices take 1.75 bits


@dataclass(frozen=True)
class Matrix:
    """Tensors that share an input, as one run of tiles: end to end, or alternating."""

    name: str  # of its first tensor, and its buffer
    first_tiles: dict[str, int]
    layout: Layout
    tile_stride: int
    tiles: int
    width: int
    rotation: int

    @property
    def columns(self) -> int:
        return ceil_div(self.width, abi.CHUNK_WIDTH)

    @property
    def tile_bytes(self) -> int:
        return self.columns * self.layout.chunk_bytes


@dataclass(frozen=True)
class Vector:
    """Floats that the host prepares, once it knows that they fit."""

    size: int
    values: Callable[[], np.ndarray]


@dataclass(frozen=True)
class Plane:
    """One layer's keys, or its values, in a sequence's cache: see `cuda/common/kv.cuh`."""

    offset: int  # in bytes for each token of the cache's capacity
    heads: int
    widths: tuple[int, ...]  # see KvType.widths


@dataclass(frozen=True)
class Taps:
    """Residuals that a sequence keeps for its last positions. Point 2n enters layer n, and 2n + 1 its feed-forward."""

    points: tuple[int, ...] = ()
    positions: int = 1


class SequencePlan:
    """A sequence's two buffers. Its state holds the recurrent layers, then the taps; its cache grows."""

    def __init__(self, taps: Taps, hidden: int) -> None:
        self.taps, self.tap_bytes = taps, 4 * hidden * len(taps.points)  # of one position
        self.recurrent_bytes = 0
        self.planes = [Plane(0, 1, (4,))]  # the tokens themselves
        self.token_bytes = 4

    def add_recurrent(self, size: int) -> int:
        self.recurrent_bytes += size
        return self.recurrent_bytes - size

    def add_plane(self, config: Config, kind: KvType) -> Plane:
        self.planes.append(plane := Plane(self.token_bytes, config.kv_heads, kind.widths(config.head_size)))
        self.token_bytes += plane.heads * sum(plane.widths)
        return plane

    @property
    def state_bytes(self) -> int:
        return self.recurrent_bytes + self.tap_bytes * self.taps.positions

    @property
    def snapshot_bytes(self) -> int:
        return self.recurrent_bytes + self.tap_bytes

    @staticmethod
    def capacity(context: int) -> int:
        """There is room for the last pick too, and every plane is aligned."""
        return ceil_div(context + 1, 64) * 64

    def size(self, context: int) -> int:
        return self.state_bytes + self.token_bytes * self.capacity(context)


@dataclass(frozen=True)
class Op:
    """A phase whose buffers are still names. `gpu_abi.Phase` explains the fields."""

    kind: Kind
    label: str
    matrix: Matrix | None = None
    input: str = ""
    output: str = ""
    gain: str = ""
    constants: str = ""
    log: str = ""
    mean_keys: str = ""
    state: int = 0
    history: int = 0
    tap: int = abi.NO_TAP
    keys: Plane | None = None
    values: Plane | None = None
    regroup: bool = False
    rows: int = 0
    serial: int = 0

    @property
    def is_product(self) -> bool:
        return self.kind <= Kind.LOGITS


def _require(holds: bool, what: str) -> None:
    if not holds:
        raise NoGpuError(f"the GPU kernels do not support this {what}")


def _check_heads(config: Config, whose: str) -> None:
    _require(config.head_size in (128, 256), f"{whose} head size {config.head_size}")
    _require(config.rope_size % 16 == 0, f"{whose} RoPE size {config.rope_size}")


def _signs(checkpoint: Checkpoint, reader: str) -> Floats:
    width = checkpoint.tensors[reader].width
    rotation = checkpoint.rotation
    return rotation.signs[width] if reader in rotation.names else np.ones(width, np.float32)


class DraftPlan:
    """What a model drafter keeps in VRAM."""

    def __init__(self, model: DraftModel, target: Checkpoint, sequence: SequencePlan) -> None:
        self.model, c = model, model.config
        _check_heads(c, "drafter's")
        self.planes = [[sequence.add_plane(c, kind) for kind in F16_KV] for _ in c.recurrent]
        is_matrix = {name: name.endswith(".weight") and tensor.rows > 1 for name, tensor in model.tensors.items()}
        self.matrices = {name: t for name, t in model.tensors.items() if is_matrix[name] and "log_snr" not in name}
        self.vectors = {
            name: Vector(tensor.rows * tensor.width, partial(model.vector, name))
            for name, tensor in model.tensors.items()
            if not is_matrix[name]
        }
        for layer in range(len(c.recurrent)):
            self.vectors[f"norms {layer}"] = Vector(2 * c.head_size, partial(self._head_norms, model, layer))
        head_signs = _signs(target, target.config.head)
        self.vectors["head gain"] = Vector(c.hidden, lambda: head_signs * model.vector(OUTPUT_NORM))
        self.vectors["target norm"] = Vector(c.hidden, partial(target.vector, OUTPUT_NORM))
        if (tokens := model.head_tokens) is not None:
            self.vectors["head tokens"] = Vector(len(tokens), lambda: tokens)
            self.vectors["absent"] = Vector(c.vocabulary, lambda: np.full(c.vocabulary, ABSENT))
        if model.log_snr:
            self.vectors["noise"] = Vector((model.max_drafts + 1) * c.hidden, partial(noise_levels, model))
        queries = c.heads * c.head_size
        self.strides = dict.fromkeys(("x", "h", "u", "y"), c.hidden) | {  # floats for a token in each scratch buffer
            "joined": max(2, len(model.taps)) * c.hidden,
            "qkv": queries * (1 + c.gated_queries) + 2 * c.kv_heads * c.head_size,
            "queries": queries,
            "attended": queries,
            "gate_up": 2 * c.feed_forward,
            "dynamic": 4 * c.hidden // max(1, model.conv_group),
            "selector": model.rank,
            "query": model.rank,
        }

    @staticmethod
    def _head_norms(model: DraftModel, layer: int) -> np.ndarray:
        return np.concatenate([model.vector(tensor_name(layer, f"attn_{part}_norm")) for part in "qk"])

    def sizes(self) -> dict[str, int]:
        sizes = {name: tensor.rows * tensor.width * 17 // 16 for name, tensor in self.matrices.items()}
        sizes |= {name: 4 * vector.size for name, vector in self.vectors.items()}
        sizes |= {name: 4 * FEED_TOKENS * stride for name, stride in self.strides.items()}
        return sizes | {"rope_turns": 4 * self.model.config.rope_size}


class Plan:
    """With `verifies`, a step may hold several rows of one sequence. A drafter brings its own `taps`."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        kv: KvTypes = F16_KV,
        verifies: bool = False,
        drafter: DraftModel | None = None,
        taps: Taps | None = None,
        saving: Saving = Saving.NONE,
    ) -> None:
        self.with_saving = partial(Plan, checkpoint, kv, verifies, drafter, taps)
        self.saving = saving
        self.on_host = EMBEDDING if saving and not checkpoint.config.tied else ""
        self.checkpoint = checkpoint
        self.config = checkpoint.config
        self.rotation = checkpoint.rotation
        self.kv, self.verifies, c = kv, verifies, checkpoint.config
        if drafter:
            taps = Taps(tuple(2 * layer for layer in drafter.taps), DRAFTER_TAP_POSITIONS)
        self.sequence = SequencePlan(taps or Taps(), c.hidden)
        self.matrices: dict[str, Matrix] = {}
        self.vectors: dict[str, Vector] = {}
        self.handoffs: dict[str, int] = {}  # bytes for a token
        self.logs: dict[str, int] = {}
        self.ops: list[Op] = []
        self._check_limits()

        self._embedding()
        for layer, recurrent in enumerate(c.recurrent):
            (self._delta_net if recurrent else self._attention)(layer)
            gate, up, down = (tensor_name(layer, part) for part in ("ffn_gate", "ffn_up", "ffn_down"))
            self._product(Kind.SWIGLU, "gate and up", [gate, up], "scaled", "gated", self._gain(down))
            self._product(Kind.RESIDUAL, "down", [down], "gated", "scaled", self._entry_gain(layer + 1))
        self._product(Kind.LOGITS, "head", [c.head], "scaled", "logits")
        self.ops[-1] = replace(self.ops[-1], rows=c.vocabulary, serial=HEAD_SERIAL)
        self.ops.append(Op(Kind.PICK, "pick", input="logits", serial=HEAD_SERIAL))
        self._place_taps()
        self.drafter = drafter and DraftPlan(drafter, checkpoint, self.sequence)

    def _check_limits(self) -> None:
        c = self.config
        block = self.rotation.block
        group = self.config.heads // self.config.kv_heads
        _check_heads(c, "model's")
        _require(group <= abi.MAX_QUERY_GROUP, f"model's {group} query heads per KV head")
        _require(c.state_size == abi.DELTA_SIZE, f"model's state size {c.state_size}")
        _require(c.hidden <= abi.MAX_HIDDEN, f"model's width {c.hidden}")
        _require(not block or 256 <= block <= abi.SLICE_WIDTH, f"model's rotation block {block}")

    def _place_taps(self) -> None:
        writers = [index for index, op in enumerate(self.ops) if op.output == "scaled"]
        for column, point in enumerate(self.sequence.taps.points):
            tap = self.sequence.recurrent_bytes + 4 * self.config.hidden * column
            self.ops[writers[point]] = replace(self.ops[writers[point]], tap=tap)

    def _vector(self, name: str, size: int, values: Callable[[], np.ndarray]) -> str:
        self.vectors[name] = Vector(size, values)
        return name

    def _joined(self, layer: int, *parts: str) -> str:
        tensors = [self.checkpoint.tensors[tensor_name(layer, part)] for part in parts]
        size = sum(tensor.rows * tensor.width for tensor in tensors)
        return self._vector(f"constants {layer}", size, lambda: np.concatenate([t.floats().ravel() for t in tensors]))

    def _gain(self, reader: str, norm: str = "") -> str:
        """What the writer of a matrix's input multiplies it by: a norm's weights and the rotation's signs."""
        file, width = self.checkpoint, self.checkpoint.tensors[reader].width
        if norm:
            return self._vector(norm, width, lambda: _signs(file, reader) * np.resize(file.vector(norm), width))
        if reader in self.rotation.names:
            return self._vector(f"signs {width}", width, partial(_signs, file, reader))
        return ""

    def _entry_gain(self, layer: int) -> str:
        if layer == len(self.config.recurrent):
            return self._gain(self.config.head, OUTPUT_NORM)
        reader = "attn_qkv" if self.config.recurrent[layer] else "attn_q"
        return self._gain(tensor_name(layer, reader), tensor_name(layer, "attn_norm"))

    def _matrix(self, *names: str, alternate: bool = False) -> Matrix:
        tensors = [self.checkpoint.tensors[name] for name in names]
        tiles = [ceil_div(tensor.rows, abi.TILE_ROWS) for tensor in tensors]
        rotated = {name in self.rotation.names for name in names}
        width = tensors[0].width
        _require(len(rotated) == 1, f"model's rotation of only some of {', '.join(names)}")
        _require(width <= abi.MAX_WIDTH and width % abi.GROUP == 0, f"model's width {width}")
        layout = next(layout for layout in abi.LAYOUTS if all(layout.holds(t.type) for t in tensors))
        if self.saving == Saving.COMPACT and layout == abi.TERNARY and names[0] != self.on_host:
            layout = abi.COMPACT if self.checkpoint.with_fourth_code.isdisjoint(names) else layout
        matrix = Matrix(
            name=names[0],
            first_tiles={name: i if alternate else sum(tiles[:i]) for i, name in enumerate(names)},
            layout=layout,
            tile_stride=len(names) if alternate else 1,
            tiles=sum(tiles),
            width=width,
            rotation=self.rotation.block * rotated.pop(),
        )
        self.matrices[matrix.name] = matrix
        return matrix

    def _embedding(self) -> None:
        hidden, rotation = self.config.hidden, self.rotation
        signs = self._vector("embedding signs", hidden, lambda: rotation.signs[hidden]) if rotation.embedding else ""
        # Blocks share out the residual's rows, and the rotation comes after the look-up.
        block = rotation.block if signs else 0
        view = replace(self._matrix(EMBEDDING), tiles=hidden // abi.TILE_ROWS, rotation=block)
        self.ops.append(Op(Kind.EMBED, "embed", view, output="scaled", gain=self._entry_gain(0), constants=signs))

    def _product(self, kind: Kind, label: str, names: list[str], source: str, target: str, gain: str = "") -> None:
        matrix = self._matrix(*names, alternate=kind == Kind.SWIGLU)
        self.handoffs[source] = max(self.handoffs.get(source, 0), 2 * matrix.width)
        if kind in (Kind.PROJECT, Kind.LOGITS):
            self.handoffs[target] = 4 * abi.TILE_ROWS * matrix.tiles
        self.ops.append(Op(kind, label, matrix, source, target, gain))

    def _mixer_output(self, layer: int, label: str, name: str, source: str) -> None:
        gain = self._gain(tensor_name(layer, "ffn_gate"), tensor_name(layer, self.config.second_norm))
        self._product(Kind.RESIDUAL, label, [name], source, "scaled", gain)

    def _attention(self, layer: int) -> None:
        *inputs, output = (tensor_name(layer, f"attn_{part}") for part in ("q", "k", "v", "output"))
        self._product(Kind.PROJECT, "attention input", inputs, "scaled", "qkv")
        keys, values = (self.sequence.add_plane(self.config, kind) for kind in self.kv)
        norms = self._joined(layer, "attn_q_norm", "attn_k_norm")
        serial = layer + 1
        attend = Op(Kind.ATTEND, "attend", input="qkv", constants=norms, keys=keys, values=values, serial=serial)
        if (means := self.checkpoint.mean_keys.get(layer)) is not None:
            attend = replace(attend, mean_keys=self._vector(f"mean keys {layer}", means.size, means.ravel))
        self.ops.append(attend)
        self.ops.append(Op(Kind.MERGE, "merge", input="qkv", output="attended", gain=self._gain(output), serial=serial))
        self._mixer_output(layer, "attention output", output, "attended")

    def _delta_net(self, layer: int) -> None:
        c = self.config
        file = self.checkpoint
        tensors = self.checkpoint.tensors
        qkv, z, alpha, beta, output = (
            tensor_name(layer, part) for part in ("attn_qkv", "attn_gate", "ssm_alpha", "ssm_beta", "ssm_out")
        )

        def dense_gates() -> Floats:  # they read the scaled residual, so they must undo its signs
            return np.stack([tensors[alpha].floats(), tensors[beta].floats()], axis=1) * _signs(file, qkv)

        packed = all(isinstance(tensors[gate].type, Pack) for gate in (alpha, beta)) and qkv not in self.rotation.names
        self._product(Kind.PROJECT, "delta input", [qkv, z, alpha, beta] if packed else [qkv, z], "scaled", "qkvz")
        self.handoffs["qkvz"] = 4 * (c.conv_width + c.inner + 2 * ceil_div(c.value_heads, 8) * 8)
        if not packed:
            rows = self._vector(alpha, 2 * c.value_heads * c.hidden, dense_gates)
            self.ops[-1] = replace(self.ops[-1], constants=rows)
        log = f"log {layer}" if self.verifies else ""
        if log:
            self.logs[log] = c.value_heads * abi.STEP_ROWS * abi.DELTA_LOG_BYTES
        rule = Op(
            Kind.DELTA,
            "delta rule",
            input="qkvz",
            output="mixed",
            gain=self._gain(output, tensor_name(layer, "ssm_norm")),
            constants=self._joined(layer, "ssm_conv1d", "ssm_a", "ssm_dt.bias"),
            log=log,
            state=self.sequence.add_recurrent(4 * c.inner * c.state_size),
            history=self.sequence.add_recurrent(4 * CONV_KERNEL * 3 * c.inner),
            regroup=self.rotation.regroup and output in self.rotation.names,
        )
        self.ops.append(rule)
        self._mixer_output(layer, "delta output", output, "mixed")

    @property
    def products(self) -> list[Matrix]:
        return [op.matrix for op in self.ops if op.matrix and op.is_product]

    def step_bytes(self, position: int, sequences: int = 1) -> int:
        """What one step must move through VRAM."""
        weights = sum(matrix.tiles * matrix.tile_bytes for matrix in self.products)
        vectors = sum(4 * vector.size for vector in self.vectors.values())
        planes = (plane for op in self.ops for plane in (op.keys, op.values) if plane)
        kv = position * sum(plane.heads * sum(plane.widths) for plane in planes)
        return weights + vectors + sequences * (2 * self.sequence.recurrent_bytes + kv)


def encode(ops: list[Op], blocks: int, buffers: dict[str, Buffer]) -> list[Any]:
    """The phases as the kernels read them. They hold no address of a sequence, so they last as long as the weights."""
    per_step = Counter(op.output for op in ops)
    writes = Counter[str]()

    def tag(buffer: str) -> int:  # the parity of all writes so far, in an even step and in an odd one
        return writes[buffer] % 2 | (writes[buffer] + per_step[buffer]) % 2 << 1

    phases = []
    for op in ops:
        phase = abi.Phase(kind=op.kind, input_tag=tag(op.input), scaled_tag=tag("scaled"), serial=op.serial)
        writes[op.output] += 1
        phase.output_tag = tag(op.output)
        phase.regroup = op.regroup
        phase.rows = op.rows
        for field in ("input", "output", "gain", "constants", "log", "mean_keys"):
            if name := getattr(op, field):
                setattr(phase, field, buffers[name].address)
        phase.state, phase.history, phase.tap = op.state, op.history, op.tap
        if op.keys and op.values:
            phase.keys, phase.values = op.keys.offset, op.values.offset
        if matrix := op.matrix:
            phase.weights = buffers[matrix.name].address
            phase.layout = abi.LAYOUTS.index(matrix.layout)
            phase.chunk_bytes = matrix.layout.chunk_bytes
            phase.slot_chunks = matrix.layout.slot_chunks
            phase.shift_mask = matrix.layout.shift_mask
            phase.width = matrix.width
            phase.rotation = matrix.rotation
            phase.columns = matrix.columns
            phase.reciprocal = 65536 // matrix.columns + 1
            phase.unit_tiles = matrix.tile_stride
            phase.round_tiles = min(abi.ROUND_CHUNKS // matrix.columns, abi.THREADS // abi.TILE_ROWS) // 2 * 2
            phase.block_units, phase.extra_units = divmod(matrix.tiles // matrix.tile_stride, blocks)
        phases.append(phase)
    return phases
