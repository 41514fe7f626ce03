// The start of a step: every block decodes the token's row and posts the part of the residual that it owns.
#pragma once
#include "ring.cuh"

OP void embed(Now now) {
    const Phase& phase = now.phase();
    const Share share(phase);
    const int token = now.step().tokens[now.position()], block = phase.rotation;
    const int first = share.first * TILE_ROWS, last = share.last * TILE_ROWS;
    const int span = max(block, 1), from = first / span * span, count = (last + span - 1) / span * span - from;
    float* values = (float*)scratch();
#pragma unroll 4
    for (int i = threadIdx.x; i < count; i += THREADS) values[i] = weight_at(now.step().layout, phase.weights, phase.columns, token, from + i);
    sync_consumers();
    for (int stride = 1; stride < block; stride *= 2) {
        for (int pair = threadIdx.x; pair < count / 2; pair += THREADS) {
            const int i = 2 * pair - (pair & (stride - 1));
            const float a = values[i], b = values[i + stride];
            values[i] = a + b, values[i + stride] = a - b;
        }
        sync_consumers();
    }
    for (int row = first + threadIdx.x; row - lane_id() < last; row += THREADS) {
        const bool live = row < last;
        float value = live ? values[row - from] : 0;
        if (live && block) value *= phase.table[row] * rsqrtf(block);
        post_residual(now, row, value, live ? phase.gain[row] : 0, now.tag(phase.output_tag), live);
    }
}
