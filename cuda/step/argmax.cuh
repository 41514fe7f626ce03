// Ends a step. Each block posts its best logit as a candidate, and the first block finds the best of those.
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

// Returns the best of every STRIDE-th logit that this block has written.
template <int STRIDE, int AT_ONCE, class Op> DEVICE Best best_written(const Op& op) {
    const BlockTiles block(op.phase());
    const int last = min(block.last * TILE_ROWS, op.phase().outputs);
    const float* logits = op.token_copy((const float*)op.phase().output);
    Best best = {-infinity(), 0};
    for (int first = block.first * TILE_ROWS + threadIdx.x % STRIDE; first < last; first += AT_ONCE * STRIDE) {
#pragma unroll
        for (int i = 0; i < AT_ONCE; ++i) {
            const int row = min(first + i * STRIDE, last - 1);
            best.take({fabsf(logits[row]) < infinity() ? logits[row] : infinity(), row});
        }
    }
    return best;
}

// Posts a block's best logit, that logit's token, and the block's first token. `sample.cuh` reads these too.
template <class Op> DEVICE void post_best(const Op& op, Best best) {
    const u32 first = BlockTiles(op.phase()).first * TILE_ROWS;
    post(op.step().candidates + op.token * gridDim.x + blockIdx.x,
         {__float_as_uint(best.value), u32(best.index), first, op.serial()});
}

// Each warp posts the candidate of one row.
OP void post_candidates(MultiRowOp step_op) {
    sync_consumers();
    if (warp_id() >= step_op.step().tokens) return;
    Best best = best_written<32, 16>(step_op.at(warp_id()));
    best.across_warp();
    if (!lane_id()) post_best(step_op.at(warp_id()), best);
}

OP void post_candidate(OneRowOp op) {
    sync_consumers();
    const Best best = best_of_block(best_written<THREADS, 4>(op));
    if (!threadIdx.x) post_best(op, best);
}

OP void argmax(OneRowOp op) {
    const Step& step = op.step();
    if (blockIdx.x) return;
    const TokenWriter writer = {*step.table, 0};
    Best best = {-infinity(), 0};
    if (threadIdx.x < gridDim.x) {
        uint4 packet;
        for (SpinLimit spins; (packet = peek(step.candidates + threadIdx.x)).w != op.serial();)
            spins.count();
        best = {__uint_as_float(packet.x), int(packet.y)};
    }
    best = best_of_block(best);
    if (warp_id()) return;
    writer.send(best, op.row().token == NO_TOKEN);
    *step.epoch = header().epoch + 1;
}
