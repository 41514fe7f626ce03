// y = W x for up to 8 tokens, rounding exactly as `matvec.cuh` does for one.
//
// A warp keeps one chunk's worth of all tokens' inputs in registers and goes down that column of the
// block's tiles. Wide matrices take several windows of columns. The other warps add up the chunks of one group of tiles
// while the next is multiplied.
#pragma once
#include "gather.cuh"
#include "result.cuh"
#include "ring.cuh"

constexpr int ROUND_TILES = 2 * GROUP_TILES;  // whose sums stay in registers from window to window
constexpr int SUMMING_WARPS = WARPS - COLUMN_WARPS;

DEVICE int window_width(int columns) {
    const int windows = (columns + COLUMN_WARPS - 1) / COLUMN_WARPS;
    return (columns + windows - 1) / windows;
}

// The order of a share's pieces: by round, then window, then tile.
struct Windows {
    static DEVICE int key(const Phase& phase) { return phase.columns; }
    static DEVICE int piece_chunks(const Phase& phase) { return window_width(max(phase.columns, 1)); }
    template <class Copy> static DEVICE void cut(int bytes, int tile, int window, Copy copy) {
        for (int round = 0; round < bytes; round += ROUND_TILES * tile) {
            for (int start = 0; start < tile; start += window)
#pragma unroll 1
                for (int at = round, end = min(round + ROUND_TILES * tile, bytes); at < end; at += tile)
                    copy(at + start, min(window, tile - start));
        }
    }
};

// A product's input for all tokens.
struct QuantisedInput {
    float inverse_rms[32];
    ColumnActivations columns[MAX_WIDTH / CHUNK_WIDTH];

    // Products take turns at two of these, so that a slow block can still read the last.
    static DEVICE QuantisedInput& of(const Now& now) {
        return ((QuantisedInput*)now.step().quantised)[now.phase().kind == RESIDUAL];
    }

    // Takes the 16 bytes at `place` of a column, from what `gather` left for it.
    DEVICE void store(int column, int token, int place, const u8* activations) {
        const int half = place / 4 % 2;
        if (place >= CHUNK_WIDTH / 16) {
            columns[column].groups[place % 4][token] = ((const uint4*)activations)[place];
        } else {
            const uint2* values = (const uint2*)activations + 2 * (place - 4 * half) + half;
            const uint2 even = values[0];
            const uint2 odd = values[8];
            columns[column].fragments[place / 8][half][token][place % 4] = {even.x, odd.x, even.y, odd.y};
        }
    }
};
static_assert(sizeof(QuantisedInput) == QUANTISED_BYTES, "gpu_abi.py disagrees");

// [tile][column][token][row]
DEVICE float* group_sums(int side) { return (float*)scratch() + side * GROUP_TILES * TILE_SUM_FLOATS; }

// A warp's place among the groups of its block's share. It waits in shared memory, because the products
// leave it no registers and a spill would miss L1.
struct Walk {
    int round;
    int start;
    int tile;
    int side;
    int last;
    int width;
    int columns;
    int is_loaded;

    static DEVICE Walk& saved() { return ((Walk*)group_sums(2))[warp_id()]; }
    DEVICE bool advance() {
        side ^= 1;
        tile += GROUP_TILES;
        is_loaded = true;
        if (tile < min(round + ROUND_TILES, last)) return true;
        if ((start += width) >= columns) {
            start = 0;
            round += ROUND_TILES;
        }
        tile = round;
        is_loaded = width == columns;
        return tile < last;
    }
};

static_assert(2 * GROUP_TILES * TILE_SUM_FLOATS * sizeof(float) + COLUMN_WARPS * sizeof(Walk) <= COLUMN_SCRATCH_BYTES,
              "the ring would overlap");

// A window of 10 columns then leaves the scheduler that also feeds the ring with two, not three.
DEVICE int own_column() { return warp_id() ^ 2; }

template <class Layout> OP void multiply_columns(Now now) {
    constexpr int CHUNK = Layout::CHUNK_BYTES;
    const Share share(now.phase());
    Walk walk = {share.first,         0,    share.first, 0, share.last, window_width(now.phase().columns),
                 now.phase().columns, false};
    typename Layout::ManyInputs x = {};
    do {
        Walk::saved() = walk;
        Reader reader = Reader::saved();
        const int column = walk.start + own_column();
        int count = min(GROUP_TILES, walk.last - walk.tile);
        const bool has_column = own_column() < walk.width && column < walk.columns;
        if (has_column && !walk.is_loaded) x.load(QuantisedInput::of(now).columns[column]);
        Reader ahead = reader;  // the lanes wait for the group's slots together
        ahead.at.advance(min(lane_id(), count - 1), reader.slots);
        ahead.acquire();
        __syncwarp();
        if (has_column) {
            const u8* source = TIER >= 80 ? shared_memory() + now.step().ring_offset + own_column() * CHUNK
                                          : now.phase().weights + (u64(walk.tile) * walk.columns + column) * CHUNK;
#pragma unroll 1
            for (float2* sums = (float2*)group_sums(walk.side) + 32 * own_column() + lane_id(); count;
                 --count, sums += TILE_SUM_FLOATS / 2) {
                *sums = x.multiply(TIER >= 80 ? source + reader.at.slot * now.step().slot_bytes : source);
                if (TIER < 80) source += walk.columns * CHUNK;
                reader.release(1);
            }
        }
#pragma unroll 1
        for (; count; --count)
            reader.release(1);
        __syncwarp();
        Reader::saved().at = reader.at;
        sync_consumers();
        walk = Walk::saved();
        __syncwarp();
    } while (walk.advance());
}

// A lane to each row of a group, and a warp to two tokens.
OP void sum_columns(Now now) {
    constexpr int TOKENS = STEP_ROWS / SUMMING_WARPS;
    const Step& step = now.step();
    const Phase& phase = now.phase();
    const Share share(phase);
    const int width = window_width(phase.columns);
    const int first_token = (warp_id() - COLUMN_WARPS) * TOKENS;
    const int kind = phase.kind;
    float scales[TOKENS];
#pragma unroll
    for (int t = 0; t < TOKENS; ++t)
        scales[t] = kind == RESIDUAL ? 1 : fetch(QuantisedInput::of(now).inverse_rms + first_token + t);
    int side = 0;
    for (int round = share.first; round < share.last; round += ROUND_TILES) {
        float sums[2][TOKENS] = {};
        for (int start = 0; start < phase.columns; start += width)
#pragma unroll
            for (int group = 0; group < 2; ++group) {
                const int tile = round + group * GROUP_TILES;
                const int row = tile * TILE_ROWS + lane_id();
                const int count = min(width, phase.columns - start);
                if (tile >= share.last) continue;
                const bool is_last = start + count == phase.columns;
                const bool live = row < share.last * TILE_ROWS;
                const float gain = is_last && live && phase.gain ? fetch(phase.gain + output_of(kind, row)) : 1;
                float residuals[TOKENS];
#pragma unroll
                for (int t = 0; t < TOKENS; ++t)
                    residuals[t] = is_last && live && kind == RESIDUAL
                                       ? fetch(now.at(first_token + t).own(step.residual) + row)
                                       : 0;
                sync_consumers();
                const float* parts = group_sums(side) + lane_id() / TILE_ROWS * TILE_SUM_FLOATS +
                                     first_token * TILE_ROWS + lane_id() % TILE_ROWS;
                side ^= 1;
#pragma unroll
                for (int i = 0; i < COLUMN_WARPS * TOKENS; ++i)
                    sums[group][i % TOKENS] +=
                        i / TOKENS < count ? parts[(i / TOKENS * STEP_ROWS + i % TOKENS) * TILE_ROWS] : 0;
#pragma unroll
                for (int t = 0; t < TOKENS; ++t)
                    if (is_last)
                        finish_row(now.at(first_token + t), kind, row, sums[group][t] * scales[t], gain, residuals[t],
                                   now.tag(phase.output_tag), live && first_token + t < step.tokens);
            }
    }
}

DEVICE void multiply_tokens(const Now& now) {
    if (warp_id() >= COLUMN_WARPS) return sum_columns(now);
    with_layout(now.phase().layout, [&](auto layout) { multiply_columns<decltype(layout)>(now); });
}
