"""Fits a plan to a card: grid, shared memory and VRAM. Needs no GPU."""

from bisect import bisect_right
from dataclasses import dataclass, replace
from functools import partial

from bonsai_run import gpu_abi as abi
from bonsai_run.errors import BonsaiError, NoGpuError
from bonsai_run.gpu_abi import Layout
from bonsai_run.gpu_plan import CHUNK_BYTES, Plan, ceil_div

# Ring slots being copied at once, ternary and 1-bit: enough to keep up, few enough to let hand-offs by.
IN_FLIGHT = (3, 2)
SLACK_BYTES = 160 << 20  # upload buffers, graphs and the allocator's rounding
PART_ROWS = 3 * abi.BATCH  # tokens times shares that a residual product may leave to be added up
_VERIFY_SHARED_BYTES = 195 << 10  # more would take the L1 that its inputs and states come through
_ALIGNMENT = 256


@dataclass(frozen=True)
class Card:
    tier: int
    multiprocessors: int
    shared_bytes: int  # that one block may have


@dataclass(frozen=True)
class Geometry:
    blocks: int
    shared_bytes: int
    ring_offset: int
    slots: int
    in_flight: int
    max_splits: int


def slot_bytes(layout: Layout) -> int:
    return CHUNK_BYTES[layout] * (16 if layout == Layout.BINARY else 8)


def _most_blocks(plan: Plan, card: Card) -> int:
    """One-bit tags are safe only while every block has rows in every product."""
    units = (op.matrix.tiles // op.matrix.tile_stride for op in plan.ops if op.matrix)
    return min(card.multiprocessors, abi.THREADS, *units)


def fit_geometry(plan: Plan, card: Card) -> Geometry:
    config, matrices, blocks = plan.config, [op.matrix for op in plan.ops if op.matrix], _most_blocks(plan, card)
    # A few blocks fewer cost nothing if the largest share of the residual's rows stays the same.
    even = ceil_div(config.hidden // abi.TILE_ROWS, ceil_div(config.hidden // abi.TILE_ROWS, blocks))
    blocks = even if even >= 0.95 * blocks else blocks
    scratch = max(
        abi.MIXER_BYTES,
        4 * config.hidden,
        *(abi.PARTIAL_BYTES + matrix.columns * abi.ACTIVATION_BYTES for matrix in matrices),
        *(16 * abi.THREADS * (2 if m.width <= 16 * abi.THREADS else 5) for m in matrices if m.rotation),  # staged
    )
    ring_offset = ceil_div(abi.HEADER_BYTES + scratch, 128) * 128
    room = (card.shared_bytes - ring_offset) // slot_bytes(plan.layout)
    if room < (abi.TEAMS if card.tier >= 80 else 0):
        raise NoGpuError(f"this card's {card.shared_bytes // 1024} KB of shared memory are too few for this model")
    slots = min(room, abi.MAX_SLOTS) if card.tier >= 80 else 0
    # A team must never wait on a slot whose last copy, for another team, may still be under way.
    in_flight = IN_FLIGHT[plan.layout == Layout.BINARY]
    if slots < in_flight + abi.TEAMS:
        slots -= slots % abi.TEAMS
    shared_bytes = ring_offset + slots * slot_bytes(plan.layout)
    return Geometry(blocks, shared_bytes, ring_offset, slots, in_flight, max(1, blocks // config.kv_heads - 1))


def fit_verify_geometry(plan: Plan, card: Card) -> Geometry:
    """The same splits as decoding, which its results must match, with a grid and ring of its own."""
    partials = 4 * abi.VERIFY_TILE_FLOATS * 2 * abi.VERIFY_GROUP + 32 * abi.VERIFY_WARPS
    ring_offset = ceil_div(abi.HEADER_BYTES + max(abi.MIXER_BYTES, 4 * plan.config.hidden, partials), 128) * 128
    slot = abi.VERIFY_WARPS * CHUNK_BYTES[plan.layout]
    slots = (
        min((min(card.shared_bytes, _VERIFY_SHARED_BYTES) - ring_offset) // slot, abi.MAX_SLOTS)
        if card.tier >= 80
        else 0
    )
    if card.tier >= 80 and slots < abi.VERIFY_GROUP:
        raise NoGpuError(f"this card's {card.shared_bytes // 1024} KB of shared memory are too few for speculation")
    ring = {
        "blocks": _most_blocks(plan, card),
        "ring_offset": ring_offset,
        "slots": slots,
        "in_flight": min(slots, 4 if plan.layout == Layout.BINARY else 3),
    }
    return replace(fit_geometry(plan, card), shared_bytes=ring_offset + slots * slot, **ring)


def lay_out(sizes: dict[str, int], start: int = 0) -> tuple[dict[str, int], int]:
    """Addresses for buffers that follow each other from `start`, and their total size."""
    addresses, size = {}, 0
    for name, length in sizes.items():
        addresses[name] = start + size
        size += ceil_div(length, _ALIGNMENT) * _ALIGNMENT
    return addresses, size


def weight_sizes(plan: Plan) -> dict[str, int]:
    matrices = {name: matrix.tiles * plan.tile_bytes(matrix) for name, matrix in plan.matrices.items()}
    overrun = {"overrun": slot_bytes(plan.layout)}  # tier 70 reads whole slots
    return matrices | overrun | {name: 4 * vector.size for name, vector in plan.vectors.items()}


def token_sizes(plan: Plan, geometry: Geometry) -> dict[str, int]:
    """What one token passes from phase to phase."""
    c = plan.config
    return plan.handoffs | {
        "residual": 4 * c.hidden,
        "squares": c.hidden // 2,
        "splits": 8 * (geometry.max_splits + 1) * c.heads * c.head_size,
    }


def working_sizes(plan: Plan, geometry: Geometry) -> dict[str, int]:
    c, sizes = plan.config, token_sizes(plan, geometry)
    if plan.verifies:
        sizes |= plan.logs | {"verified tokens": abi.VERIFY_TOKENS * lay_out(sizes)[1], "arrivals": 4}
        sizes |= {"quantised": 2 * abi.QUANTISED_BYTES}
    if plan.drafter:  # the taps of a position lie side by side
        sizes |= {f"tap {index}": 4 * c.hidden for index in range(len(plan.taps))}
        sizes |= {"later taps": 4 * c.hidden * len(plan.taps) * (abi.TAP_ROWS - 1)} | plan.drafter.fixed_sizes()
    lists = 4 * c.vocabulary * (abi.VERIFY_TOKENS if plan.verifies else 1)
    return sizes | {"control": 64, "candidates": 16 * geometry.blocks, "lists": lists, "rope_turns": 4 * c.rope_size}


def batch_sizes(plan: Plan) -> dict[str, int]:
    """Scratch for reading a prompt, whatever its length."""
    c, widest = plan.config, max(matrix.columns for matrix in plan.matrices.values())
    mixed, projected = max(c.inner, c.heads * c.head_size), max(plan.handoffs.get(name, 0) for name in ("qkv", "qkvz"))
    return {
        "residuals": 4 * abi.BATCH * c.hidden,
        "wide": max(abi.BATCH * max(projected, 4 * c.feed_forward), abi.FEW_TOKENS * plan.handoffs["logits"]),
        "parts": 4 * max(abi.BATCH * mixed, PART_ROWS * c.hidden),
        "mixer": 4 * abi.BATCH * max(c.conv_width + 2 * c.value_heads + 2, mixed, c.hidden),
        "tiles": 2 * abi.BATCH * widest * abi.CHUNK_WIDTH,
    }


def sequence_sizes(plan: Plan, context: int) -> dict[str, int]:
    sizes = plan.recurrent | dict.fromkeys(("tokens", "picks"), 4 * (context + 1)) | plan.cache_sizes(context)
    return sizes | (plan.drafter.cache_sizes(context) if plan.drafter else {})


def vram_needed(plan: Plan, geometry: Geometry, context: int) -> int:
    groups = (weight_sizes(plan), working_sizes(plan, geometry), batch_sizes(plan), sequence_sizes(plan, context))
    return SLACK_BYTES + sum(lay_out(sizes)[1] for sizes in groups)


def gigabytes(size: float) -> str:
    return f"{size / 1e9:.2f} GB"


def fit_context(plan: Plan, geometry: Geometry, free: int, least: int, wanted: int) -> int:
    """As much of `wanted` as `free` bytes allow."""
    if vram_needed(plan, geometry, wanted) <= free:
        return wanted
    largest = bisect_right(range(plan.config.context + 1), free, key=partial(vram_needed, plan, geometry)) - 1
    if largest >= least:
        return largest
    remedy = f"the largest context that fits is -c {largest}" if largest > 0 else "no -c fits: use a smaller model"
    need = gigabytes(vram_needed(plan, geometry, least))
    raise BonsaiError(
        f"too little VRAM: {least} tokens of context need {need} and {gigabytes(free)} are free; {remedy}"
    )
