// One gated delta-net step: conv, recurrence, norm and gate, a block to a value head.
// The input holds q, k, v, z, then alpha and beta. Thread t first takes
// channel t % 128 of q, k, v or z, and then, with 7 neighbours, two rows of the state.
#pragma once
#include "ring.cuh"

struct DeltaScratch {
    float4 vectors[3][DELTA_SIZE / 4];  // q, k, v
    float4 output[DELTA_SIZE / 4];
    float decay, beta;
};

DEVICE int gate_index(const Step& step, int head, int is_beta) {
    return 2 * (step.key_heads + step.value_heads) * DELTA_SIZE + is_beta * ((step.value_heads + 7) & ~7) + head;
}

DEVICE int conv_width(const Step& step) { return (2 * step.key_heads + step.value_heads) * DELTA_SIZE; }

// The input channel of a head's q, k, v or z (parts 0 to 3), and where the head's output goes.
DEVICE int delta_source(const Step& step, int head, int part) {
    return DELTA_SIZE * (part < 2 ? part * step.key_heads + head % step.key_heads : 2 * step.key_heads + (part - 2) * step.value_heads + head);
}
DEVICE int delta_target(const Step& step, const Phase& phase, int head) {
    return DELTA_SIZE * (phase.regroup ? head % step.key_heads * (step.value_heads / step.key_heads) + head / step.key_heads : head);
}

DEVICE float decay_of(float alpha, float rate) {
    return fast_exp2(LOG2_E * rate * (alpha > 20 ? alpha : log1pf(fast_exp2(LOG2_E * alpha))));
}
DEVICE float4 updated(float4 state, float decay, float change, float4 key) {
    return {fmaf(change, key.x, decay * state.x), fmaf(change, key.y, decay * state.y), fmaf(change, key.z, decay * state.z), fmaf(change, key.w, decay * state.w)};
}

// Alpha and beta where they are not rows of the packed product: they read the norm's output unrotated.
// The first blocks do this while the last ones load their states. `table` is [head][alpha, beta][input].
OP void gates(Now now) {
    const Step& step = now.step();
    const Phase& phase = now.phase();
    float(*sums)[WARPS] = (float(*)[WARPS])scratch();
    for (int head = blockIdx.x; head < step.value_heads; head += gridDim.x) {
        float4 weights[2][4] = {};
        uint4 packets[2] = {};
#pragma unroll
        for (int i = 0; i < 2; ++i) {
            const int at = threadIdx.x + i * THREADS;
            if (at >= step.hidden / 8) continue;
#pragma unroll
            for (int j = 0; j < 4; ++j) weights[i][j] = fetch((const float4*)(phase.table + (2 * head + j / 2) * step.hidden) + 2 * at + j % 2);
            packets[i] = peek(step.stream + at);  // this block has just seen it arrive
        }
        float sum[2] = {};
#pragma unroll
        for (int i = 0; i < 2; ++i) {
            float x[8];
            packets[i].x &= ~1;
            unpack(packets[i], x);
#pragma unroll
            for (int j = 0; j < 2; ++j) sum[j] += dot(weights[i][2 * j], {x[0], x[1], x[2], x[3]}, dot(weights[i][2 * j + 1], {x[4], x[5], x[6], x[7]}));
        }
        now.mark(1);
        sums[0][warp_id()] = lane_sum(sum[0]), sums[1][warp_id()] = lane_sum(sum[1]);
        sync_consumers();
        if (!warp_id()) {
            const float total = lane_sum<WARPS>(sums[lane_id() / WARPS][lane_id() % WARPS]);
            // Alone in its kernel, this phase has no product before it to leave the factor.
            const float scale = now.index > step.first ? header().inverse_rms : await_inverse_rms(step, now.tag(phase.stream_tag));
            if (lane_id() % WARPS == 0) post_float((u32*)phase.input + gate_index(step, head, lane_id() / WARPS), total * scale, now.tag(phase.input_tag));
        }
        sync_consumers();
    }
}

OP void delta_head(Now now, int head) {
    const Step& step = now.step();
    const Phase& phase = now.phase();
    DeltaScratch& shared = *(DeltaScratch*)scratch();
    const int part = threadIdx.x / DELTA_SIZE, channel = threadIdx.x % DELTA_SIZE;
    const int source = delta_source(step, head, part) + channel, target = delta_target(step, phase, head) + channel;
    const bool is_z = part == 3;

    // Heads that share q and k each keep their own history of them, so none reads what another writes.
    float4* history = (float4*)phase.history + head * 3 * DELTA_SIZE + threadIdx.x;
    float4 taps = {}, past = {};
    float gain = 0, rate = 0, bias = 0;
    if (is_z) {
        gain = fetch(phase.gain + target);
        rate = fetch(phase.table + 4 * conv_width(step) + head), bias = fetch(phase.table + 4 * conv_width(step) + step.value_heads + head);
    } else {
        taps = fetch((const float4*)phase.table + source), past = fetch(history);
    }
    float4* state = (float4*)phase.state + (head * DELTA_SIZE + threadIdx.x / 8 * 2) * (DELTA_SIZE / 4) + threadIdx.x % 8;
    float4 s[2][4];
#pragma unroll
    for (int i = 0; i < 8; ++i) s[i / 4][i % 4] = fetch(state + 8 * i);

    // The z threads also wait for alpha or beta, by lane.
    const u32* input = (const u32*)phase.input;
    const int gate = gate_index(step, head, channel % 2);
    float raw[2];
    await_floats(raw, input + source, is_z ? gate - source : 0, now.tag(phase.input_tag));
    now.mark(1);
    if (!is_z) {
        past.w = raw[0];
        ((float*)shared.vectors)[threadIdx.x] = silu(dot(taps, past));
        __stcs(history, {past.y, past.z, past.w, 0});
    } else if (channel < 2) {
        (channel ? shared.beta : shared.decay) = channel ? sigmoid(raw[1]) : decay_of(raw[1] + bias, rate);
    }
    sync_consumers();
    now.mark(2);

    // The output needs only S k, S q and k . q, so the state's update waits until it is posted.
    float4 k[4];
    float sk[2] = {}, sq[2] = {};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        const float4 q = shared.vectors[0][8 * i + threadIdx.x % 8];
        k[i] = shared.vectors[1][8 * i + threadIdx.x % 8];
#pragma unroll
        for (int r = 0; r < 2; ++r) sk[r] = dot(s[r][i], k[i], sk[r]), sq[r] = dot(s[r][i], q, sq[r]);
    }
    const float4 lane_q = shared.vectors[0][lane_id()], lane_k = shared.vectors[1][lane_id()];
    const float q_scale = rsqrtf((lane_sum(dot(lane_q, lane_q)) + step.eps) * DELTA_SIZE);
    const float k_scale = rsqrtf(lane_sum(dot(lane_k, lane_k)) + step.eps), overlap = lane_sum(dot(lane_q, lane_k));
    const float decay = shared.decay;
    float change[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
        const int row = threadIdx.x / 8 * 2 + r;
        change[r] = shared.beta * (((float*)shared.vectors[2])[row] - decay * k_scale * lane_sum<8>(sk[r])) * k_scale;
        const float output = (decay * lane_sum<8>(sq[r]) + change[r] * overlap) * q_scale;
        if (threadIdx.x % 8 == 0) ((float*)shared.output)[row] = output;
    }
    sync_consumers();
    now.mark(3);

    if (is_z) {
        const float4 four = shared.output[lane_id()];
        const float scale = rsqrtf(lane_sum(dot(four, four)) * (1.f / DELTA_SIZE) + step.eps);
        post_packet((uint4*)phase.output, target, ((float*)shared.output)[channel] * scale * (gain * silu(raw[0])), now.tag(phase.output_tag), true);
    }
    sync_consumers();  // the packets must not queue behind the state
#pragma unroll
    for (int i = 0; i < 8; ++i) __stcs(state + 8 * i, updated(s[i / 4][i % 4], decay, change[i / 4], k[i % 4]));
}

DEVICE void delta(const Now& now) {
    for (int head = first_job(); head < now.step().value_heads; head += gridDim.x) delta_head(now, head);
}
