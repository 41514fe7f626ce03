// Applies a matrix's adapter in a decode step. The sums have one order in every kind of step.
#pragma once
#include "common/adapter.cuh"
#include "step/gather.cuh"
#include "step/ring.cuh"

// A block multiplies ROWS rows of A by one token's input, and posts the results. A thread loads AT_ONCE packets of
// each.
template <int ROWS, int AT_ONCE, class Op> DEVICE void shrink_rows(const Op& op, int first_row) {
    const Adapter& adapter = op.phase().adapter;
    const int count = op.phase().matrix.width / 8;
    float sums[ROWS] = {};
#pragma unroll 1
    for (int first = 0; first < count; first += AT_ONCE * THREADS) {
        uint4 weights[AT_ONCE][ROWS] = {};
#pragma unroll
        for (int i = 0; i < AT_ONCE * ROWS; ++i)
            if (const int at = first + i / ROWS * THREADS + gatherer(); at < count)
                weights[i / ROWS][i % ROWS] = fetch(adapter.a + (first_row + i % ROWS) * count + at);
        uint4 packets[AT_ONCE];
        await_packets(op, {(const uint4*)op.input() + first, 8 * (count - first)}, packets);
#pragma unroll
        for (int i = 0; i < AT_ONCE * ROWS; ++i) {
            float w[8];
            float x[8];
            unpack(weights[i / ROWS][i % ROWS], w);
            unpack(packets[i / ROWS], x);
#pragma unroll
            for (int j = 0; j < 8; ++j)
                sums[i % ROWS] = fmaf(w[j], x[j], sums[i % ROWS]);
        }
    }
    float (*warp_sums)[WARPS] = (float (*)[WARPS])scratch();
#pragma unroll
    for (int row = 0; row < ROWS; ++row)
        warp_sums[row][warp_id()] = lane_sum(sums[row]);
    sync_consumers();
    if (warp_id() >= ROWS) return;
    const float sum = lane_sum<WARPS>(warp_sums[warp_id()][lane_id() % WARPS]);
    if (!lane_id()) post_float(op.token_copy(adapter.shrunk) + first_row + warp_id(), sum, op.tag(adapter.tag));
}

// Runs the SHRINK phase of a narrow step. A block takes one row for one token at a time, and asks for its part of B.
template <class Op> OP void shrink(Op op) {
    const Adapter& adapter = op.phase().adapter;
    const BlockTiles block(op.phase());
    if (!warp_id())
        prefetch_range(packets_of_b(adapter, block.first, 0),
                       (block.last - block.first) * adapter.rank * sizeof(uint4));
    for (int item = first_item(); item < adapter.rows * op.step().tokens; item += gridDim.x) {
        if constexpr (!Op::IS_ONE_ROW) op.token = item / adapter.rows;
        shrink_rows<1, MAX_WIDTH / SLICE_WIDTH>(op, item - op.token * adapter.rows);
        sync_consumers();
    }
}

// Adds B (A x) to sums for ROWS rows that lie a pair of tiles apart, times TOKENS tokens from the op's on. The whole
// warp calls it, and each 8 lanes have the rows of one tile. The result lacks any 1 / rms, as the input did.
template <int ROWS, int TOKENS, class Op> DEVICE void expand(const Op& op, int row, float (&sums)[ROWS * TOKENS]) {
    const Adapter& adapter = op.phase().adapter;
    const int place = lane_id() % TILE_ROWS;
    auto tile_of = [&](int i) { return min(row / TILE_ROWS + 2 * i, op.phase().matrix.tiles - 1); };
#pragma unroll 1
    for (int first = 0; first < adapter.rank; first += RANK_UNIT) {
        uint4 weights[ROWS];
#pragma unroll
        for (int i = 0; i < ROWS; ++i)
            weights[i] = fetch(packets_of_b(adapter, tile_of(i), first) + place);
        auto address = [&](int i) {
            const u32* of_token = op.token_copy(adapter.shrunk) + i % TOKENS * (op.step().stride / 4);
            return of_token + first_shrunk(adapter, tile_of(i / TOKENS)) + first + place;
        };
        float shrunk[ROWS * TOKENS];
        if constexpr (Op::IS_WIDE)
            Poll<ROWS * TOKENS>(address).fill(shrunk, 0);  // Unused rows never post theirs.
        else
            await_floats(shrunk, address, op.tag(adapter.tag));
#pragma unroll
        for (int i = 0; i < ROWS * TOKENS; ++i) {
            float w[RANK_UNIT];
            unpack(weights[i / TOKENS], w);
#pragma unroll
            for (int j = 0; j < RANK_UNIT; ++j)
                sums[i] = fmaf(w[j], from_lane(shrunk[i], lane_id() - place + j), sums[i]);
        }
    }
}
