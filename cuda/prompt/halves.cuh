// A warp's matmuls of 16 x 16 tiles in fp16, for attention and the delta rule over a prompt. Volta deals a tile
// out to other lanes than later cards do, and nothing outside this file can tell.
#pragma once
#include "common/warp.cuh"

// A lane's [n][2h + j] is row 8h + tile_row(), column 8n + tile_column() + j.
using Tile = float[2][4];
constexpr int TILE_SIZE = 16;
constexpr int ROW_BIT = TIER >= 75 ? 1 : 2;  // The lanes of a row differ in this bit and the next.

DEVICE int tile_row() {
    const u32 lane = lane_id();
    return TIER >= 75 ? lane / 4 : lane % 2 + lane / 16 * 2 + lane / 8 % 2 * 4;
}
DEVICE int tile_column() { return threadIdx.x / ROW_BIT % 4 * 2; }

// Calls `take(value, h, column)` for a lane's eight values.
template <class Take> DEVICE void for_each_value(Tile& tile, Take take) {
#pragma unroll
    for (int i = 0; i < 8; ++i)
        take(tile[i / 4][i % 4], i / 2 % 2, i / 4 * 8 + tile_column() + i % 2);
}
DEVICE float max_of_row(float v) {
    v = fmaxf(v, swap_lanes(v, ROW_BIT));
    return fmaxf(v, swap_lanes(v, 2 * ROW_BIT));
}
DEVICE float sum_of_row(float v) {
    v += swap_lanes(v, ROW_BIT);
    return v + swap_lanes(v, 2 * ROW_BIT);
}

// A matrix as wgmma reads it: slabs of 64 columns, and in a slab's row, pieces of 8 that are swizzled.
struct Halves {
    static constexpr int ROW_BYTES = 128;
    u8* start;
    int rows;

    DEVICE u32 index_of(u32 row, u32 piece) const { return (piece / 8 * rows + row) * 8 + (piece % 8 ^ row % 8); }
    DEVICE u8* piece(u32 row, u32 index) const { return start + 16 * index_of(row, index); }
    DEVICE u16& at(u32 row, u32 column) const { return ((u16*)piece(row, column / 8))[column % 8]; }
    DEVICE Halves from_row(int first) const {
        return {start + first * ROW_BYTES, rows};
    }  // `first` is a multiple of 8.
};

// A matmul's left side. `add_dots` takes each of b's 16 rows as a column of the right side, and `add_mix` takes b
// as it is. `tile` counts 16 of a matrix's columns.
#if TIER >= 75
struct Left {
    uint4 words;

    static DEVICE Left of(const Tile& c) {
        return {{to_half_pair(c[0][0], c[0][1]), to_half_pair(c[0][2], c[0][3]), to_half_pair(c[1][0], c[1][1]),
                 to_half_pair(c[1][2], c[1][3])}};
    }
    static DEVICE Left of(Halves a, int tile) {
        return {load_matrices<false>(a.piece(threadIdx.x % 16, 2 * tile | threadIdx.x / 16 % 2))};
    }
    DEVICE void add(Tile& c, uint4 right) const {
        mma_f16(c[0], words, right.x, right.y);
        mma_f16(c[1], words, right.z, right.w);
    }
    DEVICE void add_dots(Tile& c, Halves b, int tile) const {
        const u32 lane = lane_id();
        add(c, load_matrices<false>(b.piece(lane / 16 * 8 | lane % 8, 2 * tile | lane / 8 % 2)));
    }
    DEVICE void add_mix(Tile& c, Halves b, int tile) const {
        add(c, load_matrices<true>(b.piece(threadIdx.x % 16, 2 * tile | threadIdx.x / 16 % 2)));
    }
};
#else
// Four quad pairs take a quarter of the result each. Step s is inputs 2s, 2s + 1, 2s + 8 and 2s + 9.
struct Left {
    uint2 steps[4];

    static DEVICE Left of(const Tile& c) {
        Left left;
#pragma unroll
        for (int s = 0; s < 4; ++s) {
            auto pair = [&](int n) {
                const int owner = (lane_id() & ~6) | 2 * s;
                const u32 upper = from_lane(to_half_pair(c[n][0], c[n][1]), owner);
                const u32 lower = from_lane(to_half_pair(c[n][2], c[n][3]), owner);
                return lane_id() & 2 ? lower : upper;
            };
            left.steps[s] = {pair(0), pair(1)};
        }
        return left;
    }
    static DEVICE Left of_row(Halves a, int row, int tile) {
        const uint4 low = *(const uint4*)a.piece(row, 2 * tile);
        const uint4 high = *(const uint4*)a.piece(row, 2 * tile + 1);
        return {{{low.x, high.x}, {low.y, high.y}, {low.z, high.z}, {low.w, high.w}}};
    }
    static DEVICE Left of(Halves a, int tile) { return of_row(a, (lane_id() & 2) * 4 + tile_row(), tile); }
    DEVICE void add_dots(Tile& c, Halves b, int tile) const {
        const Left right = of_row(b, lane_id() / 16 * 8 + lane_id() % 8, tile);
#pragma unroll
        for (int s = 0; s < 4; ++s)
            mma_quad_pairs<false>(c, steps[s], right.steps[s]);
    }
    DEVICE void add_mix(Tile& c, Halves b, int tile) const {
        const u32 lane = lane_id();
#pragma unroll
        for (int s = 0; s < 4; ++s) {
            const u8* piece = b.piece((lane & 2) * 4 + 2 * s + lane % 2, 2 * tile | lane / 16);
            mma_quad_pairs<true>(c, steps[s], ((const uint2*)piece)[lane / 4 % 2]);
        }
    }
};
#endif

// The same over whole matrices, with 16 rows to each warp of a block. The sums are there after `await_sums`.
#if TIER >= 90
template <int COLUMNS> DEVICE void start_dots(Tile (&c)[4], Halves a, Halves b) {
    const u32 left = described(a.start) + uniform_warp() / 4 * a.index_of(4 * TILE_SIZE, 0);
    pin(c);
    warpgroup_begin();
#pragma unroll
    for (int tile = 0; tile < COLUMNS / TILE_SIZE; ++tile)
        warpgroup_dots(c, left + a.index_of(0, 2 * tile), described(b.start) + b.index_of(0, 2 * tile));
    warpgroup_commit();
}
template <int N, int K> DEVICE void start_mix(Tile (&c)[N], const Left (&a)[K], Halves b) {
    pin(c);
    warpgroup_begin();
#pragma unroll
    for (int k = 0; k < K; ++k)
#pragma unroll
        for (int n = 0; n < N; n += 4)
            warpgroup_mix(c + n, a[k].words, described(b.start) + b.index_of(k * TILE_SIZE, 2 * n));
    warpgroup_commit();
}
template <int N> DEVICE void await_sums(Tile (&c)[N]) { warpgroup_await(c); }
#else
template <int COLUMNS, int N> DEVICE void start_dots(Tile (&c)[N], Halves a, Halves b) {
#pragma unroll 1
    for (int slab = 0; slab < COLUMNS / 64; ++slab, a = a.from_row(a.rows), b = b.from_row(b.rows))
#pragma unroll
        for (int tile = 0; tile < 4; ++tile) {
            const Left left = Left::of(a.from_row(warp_id() * TILE_SIZE), tile);
#pragma unroll
            for (int n = 0; n < N; ++n)
                left.add_dots(c[n], b.from_row(n * TILE_SIZE), tile);
        }
}
template <int N, int K> DEVICE void start_mix(Tile (&c)[N], const Left (&a)[K], Halves b) {
#pragma unroll
    for (int k = 0; k < K; ++k)
#pragma unroll
        for (int n = 0; n < N; ++n)
            a[k].add_mix(c[n], b.from_row(k * TILE_SIZE), n);
}
template <int N> DEVICE void await_sums(Tile (&)[N]) {}
#endif
