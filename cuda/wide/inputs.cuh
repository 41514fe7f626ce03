// The work between two matmuls of a wide step: it finishes a residual matmul, and makes the next one's input.
#pragma once
#include "step/gather.cuh"
#include "wide/chunks.cuh"

constexpr int INPUT_PACKETS = MAX_HIDDEN / SLICE_WIDTH;  // For each thread, so a block takes MAX_HIDDEN inputs.
using Packets = uint4[INPUT_PACKETS];

// Returns each packet's sum of squares. They lie behind the room that rotating takes.
DEVICE u32* shared_squares() { return (u32*)(scratch() + 2 * MAX_HIDDEN); }
static_assert(2 * MAX_HIDDEN + MAX_HIDDEN / 2 <= MIXER_BYTES, "the rows would overlap");

// Adds up the split-K slices that a residual matmul left as this phase's input, for one token. It does what
// `post_residual` does, with a whole packet to a thread, and keeps the packets that `gatherer` would read. Only dense
// gates and adapters need them posted.
DEVICE void add_k_slices(const WideOp& op, bool posts, Packets& packets) {
    const Step& step = op.step();
    float slices[INPUT_PACKETS][K_SLICES][8];
    float values[INPUT_PACKETS][8];
    float gains[INPUT_PACKETS][8];
    auto channel_of = [](int i) { return int(gatherer() + i * THREADS) * 8; };
#pragma unroll
    for (int i = 0; i < INPUT_PACKETS; ++i) {
        if (channel_of(i) >= step.hidden) break;
#pragma unroll
        for (int slice = 0; slice < K_SLICES; ++slice)
            load_eight((const float*)op.input() + slice * step.hidden + channel_of(i), slices[i][slice]);
        load_eight(op.token_copy(step.residual) + channel_of(i), values[i]);
        load_eight(op.phase().gain + channel_of(i), gains[i]);
    }
#pragma unroll
    for (int i = 0; i < INPUT_PACKETS; ++i) {
        packets[i] = {};
        if (channel_of(i) >= step.hidden) continue;
        float (&x)[8] = values[i];
        float scaled[8];
#pragma unroll
        for (int j = 0; j < 8; ++j) {
            x[j] += sum_quarters({slices[i][0][j], slices[i][1][j], slices[i][2][j], slices[i][3][j]});
            scaled[j] = x[j] * gains[i][j];
        }
        auto squares = [&](int j) { return x[j] * x[j] + x[j + 4] * x[j + 4]; };  // In the order of `lane_sum`.
        packets[i] = whole_packet(scaled);
        if (posts) op.token_copy(step.scaled)[channel_of(i) / 8] = packets[i];
        shared_squares()[channel_of(i) / 8] = tagged(sum_quarters({squares(0), squares(2), squares(1), squares(3)}), 0);
        store_eight(op.token_copy(step.residual) + channel_of(i), x);
        if (op.phase().hidden_state != NOT_SAVED)
            store_eight(saved_hidden_state(step, op.phase().hidden_state, op.row(), op.position()) + channel_of(i), x);
    }
}

DEVICE Slice part_of_input(const WideOp& op, int part) {
    const Matrix& matrix = op.phase().matrix;
    return {(const uint4*)op.input() + part * (MAX_HIDDEN / 8), min(MAX_HIDDEN, matrix.width - part * MAX_HIDDEN),
            min(MAX_HIDDEN / CHUNK_WIDTH, matrix.columns - part * (MAX_HIDDEN / CHUNK_WIDTH))};
}

// Puts a token's inputs 8 * packet onwards where the matmul reads them.
DEVICE void store_quantised(const Step& step, const Matrix& matrix, int token, u32 packet, Quantised quantised) {
    const int group = packet / 8 % CHUNK_GROUPS;
    const int in_item = token % ITEM_TOKENS;
    const ItemInputs inputs(step.quantised + packet / (CHUNK_WIDTH / 8) * step.tokens * COLUMN_TOKEN_BYTES, step.tokens,
                            token - in_item, min(step.tokens, ITEM_TOKENS));
    inputs.word(in_item, group, packet / 2 % 4, packet % 2 * 2) = quantised.values.x;
    inputs.word(in_item, group, packet / 2 % 4, packet % 2 * 2 + 1) = quantised.values.y;
    with_layout(matrix.layout, [&](auto layout) {
        const float scale = layout.wide_scale(quantised.group.scale, group);
        if (packet % 8 == 0) ((float*)inputs.scales(group / 2, in_item))[group % 2] = scale;
    });
}

DEVICE void quantise_part(const WideOp& op, int part, const Packets& packets) {
    const Slice slice = part_of_input(op, part);
    auto store = [&](int column, Quantised quantised) {
        const int packet = part * (MAX_HIDDEN / 8) + column * (CHUNK_WIDTH / 8) + gatherer() % 64;
        store_quantised(op.step(), op.phase().matrix, op.token, packet, quantised);
    };
    op.phase().matrix.rotation ? quantise_packets<INPUT_PACKETS, true>(op, slice, packets, store)
                               : quantise_packets<INPUT_PACKETS, false>(op, slice, packets, store);
}

// For a matmul that does not rotate, a kernel that has whole groups of its input may spare the launch of another.
// A whole warp calls it, with whole groups of packets.
DEVICE void quantise_directly(const Step& step, const Matrix& matrix, int token, int index, uint4 packet) {
    const int shift = index / 8 % CHUNK_GROUPS & matrix.shift_mask;
    float x[8];
    unpack(packet, x);
    store_quantised(step, matrix, token, index, quantise(x, unshifting_gain(shift), shift));
}
