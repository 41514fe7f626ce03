// The exact sums of one group of int8 inputs, for a pair of tiles and eight tokens, without wgmma.
// In lane 4r + q, c[2t + j] is row r of tile t, for token 2q + j.
#pragma once
#include "common/warp.cuh"

using GroupValues = uint4[8][GROUP / 16];

// A group of a tile, as a lane needs it for `add_dots`.
#if TIER >= 75
struct RowOperand {
    uint4 words;

    static DEVICE RowOperand of(uint4 words) { return {words}; }
};

template <bool SIGNED>
DEVICE void add_dots(int (&c)[4], const RowOperand& upper, const RowOperand& lower, const GroupValues& values) {
    const uint4 x = ((const uint4*)values)[lane_id()];
    constexpr auto mma = SIGNED ? mma_s8_s8 : mma_u8_s8;
    mma(c, {upper.words.x, lower.words.x, upper.words.y, lower.words.y}, x.x, x.y);
    mma(c, {upper.words.z, lower.words.z, upper.words.w, lower.words.w}, x.z, x.w);
}
#else
// Without tensor cores a lane needs all 64 inputs of its rows and tokens. Its quarter i is that of lane q ^ i.
struct RowOperand {
    uint4 quarters[4];

    static DEVICE RowOperand of(uint4 words) {
        auto from = [&](int i) {
            return uint4{swap_lanes(words.x, i), swap_lanes(words.y, i), swap_lanes(words.z, i),
                         swap_lanes(words.w, i)};
        };
        return {{words, from(1), from(2), from(3)}};
    }
};

template <bool SIGNED>
DEVICE void add_dots(int (&c)[4], const RowOperand& upper, const RowOperand& lower, const GroupValues& values) {
    constexpr auto dp4a = SIGNED ? dp4a_s8_s8 : dp4a_u8_s8;
    const u32 q = threadIdx.x % 4;
#pragma unroll
    for (int i = 0; i < 16; ++i) {
        const uint4 w = (i & 2 ? lower : upper).quarters[i / 4];
        const uint4 x = values[2 * q + i % 2][q ^ i / 4];
        c[i % 4] = dp4a(w.x, x.x, dp4a(w.y, x.y, dp4a(w.z, x.z, dp4a(w.w, x.w, c[i % 4]))));
    }
}
#endif
