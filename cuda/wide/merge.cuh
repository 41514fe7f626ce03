// Joins the splits of attention in a wide step, rounding exactly as `step/merge.cuh` does. A thread makes one packet.
#pragma once
#include "step/merge.cuh"

DEVICE void merge_packet(const WideOp& op, int output) {
    const Step& step = op.step();
    const Phase& phase = op.phase();
    const SplitResults results(op);
    const int head = output >> (step.head_size == 256 ? 8 : 7);
    const int count = active_splits(step, op.position());
    float gains[8] = {1, 1, 1, 1, 1, 1, 1, 1};
    float gates[8];
    if (phase.gain) load_eight(phase.gain + output, gains);
    if (step.gated_queries) load_eight((const float*)op.input() + gate_of(step, output), gates);
    auto weight_of = [&](int split) { return split < count ? *results.weight_at(step, split, head) : -infinity(); };
    float top = -infinity();
#pragma unroll
    for (int split = 0; split < MERGED_AT_ONCE; ++split)
        top = fmaxf(top, weight_of(split));

    // These are the sums that each of that file's four lanes has.
    float sums[8][MERGE_LANES] = {};
    float totals[MERGE_LANES] = {};
#pragma unroll 2
    for (int first = 0; first < count; first += MERGE_LANES) {
        float values[MERGE_LANES][8] = {};
#pragma unroll
        for (int lane = 0; lane < MERGE_LANES; ++lane)
            if (first + lane < count) load_eight(results.values_at(step, first + lane, 0) + output, values[lane]);
#pragma unroll
        for (int lane = 0; lane < MERGE_LANES; ++lane) {
            const float weight = fast_exp2(weight_of(first + lane) - top);
            totals[lane] += weight;
#pragma unroll
            for (int i = 0; i < 8; ++i)
                sums[i][lane] = fmaf(weight, values[lane][i], sums[i][lane]);
        }
    }
    const float total = (totals[0] + totals[2]) + (totals[1] + totals[3]);
    float x[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
        if (step.gated_queries) gains[i] *= sigmoid(untagged(__float_as_uint(gates[i])));
        x[i] = __fdividef(sum_quarters(sums[i]), total) * gains[i];
    }
    op.token_copy((uint4*)phase.output)[output / 8] = whole_packet(x);
}
