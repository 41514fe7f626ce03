// The delta net for a sequence that has one row in a wide step, rounding exactly as `delta_head` does.
//
// Thousands of heads wait for their state, so blocks are small enough for several to share an SM: a thread takes one
// channel of q, k, v and z, and the state comes a quarter at a time. Most updates go into the sequence's log, which is
// replayed on the way in. Only when that is full does the state go back.
#pragma once
#include "step/deltanet.cuh"
#include "wide/inputs.cuh"

constexpr int QUARTER_PAIRS = DELTA_SIZE / 8;  // The pairs of rows in a quarter of the state.

struct DeferringScratch {
    HeadVectors vectors;
    DeltaUpdate deferred[MAX_DEFERRED];
    uint4 packets[DELTA_SIZE / 8];
    float gates[2];
};
static_assert(sizeof(DeferringScratch) <= DEFERRING_SHARED_BYTES, "gpu/abi.py disagrees");

struct DeferringHead {
    const Step& step;
    const Phase& phase;
    const Matrix& reader;  // The matrix that reads the output, if that is to be quantised here.
    int token;
    Row row;
    int head;
    DeferringScratch& shared = *(DeferringScratch*)shared_memory();
    DeltaUpdate* log = deferred_log(row, phase, head);
    bool is_void = row.token == NO_TOKEN && tokens_of(row)[row.position] == NO_TOKEN;

    DEVICE bool stores() const { return !is_void && row.deferred == MAX_DEFERRED; }
    DEVICE bool logs() const { return !is_void && row.deferred < MAX_DEFERRED; }
    DEVICE History history(int part) const {
        return {row.state, phase.delta, head, int(part * DELTA_SIZE + threadIdx.x)};
    }
    DEVICE float4* quarter_at(int quarter) const {
        return state_of(row, phase, head, quarter * QUARTER_PAIRS + row_pair());
    }
    DEVICE void request(float4 (&rows)[2][4], int quarter) const {
#pragma unroll
        for (int i = 0; i < 8; ++i)
            rows[i / 4][i % 4] = __ldcs(quarter_at(quarter) + 8 * i);
    }

    // All that this step's earlier kernels do not write is on its way before they have ended.
    DEVICE void convolve() {
        const int channel = threadIdx.x;
        const float* rates = phase.delta.constants + CONV_KERNEL * conv_width(step) + head;
        const float rate = fetch(rates);
        const float bias = fetch(rates + step.value_heads);
        const float gain = fetch(phase.gain + delta_target(step, phase, head) + channel);
        float4 kernels[3];
        float4 pasts[3];
#pragma unroll
        for (int part = 0; part < 3; ++part) {
            kernels[part] = fetch((const float4*)phase.delta.constants + delta_source(step, head, part) + channel);
            pasts[part] = history(part).before(row.position);
        }
#pragma unroll 1
        for (int i = channel; i < row.deferred * sizeof(DeltaUpdate) / 4; i += DELTA_SIZE)
            copy_word((u32*)shared.deferred + i, (const u32*)log + i);

        await_last_kernel();
        const float* input = (const float*)((const u8*)phase.input + token * step.stride);
        const float gate = untagged(fetch((const u32*)input + gate_index(step, head, channel % 2)));
        float raw[4];
#pragma unroll
        for (int part = 0; part < 4; ++part)
            raw[part] = fetch(input + delta_source(step, head, part) + channel);
#pragma unroll
        for (int part = 0; part < 3; ++part) {
            ((float*)shared.vectors[part])[channel] = convolve_next(kernels[part], pasts[part], raw[part]);
            if (!is_void) __stcs(history(part).at(row.position), raw[part]);
        }
        ((float*)shared.vectors[3])[channel] = gain * silu(raw[3]);
        if (channel < 2) shared.gates[channel] = channel ? sigmoid(gate) : decay_of(gate + bias, rate);
        finish_copies();
        __syncthreads();
        if (logs() && !warp_id()) {
            log[row.deferred].key[lane_id()] = shared.vectors[1][lane_id()];
            log[row.deferred].decay = shared.gates[0];
        }
    }

    DEVICE void advance(float4 (&rows)[2][4], int quarter, float4 norms) {
        const int pair = quarter * QUARTER_PAIRS + row_pair();
#pragma unroll 1
        for (int t = 0; t < row.deferred; ++t)
            apply_update(rows, pair, shared.deferred[t]);
        RowUpdate update;
        update.find(rows, pair, shared.vectors, shared.gates, [&] { return norms; });
        if (logs()) update.log(pair, log[row.deferred]);
        if (!stores()) return;
#pragma unroll
        for (int i = 0; i < 8; ++i)
            __stcs(quarter_at(quarter) + 8 * i, update.applied(rows, i));
    }

    DEVICE void run() {
        float4 rows[2][2][4];
        request(rows[0], 0);
        convolve();
        request(rows[1], 1);
        const float4 norms = norms_of(shared.vectors, step.eps);
#pragma unroll 1
        for (int quarter = 0; quarter < 4; quarter += 2)
#pragma unroll
            for (int i = 0; i < 2; ++i) {
                advance(rows[i], quarter + i, norms);
                if (!quarter) request(rows[i], 2 + i);
            }
        __syncthreads();
        const int target = delta_target(step, phase, head);
        const float output = gated_output(shared.vectors, threadIdx.x, step.eps);
        if (!reader.width)
            return post_packet((uint4*)((u8*)phase.output + token * step.stride), target + threadIdx.x, output, 0,
                               true);
        ((u16*)shared.packets)[threadIdx.x] = packet_bits(output, threadIdx.x % 8 == 0) >> 16;
        __syncthreads();
        const int packet = threadIdx.x % (DELTA_SIZE / 8);
        if (!warp_id()) quantise_directly(step, reader, token, target / 8 + packet, shared.packets[packet]);
    }
};
