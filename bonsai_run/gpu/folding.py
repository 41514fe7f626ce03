"""Chooses the rotated matrices that prefill in int8 on Hopper.

Such a matrix is "folded": each group's scale is rounded to a whole multiple of one scale for the
row, and multiplied into the group's codes.
"""

import numpy as np

from bonsai_run.gpu import abi, encode
from bonsai_run.gpu.abi import Buffers, Launch, ceil_div
from bonsai_run.gpu.fit import foldable_matrices, row_scale_sizes, total_size
from bonsai_run.gpu.memory import Stream, carve
from bonsai_run.gpu.plan import Plan

MAX_ERROR = 0.005  # A matrix's relative rms error. Rounding its inputs costs about twice this.
MAX_TILE_ERROR = 0.02  # The limit for each tile, so that a large matrix cannot hide poor rows.


def choose_folded(stream: Stream, plan: Plan, buffers: Buffers) -> Buffers:
    """Measures the uploaded weights, and returns the row scales of each matrix that folds well."""
    card = stream.device.card
    matrices = foldable_matrices(plan, card)
    if not matrices:
        return {}
    row_scales = stream.allocate_zeroed(row_scale_sizes(plan, card))
    error_sizes = {matrix.name: 4 * matrix.tiles for matrix in matrices}
    scratch = buffers["activations"].part(0, total_size(error_sizes))
    errors = carve(scratch, error_sizes)
    for matrix in matrices:
        args = abi.MeasureArgs(
            matrix=encode.matrix(matrix, buffers),
            row_scales=row_scales[matrix.name].address,
            tile_errors=errors[matrix.name].address,
        )
        kernel = f"prefill.measure_rows_{matrix.layout.name}"
        blocks = ceil_div(matrix.tiles, abi.SMALL_WARPS)
        stream.launch(Launch(kernel, blocks, 32 * abi.SMALL_WARPS, 0, args))
    all_squares = stream.read(scratch, np.float32)
    folded = {}
    for matrix in matrices:
        first = (errors[matrix.name].address - scratch.address) // 4
        squares = all_squares[first : first + matrix.tiles]
        if squares.mean() <= MAX_ERROR**2 and squares.max() <= MAX_TILE_ERROR**2:
            folded[matrix.name] = row_scales[matrix.name]
    return folded
