// The one layout of weights in VRAM, and its product with int8 activations.
//
// A matrix is a list of 8-row tiles, a tile a list of chunks, a chunk 8 rows x 512 inputs: codes, then
// fp16 scales by row. Lane 4r + q owns inputs 16q..16q+15 of each of the eight 64-wide groups of row r.
// The codes in one byte belong to different groups. Masked in place, a code comes out of the product
// times a power of two, and that factor folds into its group's scale for free.
#pragma once
#include "warp.cuh"

__host__ __device__ constexpr int code_bytes(int layout) { return layout == BINARY ? 512 : 1024; }
__host__ __device__ constexpr int row_scales(int layout) { return layout == TERNARY_G64 ? 8 : 4; }
__host__ __device__ constexpr int chunk_bytes(int layout) {
    return code_bytes(layout) + TILE_ROWS * row_scales(layout) * 2;
}
__host__ __device__ constexpr int code_shift(int layout, int group) { return layout == BINARY ? group : group & ~1; }

// The byte of a chunk that holds input k of a row.
DEVICE int code_offset(int layout, int row, int k) {
    const int lane = row * 4 + k % GROUP / 16;
    const int word = k % 16 / 4;
    const int byte = k % 4;
    if (layout == BINARY) return lane * 16 + word * 4 + byte;
    return word / 2 * 512 + lane * 16 + (word % 2 * 2 + k / GROUP % 2) * 4 + byte;
}

DEVICE float weight_at(int layout, const u8* matrix, int columns, int row, int input) {
    const u8* chunk = matrix + (u64(row / TILE_ROWS) * columns + input / CHUNK_WIDTH) * chunk_bytes(layout);
    const int k = input % CHUNK_WIDTH;
    const int scales = row_scales(layout);
    const int code = chunk[code_offset(layout, row % TILE_ROWS, k)] >> code_shift(layout, k / GROUP);
    const u16 scale = ((const u16*)(chunk + code_bytes(layout)))[row % TILE_ROWS * scales + k * scales / CHUNK_WIDTH];
    return from_half(scale) * (layout == BINARY ? (code & 1) * 2 - 1 : (code & 3) - 1);
}

// What faces a chunk: 512 int8 values, then for each group its scale and the sum that turns codes into
// signed weights. Both allow for the group's `code_shift`.
struct GroupScale {
    float scale;
    int offset;
};

DEVICE uint4 masked(uint4 v, u32 mask) { return {v.x & mask, v.y & mask, v.z & mask, v.w & mask}; }

// Adds to `dots` the exact sums of code x activation for groups 2q and 2q + 1 of row r, in lane 4r + q.
template <int LAYOUT> DEVICE void group_dots(const u8* chunk, const u8* activations, int (&dots)[2]) {
    const int lane = lane_id();
    const int q = lane % 4;
    const uint4 first = ((const uint4*)chunk)[lane];
    const uint4 second = LAYOUT == BINARY ? first : ((const uint4*)chunk)[32 + lane];
#if TIER >= 80
    // The mma's rows are the 8 rows of an even group and of an odd one; its columns are the 8 groups.
    const uint4 x = ((const uint4*)activations)[lane];
#pragma unroll
    for (int pair = 0; pair < 4; ++pair) {
        int c[4] = {};
        int weight;
        if constexpr (LAYOUT == BINARY) {
            const u32 even = 0x01010101 << 2 * pair;
            const u32 odd = even << 1;
            mma_u8_s8(c, {first.x & even, first.x & odd, first.y & even, first.y & odd}, x.x, x.y);
            mma_u8_s8(c, {first.z & even, first.z & odd, first.w & even, first.w & odd}, x.z, x.w);
            weight = pair == q ? 2 : 0;
        } else {
            // Each mask keeps all lower codes too, so the last needs no AND; differences undo it.
            const u32 mask = 0x01010101u * ((4 << 2 * pair) - 1);
            mma_u8_s8(c, masked(first, mask), x.x, x.y);
            mma_u8_s8(c, masked(second, mask), x.z, x.w);
            weight = (pair == q) - (pair == q - 1);
        }
        dots[0] += weight * c[0];
        dots[1] += weight * c[3];
    }
#else
#pragma unroll
    for (int odd = 0; odd < 2; ++odd) {
        const uint4 words = LAYOUT == BINARY ? first
                            : odd            ? uint4{first.y, first.w, second.y, second.w}
                                             : uint4{first.x, first.z, second.x, second.z};
        int sums[4];
#pragma unroll
        for (int pair = 0; pair < 4; ++pair) {
            const int group = 2 * pair + odd;
            const int shift = code_shift(LAYOUT, group);
            const uint4 w = masked(words, (LAYOUT == BINARY ? 0x01010101u : 0x03030303u) << shift);
            const uint4 x = ((const uint4*)activations)[group * 4 + q];
            sums[pair] = dp4a_u8_s8(w.x, x.x, dp4a_u8_s8(w.y, x.y, dp4a_u8_s8(w.z, x.z, dp4a_u8_s8(w.w, x.w, 0))));
        }
        auto trade = [&](int low, int high, int bit) {
            return (q & bit ? high : low) + swap_lanes(q & bit ? low : high, bit);
        };
        dots[odd] += (LAYOUT == BINARY ? 2 : 1) * trade(trade(sums[0], sums[1], 1), trade(sums[2], sums[3], 1), 2);
    }
#endif
}

// Two groups' sums times their activation and weight scales. Verification must round exactly like this.
template <int LAYOUT> DEVICE float pair_product(float even, float odd, u32 even_bits, u32 odd_bits, u32 scales) {
    const float first = even * __uint_as_float(even_bits);
    const float odd_scale = __uint_as_float(odd_bits);
    if (LAYOUT == TERNARY_G64) return fmaf(odd * odd_scale, from_half(scales >> 16), first * from_half(scales));
    return fmaf(odd, odd_scale, first) * from_half(scales);
}

// A chunk times its activations. The four lanes of a row each return a quarter of its sum.
template <int LAYOUT> DEVICE float chunk_product(const u8* chunk, const u8* activations) {
    const int4 groups = ((const int4*)(activations + CHUNK_WIDTH))[lane_id() % 4];  // two GroupScales
    int dots[2] = {groups.y, groups.w};
    group_dots<LAYOUT>(chunk, activations, dots);
    const u8* scales = chunk + code_bytes(LAYOUT);
    return pair_product<LAYOUT>(dots[0], dots[1], groups.x, groups.z,
                                LAYOUT == TERNARY_G64 ? ((const u32*)scales)[lane_id()]
                                                      : ((const u16*)scales)[lane_id()]);
}
