// What drafters need beyond the prompt's kernels, whose attention and embedding they share.
#include "step/sample.cuh"
#include "weights/dense.cuh"

KERNEL(CONVERT_THREADS, 1) convert(PARAMETER Convert job) {
    convert_weight(job, blockIdx.x * CONVERT_THREADS + threadIdx.x);
}
KERNEL(32 * DENSE_WARPS, 2) dense(PARAMETER DraftJob job) { dense_product(job); }

// An elementwise op on TRANSFORM_THREADS channels of a token.
KERNEL(TRANSFORM_THREADS, 1) transform(PARAMETER DraftJob job) {
    const int token = blockIdx.x % job.count;
    const int c = blockIdx.x / job.count * TRANSFORM_THREADS + threadIdx.x;
    const Row& row = job.table->rows.all[0];
    const int position = row.position + job.offset + token;
    const float* source = job.source + token * job.source_stride;
    if (job.tap_positions)
        source = (const float*)(row.state + job.tap) +
                 (position + job.tap_positions) % job.tap_positions * job.source_stride;
    const float* extra = job.extra + token * job.extra_stride;
    float scale = 1;
    if (job.transform == NORMALISE) {
        float* sums = (float*)shared_memory();
        float squares = 0;
        for (int i = threadIdx.x; i < job.width; i += TRANSFORM_THREADS)
            squares += source[i] * source[i];
        sums[warp_id()] = lane_sum(squares);
        __syncthreads();
        scale = inverse_rms(lane_sum(sums[lane_id()]), job.width, job.eps);
    }
    if (c >= job.width) return;
    float value = job.transform == LOOK_UP
                      ? dense_at(job.matrix, tokens_of(row)[position], c) * (job.extra ? extra[c] : 1)
                      : source[c];
    if (job.transform == NORMALISE) value *= scale * job.weights[c];
    if (job.transform == GATE_UP) value = silu(value) * source[job.width + c];
    if (job.transform == GATE) value *= sigmoid(extra[c + (c / job.group + 1) * job.group]);
    if (job.transform == CONVOLVE) {  // over this token and the one before, with weights that are partly static and
                                      // partly the token's own
        auto weight = [&](int t) { return job.weights[t * job.width + c] + extra[(t * job.width + c) / job.group]; };
        value = weight(0) * value + (token ? weight(1) * source[c - job.source_stride] : 0);
    }
    float& target = job.target[token * job.target_stride + c];
    target = job.accumulate ? target + value : value;
}

// DFlash2's choice among the best logits: each gains its successor row times the query.
KERNEL(SAMPLE_THREADS, 1) select_successor(PARAMETER Select job) {
    Sampler{job.sample}.run([&](int token) {
        float bonus = 0;
#pragma unroll 16
        for (int k = 0; k < job.successors.width; ++k)
            bonus = fmaf(job.query[k], dense_at(job.successors, token, k), bonus);
        return bonus;
    });
}
