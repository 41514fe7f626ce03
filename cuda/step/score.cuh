// Takes the log-softmax of rows of logits, with a block for each, and sends the host only the values that it wants.
#pragma once
#include "step/sample.cuh"

// Calls `take(token, logit)` for this thread's part of a row. The logits are padded.
template <class Take> DEVICE void for_each_logit(const float* logits, int vocabulary, Take take) {
#pragma unroll 8
    for (int first = 4 * threadIdx.x; first < vocabulary; first += 4 * SAMPLE_THREADS) {
        const float4 four = *(const float4*)(logits + first);
#pragma unroll
        for (int i = 0; i < 4; ++i)
            if (first + i < vocabulary) take(first + i, (&four.x)[i]);
    }
}

// A logit that is not finite makes every value NaN.
DEVICE void score_row(const ScoreArgs& args) {
    SampleScratch& shared = *(SampleScratch*)shared_memory();
    const float* logits = args.logits.data + u64(blockIdx.x) * args.logits.stride;
    const int first_target = args.starts[blockIdx.x];
    const int target_end = args.starts[blockIdx.x + 1];
    auto best_after = [&](Best previous) {
        Best best = {-infinity(), 0};
        for_each_logit(logits, args.vocabulary, [&](int token, float logit) {
            if (logit > best.value && previous.beats({logit, token})) best = {logit, token};
        });
        return best_of_block(best, shared.bests, SAMPLE_THREADS);
    };

    Best best = best_after({infinity(), -1});
    const float top = best.value;
    float sum = 0;
    for_each_logit(logits, args.vocabulary, [&](int, float logit) { sum += fast_exp2(LOG2_E * (logit - top)); });
    float* sums = (float*)shared.sums;
    sums[warp_id()] = lane_sum(sum);
    __syncthreads();
    const float log_sum = logf(lane_sum(sums[lane_id()]));

    for (int i = first_target + threadIdx.x; i < target_end; i += SAMPLE_THREADS)
        args.logprobs[i] = logits[args.targets[i]] - top - log_sum;
    for (int rank = 0; rank < args.likeliest; ++rank) {
        if (rank) best = best_after(best);
        if (threadIdx.x) continue;
        args.reports[blockIdx.x].tokens[rank] = best.index;
        args.reports[blockIdx.x].values[rank] = best.value - top - log_sum;
    }
}
