// What drafters need beyond the prompt's kernels, whose attention and embedding they share.
#include "dense.cuh"
#include "sample.cuh"

KERNEL(256, 1) convert(PARAMETER Convert job) { convert_weight(job, blockIdx.x * 256 + threadIdx.x); }
KERNEL(512, 2) dense(PARAMETER RowJob job) { dense_product(job); }

// An elementwise op on 1024 channels of a token.
KERNEL(1024, 1) transform_rows(PARAMETER RowJob job) {
    const int token = blockIdx.x % job.count;
    const int c = blockIdx.x / job.count * 1024 + threadIdx.x;
    const int position = job.control->position + job.offset + token;
    const float* source = job.source + (job.from_taps ? (position + TAP_ROWS) % TAP_ROWS : token) * job.source_stride;
    const float* extra = job.extra + token * job.extra_stride;
    float scale = 1;
    if (job.op == NORMALISE) {
        float* sums = (float*)shared_memory();
        float squares = 0;
        for (int i = threadIdx.x; i < job.width; i += 1024)
            squares += source[i] * source[i];
        sums[warp_id()] = lane_sum(squares);
        __syncthreads();
        scale = inverse_rms(lane_sum(sums[lane_id()]), job.width, job.eps);
    }
    if (c >= job.width) return;
    float value =
        job.op == LOOK_UP ? dense_at(job.matrix, job.tokens[position], c) * (job.extra ? extra[c] : 1) : source[c];
    if (job.op == NORMALISE) value *= scale * job.weights[c];
    if (job.op == GATE_UP) value = silu(value) * source[job.width + c];
    if (job.op == GATE) value *= sigmoid(extra[c + (c / job.group + 1) * job.group]);
    if (job.op ==
        CONVOLVE) {  // over this token and the one before, with taps that are partly static and partly the token's own
        auto tap = [&](int t) { return job.weights[t * job.width + c] + extra[(t * job.width + c) / job.group]; };
        value = tap(0) * value + (token ? tap(1) * source[c - job.source_stride] : 0);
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
