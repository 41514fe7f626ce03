// A token's row of the embedding, with its rotation undone.
#pragma once
#include "step/ring.cuh"

// The block decodes what channels first..last-1 depend on into `values`, then hands them to `take`,
// whole warps at a time.
template <class Take>
DEVICE void embedding_row(const Phase& phase, int token, int first, int last, float* values, Take take) {
    const int block = phase.rotation;
    const int span = max(block, 1);
    const int from = first / span * span;
    const int count = (last + span - 1) / span * span - from;
    const u8* tile = phase.weights + u64(token / TILE_ROWS) * phase.columns * phase.chunk_bytes;
    with_layout(phase.layout, [&](auto layout) {
#pragma unroll 2
        for (u32 k = from + threadIdx.x; k < from + count; k += THREADS)
            values[k - from] =
                layout.weight_at(tile + k / CHUNK_WIDTH * layout.CHUNK_BYTES, token % TILE_ROWS, k % CHUNK_WIDTH);
    });
    sync_consumers();
    for (int stride = 1; stride < block; stride *= 2) {
        for (int pair = threadIdx.x; pair < count / 2; pair += THREADS) {
            const int i = 2 * pair - (pair & (stride - 1));
            const float a = values[i];
            const float b = values[i + stride];
            values[i] = a + b;
            values[i + stride] = a - b;
        }
        sync_consumers();
    }
    for (int row = first + threadIdx.x; row - lane_id() < last; row += THREADS) {
        const bool live = row < last;
        take(row, !live ? 0 : values[row - from] * (block ? phase.constants[row] * rsqrtf(block) : 1), live);
    }
}

DEVICE void embed_rows(const Now& now, int first, int last) {
    const Phase& phase = now.phase();
    const int token = now.row().token;
    if (!first && !threadIdx.x) tokens_of(now.row())[now.position()] = token;
    embedding_row(phase, max(token, 0), first, last, (float*)scratch(), [&](int row, float value, bool live) {
        post_residual(now, row, value, live ? phase.gain[row] : 0, now.tag(phase.output_tag), live);
    });
}

// The start of a step: each block posts the part of the residual that it owns.
OP void embed(Now now) {
    const Share share(now.phase());
    embed_rows(now, share.first * TILE_ROWS, share.last * TILE_ROWS);
}
