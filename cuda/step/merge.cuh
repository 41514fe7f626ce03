// Attention splits a row's keys across blocks. This is how each split posts its result, and how those are joined.
#pragma once
#include "step/ring.cuh"

DEVICE int active_splits(const Step& step, int position) {
    return 1 + min(step.max_splits, int(u32(position * step.head_size + TILE_VALUES - 1) / TILE_VALUES));
}

// A split's results for a pair of channels, the log2 of its softmax denominator, and a serial number. A wide step needs
// no serial numbers, and stores the denominator once for each head, which halves the bytes.
template <class Op> struct SplitResults {
    uint4* packets;
    int pairs;  // In all heads.

    DEVICE explicit SplitResults(const Op& op)
        : packets(op.token_copy(op.step().splits)), pairs(op.step().heads * op.step().head_size / 2) {}
    DEVICE float* weight_at(const Step& step, int split, int head) const {
        return (float*)((uint2*)packets + (step.max_splits + 1) * pairs) + split * step.heads + head;
    }
    DEVICE float* values_at(const Step& step, int split, int head) const {
        return (float*)packets + (split * step.heads + head) * step.head_size;
    }
    DEVICE void store(const Step& step, int split, int head, int pair, uint4 packet) const {
        const int at = (split * step.heads + head) * (step.head_size / 2) + pair;
        if (!Op::IS_WIDE) return post(packets + at, packet);
        ((uint2*)packets)[at] = {packet.x, packet.y};
        if (!pair) *weight_at(step, split, head) = __uint_as_float(packet.z);
    }
    DEVICE uint4 load(int split, int pair_of_all) const { return peek(packets + pair_of_all + split * pairs); }
};

template <class Op> DEVICE void post_split(const Op& op, int split, int head, int pair, float2 result, float weight) {
    float x[2] = {result.x, result.y};
    if (op.step().value_type != F16) rotate_lanes<VALUE_ROTATION>(x);
    const uint4 packet = {__float_as_uint(x[0]), __float_as_uint(x[1]), __float_as_uint(weight), op.serial()};
    SplitResults(op).store(op.step(), split, head, pair, packet);
}

constexpr int MERGE_WIDTH = 16;  // A warp joins this many outputs.
constexpr int MERGE_LANES = 4;

// Four lanes divide up the splits of a pair of outputs, so that one round of loads is enough.
template <int AT_ONCE, class Op> DEVICE void merge_by(const Op& op, int first_output, int count) {
    constexpr int LANES = MERGE_LANES;
    const Step& step = op.step();
    const Phase& phase = op.phase();
    const int output = first_output + lane_id() % MERGE_WIDTH;
    const u32 serial = op.serial();
    const SplitResults results(op);
    const int pair = first_output / 2 + lane_id() / LANES;
    const int first = lane_id() % LANES;
    float gain = phase.gain ? fetch(phase.gain + output) : 1;
    const u32* gate = op.input() + gate_of(step, output);
    if (step.gated_queries) gain *= sigmoid(await_float(gate, op.tag(phase.input_tag)));
    uint4 packets[AT_ONCE];
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i)
        packets[i] = {0, 0, __float_as_uint(-infinity()), serial + (first + i * LANES < count)};
    for (SpinLimit spins;; spins.count()) {
        u32 wrong = 0;
#pragma unroll
        for (int i = 0; i < AT_ONCE; ++i)
            if (packets[i].w != serial) packets[i] = results.load(first + i * LANES, pair);
#pragma unroll
        for (const uint4& packet : packets)
            wrong |= packet.w ^ serial;
        if (!wrong) break;
    }
    op.mark(ARRIVED);
    float top = -infinity();
#pragma unroll
    for (const uint4& packet : packets)
        top = fmaxf(top, __uint_as_float(packet.z));
    top = lane_max<LANES>(top);
    float2 sums = {};
    float total = 0;
#pragma unroll
    for (const uint4& packet : packets) {
        const float weight = fast_exp2(__uint_as_float(packet.z) - top);
        sums = {fmaf(weight, __uint_as_float(packet.x), sums.x), fmaf(weight, __uint_as_float(packet.y), sums.y)};
        total += weight;
    }
    const float half = trade(sums.x, sums.y, 1);
    const float result = __fdividef(half + swap_lanes(half, 2), lane_sum<LANES>(total));
    const float value = from_lane(result, lane_id() % MERGE_WIDTH / 2 * LANES + lane_id() % 2);
    post_packet(op.token_copy((uint4*)phase.output), output, value * gain, op.tag(phase.output_tag),
                lane_id() < MERGE_WIDTH);
}

template <class Op> DEVICE void merge_outputs(const Op& op, int first_output) {
    const int count = active_splits(op.step(), op.position());
    count <= MERGE_LANES ? merge_by<1>(op, first_output, count)
                         : merge_by<MERGED_AT_ONCE / MERGE_LANES>(op, first_output, count);
}

// Merging starts at the first blocks, which are the least likely to have had a split. Returns the number of warps that
// post.
OP int merge(OneRowOp op) {
    constexpr int TOGETHER = 8;
    end_phase();  // Merging needs no scratch area.
    if (warp_id() < TOGETHER) signal_threads(SUMS_READ, THREADS);
    const int first = ((blockIdx.x + warp_id() / TOGETHER * gridDim.x) * TOGETHER + warp_id() % TOGETHER) * MERGE_WIDTH;
    for (int output = first; output < op.step().heads * op.step().head_size; output += WARPS * MERGE_WIDTH * gridDim.x)
        merge_outputs(op, output);
    return TOGETHER;
}
