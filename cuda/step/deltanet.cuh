// One gated delta-net step: conv, recurrence, norm and gate, a block to a value head.
// The input holds q, k, v, z, then alpha and beta. Thread t first takes
// channel t % 128 of q, k, v or z, and then, with 7 others, two rows of the state.
#pragma once
#include "step/ring.cuh"

static_assert(THREADS == 4 * DELTA_SIZE && CONV_KERNEL == 4, "a thread to a channel, a float4 to its conv");

template <int TOKENS> struct DeltaScratch {
    float4 vectors[TOKENS][4][DELTA_SIZE / 4];  // q, k, v and then the output, and what multiplies that
    float4 norms[TOKENS];
    float gates[TOKENS][2];  // decay, beta
};
static_assert(sizeof(DeltaScratch<STEP_ROWS>) <= MIXER_BYTES, "the ring would overlap");

// What verifying a token leaves for a head, so that the tokens which are kept can be replayed.
struct DeltaLog {
    float inputs[3 * DELTA_SIZE];  // of the conv
    float4 key[DELTA_SIZE / 4];
    float change[DELTA_SIZE];
    float decay;
};
static_assert(sizeof(DeltaLog) == DELTA_LOG_BYTES, "gpu/abi.py disagrees");

DEVICE int gate_index(const Shape& shape, int head, int is_beta) {
    return 2 * (shape.key_heads + shape.value_heads) * DELTA_SIZE + is_beta * ((shape.value_heads + 7) & ~7) + head;
}

DEVICE int conv_width(const Shape& shape) { return (2 * shape.key_heads + shape.value_heads) * DELTA_SIZE; }

// The input channel of a head's q, k, v or z (parts 0 to 3), and where the head's output goes.
DEVICE int delta_source(const Shape& shape, int head, int part) {
    return DELTA_SIZE * (part < 2 ? part * shape.key_heads + small_remainder(head, shape.key_heads)
                                  : 2 * shape.key_heads + (part - 2) * shape.value_heads + head);
}
DEVICE int delta_target(const Step& step, const Phase& phase, int head) {
    const int regrouped = small_remainder(head, step.key_heads) * small_quotient(step.value_heads, step.key_heads) +
                          small_quotient(head, step.key_heads);
    return DELTA_SIZE * (phase.delta.regroup ? regrouped : head);
}

// A thread holds every 8th float4 of two rows of the state. Neighbouring lanes take the same channels of
// different rows, which halves the cost of reading q and k from shared memory.
DEVICE int row_part() { return threadIdx.x / 2 % 8; }
DEVICE int row_pair() { return threadIdx.x / 16 * 2 + threadIdx.x % 2; }
DEVICE float sum_parts(float v) {
#pragma unroll
    for (int mask = 8; mask > 1; mask /= 2)
        v += swap_lanes(v, mask);
    return v;
}

DEVICE float decay_of(float alpha, float rate) {
    return fast_exp2(rate * (LOG2_E * (alpha > 20 ? alpha : log1pf(fast_exp2(LOG2_E * alpha)))));
}
DEVICE float4 updated(float4 state, float decay, float change, float4 key) {
    return {fmaf(change, key.x, decay * state.x), fmaf(change, key.y, decay * state.y),
            fmaf(change, key.z, decay * state.z), fmaf(change, key.w, decay * state.w)};
}

DEVICE float4* state_of(const Row& row, const Phase& phase, int head, int pair) {
    return (float4*)(row.state + phase.delta.state) + (head * DELTA_SIZE + pair * 2) * (DELTA_SIZE / 4) + row_part();
}
// Heads that share q and k each keep their own history of them, so none reads what another writes.
DEVICE float4* history_of(const Row& row, const Phase& phase, int head) {
    return (float4*)(row.state + phase.delta.history) + head * 3 * DELTA_SIZE + threadIdx.x;
}

// A thread's two rows of a head's state.
struct StateRows {
    float4 rows[2][4];
    int pair = row_pair();
    float4* in_ring = nullptr;

    template <class Op> DEVICE StateRows(const Op& op, int head) {
        const Step& step = op.step();
        if (!is_state_in_ring<Op>(step)) {
#pragma unroll
            for (int i = 0; i < 8; ++i)
                rows[i / 4][i % 4] = fetch(state_of(op.row(), op.phase(), head, pair) + 8 * i);
            return;
        }
        constexpr int PAIRS = DELTA_SIZE / 2 / STATE_PIECES;  // in a piece
        Reader reader = Reader::saved();
        Reader past = reader;
        past.at.advance(2 * TEAMS, reader.slots);
        __syncwarp();
        Reader::saved() = past;
        if (reader.piece == 0 && threadIdx.x % (32 * TEAM_WARPS) == 0) {
            header().unstored_state = op.row().state + op.phase().delta.state + head * HEAD_STATE_BYTES;
            header().unstored_slot = reader.at.slot;
        }
        pair = reader.piece * 2 * PAIRS + pair % (2 * PAIRS);
        reader.at.advance(pair / PAIRS % 2 * TEAMS, reader.slots);
        in_ring = (float4*)(shared_memory() + step.ring_offset + reader.acquire() * step.slot_bytes) +
                  pair % PAIRS * (DELTA_SIZE / 2) + row_part();
#pragma unroll
        for (int i = 0; i < 8; ++i)
            rows[i / 4][i % 4] = in_ring[8 * i];
    }

    template <class Updated, class Op> DEVICE void store(const Op& op, int head, Updated updated) const {
        if (is_state_in_ring<Op>(op.step())) {
#pragma unroll
            for (int i = 0; i < 8; ++i)
                in_ring[8 * i] = updated(i);
            return fence_copies();
        }
        sync_consumers();  // the packets must not queue behind the state
#pragma unroll
        for (int i = 0; i < 8; ++i)
            __stcs(state_of(op.row(), op.phase(), head, pair) + 8 * i, updated(i));
    }
};

// With TOKENS above 1, it takes the row's whole run, and leaves a log in place of a new state.
template <int TOKENS, class Op> OP void delta_head(Op op, int head) {
    const Step& step = op.step();
    const Phase& phase = op.phase();
    DeltaScratch<TOKENS>& shared = *(DeltaScratch<TOKENS>*)scratch();
    DeltaLog* log = (DeltaLog*)phase.delta.log + head * STEP_ROWS + op.token;
    const int count = TOKENS == 1 ? 1 : op.row().run;
    const int part = threadIdx.x / DELTA_SIZE;
    const int channel = threadIdx.x % DELTA_SIZE;
    const int source = delta_source(step, head, part) + channel;
    const int destination = delta_target(step, phase, head) + channel;
    const bool is_z = part == 3;

    // All threads load all five, since the end of a branch would wait for them.
    const float* rates = phase.delta.constants + CONV_KERNEL * conv_width(step) + head;
    const float4 kernel = fetch((const float4*)phase.delta.constants + (is_z ? 0 : source));
    float4 past = fetch(history_of(op.row(), phase, head) - (is_z ? DELTA_SIZE : 0));
    const float gain = fetch(phase.gain + destination);
    const float rate = fetch(rates);
    const float bias = fetch(rates + step.value_heads);

    // The first z threads also take a token's alpha or beta.
    const u32* input = op.input();
    auto token_start = [&](int t) { return TOKENS == 1 ? 0 : min(t, count - 1) * (step.stride / 4); };
    const int gate = gate_index(step, head, channel % 2) + token_start(channel / 2);
    auto input_of = [&](int t) { return input + (t < TOKENS ? source + token_start(t) : is_z ? gate : source); };
    const Poll<TOKENS + 1> early(input_of);  // in flight while the state is read
    StateRows state(op, head);
    auto& s = state.rows;
    const int pair = state.pair;
    const u32 tag = op.tag(phase.input_tag);
    float raw[TOKENS + 1];
    if (!early.fill(raw, tag)) await_floats(raw, input_of, tag);
    op.mark(ARRIVED);
    if (!is_z) {
#pragma unroll
        for (int t = 0; t < TOKENS; ++t) {
            past.w = raw[t];
            ((float*)shared.vectors[t])[threadIdx.x] = silu(dot(kernel, past));
            past = {past.y, past.z, past.w, 0};
            if (TOKENS == 1 && op.row().token != NO_TOKEN) __stcs(history_of(op.row(), phase, head), past);
            if (TOKENS > 1 && t < count) log[t].inputs[threadIdx.x] = raw[t];
        }
    } else {
#pragma unroll
        for (int t = 0; t < TOKENS; ++t)
            ((float*)shared.vectors[t])[threadIdx.x] = gain * silu(raw[t]);
        if (channel < 2 * TOKENS)
            shared.gates[channel / 2][channel % 2] =
                channel % 2 ? sigmoid(raw[TOKENS]) : decay_of(raw[TOKENS] + bias, rate);
    }
    sync_consumers();
    op.mark(PREPARED);

    auto norms_of = [&](int t) {
        const float4 q = shared.vectors[t][0][lane_id()];
        const float4 k = shared.vectors[t][1][lane_id()];
        return float4{rsqrtf((lane_sum(dot(q, q)) + step.eps) * DELTA_SIZE), rsqrtf(lane_sum(dot(k, k)) + step.eps),
                      lane_sum(dot(q, k)), 0};
    };
    if constexpr (TOKENS > 1) {  // once for each token, not once in each warp
        if (const int t = warp_id(); t < count) {
            shared.norms[t] = norms_of(t);
            log[t].key[lane_id()] = shared.vectors[t][1][lane_id()];
            log[t].decay = shared.gates[t][0];
        }
        sync_consumers();
    }

    // The output needs only S k, S q and k . q, so the state's update can wait until it is posted.
    float4 k[4];
    float change[2];
    float decay;
#pragma unroll 1
    for (int t = 0; t < count; ++t) {
        float sk[2] = {};
        float sq[2] = {};
        float outputs[2];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const float4 q = shared.vectors[t][0][8 * i + row_part()];
            k[i] = shared.vectors[t][1][8 * i + row_part()];
#pragma unroll
            for (int r = 0; r < 2; ++r) {
                sk[r] = dot(s[r][i], k[i], sk[r]);
                sq[r] = dot(s[r][i], q, sq[r]);
            }
        }
        const auto [q_scale, k_scale, overlap, unused] = TOKENS == 1 ? norms_of(0) : shared.norms[t];
        decay = shared.gates[t][0];
#pragma unroll
        for (int r = 0; r < 2; ++r) {
            const int row = pair * 2 + r;
            change[r] = shared.gates[t][1] *
                        (((float*)shared.vectors[t][2])[row] - decay * k_scale * sum_parts(sk[r])) * k_scale;
            outputs[r] = fmaf(decay, sum_parts(sq[r]), change[r] * overlap) * q_scale;
        }
        if (row_part() == 0) {
            ((float2*)shared.vectors[t][2])[pair] = {outputs[0], outputs[1]};
            if (TOKENS > 1) __stcs((float2*)log[t].change + pair, {change[0], change[1]});
        }
        if (TOKENS > 1 && t + 1 < count) {
#pragma unroll
            for (int i = 0; i < 8; ++i)
                s[i / 4][i % 4] = updated(s[i / 4][i % 4], decay, change[i / 4], k[i % 4]);
        }
    }
    sync_consumers();
    op.mark(COMPUTED);

#pragma unroll
    for (int first = 0; first < TOKENS; first += 4) {
        const int t = first + 3 - part;
        if (t >= TOKENS) break;
        const float4 four = shared.vectors[t][2][lane_id()];
        const float scale = rsqrtf(lane_sum(dot(four, four)) * (1.f / DELTA_SIZE) + step.eps);
        const float value = ((float*)shared.vectors[t][2])[channel] * scale * ((float*)shared.vectors[t][3])[channel];
        post_packet(op.own((uint4*)phase.output) + t * (step.stride / 16), destination, value, op.tag(phase.output_tag),
                    t < count);
    }
    if (TOKENS == 1 && op.row().token != NO_TOKEN)
        state.store(op, head, [&](int i) { return updated(s[i / 4][i % 4], decay, change[i / 4], k[i % 4]); });
    else
        sync_consumers();  // before the next head takes the scratch area
}

// Brings a head's state and history past `count` tokens of a log.
DEVICE void replay(const Row& row, const Phase& phase, int head, const DeltaLog* log, int count) {
    const bool has_history = threadIdx.x < 3 * DELTA_SIZE;
    float4 s[8];
    float4 past = has_history ? *history_of(row, phase, head) : float4{};
#pragma unroll
    for (int i = 0; i < 8; ++i)
        s[i] = fetch(state_of(row, phase, head, row_pair()) + 8 * i);
    for (const DeltaLog* end = log + count; log < end; ++log) {
#pragma unroll
        for (int i = 0; i < 8; ++i)
            s[i] = updated(s[i], log->decay, log->change[row_pair() * 2 + i / 4], log->key[i % 4 * 8 + row_part()]);
        if (has_history) past = {past.y, past.z, log->inputs[threadIdx.x], 0};
    }
#pragma unroll
    for (int i = 0; i < 8; ++i)
        __stcs(state_of(row, phase, head, row_pair()) + 8 * i, s[i]);
    if (has_history) *history_of(row, phase, head) = past;
}
