// Starts a step, by looking up each row's token as its residual.
#pragma once
#include "step/ring.cuh"
#include "weights/embedding.cuh"

template <class Op> DEVICE void embed_rows(const Op& op, int first, int last) {
    const Phase& phase = op.phase();
    const int token = op.row().token;
    if (!first && !threadIdx.x) tokens_of(op.row())[op.position()] = token;
    embedding_row(phase.matrix, phase.signs, max(token, 0), first, last, (float*)scratch(),
                  [&](int channel, float value, bool live) {
                      post_residual(op, channel, value, live ? phase.gain[channel] : 0, op.tag(phase.output_tag), live);
                  });
}

// Each block posts the part of the residual that it owns.
OP void embed(OneRowOp op) {
    const BlockTiles block(op.phase());
    embed_rows(op, block.first * TILE_ROWS, block.last * TILE_ROWS);
}
