// The end of a step: argmax over the blocks' best logits.
// A logit that is not finite travels as +infinity.
#pragma once
#include "ring.cuh"

DEVICE Best best_of_block(Best best) {
    Best* warps = (Best*)scratch();
    best.across_warp();
    if (!lane_id()) warps[warp_id()] = best;
    sync_consumers();
    best = warps[lane_id() % WARPS];
    best.across_warp();
    return best;
}

// The best of the logits that this block has just written.
OP void post_candidate(Now now) {
    const Share share(now.phase());
    const int first = share.first * TILE_ROWS;
    const int last = min(share.last * TILE_ROWS, now.phase().rows);
    sync_consumers();
    Best best = {-infinity(), 0};
#pragma unroll 4
    for (int row = first + threadIdx.x; row < last; row += THREADS) {
        const float logit = ((const float*)now.phase().output)[row];
        best.take({fabsf(logit) < infinity() ? logit : infinity(), row});
    }
    best = best_of_block(best);
    if (!threadIdx.x)
        post(now.step().candidates + blockIdx.x, {__float_as_uint(best.value), u32(best.index), 0, now.serial()});
}

OP void pick(Now now) {
    const Step& step = now.step();
    if (blockIdx.x) return;
    const Outbox outbox = {*step.table, 0};
    Best best = {-infinity(), 0};
    if (threadIdx.x < gridDim.x) {
        uint4 packet;
        for (Patience patience; (packet = peek(step.candidates + threadIdx.x)).w != now.serial();)
            patience.spend();
        best = {__uint_as_float(packet.x), int(packet.y)};
    }
    best = best_of_block(best);
    if (warp_id()) return;
    outbox.send(best, now.row().token == NO_TOKEN);
    *step.epoch = header().epoch + 1;
}
