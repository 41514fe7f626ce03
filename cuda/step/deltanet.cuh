// One gated delta-net step: conv, recurrence, norm and gate, with a block for each value head.
// The input holds q, k, v, z, then alpha and beta. Thread t first takes
// channel t % 128 of q, k, v or z, and then, with 7 others, two rows of the state.
#pragma once
#include "step/ring.cuh"

static_assert(THREADS == 4 * DELTA_SIZE && CONV_KERNEL == 4, "a thread to a channel, a float4 to its conv");

// A token's change to a head's state. Wide steps log a few before they write the state, which costs as much as
// reading it.
struct DeltaUpdate {
    float4 key[DELTA_SIZE / 4];
    float change[DELTA_SIZE];
    float decay;
};

// What verifying a token leaves for a head, so that the tokens which are kept can be replayed.
struct DeltaLog {
    float inputs[3 * DELTA_SIZE];  // The conv's inputs.
    DeltaUpdate update;
};
static_assert(sizeof(DeltaUpdate) == DELTA_UPDATE_BYTES && sizeof(DeltaLog) == DELTA_LOG_BYTES, "gpu/abi.py disagrees");

using HeadVectors = float4[4][DELTA_SIZE / 4];  // q, k, v (later the output), and the output's gate.

template <int TOKENS> struct DeltaScratch {
    HeadVectors vectors[TOKENS];
    float4 norms[TOKENS];
    float gates[TOKENS][2];  // Decay and beta.
};
static_assert(sizeof(DeltaScratch<STEP_ROWS>) <= MIXER_BYTES, "the ring would overlap");

DEVICE int gate_index(const Shape& shape, int head, int is_beta) {
    return 2 * (shape.key_heads + shape.value_heads) * DELTA_SIZE + is_beta * ((shape.value_heads + 7) & ~7) + head;
}

DEVICE int conv_width(const Shape& shape) { return (2 * shape.key_heads + shape.value_heads) * DELTA_SIZE; }

// These return the first input channel of a head's q, k, v or z (parts 0 to 3), and where the head's output goes.
DEVICE int delta_source(const Shape& shape, int head, int part) {
    return DELTA_SIZE * (part < 2 ? part * shape.key_heads + small_remainder(head, shape.key_heads)
                                  : 2 * shape.key_heads + (part - 2) * shape.value_heads + head);
}
DEVICE int delta_target(const Shape& step, const Phase& phase, int head) {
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

// The conv's last inputs for one channel of a head's q, k and v. They lie in a ring by position, so a token writes
// only one. Heads that share q and k each keep their own history of them, so none reads what another writes.
struct History {
    float* first;

    DEVICE History(u8* state, const DeltaLayer& layer, int head, int channel)
        : first((float*)(state + layer.history) + head * CONV_KERNEL * 3 * DELTA_SIZE + channel) {}
    DEVICE float* at(int position) const { return first + (position & (CONV_KERNEL - 1)) * 3 * DELTA_SIZE; }
    DEVICE float4 before(int position) const {
        return {fetch(at(position - 3)), fetch(at(position - 2)), fetch(at(position - 1)), 0};
    }
};

DEVICE DeltaUpdate* deferred_log(const Row& row, const Phase& phase, int head) {
    return (DeltaUpdate*)(row.state + phase.delta.deferred) + head * MAX_DEFERRED;
}

DEVICE void apply_update(float4 (&rows)[2][4], int pair, const DeltaUpdate& update) {
#pragma unroll
    for (int i = 0; i < 8; ++i)
        rows[i / 4][i % 4] = updated(rows[i / 4][i % 4], update.decay, update.change[pair * 2 + i / 4],
                                     update.key[i % 4 * 8 + row_part()]);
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
        constexpr int PAIRS = DELTA_SIZE / 2 / STATE_PIECES;  // The pairs of rows in a piece.
        RingReader reader = RingReader::saved();
        RingReader past = reader;
        past.at.advance(2 * TEAMS, reader.slots);
        __syncwarp();
        RingReader::saved() = past;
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
            return;
        }
        sync_consumers();  // The packets must not queue behind the state.
#pragma unroll
        for (int i = 0; i < 8; ++i)
            __stcs(state_of(op.row(), op.phase(), head, pair) + 8 * i, updated(i));
    }
};

// Takes an input into a channel's past, and returns the conv's output.
DEVICE float convolve_next(float4 kernel, float4& past, float input) {
    past.w = input;
    const float output = silu(dot(kernel, past));
    past = {past.y, past.z, past.w, 0};
    return output;
}

// Returns the scales of q and k, and their dot product. A whole warp calls it.
DEVICE float4 norms_of(const HeadVectors& vectors, float eps) {
    const float4 q = vectors[0][lane_id()];
    const float4 k = vectors[1][lane_id()];
    return {rsqrtf((lane_sum(dot(q, q)) + eps) * DELTA_SIZE), rsqrtf(lane_sum(dot(k, k)) + eps), lane_sum(dot(q, k)),
            0};
}

// A token's update of a thread's two rows. The output needs only S k, S q and k . q, so the update can wait.
struct RowUpdate {
    float4 k[4];
    float change[2];
    float decay;

    // Computes the update, and leaves the rows' outputs in place of their v.
    template <class Norms>
    DEVICE void find(const float4 (&rows)[2][4], int pair, HeadVectors& vectors, const float (&gates)[2], Norms norms) {
        float sk[2] = {};
        float sq[2] = {};
        float outputs[2];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const float4 q = vectors[0][8 * i + row_part()];
            k[i] = vectors[1][8 * i + row_part()];
#pragma unroll
            for (int r = 0; r < 2; ++r) {
                sk[r] = dot(rows[r][i], k[i], sk[r]);
                sq[r] = dot(rows[r][i], q, sq[r]);
            }
        }
        const auto [q_scale, k_scale, overlap, unused] = norms();
        decay = gates[0];
#pragma unroll
        for (int r = 0; r < 2; ++r) {
            change[r] = gates[1] * (((float*)vectors[2])[pair * 2 + r] - decay * k_scale * sum_parts(sk[r])) * k_scale;
            outputs[r] = fmaf(decay, sum_parts(sq[r]), change[r] * overlap) * q_scale;
        }
        if (row_part() == 0) ((float2*)vectors[2])[pair] = {outputs[0], outputs[1]};
    }
    DEVICE float4 applied(const float4 (&rows)[2][4], int i) const {
        return updated(rows[i / 4][i % 4], decay, change[i / 4], k[i % 4]);
    }
    DEVICE void log(int pair, DeltaUpdate& update) const {
        if (row_part() == 0) __stcs((float2*)update.change + pair, {change[0], change[1]});
    }
};

// Returns a channel of the head's result, after its norm and gate. A whole warp calls it.
DEVICE float gated_output(const HeadVectors& vectors, int channel, float eps) {
    const float4 four = vectors[2][lane_id()];
    const float scale = rsqrtf(lane_sum(dot(four, four)) * (1.f / DELTA_SIZE) + eps);
    return ((const float*)vectors[2])[channel] * scale * ((const float*)vectors[3])[channel];
}

// A thread's part in taking a head past its row's run, TOKENS at a time.
template <int TOKENS, class Op> struct DeltaHead {
    Op op;  // For the first of those tokens.
    int head;
    const Step& step = op.step();
    const Phase& phase = op.phase();
    DeltaScratch<TOKENS>& shared = *(DeltaScratch<TOKENS>*)scratch();
    int left = TOKENS == 1 ? 1 : op.row().run_length;
    int part = threadIdx.x / DELTA_SIZE;
    int channel = threadIdx.x % DELTA_SIZE;
    int source = delta_source(step, head, part) + channel;
    int destination = delta_target(step, phase, head) + channel;
    bool is_z = part == 3;

    // All threads load all five, since the end of a branch would wait for them.
    const float* rates = phase.delta.constants + CONV_KERNEL * conv_width(step) + head;
    float4 kernel = fetch((const float4*)phase.delta.constants + (is_z ? 0 : source));
    float4 past = history().before(op.position());
    float gain = fetch(phase.gain + destination);
    float rate = fetch(rates);
    float bias = fetch(rates + step.value_heads);

    RowUpdate update;  // The last token's.

    DEVICE History history() const { return {op.row().state, phase.delta, head, int(threadIdx.x) - is_z * DELTA_SIZE}; }
    DEVICE int count() const { return min(left, TOKENS); }
    DEVICE bool stores() const { return TOKENS == 1 && op.row().token != NO_TOKEN; }
    DEVICE DeltaLog* log() const { return (DeltaLog*)phase.delta.log + head * step.tokens + op.token; }

    // Returns the address of this thread's input for token t. For t = TOKENS, the first z threads take a token's alpha
    // or beta.
    DEVICE const u32* input_of(int t) const {
        auto start = [&](int token) { return TOKENS == 1 ? 0 : min(token, count() - 1) * (step.stride / 4); };
        const int gate = gate_index(step, head, channel % 2) + start(channel / 2);
        return op.input() + (t < TOKENS ? source + start(t) : is_z ? gate : source);
    }

    DEVICE void convolve(const float (&raw)[TOKENS + 1]) {
        if (!is_z) {
#pragma unroll
            for (int t = 0; t < TOKENS; ++t) {
                ((float*)shared.vectors[t])[threadIdx.x] = convolve_next(kernel, past, raw[t]);
                if (stores()) __stcs(history().at(op.position()), raw[t]);
                if (TOKENS > 1 && t < count()) log()[t].inputs[threadIdx.x] = raw[t];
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
        if (const int t = warp_id(); TOKENS > 1 && t < count()) {
            shared.norms[t] = norms_of(shared.vectors[t], step.eps);  // One warp computes them for all the others.
            log()[t].update.key[lane_id()] = shared.vectors[t][1][lane_id()];
            log()[t].update.decay = shared.gates[t][0];
        }
        if (TOKENS > 1) sync_consumers();
    }

    DEVICE void recur(StateRows& state) {
#pragma unroll 1
        for (int t = 0; t < count(); ++t) {
            update.find(state.rows, state.pair, shared.vectors[t], shared.gates[t],
                        [&] { return TOKENS == 1 ? norms_of(shared.vectors[0], step.eps) : shared.norms[t]; });
            if (TOKENS > 1) update.log(state.pair, log()[t].update);
            if (TOKENS > 1 && t + 1 < left) {
#pragma unroll
                for (int i = 0; i < 8; ++i)
                    state.rows[i / 4][i % 4] = update.applied(state.rows, i);
            }
        }
        sync_consumers();
        op.mark(COMPUTED);
    }

    DEVICE void post_outputs() const {
#pragma unroll
        for (int first = 0; first < TOKENS; first += 4) {
            const int t = first + 3 - part;
            if (t >= TOKENS) break;
            const float value = gated_output(shared.vectors[t], channel, step.eps);
            post_packet(op.token_copy((uint4*)phase.output) + t * (step.stride / 16), destination, value,
                        op.tag(phase.output_tag), t < count());
        }
    }
};

// With TOKENS above 1, it takes the row's whole run, and leaves a log in place of a new state.
template <int TOKENS, class Op> OP void delta_head(Op op, int head) {
    DeltaHead<TOKENS, Op> delta = {op, head};
    auto input_of = [&](int t) { return delta.input_of(t); };
    Poll<TOKENS + 1> early(input_of);  // These loads are in flight while the state is read.
    StateRows state(op, head);
    for (;;) {
        const u32 tag = op.tag(op.phase().input_tag);
        float raw[TOKENS + 1];
        if (!early.fill(raw, tag)) await_floats(raw, input_of, tag);
        op.mark(ARRIVED);
        delta.convolve(raw);
        delta.recur(state);
        delta.post_outputs();
        if (delta.stores()) return state.store(op, head, [&](int i) { return delta.update.applied(state.rows, i); });
        sync_consumers();  // The next tokens, or the next head, will overwrite the scratch area.
        if (!Op::IS_WIDE || delta.left <= TOKENS) return;
        if constexpr (Op::IS_WIDE) delta.op = delta.op.at(delta.op.token + TOKENS);
        delta.left -= TOKENS;
        early = Poll<TOKENS + 1>(input_of);
    }
}

// Brings a head's state past `update(0)` to `update(count - 1)`.
template <class Update> DEVICE void replay(const Row& row, const Phase& phase, int head, int count, Update update) {
    float4 rows[2][4];
#pragma unroll
    for (int i = 0; i < 8; ++i)
        rows[i / 4][i % 4] = fetch(state_of(row, phase, head, row_pair()) + 8 * i);
    for (int t = 0; t < count; ++t)
        apply_update(rows, row_pair(), *update(t));
#pragma unroll
    for (int i = 0; i < 8; ++i)
        __stcs(state_of(row, phase, head, row_pair()) + 8 * i, rows[i / 4][i % 4]);
}

DEVICE void replay_history(const Row& row, const Phase& phase, int head, const DeltaLog* log, int count) {
    if (threadIdx.x >= 3 * DELTA_SIZE) return;
    for (int t = max(0, count - CONV_KERNEL); t < count; ++t)
        *History(row.state, phase.delta, head, threadIdx.x).at(row.position + t) = log[t].inputs[threadIdx.x];
}
