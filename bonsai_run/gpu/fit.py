"""Fits a plan to a card: its grid, shared memory and buffers. Needs no GPU."""

from ctypes import sizeof
from dataclasses import dataclass, replace

from bonsai_run.errors import NoGpuError
from bonsai_run.gpu import abi
from bonsai_run.gpu.abi import Card, ceil_div
from bonsai_run.gpu.plan import Layers, Matrix, Plan

PASS_SHARES = 3  # of a whole pass, that a residual product may leave to be added up
# What the rows of a step have in common.
ROWS_SIZES = {"arrivals": 4, "quantised": 2 * abi.QUANTISED_BYTES, "candidates": 16 * abi.STEP_ROWS * abi.THREADS}
UNFOLDED_LAYERS = (4, 4, 2, 2)  # for a mixer's two products, and a feed-forward's
_LONG_SHARE, _LARGE_SHARE = 128, 128 << 10  # of the mean product for one block: chunks, and bytes
_LEAST_ROWS_SLOTS = 2
_MOST_ROWS_SHARED_BYTES = 195 << 10  # more would halve an H100's L1, which slows attention
_ALIGNMENT = 256


@dataclass(frozen=True)
class Geometry:
    blocks: int
    ring_offset: int
    slots: int
    slot_bytes: int
    in_flight: int
    in_flight_ahead: int
    max_splits: int

    @property
    def shared_bytes(self) -> int:
        return self.ring_offset + self.slots * self.slot_bytes


def _most_blocks(plan: Plan, card: Card) -> int:
    """One-bit tags are safe only while every block has rows in every product."""
    units = (op.matrix.tiles // op.matrix.tile_stride for op in plan.ops if op.matrix)
    return min(card.multiprocessors, abi.THREADS, *units)


def _ring_offset(plan: Plan, *scratch: int) -> int:
    return ceil_div(abi.HEADER_BYTES + max(abi.MIXER_BYTES, 4 * plan.config.hidden, *scratch), 128) * 128


def _input_bytes(columns: int) -> int:
    return (columns + 1) * abi.ACTIVATION_BYTES


def _partial_bytes(matrix: Matrix, blocks: int) -> int:
    """For the largest share. Chunks go in pairs, so there may be one sum too many."""
    tiles = ceil_div(matrix.tiles // matrix.tile_stride, blocks) * matrix.tile_stride
    return min(abi.PARTIAL_BYTES, 4 * abi.TILE_ROWS * (tiles * matrix.columns + 1))


def fit_geometry(plan: Plan, card: Card) -> Geometry:
    """For steps of one row."""
    config = plan.config
    blocks = _most_blocks(plan, card)
    layouts = {matrix.layout for matrix in plan.products}
    shares = len(plan.products) * blocks
    is_long = sum(matrix.tiles * matrix.columns for matrix in plan.products) > shares * _LONG_SHARE
    waits_for_vram = sum(matrix.tiles * matrix.tile_bytes for matrix in plan.products) > shares * _LARGE_SHARE
    # Otherwise a few blocks fewer cost nothing, if the largest share of the residual's rows stays the same.
    even = ceil_div(config.hidden // abi.TILE_ROWS, ceil_div(config.hidden // abi.TILE_ROWS, blocks))
    fewest = even if even >= 0.95 * blocks else blocks
    splits = min(max(1, fewest // config.kv_heads - 1), abi.MERGED_AT_ONCE - 1)  # no layout may change them
    blocks = blocks if waits_for_vram else fewest
    gate_sums = 4 * abi.WARPS * max(1, ceil_div(2 * config.value_heads, blocks))
    ring_offset = _ring_offset(
        plan,
        _input_bytes(ceil_div(config.hidden, abi.CHUNK_WIDTH)) + abi.PARTIAL_BYTES + gate_sums,
        *(_input_bytes(matrix.columns) + _partial_bytes(matrix, blocks) for matrix in plan.products),
        *(2 * matrix.columns * abi.CHUNK_WIDTH for matrix in plan.products if matrix.rotation),
    )
    slot_bytes = max(abi.STATE_PIECE_BYTES, *(layout.slot_chunks * layout.chunk_bytes for layout in layouts))
    room = (card.shared_bytes - ring_offset) // slot_bytes
    for_prompts = max(card.tiling.flash_bytes(config.head_size), card.tiling.stage_bytes(card.tiling.matmul_tokens))
    if room < (abi.TEAMS if card.tier >= 80 else 0) or for_prompts > card.shared_bytes:
        raise NoGpuError(f"this card's {card.shared_bytes // 1024} KB of shared memory are too few for this model")
    slots = min(room, abi.MAX_SLOTS) if card.tier >= 80 else 0
    ahead, most = (3, 8) if is_long or waits_for_vram else (2, 4)  # short products suffer more from slow hand-offs
    if slots < ahead + abi.TEAMS:  # see `may_overtake` in cuda/step/ring.cuh
        slots -= slots % abi.TEAMS
    elif card.tier == 80 and slots > most:  # so that two warps can take turns at filling them
        slots -= slots % 2
    return Geometry(blocks, ring_offset, slots, slot_bytes, most, ahead, splits)


def fit_rows_geometry(plan: Plan, card: Card) -> Geometry | None:
    """For steps of several rows: the same splits, since results must match, with a grid and ring of their own."""
    ring_offset = _ring_offset(plan)
    in_ring = (matrix.layout for matrix in plan.products if matrix.layout.chunk_bytes <= abi.MAX_WINDOW_CHUNK_BYTES)
    layout = max(in_ring, key=lambda layout: layout.chunk_bytes, default=abi.LAYOUTS[0])
    slot_bytes = abi.COLUMN_WARPS * (2 * layout.chunk_bytes if card.tier >= 80 else abi.COLUMN_SUM_BYTES)
    room = (min(card.shared_bytes, _MOST_ROWS_SHARED_BYTES) - ring_offset) // slot_bytes
    if room < _LEAST_ROWS_SLOTS:
        return None
    slots = min(room, abi.MAX_PAIR_SLOTS)
    in_flight = min(slots, 3 if layout.code_bits == 1 else 2)
    return replace(
        fit_geometry(plan, card),
        blocks=_most_blocks(plan, card),
        ring_offset=ring_offset,
        slots=slots,
        slot_bytes=slot_bytes,
        in_flight=in_flight,
        in_flight_ahead=in_flight - 1,
    )


def lay_out(sizes: dict[str, int]) -> tuple[dict[str, int], int]:
    """Offsets for buffers in one allocation, and its size."""
    offsets, size = {}, 0
    for name, length in sizes.items():
        offsets[name] = size
        size += ceil_div(length, _ALIGNMENT) * _ALIGNMENT
    return offsets, size


def weight_sizes(plan: Layers, geometry: Geometry) -> dict[str, int]:
    sizes = {name: matrix.tiles * matrix.tile_bytes for name, matrix in plan.matrices.items() if name != plan.on_host}
    sizes |= {name: 4 * vector.size for name, vector in plan.vectors.items()}
    return sizes | {"overrun": geometry.slot_bytes}  # tier 70 reads whole slots, also at the end of a matrix


def token_sizes(plan: Plan, geometry: Geometry) -> dict[str, int]:
    """What one token passes from phase to phase."""
    c = plan.config
    splits = 8 * (geometry.max_splits + 1) * c.heads * c.head_size
    return plan.handoffs | {"residual": 4 * c.hidden, "squares": 4 * c.hidden // abi.TILE_ROWS, "splits": splits}


def step_sizes(plan: Plan, geometry: Geometry) -> dict[str, int]:
    c = plan.config
    return token_sizes(plan, geometry) | {
        "epoch": 4,
        "candidates": 16 * abi.THREADS,
        "lists": 2 * 4 * c.vocabulary * abi.STEP_ROWS,
        "rope_turns": 4 * c.rope_size,
        "table": sizeof(abi.Table) * abi.WIDE_ROWS // abi.STEP_ROWS,
        "delta phases": sizeof(abi.Phase) * len(plan.logs),
        "strips": 8 * len(plan.sequence.strips),
        "rows": abi.STEP_ROWS * lay_out(token_sizes(plan, geometry))[1] + lay_out(ROWS_SIZES)[1],
    }


def foldable_matrices(plan: Plan, card: Card) -> list[Matrix]:
    """Those that may read a prompt in int8 with one scale a row: see `cuda/prompt/product_warpgroup.cuh`.

    The head would gain nothing, since it reads few tokens. The first layers are left out because all the others amplify
    their errors, most of all those of their mixers.
    """
    products = enumerate(op.matrix for op in plan.layers if op.matrix)
    inner = (matrix for index, matrix in products if index // 4 >= UNFOLDED_LAYERS[index % 4])
    return [matrix for matrix in inner if card.tier >= 90 and matrix.rotation and matrix.layout.folds]


def pass_sizes(layers: Layers, card: Card, tokens: int) -> dict[str, int]:
    """Scratch for a pass of up to that many tokens."""
    c, tiling = layers.config, card.tiling
    in_spans = tokens + tokens // abi.PASSAGE_TOKENS * abi.DELTA_SPAN  # each passage may end in a part of one
    widest = max(matrix.columns for matrix in layers.products)
    mixed = max(c.inner, c.heads * c.head_size)
    projected = max(layers.handoffs.get(name, 0) for name in ("qkv", "qkvz"))
    logits = 4 * abi.TILE_ROWS * ceil_div(c.vocabulary, abi.TILE_ROWS)
    wide = max(tokens * projected, tokens * 4 * max(m.width for m in layers.products), abi.FEW_TOKENS * logits)
    return {
        "residuals": 4 * tokens * c.hidden,
        "chosen": 4 * abi.FEW_TOKENS * c.hidden,
        "wide": wide,
        "parts": 4 * tokens * max(mixed, PASS_SHARES * c.hidden),
        "mixer": max(
            in_spans * (2 * c.conv_width + 128 * c.value_heads),
            tokens * max(2 * mixed, 4 * (c.hidden + tiling.matmul_rows)),
        ),
        "inputs": tokens * widest * tiling.stage_token_bytes * (8 if card.tier >= 90 else 4),
        "token_scales": 4 * tokens,
    }


def prefill_sizes(plan: Plan, card: Card) -> dict[str, int]:
    """Scratch for a prompt of any length. The drafter shares it, and a step's logs lie over `wide` and `parts`."""
    needs = [pass_sizes(layers, card, abi.PREFILL_TOKENS) for layers in (plan, plan.drafter) if layers]
    sizes = {name: max(own[name] for own in needs) for name in needs[0]}
    sizes["parts"] = max(sizes["parts"], lay_out(plan.log_sizes(abi.STEP_ROWS))[1] - sizes["wide"])
    return sizes | {
        f"steps {matrix.name}": 4 * matrix.tiles * abi.TILE_ROWS for matrix in foldable_matrices(plan, card)
    }
