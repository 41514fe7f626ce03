// Applies a matrix's adapter in a narrow step. `wide/adapter.cuh` adds up its sums in the same order.
#pragma once
#include "common/adapter.cuh"
#include "step/gather.cuh"
#include "step/ring.cuh"

DEVICE void add_products(float& sum, uint4 weights, const float (&x)[8]) {
    float w[8];
    unpack(weights, w);
#pragma unroll
    for (int i = 0; i < 8; ++i)
        sum = fmaf(w[i], x[i], sum);
}

// Adds up the warps' sums for one row of A, and posts the result. One warp calls this.
template <class Op> DEVICE void post_shrunk(const Op& op, int row, const float (&warp_sums)[WARPS]) {
    const Adapter& adapter = op.phase().adapter;
    const float sum = lane_sum<WARPS>(warp_sums[lane_id() % WARPS]);
    if (!lane_id()) post_float(op.token_copy(adapter.shrunk) + row, sum, op.tag(adapter.tag));
}

// A block multiplies one row of A by one token's input, and posts the result.
template <class Op> DEVICE void shrink_row(const Op& op, int row) {
    constexpr int PACKETS = MAX_WIDTH / SLICE_WIDTH;
    const int width = op.phase().matrix.width;
    const uint4* source = op.phase().adapter.a + row * (width / 8);
    uint4 weights[PACKETS] = {};
#pragma unroll
    for (int i = 0; i < PACKETS; ++i)
        if (const int at = i * THREADS + gatherer(); at < width / 8) weights[i] = fetch(source + at);
    uint4 packets[PACKETS];
    await_packets(op, {(const uint4*)op.input(), width}, packets);
    float sum = 0;
#pragma unroll
    for (int i = 0; i < PACKETS; ++i) {
        float x[8];
        unpack(packets[i], x);
        add_products(sum, weights[i], x);
    }
    auto& warp_sums = *(float (*)[WARPS])scratch();
    warp_sums[warp_id()] = lane_sum(sum);
    sync_consumers();
    if (!warp_id()) post_shrunk(op, row, warp_sums);
}

// Runs the SHRINK phase. A block takes one row for one token at a time, and asks for its part of B.
template <class Op> OP void shrink(Op op) {
    const Adapter& adapter = op.phase().adapter;
    const BlockTiles block(op.phase());
    if (!warp_id())
        prefetch_range(packets_of_b(adapter, block.first, 0),
                       (block.last - block.first) * adapter.rank * sizeof(uint4));
    for (int item = first_item(); item < adapter.rows * op.step().tokens; item += gridDim.x) {
        if constexpr (!Op::IS_ONE_ROW) op.token = item / adapter.rows;
        shrink_row(op, item - op.token * adapter.rows);
        sync_consumers();
    }
}

// Adds B (A x) to the sums of ROWS rows that lie a pair of tiles apart. The whole warp calls it, and each 8 lanes have
// the rows of one tile. The result lacks any 1 / rms, as the input did.
template <int ROWS, class Op> DEVICE void expand(const Op& op, int row, float (&sums)[ROWS]) {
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
            return op.token_copy(adapter.shrunk) + first_shrunk(adapter, tile_of(i)) + first + place;
        };
        float shrunk[ROWS];
        await_floats(shrunk, address, op.tag(adapter.tag));
#pragma unroll
        for (int i = 0; i < ROWS; ++i) {
            float w[RANK_UNIT];
            unpack(weights[i], w);
#pragma unroll
            for (int j = 0; j < RANK_UNIT; ++j)
                sums[i] = fmaf(w[j], from_lane(shrunk[i], lane_id() - place + j), sums[i]);
        }
    }
}
