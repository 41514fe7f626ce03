// y = W x for up to 8 tokens, rounding exactly as `matvec.cuh` does for one.
//
// A warp keeps one chunk's worth of all tokens' inputs in registers and goes down that column of the
// block's tiles. Wide matrices take several windows of columns. In an mma the tokens are the rows, twice
// (an even group, an odd one), and the tile's rows are the columns. The other warps add up the chunks of
// one group of tiles while the next is multiplied.
#pragma once
#include "matvec.cuh"

constexpr int ROUND_TILES = 2 * VERIFY_GROUP;  // whose sums stay in registers from window to window
constexpr int SUMMING_WARPS = WARPS - VERIFY_WARPS;

DEVICE int window_width(int columns) {
    const int windows = (columns + VERIFY_WARPS - 1) / VERIFY_WARPS;
    return (columns + windows - 1) / windows;
}

// The order of a share's pieces: by round, then window, then tile.
struct Windows {
    static DEVICE int piece_bytes(int layout) { return VERIFY_WARPS * chunk_bytes(layout); }
    static DEVICE int key(const Phase& phase, int) { return phase.columns; }
    template <class Copy> static DEVICE void cut(int bytes, int columns, int layout, Copy copy) {
        const int tile = columns * chunk_bytes(layout);
        const int window = window_width(columns) * chunk_bytes(layout);
        for (int round = 0; round < bytes; round += ROUND_TILES * tile) {
            for (int start = 0; start < tile; start += window)
#pragma unroll 1
                for (int at = round, end = min(round + ROUND_TILES * tile, bytes); at < end; at += tile)
                    copy(at + start, min(window, tile - start));
        }
    }
};

// A product's input for all tokens, in the order that warps load it.
struct QuantisedInput {
    float inverse_rms[32];
    struct {
        uint4 fragments[4][2][VERIFY_TOKENS][4];  // by pair of groups, half of a lane's 16 inputs, and lane
        uint4 groups[4][VERIFY_TOKENS];
    } columns[MAX_WIDTH / CHUNK_WIDTH];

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
static_assert(sizeof(QuantisedInput) == QUANTISED_BYTES, "abi.py disagrees");

template <int LAYOUT> struct ColumnInputs {
    // Sums that start from these bits are floats already, so one exact addition converts them and applies
    // their offset. One-bit sums are doubled first, which leaves no room for that.
    static constexpr int BIAS = LAYOUT == BINARY ? 0 : 0x4b400000;
    uint4 fragments[4][2];
    uint4 groups[4];

    DEVICE void load(const QuantisedInput& input, int column) {
#pragma unroll
        for (int pair = 0; pair < 4; ++pair) {
            groups[pair] = fetch(&input.columns[column].groups[pair][lane_id() / 4]);
#pragma unroll
            for (int half = 0; half < 2; ++half)
                fragments[pair][half] = fetch(input.columns[column].fragments[pair][half][0] + lane_id());
        }
        auto unbiased = [](u32 offset) { return LAYOUT == BINARY ? offset : __float_as_uint(int(offset) - 12582912); };
#pragma unroll
        for (uint4& pair : groups) {
            pair.y = unbiased(pair.y);
            pair.w = unbiased(pair.w);
        }
    }
    static DEVICE float group_sum(int dot, u32 offset) {
        return LAYOUT == BINARY ? 2 * dot + int(offset) : __int_as_float(dot) + __uint_as_float(offset);
    }

    // Lane 4t + q gets the chunk's sums for token t and rows 2q and 2q + 1.
    DEVICE float2 product(const u8* chunk) const {
        const uint4* words = (const uint4*)chunk + lane_id();
        const uint4* scales = (const uint4*)(chunk + code_bytes(LAYOUT));
        const uint4 w[2] = {words[0], words[LAYOUT == BINARY ? 0 : 32]};
        const uint4 d[2] = {scales[lane_id() % 4 * (LAYOUT == TERNARY_G64 ? 2 : 1)],
                            scales[LAYOUT == TERNARY_G64 ? lane_id() % 4 * 2 + 1 : lane_id() % 4]};
        float parts[2][4];
#pragma unroll
        for (int pair = 0; pair < 4; ++pair) {
            int c[2][4] = {{BIAS, BIAS, BIAS, BIAS}, {BIAS, BIAS, BIAS, BIAS}};
#pragma unroll
            for (int i = 0; i < 4; ++i) {
                const int odd = i % 2;
                const int half = i / 2;
                const u32 mask = (LAYOUT == BINARY ? 0x01010101u : 0x03030303u) << code_shift(LAYOUT, 2 * pair + odd);
                const int first = LAYOUT == BINARY ? 2 * half : odd;
                const int second = first + (LAYOUT == BINARY ? 1 : 2);
                mma_s8_u8(c[odd], fragments[pair][half], word_of(w[half], first) & mask,
                          word_of(w[half], second) & mask);
            }
#pragma unroll
            for (int r = 0; r < 2; ++r) {
                const u32 scale =
                    LAYOUT == TERNARY_G64 ? word_of(d[r], pair) : word_of(d[0], 2 * r + pair / 2) >> pair % 2 * 16;
                parts[r][pair] =
                    pair_product<LAYOUT>(group_sum(c[0][r], groups[pair].y), group_sum(c[1][2 + r], groups[pair].w),
                                         groups[pair].x, groups[pair].z, scale);
            }
        }
        auto total = [&](int r) { return (parts[r][0] + parts[r][1]) + (parts[r][2] + parts[r][3]); };
        return {total(0), total(1)};
    }
};

DEVICE float* group_sums(int side) {
    return partials() + side * VERIFY_GROUP * VERIFY_TILE_FLOATS;
}  // [tile][column][token][row]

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
        tile += VERIFY_GROUP;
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

// A window of 10 columns then leaves the scheduler that also runs the weight stream with two, not three.
DEVICE int own_column() { return warp_id() ^ 2; }

template <int LAYOUT> OP void multiply_columns(Now now) {
    constexpr int CHUNK = chunk_bytes(LAYOUT);
    const Share share(now.phase());
    Walk walk = {share.first,         0,    share.first, 0, share.last, window_width(now.phase().columns),
                 now.phase().columns, false};
    ColumnInputs<LAYOUT> x = {};
    do {
        Walk::saved() = walk;
        Reader reader = Reader::saved();
        const int column = walk.start + own_column();
        int count = min(VERIFY_GROUP, walk.last - walk.tile);
        const bool has_column = own_column() < walk.width && column < walk.columns;
        if (has_column && !walk.is_loaded) x.load(QuantisedInput::of(now), column);
        Reader ahead = reader;  // the lanes wait for the group's slots together
        ahead.at.advance(min(lane_id(), count - 1), reader.slots);
        ahead.acquire();
        __syncwarp();
        if (has_column) {
            const u8* source = TIER >= 80 ? shared_memory() + now.step().ring_offset + own_column() * CHUNK
                                          : now.phase().weights + (u64(walk.tile) * walk.columns + column) * CHUNK;
#pragma unroll 1
            for (float2* sums = (float2*)group_sums(walk.side) + 32 * own_column() + lane_id(); count;
                 --count, sums += VERIFY_TILE_FLOATS / 2) {
                *sums = x.product(TIER >= 80 ? source + reader.at.slot * (VERIFY_WARPS * CHUNK) : source);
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
    constexpr int TOKENS = VERIFY_TOKENS / SUMMING_WARPS;
    const Step& step = now.step();
    const Phase& phase = now.phase();
    const Share share(phase);
    const int width = window_width(phase.columns);
    const int first_token = (warp_id() - VERIFY_WARPS) * TOKENS;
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
                const int tile = round + group * VERIFY_GROUP;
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
                                       ? fetch(shifted(step.residual, (first_token + t) * step.stride) + row)
                                       : 0;
                sync_consumers();
                const float* parts = group_sums(side) + lane_id() / TILE_ROWS * VERIFY_TILE_FLOATS +
                                     first_token * TILE_ROWS + lane_id() % TILE_ROWS;
                side ^= 1;
#pragma unroll
                for (int i = 0; i < VERIFY_WARPS * TOKENS; ++i)
                    sums[group][i % TOKENS] +=
                        i / TOKENS < count ? parts[(i / TOKENS * VERIFY_TOKENS + i % TOKENS) * TILE_ROWS] : 0;
#pragma unroll
                for (int t = 0; t < TOKENS; ++t)
                    if (is_last)
                        finish_row(now, kind, row, sums[group][t] * scales[t], gain, residuals[t],
                                   now.tag(phase.output_tag), live && first_token + t < step.verified, first_token + t,
                                   step.stride);
            }
    }
}

DEVICE void multiply_tokens(const Now& now) {
    const int layout = now.step().layout;
    if (warp_id() >= VERIFY_WARPS)
        sum_columns(now);
    else if (layout == TERNARY)
        multiply_columns<TERNARY>(now);
    else if (layout == BINARY)
        multiply_columns<BINARY>(now);
    else
        multiply_columns<TERNARY_G64>(now);
}
