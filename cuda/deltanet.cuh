// One gated delta-net step: conv, recurrence, norm and gate, a block to a value head.
// The input holds q, k, v, z, then alpha and beta unless `gates` has their rows. Thread t first takes
// channel t % 128 of q, k, v or z, and then, with 7 neighbours, two rows of the state.
#pragma once
#include "ring.cuh"

struct DeltaScratch {
    float4 vectors[3][DELTA_SIZE / 4];  // q, k, v
    float4 output[DELTA_SIZE / 4];
    float gates[2][WARPS];
    float decay, beta;
};

// Leaves each warp's share of alpha and beta, which read the norm's output before any rotation.
DEVICE void dense_gates(const Now& now, int head, DeltaScratch& shared) {
    const Step& step = now.step();
    const u32 tag = now.tag(now.phase().stream_tag);
    InverseRms rms;
    rms.request(now);
    float sums[2] = {};
    for (int i = threadIdx.x; i < step.hidden / 8; i += THREADS) {
        float4 weights[2][2];
#pragma unroll
        for (int j = 0; j < 4; ++j)
            weights[j / 2][j % 2] = fetch((const float4*)(now.phase().gates + (j / 2 * step.value_heads + head) * step.hidden) + 2 * i + j % 2);
        uint4 packet;
        for (Patience patience; stale((packet = peek(step.stream + i)).x, tag);) patience.spend();
        packet.x &= ~1;
        float x[8];
        unpack(packet, x);
#pragma unroll
        for (int j = 0; j < 2; ++j) sums[j] += dot(weights[j][0], {x[0], x[1], x[2], x[3]}, dot(weights[j][1], {x[4], x[5], x[6], x[7]}));
    }
    rms.reduce(now);
#pragma unroll
    for (int j = 0; j < 2; ++j) {
        const float sum = lane_sum(sums[j]);
        if (!lane_id()) shared.gates[j][warp_id()] = sum;
    }
    sync_consumers();
}

OP void delta_head(Now now, int head) {
    const Step& step = now.step();
    const Phase& phase = now.phase();
    DeltaScratch& shared = *(DeltaScratch*)scratch();
    const int key_head = head % step.key_heads, part = threadIdx.x / DELTA_SIZE, channel = threadIdx.x % DELTA_SIZE;
    const int conv_width = (2 * step.key_heads + step.value_heads) * DELTA_SIZE;
    const int source = channel + DELTA_SIZE * (part < 2 ? part * step.key_heads + key_head : 2 * step.key_heads + (part - 2) * step.value_heads + head);
    const int target = channel + DELTA_SIZE * (phase.regroup ? key_head * (step.value_heads / step.key_heads) + head / step.key_heads : head);
    const bool is_z = part == 3;

    // Heads that share q and k each keep their own history of them, so none reads what another writes.
    float4* history = (float4*)phase.history + head * 3 * DELTA_SIZE + threadIdx.x;
    float4 taps = {}, past = {};
    float gain = 0, rate = 0, bias = 0;
    if (is_z) {
        gain = fetch(phase.gain + target);
        rate = fetch(phase.table + 4 * conv_width + head), bias = fetch(phase.table + 4 * conv_width + step.value_heads + head);
    } else {
        taps = fetch((const float4*)phase.table + source), past = fetch(history);
    }
    float4* state = (float4*)phase.state + (head * DELTA_SIZE + threadIdx.x / 8 * 2) * (DELTA_SIZE / 4) + threadIdx.x % 8;
    float4 s[2][4];
#pragma unroll
    for (int i = 0; i < 8; ++i) s[i / 4][i % 4] = fetch(state + 8 * i);
    if (phase.gates) dense_gates(now, head, shared);

    // The z threads also wait for alpha or beta, by lane.
    const u32* input = (const u32*)phase.input;
    const int gate = conv_width + step.value_heads * DELTA_SIZE + channel % 2 * ((step.value_heads + 7) & ~7) + head;
    float raw[2];
    await_floats(raw, input + source, is_z && !phase.gates ? gate - source : 0, now.tag(phase.input_tag));
    now.mark(1);
    if (!is_z) {
        past.w = raw[0];
        ((float*)shared.vectors)[threadIdx.x] = silu(dot(taps, past));
        __stcs(history, {past.y, past.z, past.w, 0});
    } else if (channel < 2) {
        const float x = phase.gates ? InverseRms::total(shared.gates[channel]) * InverseRms::value(now) : raw[1];
        const float softplus = x + bias > 20 ? x + bias : log1pf(fast_exp2(LOG2_E * (x + bias)));
        (channel ? shared.beta : shared.decay) = channel ? sigmoid(x) : fast_exp2(LOG2_E * rate * softplus);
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
    for (int i = 0; i < 8; ++i) {
        const float4 old = s[i / 4][i % 4], key = k[i % 4];
        const float e = change[i / 4];
        __stcs(state + 8 * i, {fmaf(e, key.x, decay * old.x), fmaf(e, key.y, decay * old.y), fmaf(e, key.z, decay * old.z), fmaf(e, key.w, decay * old.w)});
    }
}

DEVICE void delta(const Now& now) {
    for (int head = first_job(); head < now.step().value_heads; head += gridDim.x) delta_head(now, head);
}
