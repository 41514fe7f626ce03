// The kernels that drafters need beside prefill's, which run their layers. Unless a kernel says otherwise, a block
// takes VECTOR_THREADS channels of one token.
#include "draft/matmul.cuh"
#include "draft/select.cuh"
#include "prompt/flash.cuh"

DEVICE int block_token(int tokens) { return blockIdx.x % tokens; }
DEVICE int thread_channel(int tokens) { return blockIdx.x / tokens * VECTOR_THREADS + threadIdx.x; }
DEVICE float* vector_at(const Vectors& vectors, int token) { return vectors.data + u64(token) * vectors.stride; }

KERNEL(FEW_PREPARE_THREADS, 1) prepare(PARAMETER PrepareArgs args) {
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

KERNEL(VECTOR_THREADS, 1) normalise(PARAMETER NormArgs args) {
    overlap_with_neighbours();
    const int token = block_token(args.tokens);
    const int c = thread_channel(args.tokens);
    const float* input = vector_at(args.input, token);
    float* sums = (float*)shared_memory();
    float squares = 0;
    for (int i = threadIdx.x; i < args.width; i += VECTOR_THREADS)
        squares += input[i] * input[i];
    sums[warp_id()] = lane_sum(squares);
    __syncthreads();
    const float scale = inverse_rms(lane_sum(sums[lane_id()]), args.width, args.eps);
    if (c < args.width) vector_at(args.output, token)[c] = input[c] * scale * args.weights[c];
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
    overlap_with_neighbours();
    const int token = block_token(args.tokens);
    const int c = thread_channel(args.tokens);
    if (c >= args.width) return;
    float value = args.accumulates ? vector_at(args.output, token)[c] : 0;
    for (int back = 0; back <= min(token, 1); ++back) {
        const float input = vector_at(args.input, token - back)[c];
        const int at = back * args.width + c;
        value += input * (args.weights[at] + vector_at(args.dynamic, token)[at / args.group]);
    }
    vector_at(args.output, token)[c] = value;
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
