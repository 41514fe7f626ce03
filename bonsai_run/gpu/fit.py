"""Fits a plan to a card: its grid, its shared memory and its buffers' sizes. It needs no GPU."""

from ctypes import sizeof
from dataclasses import dataclass, replace

from bonsai_run.errors import NoGpuError
from bonsai_run.gpu import abi
from bonsai_run.gpu.abi import Card, ceil_div
from bonsai_run.gpu.layers import Layers
from bonsai_run.gpu.ops import FusedMatrix, Handoff
from bonsai_run.gpu.plan import Plan

WIDTHS = (16, 32, abi.WIDE_ROWS)  # A wide step is padded to one of these counts of rows.
PASS_K_SLICES = 3  # A pass has room for this many split-K slices of each token's residual.
ROWS_SIZES = {  # The buffers that all rows of a step share.
    "arrivals": 4,
    "quantised": 2 * abi.QUANTISED_BYTES,
    "candidates": 16 * abi.STEP_ROWS * abi.THREADS,
}
# For each of a layer's four matmuls, in order, this many of the first layers are never folded.
UNFOLDED_LAYERS = (4, 4, 2, 2)
# If a block's part of the average matmul is over either of these, the ring keeps more in flight.
_MANY_BLOCK_CHUNKS = 128
_MANY_BLOCK_BYTES = 128 << 10
_MIN_ROWS_SLOTS = 2
_MAX_ROWS_SHARED_BYTES = 195 << 10  # More would halve an H100's L1, which slows attention.
_ALIGNMENT = 256
# The fractions of L2 that a step fills ahead: with the KV cache for one row, and else with weights.
_CACHE_LOOK_AHEAD = 0.5
_WEIGHTS_LOOK_AHEAD = 0.21


@dataclass(frozen=True)
class Geometry:
    """A step's grid, and its ring of weights in shared memory. `abi.Step` has the same fields."""

    blocks: int
    ring_offset: int
    slots: int
    slot_bytes: int
    in_flight: int
    in_flight_ahead: int
    max_splits: int
    look_ahead_bytes: int

    @property
    def shared_bytes(self) -> int:
        return self.ring_offset + self.slots * self.slot_bytes


def _max_blocks(plan: Plan, card: Card) -> int:
    """Returns the largest grid. One-bit tags are safe only if every block works in every matmul."""
    units = (op.matrix.tiles // op.matrix.tile_stride for op in plan.ops if op.matrix)
    return min(card.multiprocessors, abi.THREADS, *units)


def _even_blocks(plan: Plan, blocks: int) -> int:
    """Returns a slightly smaller grid, if that gives no block more of the residual's rows."""
    tiles = plan.config.hidden // abi.TILE_ROWS
    even = ceil_div(tiles, ceil_div(tiles, blocks))
    return even if even >= 0.95 * blocks else blocks


def _ring_offset(plan: Plan, *scratch_sizes: int) -> int:
    scratch = max(abi.MIXER_BYTES, 4 * plan.config.hidden, *scratch_sizes)
    return ceil_div(abi.HEADER_BYTES + scratch, 128) * 128


def _input_bytes(columns: int) -> int:
    return (columns + 1) * abi.ACTIVATION_BYTES


def _partial_bytes(matrix: FusedMatrix, blocks: int) -> int:
    """Returns the room for a block's partial sums. Chunks go in pairs, so one sum may be spare."""
    tiles = ceil_div(matrix.tiles // matrix.tile_stride, blocks) * matrix.tile_stride
    return min(abi.PARTIAL_BYTES, 4 * abi.TILE_ROWS * (tiles * matrix.columns + 1))


def _one_row_ring_offset(plan: Plan, blocks: int) -> int:
    config = plan.config
    gate_sums = 4 * abi.WARPS * max(1, ceil_div(2 * config.value_heads, blocks))
    hidden_columns = ceil_div(config.hidden, abi.CHUNK_WIDTH)
    sizes = [_input_bytes(hidden_columns) + abi.PARTIAL_BYTES + gate_sums]
    for matrix in plan.matmuls:
        sizes.append(_input_bytes(matrix.columns) + _partial_bytes(matrix, blocks))
        if matrix.rotation:
            sizes.append(2 * matrix.columns * abi.CHUNK_WIDTH)
    return _ring_offset(plan, *sizes)


def fit_geometry(plan: Plan, card: Card) -> Geometry:
    """Returns the geometry of steps of one row, or refuses a card that cannot run the model."""
    config = plan.config
    max_blocks = _max_blocks(plan, card)
    even_blocks = _even_blocks(plan, max_blocks)
    block_matmuls = len(plan.matmuls) * max_blocks
    chunks = sum(matrix.tiles * matrix.columns for matrix in plan.matmuls)
    is_long = chunks > block_matmuls * _MANY_BLOCK_CHUNKS
    waits_for_vram = sum(matrix.size for matrix in plan.matmuls) > block_matmuls * _MANY_BLOCK_BYTES
    blocks = max_blocks if waits_for_vram else even_blocks
    # The number of splits decides attention's bits, so it must not depend on the weights' layout.
    splits = min(max(1, even_blocks // config.kv_heads - 1), abi.MERGED_AT_ONCE - 1)

    ring_offset = _one_row_ring_offset(plan, blocks)
    layouts = {matrix.layout for matrix in plan.matmuls}
    slot_sizes = (layout.slot_chunks * layout.chunk_bytes for layout in layouts)
    slot_bytes = max(abi.STATE_PIECE_BYTES, *slot_sizes)
    room = (card.shared_bytes - ring_offset) // slot_bytes
    has_ring = card.tier >= 80
    tiling = card.tiling
    for_prefill = max(
        tiling.flash_bytes(config.head_size), tiling.stage_bytes(tiling.matmul_tokens)
    )
    if room < (abi.TEAMS if has_ring else 0) or for_prefill > card.shared_bytes:
        raise NoGpuError(
            f"this card's {card.shared_bytes // 1024} KB of shared memory are too few "
            "for this model"
        )

    # Copies in flight slow the hand-offs down, and short matmuls suffer more from that.
    in_flight_ahead, in_flight = (3, 8) if is_long or waits_for_vram else (2, 4)
    slots = min(room, abi.MAX_SLOTS) if has_ring else 0
    if slots < in_flight_ahead + abi.TEAMS:  # See `may_overtake` in cuda/step/ring.cuh.
        slots -= slots % abi.TEAMS
    elif card.tier == 80 and slots > in_flight:  # Two warps take turns at filling them.
        slots -= slots % 2
    look_ahead = card.l2_share(_CACHE_LOOK_AHEAD)
    return Geometry(
        blocks, ring_offset, slots, slot_bytes, in_flight, in_flight_ahead, splits, look_ahead
    )


def fit_rows_geometry(plan: Plan, card: Card) -> Geometry | None:
    """Returns the geometry of steps of several rows, or None if the card cannot run those.

    Their grid and ring differ from a one-row step's. Their splits do not, so that the bits match.
    """
    ring_offset = _ring_offset(plan)
    layouts = (matrix.layout for matrix in plan.matmuls)
    in_ring = (layout for layout in layouts if layout.chunk_bytes <= abi.MAX_WINDOW_CHUNK_BYTES)
    largest = max(in_ring, key=lambda layout: layout.chunk_bytes, default=abi.LAYOUTS[0])
    column_bytes = 2 * largest.chunk_bytes if card.tier >= 80 else abi.COLUMN_SUM_BYTES
    slot_bytes = abi.COLUMN_WARPS * column_bytes
    room = (min(card.shared_bytes, _MAX_ROWS_SHARED_BYTES) - ring_offset) // slot_bytes
    if room < _MIN_ROWS_SLOTS:
        return None
    slots = min(room, abi.MAX_PAIR_SLOTS)
    in_flight = min(slots, 3 if largest.code_bits == 1 else 2)
    return replace(
        fit_geometry(plan, card),
        blocks=_max_blocks(plan, card),
        ring_offset=ring_offset,
        slots=slots,
        slot_bytes=slot_bytes,
        in_flight=in_flight,
        in_flight_ahead=in_flight - 1,
        look_ahead_bytes=card.l2_share(_WEIGHTS_LOOK_AHEAD),
    )


def aligned_size(size: int) -> int:
    return ceil_div(size, _ALIGNMENT) * _ALIGNMENT


def total_size(sizes: dict[str, int]) -> int:
    """Returns the size of one allocation that holds all these buffers."""
    return sum(map(aligned_size, sizes.values()))


def weight_sizes(layers: Layers, geometry: Geometry) -> dict[str, int]:
    matrices = layers.matrices.items()
    sizes = {name: matrix.size for name, matrix in matrices if name not in layers.on_host}
    sizes |= {name: 4 * vector.size for name, vector in layers.vectors.items()}
    # Tier 70 reads whole slots, even at the end of a matrix.
    return sizes | {"overrun": geometry.slot_bytes}


def token_sizes(plan: Plan, geometry: Geometry) -> dict[str, int]:
    """Returns the sizes of the buffers that one token passes from phase to phase."""
    config = plan.config
    return plan.handoffs | {
        "residual": 4 * config.hidden,
        "squares": 4 * config.hidden // abi.TILE_ROWS,
        "splits": 8 * (geometry.max_splits + 1) * config.heads * config.head_size,
    }


def step_sizes(plan: Plan, geometry: Geometry) -> dict[str, int]:
    """Returns the sizes of the buffers for steps of up to STEP_ROWS rows."""
    config = plan.config
    one_token = token_sizes(plan, geometry)
    return one_token | {
        "epoch": 4,
        "candidates": 16 * abi.THREADS,
        "lists": 2 * 4 * config.vocabulary * abi.STEP_ROWS,
        "rope_turns": 4 * config.rope_size,
        "table": sizeof(abi.StepTable) * abi.WIDE_ROWS // abi.STEP_ROWS,
        "delta phases": sizeof(abi.Phase) * len(plan.logs),
        "strips": 8 * len(plan.sequence.strips),
        "rows": abi.STEP_ROWS * total_size(one_token) + total_size(ROWS_SIZES),
    }


def width_for(rows: int) -> int:
    """Returns the narrowest width that holds these rows, or else the widest."""
    return next((width for width in WIDTHS if width >= rows), WIDTHS[-1])


def wide_token_sizes(plan: Plan, geometry: Geometry) -> dict[str, int]:
    """Returns `token_sizes` for a token of a wide step."""
    config = plan.config
    adapted_rows = [op.matrix.rows for op in plan.ops if op.adapter and op.matrix]
    return token_sizes(plan, geometry) | {
        "sums": 4 * max([abi.K_SLICES * config.hidden, *adapted_rows]),
        "queries": 2 * config.heads * config.head_size,
    }


def wide_sizes(plan: Plan, geometry: Geometry, rows: int) -> dict[str, int]:
    """Returns the sizes of the buffers for wide steps of up to that many rows."""
    max_columns = max(matrix.columns for matrix in plan.matmuls)
    return plan.log_sizes(rows) | {
        "handoffs": rows * total_size(wide_token_sizes(plan, geometry)),
        "quantised": rows * abi.COLUMN_TOKEN_BYTES * max_columns,
        "inverse_rms": 4 * rows,
        "arrivals": 4,
        "lists": 2 * 4 * plan.config.vocabulary * rows,
        "delta phases": sizeof(abi.Phase) * len(plan.logs),
    }


def wide_bytes(plan: Plan, card: Card, rows: int) -> int:
    """Returns the VRAM that a step of that many rows needs beyond a narrow step's."""
    if rows <= abi.STEP_ROWS:
        return 0
    return total_size(wide_sizes(plan, fit_geometry(plan, card), width_for(rows)))


def foldable_matrices(plan: Plan, card: Card) -> list[FusedMatrix]:
    """Returns the matrices that may prefill in int8. See `cuda/prompt/matmul_warpgroup.cuh`.

    The head would gain nothing, since it takes few tokens. The first layers are left out, because
    all later ones amplify their errors, and most of all the errors of their mixers.
    """
    if card.tier < 90:
        return []
    foldable = []
    for index, matrix in enumerate(op.matrix for op in plan.layers if op.matrix):
        layer, place = divmod(index, len(UNFOLDED_LAYERS))
        if layer >= UNFOLDED_LAYERS[place] and matrix.rotation and matrix.layout.folds:
            foldable.append(matrix)
    return foldable


def row_scale_sizes(plan: Plan, card: Card) -> dict[str, int]:
    """Returns the bytes that each foldable matrix needs for the scales of its rows."""
    return {matrix.name: 4 * matrix.rows for matrix in foldable_matrices(plan, card)}


def pass_sizes(layers: Layers, card: Card, tokens: int) -> dict[str, int]:
    """Returns the sizes of the buffers for a prefill pass of up to that many tokens."""
    config = layers.config
    tiling = card.tiling
    # Each prefill chunk may end in a span that is not full.
    span_tokens = tokens + tokens // abi.TOKENS_PER_PREFILL_CHUNK * abi.DELTA_SPAN
    max_columns = max(matrix.columns for matrix in layers.matmuls)
    max_width = max(matrix.width for matrix in layers.matmuls)
    mixed = max(config.inner, config.heads * config.head_size)
    projected = max(layers.handoffs.get(name, 0) for name in (Handoff.QKV, Handoff.QKVZ))
    logits = 4 * abi.TILE_ROWS * ceil_div(config.vocabulary, abi.TILE_ROWS)
    for_adapters = {}
    if layers.adapters:
        for_adapters["adapter inputs"] = 2 * tokens * max(layers.adapters.values())
        for_adapters["shrunk"] = 2 * tokens * max(adapter.rows for adapter in layers.adapters)
    return for_adapters | {
        "residuals": 4 * tokens * config.hidden,
        "chosen": 4 * abi.FEW_TOKENS * config.hidden,
        "activations": max(tokens * projected, tokens * 4 * max_width, abi.FEW_TOKENS * logits),
        "parts": 4 * tokens * max(mixed, PASS_K_SLICES * config.hidden),
        "mixer": max(
            span_tokens * (2 * config.conv_width + 128 * config.value_heads),
            tokens * max(2 * mixed, 4 * (config.hidden + tiling.matmul_rows)),
        ),
        "inputs": tokens * max_columns * tiling.stage_token_bytes * (8 if card.tier >= 90 else 4),
        "token_scales": 4 * tokens,
    }


def prefill_sizes(plan: Plan, card: Card) -> dict[str, int]:
    """Returns the sizes of the buffers for short passes, which can take a prompt of any length.

    A drafter shares them. Steps do not use `activations` and `parts`, so their logs lie over those.
    """
    sizes = pass_sizes(plan, card, abi.PREFILL_TOKENS)
    if plan.drafter:
        for name, size in pass_sizes(plan.drafter, card, abi.PREFILL_TOKENS).items():
            sizes[name] = max(sizes[name], size)
    log_bytes = total_size(plan.log_sizes(abi.STEP_ROWS))
    sizes["parts"] = max(sizes["parts"], log_bytes - sizes["activations"])
    return sizes
