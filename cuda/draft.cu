// The kernels that drafters need beside prefill's, which run their layers. Unless a kernel says otherwise, a block
// takes VECTOR_THREADS channels of one token. A short kernel asks for its weights before it waits for the last kernel,
// because a trip to VRAM would be a large part of its time.
#include "draft/matmul.cuh"
#include "draft/select.cuh"
#include "prompt/flash.cuh"

DEVICE int block_token(int tokens) { return blockIdx.x % tokens; }
DEVICE int thread_channel(int tokens) { return blockIdx.x / tokens * VECTOR_THREADS + threadIdx.x; }
DEVICE float* vector_at(const Vectors& vectors, int token) { return vectors.data + u64(token) * vectors.stride; }

KERNEL(FEW_PREPARE_THREADS, 1) prepare(PARAMETER PrepareArgs args) {
    const bool has_float_gain = args.gain && args.source != FROM_GATED;
    if (has_float_gain && 32 * threadIdx.x < args.matrix.width) prefetch_line(args.gain + 32 * threadIdx.x);
    overlap_with_neighbours();
    prepare_token<FEW_PREPARE_THREADS>(args, store_chunks);
}

KERNEL(32 * FEW_WARPS, 3) multiply(PARAMETER MatmulArgs args) {
    release_next_kernel();
    with_drafters_layout(args.matrix.layout, [&](auto layout) { multiply_few<decltype(layout)>(args); });
}

KERNEL(FLASH_THREADS, 1) flash_128(PARAMETER AttentionArgs args) {
    overlap_with_neighbours();
    flash<128, true>(args);
}
KERNEL(FLASH_THREADS, 1) flash_256(PARAMETER AttentionArgs args) {
    overlap_with_neighbours();
    flash<256, true>(args);
}
KERNEL(256, 1) join_splits(PARAMETER AttentionArgs args) {
    overlap_with_neighbours();
    join_flash_splits(args);
}

// Copies the target model's hidden states out of the sequence's ring.
KERNEL(VECTOR_THREADS, 1) read_hidden_states(PARAMETER HiddenStatesArgs args) {
    overlap_with_neighbours();
    const int token = block_token(args.tokens);
    const int c = thread_channel(args.tokens);
    const int place = (args.row->position + args.offset + token + args.positions) % args.positions;
    const float* saved = (const float*)(args.row->state + args.start) + place * args.width;
    if (c < args.width) vector_at(args.output, token)[c] = saved[c];
}

// A whole block finds 1 / rms of each vector.
template <int N>
DEVICE void find_norm_scales(const float* const (&vectors)[N], int width, float eps, float (&scales)[N]) {
    float squares[N] = {};
    for (int at = 8 * threadIdx.x; at < width; at += 8 * VECTOR_THREADS) {
#pragma unroll
        for (int i = 0; i < N; ++i) {
            float x[8];
            load_eight(vectors[i] + at, x);
            squares[i] += sum_of_squares(x);
        }
    }
    float* sums = (float*)shared_memory();
#pragma unroll
    for (int i = 0; i < N; ++i)
        sums[32 * i + warp_id()] = lane_sum(squares[i]);
    __syncthreads();
#pragma unroll
    for (int i = 0; i < N; ++i)
        scales[i] = inverse_rms(lane_sum(sums[32 * i + lane_id()]), width, eps);
}

KERNEL(VECTOR_THREADS, 1) normalise(PARAMETER NormArgs args) {
    const int token = block_token(args.tokens);
    const int c = thread_channel(args.tokens);
    const float gain = c < args.width ? args.weights[c] : 0;
    overlap_with_neighbours();
    const float* input = vector_at(args.input, token);
    float scale[1];
    find_norm_scales<1>({input}, args.width, args.eps, scale);
    if (c < args.width) vector_at(args.output, token)[c] = input[c] * scale[0] * gain;
}

KERNEL(VECTOR_THREADS, 1) scatter(PARAMETER ScatterArgs args) {
    overlap_with_neighbours();
    const int token = block_token(args.tokens);
    const int c = thread_channel(args.tokens);
    if (c >= args.width) return;
    float& output = vector_at(args.output, token)[args.places ? int(args.places[c]) : c];
    output = vector_at(args.input, token)[c] + (args.accumulates ? output : 0);
}

// DFlash2's convolution over a token and the one before. Its weights are partly static and partly computed from the
// token.
KERNEL(VECTOR_THREADS, 1) convolve(PARAMETER ConvolveArgs args) {
    release_next_kernel();
    const int token = block_token(args.tokens);
    const bool is_live = thread_channel(args.tokens) < args.width;
    const int c = is_live ? thread_channel(args.tokens) : 0;  // The other threads still help with the norms.
    const float weights[2] = {args.weights[c], args.weights[args.width + c]};
    const float gain = args.gain ? args.gain[c] : 1;
    await_last_kernel();
    const float* const inputs[2] = {vector_at(args.input, token), vector_at(args.input, max(token - 1, 0))};
    float terms[2];
#pragma unroll
    for (int back = 0; back < 2; ++back) {
        const float dynamic = vector_at(args.dynamic, token)[(back * args.width + c) / args.group];
        terms[back] = inputs[back][c] * gain * (weights[back] + dynamic);
    }
    float* output = vector_at(args.output, token) + c;
    const float old = is_live && args.accumulates ? *output : 0;
    float scales[2] = {1, 1};
    if (args.gain) find_norm_scales(inputs, args.width, args.eps, scales);
    if (is_live) *output = old + terms[0] * scales[0] + (token ? terms[1] * scales[1] : 0);
}

KERNEL(SAMPLE_THREADS, 1) select_draft(PARAMETER SelectArgs args) {
    overlap_with_neighbours();
    select_best(args);
}
KERNEL(SAMPLE_THREADS, 1) list_candidates(PARAMETER ChainArgs args) {
    overlap_with_neighbours();
    list_best(args);
}
KERNEL(THREADS, 1) chain_drafts(PARAMETER ChainArgs args) {
    overlap_with_neighbours();
    choose_in_turn(args);
}
