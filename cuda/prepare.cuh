// Everything between one product and the next, in one pass with a block to a token: the residual sum and
// norm, or a mixer's gate, then signs and rotation, then the layout that `matmul.cuh` reads.
#pragma once
#include "deltanet.cuh"
#include "hadamard.cuh"
#include "kv.cuh"
#include "matmul.cuh"

struct PrepareScratch {
    uint4 staged[THREADS];
    u32 spare[WARPS][128];
    float sums[WARPS];
};
static_assert(sizeof(PrepareScratch) <= PREPARE_SHARED_BYTES, "gpu_abi.py disagrees");

DEVICE void load_eight(const float* from, float (&x)[8]) {
    const float4 low = ((const float4*)from)[0];
    const float4 high = ((const float4*)from)[1];
    x[0] = low.x;
    x[1] = low.y;
    x[2] = low.z;
    x[3] = low.w;
    x[4] = high.x;
    x[5] = high.y;
    x[6] = high.z;
    x[7] = high.w;
}
DEVICE void store_eight(float* to, const float (&x)[8]) {
    ((float4*)to)[0] = {x[0], x[1], x[2], x[3]};
    ((float4*)to)[1] = {x[4], x[5], x[6], x[7]};
}
template <class Change> DEVICE void combine(float (&x)[8], const float* from, Change change) {
    float other[8];
    load_eight(from, other);
#pragma unroll
    for (int i = 0; i < 8; ++i)
        x[i] = change(x[i], other[i]);
}
DEVICE float sum_of_squares(const float (&x)[8]) {
    float sum = 0;
#pragma unroll
    for (float value : x)
        sum += value * value;
    return sum;
}

// Adds the last product's shares to the token's residual, and returns 1 / rms of it.
DEVICE float update_residual(const Prefill& job, int token, PrepareScratch& shared) {
    const int width = job.step.hidden;
    float squares = 0;
    for (int at = threadIdx.x * 8; at < width; at += THREADS * 8) {
        auto add = [](float a, float b) { return a + b; };
        float x[8] = {};
        for (int share = 0; share < job.shares; ++share)
            combine(x, job.parts + (share * job.tokens + token) * width + at, add);
        combine(x, job.residuals + token * width + at, add);
        store_eight(job.residuals + token * width + at, x);
        if (job.phase.tap != NO_TAP) {
            const Row& row = job.step.table->rows.all[0];
            store_eight(tap_of(job.step, job.phase, row, row.position + token) + at, x);
        }
        squares += sum_of_squares(x);
    }
    shared.sums[warp_id()] = lane_sum(squares);
    sync_consumers();
    return inverse_rms(lane_sum<WARPS>(shared.sums[lane_id() % WARPS]), width, job.step.eps);
}

// Inputs at..at+7 of the next product, before its gain. Whole warps call it; `at` is within the width.
DEVICE void load_source(const Prefill& job, int token, int at, float scale, float (&x)[8]) {
    const Step& step = job.step;
    const float* wide = job.wide + u64(token) * job.stride;
    if (job.source == SWIGLU) return load_eight(wide + at, x);
    if (job.source == MERGE) {
        load_eight(job.parts + token * job.phase.width + at, x);
        if (step.value_type != F16) rotate_lanes<VALUE_ROTATION>(x);
        if (step.gated_queries)
            combine(x, wide + gate_of(step, at), [](float value, float gate) { return value * sigmoid(gate); });
        return;
    }
    if (job.source == DELTA) {
        const int place = at / DELTA_SIZE;
        const int repeats = step.value_heads / step.key_heads;
        const int channel = at % DELTA_SIZE;
        const int head = job.phase.regroup ? place % repeats * step.key_heads + place / repeats : place;
        load_eight(job.parts + token * job.phase.width + head * DELTA_SIZE + channel, x);
        combine(x, wide + delta_source(step, head, 3) + channel,
                [scale = inverse_rms(lane_sum<16>(sum_of_squares(x)), DELTA_SIZE, step.eps)](float value, float z) {
                    return value * scale * silu(z);
                });
        return;
    }
    load_eight(job.residuals + token * step.hidden + at, x);
#pragma unroll
    for (float& value : x)
        value *= scale;
}

DEVICE void prepare_token(const Prefill& job) {
    PrepareScratch& shared = *(PrepareScratch*)shared_memory();
    const Phase& phase = job.phase;
    const int token = job.first + blockIdx.x;
    const int padded = phase.columns * CHUNK_WIDTH;
    const float scale = job.source == RESIDUAL ? update_residual(job, token, shared) : 1;
    for (int first = 0; first < padded; first += THREADS * 8) {
        const int at = first + threadIdx.x * 8;
        const int warp_first = first + warp_id() * 256;
        float x[1][8] = {};
        if (warp_first < phase.width) load_source(job, token, at < phase.width ? at : at % 128, scale, x[0]);
        if (at < phase.width && phase.gain)
            combine(x[0], phase.gain + at, [](float value, float gain) { return value * gain; });
        if (at < phase.width && job.keep_normed) store_eight(job.mixer + token * phase.width + at, x[0]);
        if (phase.rotation) {
            const float* v = x[0];
            sync_consumers();
            shared.staged[threadIdx.x] = {to_bf16_pair(v[0], v[1]), to_bf16_pair(v[2], v[3]), to_bf16_pair(v[4], v[5]),
                                          to_bf16_pair(v[6], v[7])};
            sync_consumers();
            hadamard(shared.staged + threadIdx.x, warp_id(), phase.rotation, x);
        }
#pragma unroll
        for (float& value : x[0])
            value = at < phase.width ? value * rsqrtf(max(phase.rotation, 1)) : 0;
        if (warp_first < padded) store_inputs(job.tiles, blockIdx.x, warp_first, x[0], shared.spare[warp_id()]);
    }
}
