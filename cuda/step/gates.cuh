// Alpha and beta where they are not rows of the packed product: they read its input unrotated, a block to a row.
// The product's `constants` are [head][alpha, beta][input].
#pragma once
#include "step/deltanet.cuh"
#include "step/gather.cuh"

constexpr int GATE_PACKETS = MAX_HIDDEN / SLICE_WIDTH;
using GateSums = float[WARPS];

DEVICE int gate_rows(const Now& now) { return 2 * now.step().value_heads; }

// The weights that face a gatherer's packets.
struct GateRow {
    float4 weights[GATE_PACKETS][2] = {};

    DEVICE GateRow(const Now& now, int row) {
        const float4* own = (const float4*)(now.phase().constants + row * now.step().hidden) + 2 * gatherer();
#pragma unroll
        for (int i = 0; i < 2 * GATE_PACKETS; ++i)
            if (row < gate_rows(now) && gatherer() + i / 2 * THREADS < now.step().hidden / 8)
                weights[i / 2][i % 2] = __ldcs(own + i / 2 * 2 * THREADS + i % 2);
    }
    DEVICE void multiply(const uint4 (&packets)[GATE_PACKETS], GateSums& sums) const {
        float sum = 0;
#pragma unroll
        for (int i = 0; i < GATE_PACKETS; ++i) {
            float x[8];
            unpack(packets[i], x);
            sum += dot(weights[i][0], {x[0], x[1], x[2], x[3]}, dot(weights[i][1], {x[4], x[5], x[6], x[7]}));
        }
        sums[warp_id()] = lane_sum(sum);
    }
};

// One warp's work.
DEVICE void post_gate(const Now& now, int row, const GateSums& sums, float inverse_rms) {
    const float sum = lane_sum<WARPS>(sums[lane_id() % WARPS]);
    u32* output = now.own((u32*)now.phase().output) + gate_index(now.step(), row / 2, row % 2);
    if (!lane_id()) post_float(output, sum * inverse_rms, now.tag(now.phase().output_tag));
}
