// The dense gates of a wide step, rounding exactly as `post_gate_row` does. A block keeps a few rows in registers, and
// takes them through a quarter of the tokens.
#pragma once
#include "step/gates.cuh"

constexpr int GATE_TOKENS = 4;  // These are multiplied at once.
using WideGateSums = float[WIDE_ROWS / GATE_PARTS][BLOCK_GATES][WARPS];
static_assert(sizeof(WideGateSums) <= MIXER_BYTES, "the rows would overlap");

// Does `lane_sum` for four values with six shuffles. Lanes 8i..8i+7 get the sum of value i.
DEVICE float four_lane_sums(const float (&x)[GATE_TOKENS]) {
    return lane_sum<8>(trade(trade(x[0], x[2], 16), trade(x[1], x[3], 16), 8));
}

DEVICE void post_wide_gates(const WideOp& phase_op) {
    static_assert(BLOCK_GATES == 3, "each row is named below");
    const Step& step = phase_op.step();
    const int tokens = step.tokens / GATE_PARTS;
    const WideOp first = phase_op.at(blockIdx.x % GATE_PARTS * tokens);
    const int row = blockIdx.x / GATE_PARTS * BLOCK_GATES;
    const GateRow weights[BLOCK_GATES] = {{first, row}, {first, row + 1}, {first, row + 2}};
    WideGateSums& sums = *(WideGateSums*)scratch();
    await_last_kernel();
    if (!first.row().kv) return;
#pragma unroll 1
    for (int token = 0; token < tokens; token += GATE_TOKENS) {
        uint4 packets[GATE_TOKENS][GATE_PACKETS];
#pragma unroll
        for (int i = 0; i < GATE_TOKENS; ++i)
            load_gate_inputs(first.at(first.token + token + i), packets[i]);
        float parts[BLOCK_GATES][GATE_TOKENS];
#pragma unroll
        for (int i = 0; i < GATE_TOKENS * BLOCK_GATES; ++i)
            parts[i % BLOCK_GATES][i / BLOCK_GATES] = weights[i % BLOCK_GATES].part_of(packets[i / BLOCK_GATES]);
#pragma unroll
        for (int gate = 0; gate < BLOCK_GATES; ++gate)
            sums[token + lane_id() / 8][gate][warp_id()] = four_lane_sums(parts[gate]);
    }
    sync_consumers();
    if (warp_id() >= tokens) return;
    const WideOp op = first.at(first.token + warp_id());
    const float inverse_rms = step.inverse_rms[op.token];
#pragma unroll
    for (int gate = 0; gate < BLOCK_GATES; ++gate)
        if (row + gate < gate_rows(op)) post_gate(op, row + gate, sums[warp_id()][gate], inverse_rms);
}
