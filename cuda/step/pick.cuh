// The end of a step: argmax over the blocks' best logits.
// A logit that is not finite travels as +infinity.
#pragma once
#include "step/ring.cuh"

DEVICE Best best_of_block(Best best) {
    Best* warps = (Best*)scratch();
    best.across_warp();
    if (!lane_id()) warps[warp_id()] = best;
    sync_consumers();
    best = warps[lane_id() % WARPS];
    best.across_warp();
    return best;
}

// The best of every STRIDE-th logit that this block has written.
template <int STRIDE, int AT_ONCE> DEVICE Best best_written(const Now& now) {
    const Share share(now.phase());
    const int last = min(share.last * TILE_ROWS, now.phase().rows);
    const float* logits = now.own((const float*)now.phase().output);
    Best best = {-infinity(), 0};
    for (int first = share.first * TILE_ROWS + threadIdx.x % STRIDE; first < last; first += AT_ONCE * STRIDE) {
#pragma unroll
        for (int i = 0; i < AT_ONCE; ++i) {
            const int row = min(first + i * STRIDE, last - 1);
            best.take({fabsf(logits[row]) < infinity() ? logits[row] : infinity(), row});
        }
    }
    return best;
}

// What `sample.cuh` reads too: a block's best logit, its token, and the block's first token.
DEVICE void post_best(const Now& now, Best best) {
    const u32 first = Share(now.phase()).first * TILE_ROWS;
    post(now.step().candidates + now.token * gridDim.x + blockIdx.x,
         {__float_as_uint(best.value), u32(best.index), first, now.serial()});
}

#ifdef SEVERAL_ROWS
// A warp to a row.
OP void post_candidates(Now step_now) {
    sync_consumers();
    if (warp_id() >= step_now.step().tokens) return;
    Best best = best_written<32, 16>(step_now.at(warp_id()));
    best.across_warp();
    if (!lane_id()) post_best(step_now.at(warp_id()), best);
}
#else
OP void post_candidate(Now now) {
    sync_consumers();
    const Best best = best_of_block(best_written<THREADS, 4>(now));
    if (!threadIdx.x) post_best(now, best);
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
#endif
