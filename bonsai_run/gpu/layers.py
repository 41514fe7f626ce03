"""Turns a checkpoint's layers into ops. Models and drafters share this, and it needs no GPU."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from bonsai_run.engine import KvTypes
from bonsai_run.errors import NoGpuError
from bonsai_run.eviction import Eviction
from bonsai_run.files.checkpoint import Checkpoint
from bonsai_run.files.config import CONV_KERNEL, EMBEDDING, OUTPUT_NORM, tensor_name
from bonsai_run.files.packs import Floats, Pack
from bonsai_run.gpu import abi
from bonsai_run.gpu.abi import Layout, OpKind, ceil_div
from bonsai_run.gpu.adapter import fuse_adapters
from bonsai_run.gpu.ops import FusedAdapter, FusedMatrix, Handoff, Op, Vector
from bonsai_run.gpu.sequence_plan import SequencePlan

GATED_SIGNS = "gated signs"  # Names the `sign_words` of the feed-forwards' rotation.


class LayerOps(NamedTuple):
    mixer: list[Op]  # Attention, or a delta net.
    feed_forward: list[Op]


def unsupported_by_kernels(what: str) -> NoGpuError:
    return NoGpuError(f"the GPU kernels do not support a {what}")


def input_signs(checkpoint: Checkpoint, name: str) -> Floats:
    """Returns the rotation's signs for a matrix's input, or ones if it is not rotated."""
    width = checkpoint.tensors[name].width
    rotation = checkpoint.rotation
    return rotation.signs[width] if name in rotation.names else np.ones(width, np.float32)


def sign_words(signs: Floats) -> Floats:
    """Packs each 8 signs into the bits of one float.

    Shifted left by j, a word has the signs of pair j where two bf16 values have theirs.
    """
    places = np.array([15, 31, 14, 30, 13, 29, 12, 28], np.uint32)
    bits = (signs < 0).reshape(-1, 8).astype(np.uint32) << places
    return np.asarray(bits.sum(axis=1, dtype=np.uint32).view(np.float32))


class Layers:
    """Plans layers, and collects the weights and buffers that their ops name."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        kv: KvTypes,
        sequence: SequencePlan,
        evicted: frozenset[Eviction] = frozenset(),
        presumes_ternary: bool = False,
    ) -> None:
        self.checkpoint = checkpoint
        self._presumes_ternary = presumes_ternary
        self.presumed_ternary: set[str] = set()  # The upload must check these tensors.
        self.config = checkpoint.config
        self.rotation = checkpoint.rotation
        self.kv = kv
        self.sequence = sequence
        self.evicted = evicted
        self.on_host: set[str] = set()  # The matrices that stay in the host's memory.
        if Eviction.EMBEDDING in evicted and not self.config.tied:
            self.on_host.add(EMBEDDING)
        self.matrices: dict[str, FusedMatrix] = {}
        self.matmuls: list[FusedMatrix] = []  # The matrices that are multiplied, not looked up.
        self.adapters: dict[FusedAdapter, int] = {}  # With the width of each one's input.
        self.vectors: dict[str, Vector] = {}
        self.handoffs: dict[str, int] = {}  # The bytes that each buffer needs for one token.
        self.logs: dict[str, int] = {}  # The same for each delta net's log of drafts.
        if self.config.head_size not in (128, 256):
            raise unsupported_by_kernels(f"head size of {self.config.head_size}")
        if self.config.rope_size % 16:
            raise unsupported_by_kernels(f"RoPE size of {self.config.rope_size}")
        if self.rotation.block and not 256 <= self.rotation.block <= abi.SLICE_WIDTH:
            raise unsupported_by_kernels(f"rotation block of {self.rotation.block}")

    def _plan_layers(self) -> list[LayerOps]:
        layers = []
        for layer, is_recurrent in enumerate(self.config.recurrent):
            mixer = self._delta_net(layer) if is_recurrent else self._attention(layer)
            layers.append(LayerOps(mixer, self._feed_forward(layer)))
        return layers

    def _vector(self, name: str, size: int, values: Callable[[], np.ndarray]) -> str:
        """Adds a vector, and returns its name."""
        self.vectors[name] = Vector(size, values)
        return name

    def _joined(self, layer: int, *parts: str) -> str:
        """Adds a vector that holds these tensors of a layer end to end, and returns its name."""
        tensors = [self.checkpoint.tensors[tensor_name(layer, part)] for part in parts]
        size = sum(tensor.rows * tensor.width for tensor in tensors)

        def values() -> np.ndarray:
            return np.concatenate([tensor.floats().ravel() for tensor in tensors])

        return self._vector(f"constants {layer}", size, values)

    def _gain(self, reader: str, norm: str = "") -> str:
        """Names the vector that the input of the matrix `reader` is multiplied by, if it has one.

        The vector joins a norm's weights and the rotation's signs, and the op that writes the
        input applies it.
        """
        width = self.checkpoint.tensors[reader].width
        signs = partial(input_signs, self.checkpoint, reader)
        weights = partial(self.checkpoint.vector, norm)
        if norm:
            return self._vector(norm, width, lambda: signs() * np.resize(weights(), width))
        if reader in self.rotation.names:
            return self._vector(f"signs {width}", width, signs)
        return ""

    def _entry_gain(self, layer: int) -> str:
        """Names the gain of a layer's input. One past the last layer is the head."""
        if layer == len(self.config.recurrent):
            return self._head_gain()
        reader = "attn_qkv" if self.config.recurrent[layer] else "attn_q"
        return self._gain(tensor_name(layer, reader), tensor_name(layer, "attn_norm"))

    def _head_gain(self) -> str:
        return self._gain(self.config.head, OUTPUT_NORM)

    def _choose_layout(self, names: tuple[str, ...]) -> Layout:
        types = [self.checkpoint.tensors[name].type for name in names]
        layout = next(layout for layout in abi.LAYOUTS if all(map(layout.holds, types)))
        wants_compact = Eviction.TWO_BIT_LAYOUT in self.evicted and names[0] not in self.on_host
        if layout != abi.TERNARY or not wants_compact:
            return layout
        if self._presumes_ternary:
            self.presumed_ternary.update(
                name
                for name, kind in zip(names, types, strict=True)
                if isinstance(kind, Pack) and kind.allows_fourth_code
            )
            return abi.COMPACT
        return abi.COMPACT if self.checkpoint.with_fourth_code.isdisjoint(names) else layout

    def _matrix(
        self, *names: str, alternate: bool = False, layout: Layout | None = None
    ) -> FusedMatrix:
        """Adds a matrix that fuses these tensors."""
        tensors = [self.checkpoint.tensors[name] for name in names]
        tiles = [ceil_div(tensor.rows, abi.TILE_ROWS) for tensor in tensors]
        rotated = [name in self.rotation.names for name in names]
        width = tensors[0].width
        if any(rotated) and not all(rotated):
            raise unsupported_by_kernels(f"rotation of only some of {', '.join(names)}")
        if width > abi.MAX_PROMPT_WIDTH or width % abi.GROUP:
            raise unsupported_by_kernels(f"width of {width}")
        matrix = FusedMatrix(
            name=names[0],
            first_tiles={name: i if alternate else sum(tiles[:i]) for i, name in enumerate(names)},
            layout=layout or self._choose_layout(names),
            tile_stride=len(names) if alternate else 1,
            tiles=sum(tiles),
            width=width,
            rotation=self.rotation.block if all(rotated) else 0,
        )
        self.matrices[matrix.name] = matrix
        return matrix

    def _adapter(self, matrix: FusedMatrix) -> FusedAdapter | None:
        """Adds what LoRA adapters add to a matrix, if anything."""
        all_updates = self.checkpoint.updates
        updates = {name: all_updates[name] for name in matrix.first_tiles if name in all_updates}
        if not updates:
            return None
        signs = partial(input_signs, self.checkpoint, matrix.name)
        adapter, vectors = fuse_adapters(matrix, updates, signs)
        self.vectors |= vectors
        self.adapters[adapter] = matrix.width
        # Ranks differ, so a shared buffer would not be rewritten whole, which its tags need.
        self.handoffs[adapter.shrunk] = 4 * adapter.rows
        return adapter

    def _matmul(
        self, kind: OpKind, label: str, names: list[str], source: str, output: str, gain: str = ""
    ) -> Op:
        matrix = self._matrix(*names, alternate=kind == OpKind.SWIGLU)
        self.matmuls.append(matrix)
        # A matmul reads bf16. It writes fp32, unless its output is the next matmul's input.
        self.handoffs[source] = max(self.handoffs.get(source, 0), 2 * matrix.width)
        if kind in (OpKind.PROJECT, OpKind.LOGITS):
            self.handoffs[output] = 4 * matrix.rows
        return Op(kind, label, matrix, source, output, gain, adapter=self._adapter(matrix))

    def _mixer_output(self, layer: int, label: str, name: str, source: Handoff) -> Op:
        norm = tensor_name(layer, self.config.second_norm)
        gain = self._gain(tensor_name(layer, "ffn_gate"), norm)
        return self._matmul(OpKind.RESIDUAL, label, [name], source, Handoff.SCALED, gain)

    def _feed_forward(self, layer: int) -> list[Op]:
        gate, up, down = (tensor_name(layer, f"ffn_{part}") for part in ("gate", "up", "down"))
        scaled, gated = Handoff.SCALED, Handoff.GATED
        if down in self.rotation.names:
            signs = self.rotation.signs[self.config.feed_forward]
            self._vector(GATED_SIGNS, len(signs) // 8, partial(sign_words, signs))
        return [
            self._matmul(OpKind.SWIGLU, "gate and up", [gate, up], scaled, gated, self._gain(down)),
            self._matmul(
                OpKind.RESIDUAL, "down", [down], gated, scaled, self._entry_gain(layer + 1)
            ),
        ]

    def _attention(self, layer: int) -> list[Op]:
        inputs = [tensor_name(layer, f"attn_{part}") for part in ("q", "k", "v")]
        output = tensor_name(layer, "attn_output")
        attend = Op(
            OpKind.ATTEND,
            "attend",
            input=Handoff.QKV,
            norms=self._joined(layer, "attn_q_norm", "attn_k_norm"),
            keys=self.sequence.add_plane(self.config, self.kv.keys),
            values=self.sequence.add_plane(self.config, self.kv.values),
            serial=layer + 1,
        )
        means = self.checkpoint.mean_keys.get(layer)
        if means is not None:
            mean_keys = self._vector(f"mean keys {layer}", means.size, means.ravel)
            attend = replace(attend, mean_keys=mean_keys)
        project = self._matmul(
            OpKind.PROJECT, "attention input", inputs, Handoff.SCALED, Handoff.QKV
        )
        merge = Op(
            OpKind.MERGE,
            "merge",
            input=Handoff.QKV,
            output=Handoff.ATTENDED,
            gain=self._gain(output),
            serial=attend.serial,
        )
        return [
            project,
            attend,
            merge,
            self._mixer_output(layer, "attention output", output, Handoff.ATTENDED),
        ]

    def _delta_input(self, layer: int) -> Op:
        """Plans the delta net's projection.

        Alpha and beta are rows of its matrix if they are packed like it and nothing is rotated.
        Otherwise they are dense gates, which the op multiplies apart.
        """
        config = self.config
        tensors = self.checkpoint.tensors
        parts = ("attn_qkv", "attn_gate", "ssm_alpha", "ssm_beta")
        qkv, z, alpha, beta = (tensor_name(layer, part) for part in parts)

        def dense_gates() -> Floats:
            # The gates read the scaled residual, so they must undo its signs.
            gates = np.stack([self.checkpoint.merged(alpha), self.checkpoint.merged(beta)], axis=1)
            return gates * input_signs(self.checkpoint, qkv)

        are_packed = all(isinstance(tensors[gate].type, Pack) for gate in (alpha, beta))
        are_fused = are_packed and qkv not in self.rotation.names
        inputs = [qkv, z, alpha, beta] if are_fused else [qkv, z]
        project = self._matmul(OpKind.PROJECT, "delta input", inputs, Handoff.SCALED, Handoff.QKVZ)
        gate_rows = 2 * ceil_div(config.value_heads, abi.TILE_ROWS) * abi.TILE_ROWS
        self.handoffs[Handoff.QKVZ] = 4 * (config.conv_width + config.inner + gate_rows)
        if are_fused:
            return project
        gates = self._vector(alpha, 2 * config.value_heads * config.hidden, dense_gates)
        return replace(project, gates=gates)

    def _delta_net(self, layer: int) -> list[Op]:
        config = self.config
        output = tensor_name(layer, "ssm_out")
        project = self._delta_input(layer)
        rule = Op(
            OpKind.DELTA,
            "delta rule",
            input=Handoff.QKVZ,
            output=Handoff.MIXED,
            gain=self._gain(output, tensor_name(layer, "ssm_norm")),
            constants=self._joined(layer, "ssm_conv1d", "ssm_a", "ssm_dt.bias"),
            log=f"log {layer}",
            state=self.sequence.add_recurrent(4 * config.inner * config.state_size),
            history=self.sequence.add_recurrent(4 * CONV_KERNEL * 3 * config.inner),
            regroup=self.rotation.regroup and output in self.rotation.names,
        )
        self.logs[rule.log] = config.value_heads * abi.DELTA_LOG_BYTES
        return [project, rule, self._mixer_output(layer, "delta output", output, Handoff.MIXED)]
