// Looks up a token's row of an embedding matrix, and undoes its rotation.
#pragma once
#include "weights/layouts.cuh"

// The block decodes what channels first..last-1 depend on into `values`, then hands them to `take`,
// whole warps at a time.
template <class Take>
DEVICE void embedding_row(const Matrix& matrix, const float* signs, int token, int first, int last, float* values,
                          Take take) {
    const int block = matrix.rotation;
    const int span = max(block, 1);
    const int from = first / span * span;
    const int count = (last + span - 1) / span * span - from;
    const u8* tile = matrix.weights + u64(token / TILE_ROWS) * matrix.columns * matrix.chunk_bytes;
    with_layout(matrix.layout, [&](auto layout) {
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
    for (int channel = first + threadIdx.x; channel - lane_id() < last; channel += THREADS) {
        const bool live = channel < last;
        take(channel, !live ? 0 : values[channel - from] * (block ? signs[channel] * rsqrtf(block) : 1), live);
    }
}
