// The kernels of prefill, which runs many tokens of prompts in each pass.
#include "prompt/dense.cuh"
#include "prompt/flash.cuh"
#include "prompt/matmul_kernels.cuh"
#include "prompt/prepare.cuh"
#include "prompt/recurrence.cuh"
#include "weights/embedding.cuh"

KERNEL(THREADS, 1) embed_tokens(PARAMETER EmbedArgs args) {
    overlap_with_neighbours();
    const int parts = (args.matrix.width + EMBED_CHANNELS - 1) / EMBED_CHANNELS;
    const int first = blockIdx.x % parts * EMBED_CHANNELS;
    const int last = min(first + EMBED_CHANNELS, args.matrix.width);
    float* output = args.output + blockIdx.x / parts * args.stride;
    const PrefillChunk chunk = prefill_chunk_of_token(args.chunks, blockIdx.x / parts);
    const int token = chunk.row ? max(0, tokens_of(*chunk.row)[chunk.row->position + args.offset + chunk.item]) : 0;
    embedding_row(args.matrix, args.signs, token, first, last, (float*)shared_memory(),
                  [&](int channel, float value, bool live) {
                      if (live) output[channel] = value;
                  });
}

KERNEL(PREPARE_THREADS, 4) prepare(PARAMETER PrepareArgs args) {
    await_last_kernel();
    prepare_token<PREPARE_THREADS>(args, store_inputs);
}

MATMULS(FourBit)
#if TIER >= 90
#define MEASURE_ROWS(Layout)                                                                                           \
    KERNEL(32 * SMALL_WARPS, 1) measure_rows_##Layout(PARAMETER MeasureArgs args) { measure_rows<Layout>(args); }
FOR_EACH_FOLDING_LAYOUT(MEASURE_ROWS)
#endif

KERNEL(THREADS, 1) dense_gates(PARAMETER GatesArgs args) {
    await_last_kernel();
    prefill_gates(args);
}
KERNEL(32 * SPAN_WARPS, 3) spans(PARAMETER DeltaArgs args) {
    await_last_kernel();
    prepare_span(args);
}
KERNEL(RECUR_THREADS, 1) recur(PARAMETER DeltaArgs args) {
    await_last_kernel();
    prefill_recur(args);
}
KERNEL(32 * SMALL_WARPS, 1) append(PARAMETER AttentionArgs args) {
    await_last_kernel();
    args.shape.head_size == 256 ? append_heads<256>(args) : append_heads<128>(args);
}
KERNEL(FLASH_THREADS, 1) flash_128(PARAMETER AttentionArgs args) {
    await_last_kernel();
    flash<128>(args);
}
KERNEL(FLASH_THREADS, 1) flash_256(PARAMETER AttentionArgs args) {
    await_last_kernel();
    flash<256>(args);
}
