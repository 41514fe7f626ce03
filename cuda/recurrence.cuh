// The delta net over a prompt's tokens. `mixer` holds for each token the normalised q and k, v, then decay and beta by
// head.
#pragma once
#include "deltanet.cuh"

DEVICE int mixer_stride(const Step& step) { return conv_width(step) + ((2 * step.value_heads + 3) & ~3); }

DEVICE float4* in_state(const Prefill& job, int offset) {
    return (float4*)(job.step.table->rows.all[0].state + offset);
}

// Alpha and beta from dense rows: a warp takes 8 tokens and 4 heads.
DEVICE void prefill_gates(const Prefill& job) {
    const Step& step = job.step;
    const int blocks = (step.value_heads + 3) / 4;
    const int index = blockIdx.x * SMALL_WARPS + warp_id();
    const int token = index / blocks * 8;
    const int row = index % blocks * 8;
    const int width = step.hidden / 4;
    if (token >= job.tokens) return;
    float sums[8][8] = {};
    for (int at = lane_id(); at < width; at += 32) {
        float4 x[8];
        float4 w[8];
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            x[i] = ((const float4*)job.mixer)[min(token + i, job.tokens - 1) * width + at];
            w[i] = ((const float4*)job.phase.constants)[min(row + i, 2 * step.value_heads - 1) * width + at];
        }
#pragma unroll
        for (int i = 0; i < 64; ++i)
            sums[i / 8][i % 8] = dot(x[i / 8], w[i % 8], sums[i / 8][i % 8]);
    }
#pragma unroll
    for (int i = 0; i < 64; ++i) {
        const float sum = lane_sum(sums[i / 8][i % 8]);
        const int t = token + i / 8;
        const int r = row + i % 8;
        if (lane_id() == i % 32 && t < job.tokens && r < 2 * step.value_heads)
            job.wide[u64(t) * job.stride + gate_index(step, r / 2, r % 2)] = sum;
    }
}

// A warp takes one head of q, k or v, four channels to a lane, for CONV_RUN tokens.
DEVICE void prefill_conv(const Prefill& job) {
    const Step& step = job.step;
    const int slots = conv_width(step) / DELTA_SIZE;
    const int index = blockIdx.x * SMALL_WARPS + warp_id();
    const int slot = index % slots;
    const int first = index / slots * CONV_RUN;
    if (first >= job.tokens) return;
    const int part = min(slot / step.key_heads, 2);
    const int head = slot - part * step.key_heads;
    const int channel = slot * DELTA_SIZE + 4 * lane_id();
    const float4* history = in_state(job, job.phase.history) + (head * 3 + part) * DELTA_SIZE + 4 * lane_id();
    float raw[CONV_RUN + 3][4];
#pragma unroll
    for (int i = 0; i < CONV_RUN + 3; ++i) {
        if (first == 0 && i < 3)
            for (int c = 0; c < 4; ++c)
                raw[i][c] = ((const float*)(history + c))[i];
        else
            *(float4*)raw[i] =
                *(const float4*)(job.wide + u64(min(first + i - 3, job.tokens - 1)) * job.stride + channel);
    }
    float4 kernel[4];
#pragma unroll
    for (int c = 0; c < 4; ++c)
        kernel[c] = ((const float4*)job.phase.constants)[channel + c];
#pragma unroll
    for (int t = 0; t < CONV_RUN; ++t) {
        auto conv = [&](int c) {
            return silu(dot(kernel[c], {raw[t][c], raw[t + 1][c], raw[t + 2][c], raw[t + 3][c]}));
        };
        const float4 y = {conv(0), conv(1), conv(2), conv(3)};
        const float scale = part == 2 ? 1 : rsqrtf((lane_sum(dot(y, y)) + step.eps) * (part ? 1 : DELTA_SIZE));
        if (first + t < job.tokens)
            *(float4*)(job.mixer + (first + t) * mixer_stride(step) + channel) = {y.x * scale, y.y * scale, y.z * scale,
                                                                                  y.w * scale};
    }
    if (const int token = first + lane_id(); part == 2 && lane_id() < CONV_RUN && token < job.tokens) {
        const float* wide = job.wide + u64(token) * job.stride;
        const float* rates = job.phase.constants + CONV_KERNEL * conv_width(step);
        const float decay = decay_of(wide[gate_index(step, head, 0)] + rates[step.value_heads + head], rates[head]);
        ((float2*)(job.mixer + token * mixer_stride(step) + conv_width(step)))[head] = {
            decay, sigmoid(wide[gate_index(step, head, 1)])};
    }
}

constexpr int RECUR_RUN = 16;
constexpr int RECUR_THREADS = RECUR_ROWS * 4;

struct RecurScratch {
    float4 qk[2][RECUR_RUN][2 * DELTA_SIZE / 4];
    float2 values[2][RECUR_RUN][RECUR_ROWS / 2];
    float2 gates[2][RECUR_RUN];
};

static_assert(sizeof(RecurScratch) <= RECUR_SHARED_BYTES, "gpu_abi.py disagrees");

// Rows of the state do not mix, so a block keeps RECUR_ROWS of them in registers for all the tokens:
// two rows to 8 lanes. The next run of tokens is in flight while it works on one.
DEVICE void prefill_recur(const Prefill& job) {
    constexpr int QK_LOADS = RECUR_RUN * 64 / RECUR_THREADS;
    RecurScratch& shared = *(RecurScratch*)shared_memory();
    const Step& step = job.step;
    const int head = blockIdx.x / (DELTA_SIZE / RECUR_ROWS);
    const int first_row = blockIdx.x % (DELTA_SIZE / RECUR_ROWS) * RECUR_ROWS;
    const int part = row_part();
    const int pair = row_pair();
    const int stride = mixer_stride(step);
    float4* state =
        in_state(job, job.phase.state) + (head * DELTA_SIZE + first_row + 2 * pair) * (DELTA_SIZE / 4) + part;
    float4 s[2][4];
    float4 qk[QK_LOADS];
    float4 values;
    float2 gates;
#pragma unroll
    for (int i = 0; i < 8; ++i)
        s[i / 4][i % 4] = state[8 * i];
    const int qk_source = delta_source(step, head, threadIdx.x / 32 % 2) + 4 * lane_id();
    const int value_source = delta_source(step, head, 2) + first_row;
    auto request = [&](int first) {
        auto row = [&](int t) { return job.mixer + min(first + t, job.tokens - 1) * stride; };
#pragma unroll
        for (int i = 0; i < QK_LOADS; ++i)
            qk[i] = *(const float4*)(row((threadIdx.x + i * RECUR_THREADS) / 64) + qk_source);
        values = ((const float4*)(row(threadIdx.x / (RECUR_ROWS / 4)) + value_source))[threadIdx.x % (RECUR_ROWS / 4)];
        gates = ((const float2*)(row(threadIdx.x % RECUR_RUN) + conv_width(step)))[head];
    };
    request(0);
    float* output = job.parts + head * DELTA_SIZE + first_row + 2 * pair + part % 2;
    for (int first = 0, side = 0; first < job.tokens; first += RECUR_RUN, side ^= 1) {
#pragma unroll
        for (int i = 0; i < QK_LOADS; ++i)
            shared.qk[side][0][threadIdx.x + i * RECUR_THREADS] = qk[i];
        ((float4*)shared.values[side])[threadIdx.x] = values;
        constexpr float2 NO_CHANGE = {1, 0};
        if (threadIdx.x < RECUR_RUN)
            shared.gates[side][threadIdx.x] = first + threadIdx.x < job.tokens ? gates : NO_CHANGE;
        __syncthreads();
        request(first + RECUR_RUN);
        auto advance = [&](int t) {
            const float2 gate = shared.gates[side][t];
            const float2 value = shared.values[side][t][pair];
            float4 k[4];
            float sk[2][2] = {};  // two chains each
            float sq[2][2] = {};
#pragma unroll
            for (int i = 0; i < 4; ++i)
                k[i] = shared.qk[side][t][32 + 8 * i + part];
#pragma unroll
            for (int i = 0; i < 8; ++i)
                sk[i / 4][i % 2] = dot(s[i / 4][i % 4], k[i % 4], sk[i / 4][i % 2]);
#pragma unroll
            for (int r = 0; r < 2; ++r) {
                const float change = gate.y * ((r ? value.y : value.x) - gate.x * sum_parts(sk[r][0] + sk[r][1]));
#pragma unroll
                for (int i = 0; i < 4; ++i) {
                    s[r][i] = updated(s[r][i], gate.x, change, k[i]);
                    sq[r][i % 2] = dot(s[r][i], shared.qk[side][t][8 * i + part], sq[r][i % 2]);
                }
            }
            return trade(sq[0][0] + sq[0][1], sq[1][0] + sq[1][1], 2);
        };
        // Four tokens' outputs are added up together, off the path from one state to the next.
#pragma unroll 1
        for (int t = 0; t < min(RECUR_RUN, job.tokens - first); t += 4) {
            const float sums[4] = {advance(t), advance(t + 1), advance(t + 2), advance(t + 3)};
            const float sum = trade(trade(sums[0], sums[1], 4), trade(sums[2], sums[3], 4), 8);
            if (first + t + part / 2 < job.tokens) output[(first + t + part / 2) * step.value_heads * DELTA_SIZE] = sum;
        }
    }
#pragma unroll
    for (int i = 0; i < 8; ++i)
        state[8 * i] = s[i / 4][i % 4];

    // The conv has read the old history by now.
    if (threadIdx.x < 3 * RECUR_ROWS) {
        const int which = threadIdx.x / RECUR_ROWS;
        const int channel = first_row + threadIdx.x % RECUR_ROWS;
        float4& history = in_state(job, job.phase.history)[(head * 3 + which) * DELTA_SIZE + channel];
        for (int t = max(0, job.tokens - 3); t < job.tokens; ++t)
            history = {history.y, history.z, job.wide[u64(t) * job.stride + delta_source(step, head, which) + channel],
                       0};
    }
}
