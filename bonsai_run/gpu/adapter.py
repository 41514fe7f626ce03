"""Lays out the adapters of a fused matrix as `cuda/common/adapter.cuh` reads them."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from bonsai_run.files.checkpoint import LowRank
from bonsai_run.files.packs import Floats
from bonsai_run.gpu import abi
from bonsai_run.gpu.abi import ceil_div
from bonsai_run.gpu.ops import FusedAdapter, FusedMatrix, Vector


def _in_bf16(values: Floats) -> NDArray[np.uint16]:
    """Returns the bits of values rounded to bf16, which no factor can overflow."""
    rounded = values.view(np.uint32) + 0x8000
    rounded >>= 16
    return rounded.astype(np.uint16)


def _as_vector(factor: NDArray[np.uint16]) -> Floats:
    """Returns pairs of bf16 in the type of a `Vector`."""
    return factor.ravel().view(np.float32)


def fuse_adapters(
    matrix: FusedMatrix, updates: dict[str, LowRank], signs: Callable[[], Floats]
) -> tuple[FusedAdapter, dict[str, Vector]]:
    """Returns one adapter for the updates to a matrix's tensors, and the vectors of its factors.

    `signs` gives the signs that the matrix's input has been multiplied by. A tensor without an
    update reads a neighbour's slot, and its rows of B are zero.
    """
    rank = ceil_div(max(update.rank for update in updates.values()), abi.RANK_UNIT) * abi.RANK_UNIT
    first_tiles = [matrix.first_tiles[name] for name in updates]
    alternates = matrix.tile_stride > 1 and len(updates) > 1
    starts = [] if alternates else first_tiles[1:]
    adapter = FusedAdapter(
        a=f"{matrix.name} a",
        b=f"{matrix.name} b",
        shrunk=f"{matrix.name} shrunk",
        rank=rank,
        rows=rank * len(updates),
        alternates=alternates,
        slot_starts=(*starts, *[matrix.tiles] * (abi.LATER_SLOTS - len(starts))),
    )

    def a_values() -> np.ndarray:
        slots = np.zeros((len(updates), rank, matrix.width), np.uint16)
        for slot, update in zip(slots, updates.values(), strict=True):
            slot[: update.rank] = _in_bf16(update.a() * signs())
        return _as_vector(slots)

    def b_values() -> np.ndarray:
        tiles = np.zeros((matrix.tiles, rank // abi.RANK_UNIT, abi.TILE_ROWS, abi.RANK_UNIT), "u2")
        for first, update in zip(first_tiles, updates.values(), strict=True):
            b = _in_bf16(update.b())
            padded = np.pad(b, ((0, -len(b) % abi.TILE_ROWS), (0, rank - update.rank)))
            packets = padded.reshape(-1, abi.TILE_ROWS, rank // abi.RANK_UNIT, abi.RANK_UNIT)
            tiles[first :: matrix.tile_stride][: len(packets)] = packets.swapaxes(1, 2)
        return _as_vector(tiles)

    return adapter, {
        adapter.a: Vector(adapter.rows * matrix.width // 2, a_values),
        adapter.b: Vector(matrix.rows * rank // 2, b_values),
    }
