// Finishes a matmul in a decode step, by turning each row's sum into the phase's output.
#pragma once
#include "step/handoff.cuh"

// A row's sum adds up its chunks in order. A residual matmul has too few rows to fill a card in a wide step, so it is
// split along K: each slice adds up every fourth chunk, and `sum_quarters` joins the slices. For the sake of equal
// bits, every kind of step sums in that order.
static_assert(K_SLICES == 4, "the slices are quarters");

// Returns the output that a matrix row contributes to. In SWIGLU, gate and up tiles alternate.
DEVICE int output_of(OpKind kind, u32 row) { return kind == SWIGLU ? row / 16 * 8 + row % 8 : row; }

// Posts a row's result. The whole warp calls it, for consecutive rows.
template <class Op>
DEVICE void finish_row(const Op& op, OpKind kind, int row, float y, float gain, float residual, u32 tag, bool live) {
    void* output = op.token_copy(op.phase().output);
    if (kind == RESIDUAL)
        post_residual(op, row, residual + y, gain, tag, live);
    else if (kind == SWIGLU)
        post_packet((uint4*)output, output_of(kind, row), silu(y) * swap_lanes(y, 8) * gain, tag,
                    live && row % 16u < 8);
    else if (live)
        post((u32*)output + row, kind == LOGITS ? __float_as_uint(y) : tagged(y, tag));
}
