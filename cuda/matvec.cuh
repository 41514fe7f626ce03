// y = W x for one token. A block owns whole rows, its warps take chunks from the ring, and a thread adds
// up each row's chunks in order: no atomics, and the same bits whatever the grid.
#pragma once
#include "gather.cuh"
#include "pick.cuh"
#include "ring.cuh"

DEVICE float* partials() { return (float*)scratch(); }  // [chunk][row]

template <int LAYOUT> OP void products(Now now, int first_tile, int tiles) {
    constexpr int SLOT = slot_chunks(LAYOUT), PER_WARP = SLOT / TEAM_WARPS, CHUNK = chunk_bytes(LAYOUT);
    const int columns = now.phase().columns, chunks = tiles * columns, pieces = (chunks + SLOT - 1) / SLOT;
    const int own = warp_id() % TEAM_WARPS * PER_WARP, q = lane_id() % 4;
    const u32 reciprocal = now.phase().reciprocal;
    const u8* source = Reader::source(now.step(), now.phase().weights + u64(first_tile) * columns * CHUNK) + own * CHUNK;
    Reader reader = Reader::saved();
    while (reader.piece < pieces) {
        const int first = reader.piece * SLOT + own;
        int column = first - (first * reciprocal >> 16) * columns;
        const u8* weights = source + reader.acquire() * slot_bytes(LAYOUT);
        if (first < chunks) {  // chunks past the end are computed from stale bytes and never read
            float y[PER_WARP];
#pragma unroll
            for (int i = 0; i < PER_WARP; ++i) {
                y[i] = chunk_product<LAYOUT>(weights + i * CHUNK, activations() + column * ACTIVATION_BYTES);
                column = column + 1 == columns ? 0 : column + 1;
            }
            auto trade = [&](float low, float high, int bit) { return (q & bit ? high : low) + swap_lanes(q & bit ? low : high, bit); };
            float sum = trade(y[0], y[1], 1);
            if constexpr (PER_WARP == 4) sum = trade(sum, trade(y[2], y[3], 1), 2);
            else sum += swap_lanes(sum, 2);
            if (q < PER_WARP) partials()[(first + q) * TILE_ROWS + lane_id() / 4] = sum;
        }
        reader.release();
    }
    reader.piece -= pieces;
    __syncwarp();
    Reader::saved() = reader;
}

DEVICE float row_sum(int columns) {
    constexpr int BATCH = 12;  // loads in flight
    const float* parts = partials() + threadIdx.x / TILE_ROWS * columns * TILE_ROWS + threadIdx.x % TILE_ROWS;
    float sum = 0;
#pragma unroll 1
    for (int left = columns; left > 0; left -= BATCH, parts += BATCH * TILE_ROWS) {
        float batch[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; ++i) batch[i] = i < left ? parts[i * TILE_ROWS] : 0;
#pragma unroll
        for (int i = 0; i < BATCH; ++i) sum += batch[i];
    }
    return sum;
}

OP void matvec(Now now) {
    const Phase& phase = now.phase();
    if (phase.width <= 2 * THREADS * 8) gather<2>(now);
    else gather<MAX_WIDTH / THREADS / 8>(now);
    sync_consumers();
    now.mark(2);

    const int kind = phase.kind;
    const Share share(phase);
    InverseRms rms;
    if (kind != RESIDUAL) rms.request(now);
    Best best = {-infinity(), 0};
    for (int tile = share.first; tile < share.last; tile += phase.round_tiles) {
        const int tiles = min(phase.round_tiles, share.last - tile), row = tile * TILE_ROWS + threadIdx.x;
        const bool live = threadIdx.x < tiles * TILE_ROWS;
        const int output = kind == SWIGLU ? row / 16 * 8 + row % 8 : row;  // gate and up tiles alternate
        const float gain = live && phase.gain ? fetch(phase.gain + output) : 1;
        const float residual = live && kind == RESIDUAL ? fetch(now.step().residual + row) : 0;

        if (now.step().layout == TERNARY) products<TERNARY>(now, tile, tiles);
        else if (now.step().layout == BINARY) products<BINARY>(now, tile, tiles);
        else products<TERNARY_G64>(now, tile, tiles);
        if (kind != RESIDUAL && tile == share.first) rms.reduce(now);
        sync_consumers();
        now.mark(3);

        if (warp_id() * 32 < tiles * TILE_ROWS) {
            const float scale = kind == RESIDUAL ? 1 : InverseRms::value(now);
            const float y = row_sum(live ? phase.columns : 0) * scale;
            const u32 tag = now.tag(phase.output_tag);
            if (kind == RESIDUAL) {
                post_residual(now, row, residual + y, gain, live);
            } else if (kind == SWIGLU) {
                post_packet((uint4*)phase.output, output, silu(y) * swap_lanes(y, 8) * gain, tag, live && row % 16 < 8);
            } else if (kind == PROJECT) {
                if (live) post_float((u32*)phase.output + row, y, tag);
            } else if (live && row < phase.rows) {
                ((float*)phase.output)[row] = y;
                best.take({fabsf(y) < infinity() ? y : infinity(), row});
            }
        }
        if (kind == LOGITS || tile + tiles < share.last) sync_consumers();
    }
    if (kind == LOGITS) post_candidate(now, best);
}
