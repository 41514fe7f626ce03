"""Turns a plan's ops and a step's rows into the structs that kernels read."""

from collections import Counter
from functools import lru_cache
from typing import Any

from bonsai_run.engine import SampleParams
from bonsai_run.gpu import abi
from bonsai_run.gpu.abi import Buffers
from bonsai_run.gpu.layers import Layers
from bonsai_run.gpu.ops import FusedMatrix, Handoff, Op


def address(buffers: Buffers, name: str) -> int | None:
    """Returns a buffer's address, or a null pointer if the name is empty."""
    return buffers[name].address if name else None


def shape(layers: Layers, buffers: Buffers, struct: Any = abi.Shape) -> Any:
    """Fills an `abi.Shape`, or the part of `struct` that it inherits from one."""
    config = layers.config
    return struct(
        rope_turns=buffers["rope_turns"].address,
        hidden=config.hidden,
        heads=config.heads,
        kv_heads=config.kv_heads,
        query_group=config.heads // config.kv_heads,
        head_size=config.head_size,
        gated_queries=config.gated_queries,
        rope_size=config.rope_size,
        key_heads=config.key_heads,
        value_heads=config.value_heads,
        hidden_state_stride=layers.sequence.hidden_state_bytes // 4,
        hidden_state_positions=layers.sequence.hidden_states.positions,
        key_type=layers.kv.keys,
        value_type=layers.kv.values,
        eps=config.eps,
        rope_gain=config.rope_gain,
    )


def matrix(fused: FusedMatrix, buffers: Buffers) -> Any:
    return abi.Matrix(
        weights=buffers[fused.name].address,
        layout=fused.layout.id,
        shift_mask=fused.layout.shift_mask,
        chunk_bytes=fused.layout.chunk_bytes,
        slot_chunks=fused.layout.slot_chunks,
        width=fused.width,
        tiles=fused.tiles,
        rotation=fused.rotation,
        columns=fused.columns,
    )


def adapter(op: Op, buffers: Buffers, shrunk: str = "") -> Any:
    """Encodes an op's adapter. `shrunk` names a buffer to use in place of its hand-off buffer."""
    fused = op.adapter
    if not fused:
        return abi.Adapter()
    return abi.Adapter(
        a=address(buffers, fused.a),
        b=address(buffers, fused.b),
        shrunk=address(buffers, shrunk or fused.shrunk),
        rank=fused.rank,
        alternates=fused.alternates,
        rows=fused.rows,
        slot_starts=fused.slot_starts,
    )


def delta_layer(op: Op, buffers: Buffers) -> Any:
    constants = address(buffers, op.constants)
    log = address(buffers, op.log)
    return abi.DeltaLayer(constants, log, op.state, op.history, op.deferred, op.regroup)


def attention_layer(op: Op, buffers: Buffers) -> Any:
    offsets = (plane.offset for plane in (op.keys, op.values) if plane)
    return abi.AttentionLayer(address(buffers, op.norms), address(buffers, op.mean_keys), *offsets)


def _tile_split(fused: FusedMatrix, blocks: int) -> Any:
    round_tiles = min(abi.ROUND_CHUNKS // fused.columns, abi.THREADS // abi.TILE_ROWS)
    block_units, extra_units = divmod(fused.tiles // fused.tile_stride, blocks)
    return abi.TileSplit(
        reciprocal=65536 // fused.columns + 1,
        round_tiles=round_tiles // 2 * 2,
        unit_tiles=fused.tile_stride,
        block_units=block_units,
        extra_units=extra_units,
    )


def phase(op: Op, buffers: Buffers) -> Any:
    """Encodes an op. A phase holds no address of a sequence, so it lasts as long as the weights."""
    return abi.Phase(
        matrix=matrix(op.matrix, buffers) if op.matrix else abi.Matrix(),
        input=address(buffers, op.input),
        output=address(buffers, op.output),
        gain=address(buffers, op.gain),
        signs=address(buffers, op.signs),
        gates=address(buffers, op.gates),
        adapter=adapter(op, buffers),
        delta=delta_layer(op, buffers),
        attention=attention_layer(op, buffers),
        kind=op.kind,
        hidden_state=op.hidden_state,
    )


def phases(ops: list[Op], vocabulary: int, blocks: int, buffers: Buffers) -> bytes:
    """Encodes ops for a kernel of `blocks` blocks that runs them all, and so needs their tags."""
    writes_per_step = Counter(op.output for op in ops)
    writes = Counter[str]()

    def tag(buffer: str) -> int:
        """Returns the parity of the writes so far: bit 0 in an even step, and bit 1 in an odd."""
        in_even_step = writes[buffer] % 2
        in_odd_step = (writes[buffer] + writes_per_step[buffer]) % 2
        return in_even_step | in_odd_step << 1

    all_phases = []
    for op in ops:
        encoded = phase(op, buffers)
        encoded.outputs = vocabulary
        encoded.serial = op.serial
        encoded.input_tag = tag(op.input)
        encoded.scaled_tag = tag(Handoff.SCALED)
        writes[op.output] += 1
        encoded.output_tag = tag(op.output)
        if op.adapter:
            encoded.adapter.tag = tag(op.adapter.shrunk)
        if op.matrix:
            encoded.tile_split = _tile_split(op.matrix, blocks)
        all_phases.append(bytes(encoded))
    return b"".join(all_phases)


@lru_cache(4 * abi.WIDE_ROWS)
def row_params(params: SampleParams, vocabulary: int) -> Any:
    sampling = params.sampling
    padding = (abi.NO_TOKEN,) * (abi.MAX_STOP_TOKENS - len(params.stop_tokens))
    return abi.RowParams(
        seed=sampling.seed,
        top_k=sampling.effective_top_k(vocabulary),
        temperature=sampling.temperature,
        top_p=sampling.top_p,
        min_p=sampling.min_p,
        repeat_penalty=sampling.repeat_penalty,
        presence_penalty=sampling.presence_penalty,
        frequency_penalty=sampling.frequency_penalty,
        penalty_window=sampling.penalty_window,
        has_logprobs=params.logprobs is not None,
        logprobs=params.logprobs or 0,
        stop_tokens=(*params.stop_tokens, *padding),
    )


def table(rows: list[Any], params: tuple[Any, ...] = (), mailbox: int = 0) -> Any:
    """Makes a step's table from up to STEP_ROWS `abi.Row`s, and their `abi.RowParams`."""
    firsts = tuple(index for index, row in enumerate(rows) if row.run_length)
    return abi.StepTable(abi.Rows(len(firsts), firsts, tuple(rows)), params, mailbox=mailbox)
