// Computes the delta net's alpha and beta if they are not rows of the packed matrix. These dense gates read the
// matmul's input before its rotation, and each block takes one row. A phase's `gates` are [head][alpha, beta][input].
#pragma once
#include "step/deltanet.cuh"
#include "step/gather.cuh"

constexpr int GATE_PACKETS = MAX_HIDDEN / SLICE_WIDTH;
using GateSums = float[WARPS];

template <class Op> DEVICE int gate_rows(const Op& op) { return 2 * op.step().value_heads; }

// The weights that multiply a gatherer's packets.
struct GateRow {
    float4 weights[GATE_PACKETS][2] = {};

    template <class Op> DEVICE GateRow(const Op& op, int row) {
        const float4* source = (const float4*)(op.phase().gates + row * op.step().hidden) + 2 * gatherer();
#pragma unroll
        for (int i = 0; i < 2 * GATE_PACKETS; ++i)
            if (row < gate_rows(op) && gatherer() + i / 2 * THREADS < op.step().hidden / 8)
                weights[i / 2][i % 2] = __ldcs(source + i / 2 * 2 * THREADS + i % 2);
    }
    // Returns this thread's part of the gate's sum.
    DEVICE float part_of(const uint4 (&packets)[GATE_PACKETS]) const {
        float sum = 0;
#pragma unroll
        for (int i = 0; i < GATE_PACKETS; ++i) {
            float x[8];
            unpack(packets[i], x);
            sum += dot(weights[i][0], {x[0], x[1], x[2], x[3]}, dot(weights[i][1], {x[4], x[5], x[6], x[7]}));
        }
        return sum;
    }
    DEVICE void multiply(const uint4 (&packets)[GATE_PACKETS], GateSums& sums) const {
        sums[warp_id()] = lane_sum(part_of(packets));
    }
};

// Loads a gatherer's packets of an input that is known to have arrived.
template <class Op> DEVICE void load_gate_inputs(const Op& op, uint4 (&packets)[GATE_PACKETS]) {
    const uint4* input = (const uint4*)op.input() + gatherer();
#pragma unroll
    for (int i = 0; i < GATE_PACKETS; ++i) {
        packets[i] = {};
        if (gatherer() + i * THREADS < op.step().hidden / 8) packets[i] = __ldcg(input + i * THREADS);
        packets[i].x &= ~1;
    }
}

// Adds up the warps' sums for one gate, and posts it. One warp calls this.
template <class Op> DEVICE void post_gate(const Op& op, int row, const GateSums& sums, float inverse_rms) {
    const float sum = lane_sum<WARPS>(sums[lane_id() % WARPS]);
    u32* output = op.token_copy((u32*)op.phase().output) + gate_index(op.step(), row / 2, row % 2);
    if (!lane_id()) post_float(output, sum * inverse_rms, op.tag(op.phase().output_tag));
}

// Posts one gate for up to STEP_ROWS tokens, from `first` on. A warp calls `inverse_rms` with the op of its token.
template <class Op, class InverseRms> DEVICE void post_gate_row(const Op& first, int row, InverseRms inverse_rms) {
    const Step& step = first.step();
    GateSums* sums = (GateSums*)scratch();
    const GateRow weights(first, row);
    sync_consumers();  // After this, the block has seen all of the input arrive.
#pragma unroll 4
    for (int token = 0; token < STEP_ROWS; ++token) {
        uint4 packets[GATE_PACKETS];
        load_gate_inputs(first.at(min(first.token + token, step.tokens - 1)), packets);
        weights.multiply(packets, sums[token]);
    }
    sync_consumers();
    const Op op = first.at(first.token + warp_id());
    if (warp_id() < STEP_ROWS && op.token < step.tokens) post_gate(op, row, sums[warp_id()], inverse_rms(op));
}
