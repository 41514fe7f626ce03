"""From a plan's ops and a step's rows to the structs that kernels read."""

from collections import Counter
from functools import lru_cache
from typing import Any

from bonsai_run.gpu import abi
from bonsai_run.gpu.abi import Buffers
from bonsai_run.gpu.plan import Layers, Matrix, Op
from bonsai_run.options.sampling import SampleParams


def address(buffers: Buffers, name: str) -> int | None:
    return buffers[name].address if name else None


def shape(layers: Layers, buffers: Buffers, struct: Any = abi.Shape) -> Any:
    c, sequence = layers.config, layers.sequence
    names = ("hidden", "heads", "kv_heads", "head_size", "gated_queries", "rope_size", "key_heads", "value_heads")
    return struct(
        **{name: getattr(c, name) for name in (*names, "eps", "rope_gain")},
        rope_turns=buffers["rope_turns"].address,
        query_group=c.heads // c.kv_heads,
        tap_stride=sequence.tap_bytes // 4,
        tap_positions=sequence.taps.positions,
        key_type=layers.kv.keys,
        value_type=layers.kv.values,
    )


def matrix(own: Matrix, buffers: Buffers) -> Any:
    layout = own.layout
    sizes = {"shift_mask": layout.shift_mask, "chunk_bytes": layout.chunk_bytes, "slot_chunks": layout.slot_chunks}
    sizes |= {"width": own.width, "tiles": own.tiles, "rotation": own.rotation, "columns": own.columns}
    return abi.Matrix(buffers[own.name].address, layout.id, **sizes)


def delta_layer(op: Op, buffers: Buffers) -> Any:
    constants, log = address(buffers, op.constants), address(buffers, op.log)
    return abi.DeltaLayer(constants, log, op.state, op.history, op.deferred, op.regroup)


def attention_layer(op: Op, buffers: Buffers) -> Any:
    planes = (plane.offset for plane in (op.keys, op.values) if plane)
    return abi.AttentionLayer(address(buffers, op.norms), address(buffers, op.mean_keys), *planes)


def _sharing(own: Matrix, blocks: int) -> Any:
    round_tiles = min(abi.ROUND_CHUNKS // own.columns, abi.THREADS // abi.TILE_ROWS) // 2 * 2
    units = divmod(own.tiles // own.tile_stride, blocks)
    return abi.Sharing(65536 // own.columns + 1, round_tiles, own.tile_stride, *units)


def phase(op: Op, buffers: Buffers) -> Any:
    """It holds no address of a sequence, so it lasts as long as the weights."""
    own = abi.Phase(kind=op.kind, tap=op.tap, delta=delta_layer(op, buffers), attention=attention_layer(op, buffers))
    for field in ("input", "output", "gain", "signs", "gates"):
        setattr(own, field, address(buffers, getattr(op, field)))
    if op.matrix:
        own.matrix = matrix(op.matrix, buffers)
    return own


def phases(ops: list[Op], vocabulary: int, blocks: int, buffers: Buffers) -> bytes:
    """For a kernel that runs them all: with tags, and shares for that many blocks."""
    per_step = Counter(op.output for op in ops)
    writes = Counter[str]()

    def tag(buffer: str) -> int:  # the parity of all writes so far, in an even step and in an odd one
        return writes[buffer] % 2 | (writes[buffer] + per_step[buffer]) % 2 << 1

    encoded = []
    for op in ops:
        own = phase(op, buffers)
        own.outputs = vocabulary
        own.serial = op.serial
        own.input_tag = tag(op.input)
        own.scaled_tag = tag("scaled")
        writes[op.output] += 1
        own.output_tag = tag(op.output)
        if op.matrix:
            own.sharing = _sharing(op.matrix, blocks)
        encoded.append(bytes(own))
    return b"".join(encoded)


@lru_cache(4 * abi.WIDE_ROWS)
def sample_params(params: SampleParams, vocabulary: int) -> Any:
    s = params.sampling
    halts = (*params.halts, *[abi.NO_TOKEN] * (abi.MAX_HALTS - len(params.halts)))
    names = ("seed", "temperature", "top_p", "min_p", "repeat_penalty", "presence_penalty", "frequency_penalty")
    own = {name: getattr(s, name) for name in (*names, "penalty_window")}
    own |= {"has_logprobs": params.logprobs is not None, "logprobs": params.logprobs or 0}
    return abi.SampleParams(top_k=s.kept(vocabulary), halts=halts, **own)


def table(rows: list[Any], params: tuple[Any, ...] = (), mailbox: int = 0) -> Any:
    firsts = tuple(index for index, row in enumerate(rows) if row.run)
    return abi.Table(abi.Rows(len(firsts), firsts, tuple(rows)), params, mailbox=mailbox)
