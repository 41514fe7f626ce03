// Everything between one product and the next, with a block to a token: the residual sum or a mixer's gate, then
// gain and rotation, then the form that the product reads. A norm's 1 / rms is left for after the product.
#pragma once
#include "common/hadamard.cuh"
#include "common/kv.cuh"
#include "step/deltanet.cuh"
#if TIER >= 90
#include "prompt/product_warpgroup.cuh"
#else
#include "prompt/product_grouped.cuh"
#endif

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
DEVICE float sum_of_squares(const float (&x)[8]) {
    float sum = 0;
#pragma unroll
    for (float value : x)
        sum += value * value;
    return sum;
}

// Adds the last product's shares to channels at..at+7 of the token's residual.
DEVICE void update_residual(const Prefill& job, int token, int at, float (&x)[8]) {
    constexpr int AT_ONCE = 3;
    const int width = job.step.hidden;
    float old[8];
    load_eight(job.residuals + token * width + at, old);
    for (int first = 0; first < job.shares; first += AT_ONCE) {
        float parts[AT_ONCE][8] = {};
#pragma unroll
        for (int i = 0; i < AT_ONCE; ++i)
            if (first + i < job.shares)
                load_eight(job.parts + ((first + i) * job.tokens + token) * width + at, parts[i]);
#pragma unroll
        for (int i = 0; i < 8 * AT_ONCE; ++i)
            x[i % 8] += parts[i / 8][i % 8];
    }
#pragma unroll
    for (int i = 0; i < 8; ++i)
        x[i] += old[i];
    store_eight(job.residuals + token * width + at, x);
    if (job.phase.tap == NO_TAP) return;
    const Row& row = job.step.table->rows.all[0];
    store_eight(tap_of(job.step, job.phase, row, row.position + token) + at, x);
}

// Channels at..at+7 of a mixer's output, after its gate. Whole warps call it; `at` is within the width.
DEVICE void load_mixed(const Prefill& job, int token, int at, float (&x)[8]) {
    const Step& step = job.step;
    const float* wide = job.wide + u64(token) * job.stride;
    if (job.source == MERGE) {
        load_eight(job.parts + token * job.phase.width + at, x);
        if (step.value_type != F16) rotate_lanes<VALUE_ROTATION>(x);
        if (!step.gated_queries) return;
        float gates[8];
        load_eight(wide + gate_of(step, at), gates);
#pragma unroll
        for (int i = 0; i < 8; ++i)
            x[i] *= sigmoid(gates[i]);
        return;
    }
    const int place = at / DELTA_SIZE;
    const int repeats = step.value_heads / step.key_heads;
    const int channel = at % DELTA_SIZE;
    const int head = job.phase.regroup ? place % repeats * step.key_heads + place / repeats : place;
    float z[8];
    load_eight(job.parts + token * job.phase.width + head * DELTA_SIZE + channel, x);
    load_eight(wide + delta_source(step, head, 3) + channel, z);
    const float scale = inverse_rms(lane_sum<16>(sum_of_squares(x)), DELTA_SIZE, step.eps);
#pragma unroll
    for (int i = 0; i < 8; ++i)
        x[i] = x[i] * scale * silu(z[i]);
}

DEVICE uint4 to_packet(const float (&x)[8]) {
    return {to_bf16_pair(x[0], x[1]), to_bf16_pair(x[2], x[3]), to_bf16_pair(x[4], x[5]), to_bf16_pair(x[6], x[7])};
}

// Fills the packets from `load` and the gain, with AT_ONCE loads in flight.
template <int AT_ONCE, class Load> DEVICE void stage_inputs(const Phase& phase, uint4* packets, Load load) {
    const int padded = phase.columns * CHUNK_WIDTH;
    for (int first = threadIdx.x * 8; first < padded; first += AT_ONCE * PREPARE_THREADS * 8) {
        float x[AT_ONCE][8] = {};
        float gains[AT_ONCE][8];
#pragma unroll
        for (int i = 0; i < AT_ONCE; ++i) {
            const int at = first + i * PREPARE_THREADS * 8;
            if (at < phase.width && phase.gain) load_eight(phase.gain + at, gains[i]);
            load(at, x[i]);
        }
#pragma unroll
        for (int i = 0; i < AT_ONCE; ++i) {
            const int at = first + i * PREPARE_THREADS * 8;
#pragma unroll
            for (int j = 0; j < 8; ++j)
                x[i][j] *= phase.gain ? gains[i][j] : 1;
            if (at < padded) packets[at / 8] = at < phase.width ? to_packet(x[i]) : uint4{};
        }
    }
}

// Returns the factor that the norm owes.
DEVICE float stage_source(const Prefill& job, int token, PrepareScratch& shared) {
    const int width = job.phase.width;
    float squares = 0;
    if (job.source == RESIDUAL)
        stage_inputs<1>(job.phase, shared.packets, [&](int at, float (&x)[8]) {
            if (at < width) update_residual(job, token, at, x);
            squares += sum_of_squares(x);
        });
    else if (job.source == SWIGLU)
        stage_inputs<3>(job.phase, shared.packets, [&](int at, float (&x)[8]) {
            if (at < width) load_eight(job.wide + u64(token) * job.stride + at, x);
        });
    else
        stage_inputs<1>(job.phase, shared.packets,
                        [&](int at, float (&x)[8]) { load_mixed(job, token, at < width ? at : at % 128, x); });
    shared.sums[warp_id()] = lane_sum(squares);
    __syncthreads();
    squares = lane_sum<PREPARE_WARPS>(shared.sums[lane_id() % PREPARE_WARPS]);
    return job.source == RESIDUAL ? inverse_rms(squares, width, job.step.eps) : 1;
}

DEVICE void keep_normed(const Prefill& job, int token, const uint4* packets, float scale) {
    for (int i = threadIdx.x; i < job.phase.width / 8; i += PREPARE_THREADS) {
        auto pair = [&](int j) {
            const u32 word = word_of(packets[i], j);
            return to_half_pair(low_bf16(word) * scale, high_bf16(word) * scale);
        };
        ((uint4*)job.mixer)[token * (job.phase.width / 8) + i] = {pair(0), pair(1), pair(2), pair(3)};
    }
}

// In place, and unnormalised. The widest block is two packets a thread.
DEVICE void rotate_packets(const Phase& phase, uint4* packets) {
    constexpr int AT_ONCE = SLICE_WIDTH / 8 / PREPARE_THREADS;
    const int count = phase.width / 8;
    for (int first = 0; first < count; first += SLICE_WIDTH / 8) {
        float x[AT_ONCE][1][8];
        auto own = [&](int i) { return first + i * PREPARE_THREADS + int(threadIdx.x); };
#pragma unroll
        for (int i = 0; i < AT_ONCE; ++i)
            if (own(i) < count) hadamard(packets + own(i), 1, own(i) / 32, phase.rotation, x[i]);
        __syncthreads();
#pragma unroll
        for (int i = 0; i < AT_ONCE; ++i)
            if (own(i) < count) packets[own(i)] = to_packet(x[i][0]);
    }
    __syncthreads();
}

DEVICE void prepare_token(const Prefill& job) {
    PrepareScratch& shared = *(PrepareScratch*)shared_memory();
    const int token = job.first + blockIdx.x;
    float scale = stage_source(job, token, shared);
    if (job.keep_normed) keep_normed(job, token, shared.packets, scale);
    if (job.phase.rotation) {
        rotate_packets(job.phase, shared.packets);
        scale *= rsqrtf(job.phase.rotation);
    }
    scale *= store_inputs(job, blockIdx.x, shared);
    if (!threadIdx.x) job.token_scales[blockIdx.x] = scale;
}
