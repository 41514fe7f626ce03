// Signed bytes with an fp16 scale to 32, for matrices of any other type. A chunk holds [group][row][64 codes], then
// [row][16 scales].
#pragma once
#include "weights/chunk.cuh"

// Returns one of four signed codes times a scale, exactly. The code goes into the mantissa of 32768, because the card
// converts integers at an eighth of that rate.
DEVICE float byte_weight(u32 codes, int byte, float scale) {
    const float shifted = __uint_as_float(__byte_perm(codes ^ 0x80808080, 0x47000000, 0x7404 + 16 * byte));
    return fmaf(shifted, scale, -(32768 + 128) * scale);
}

// The PromptReader of a layout whose codes can be read as signed bytes, in units of BYTE_UNIT times a scale.
// A chunk would take too many registers, so it loads a pair of groups at a time, AHEAD of their use. For that, the
// next chunk must be requested just after this one is opened.
template <class Layout, int AHEAD> struct BytePairReader {
    struct Pair {
        uint4 codes[2];
        uint2 scales;
    };
    const u8* next;
    const u8* chunk = nullptr;
    Pair pairs[AHEAD + 1];

    DEVICE Pair load(int pair) const {
        const u8* from = pair < CHUNK_PAIRS ? chunk : next;
        pair %= CHUNK_PAIRS;
        return {{fetch(Layout::prompt_codes(from, pair, 0)), fetch(Layout::prompt_codes(from, pair, 1))},
                fetch((const uint2*)(from + Layout::scale_offset(lane_id() / 4, 2 * pair * GROUP)))};
    }
    DEVICE void request(const u8* wanted) { next = wanted; }
    DEVICE void open() {
        const bool is_loaded = AHEAD && chunk;
        chunk = next;
#pragma unroll
        for (int pair = 0; pair <= AHEAD && !is_loaded; ++pair)
            pairs[pair] = load(pair);
    }
    DEVICE void advance(int pair) {
#pragma unroll
        for (int i = 0; i < AHEAD; ++i)
            pairs[i] = pairs[i + 1];
        if (AHEAD || pair < CHUNK_PAIRS) pairs[AHEAD] = load(pair + AHEAD);
    }

    DEVICE float scale(int odd, int run) const {
        const float stored = from_half((odd ? pairs[0].scales.y : pairs[0].scales.x) >> 16 * run);
        return Layout::BYTE_UNIT == 1 ? stored : stored * Layout::BYTE_UNIT;
    }
    DEVICE u32 in_place(int odd, int i) const { return Layout::prompt_bytes(pairs[0].codes, odd, i); }
    DEVICE uint2 bf16(int odd, int i) const {
        auto weight = [&](int at) { return byte_weight(in_place(odd, i), at, scale(odd, lane_id() / 2 % 2)); };
        return {to_bf16_pair(weight(0), weight(1)), to_bf16_pair(weight(2), weight(3))};
    }
};

struct EightBit : EightBitSizes {
    static_assert(2 * SCALE_WIDTH == GROUP, "two lanes of a row share a scale");
    static constexpr bool IS_PAIRED = false;
    static constexpr int ROW_SCALES = CHUNK_WIDTH / SCALE_WIDTH;
    static constexpr float BYTE_UNIT = 1;

    static DEVICE u32 many_offset(int) { return 0; }
    static DEVICE int code_offset(int row, int k) { return (k / GROUP * TILE_ROWS + row) * GROUP + k % GROUP; }
    static DEVICE int scale_offset(int row, int k) { return CODE_BYTES + 2 * (row * ROW_SCALES + k / SCALE_WIDTH); }

    // Here the source's row gives an input's value, and a scale for its run of them.
    template <class SourceRow> static DEVICE void repack(u8* chunk, const SourceRow& row) {
        for (int first = lane_id() % 4 * SCALE_WIDTH; first < CHUNK_WIDTH; first += 4 * SCALE_WIDTH) {
            float top = 0;
            for (int k = first; k < first + SCALE_WIDTH; ++k)
                top = max_or_nan(top, fabsf(row.value(k)));
            const u16 scale = row.byte_scale(first, top);
            *(u16*)(chunk + scale_offset(lane_id() / 4, first)) = scale;
            for (int k = first; k < first + SCALE_WIDTH; k += 4) {
                u32 word = 0;
                for (int i = 0; i < 4; ++i)
                    word |= (byte_code(row.value(k + i), scale) & 0xff) << 8 * i;
                *(u32*)(chunk + code_offset(lane_id() / 4, k)) = word;
            }
        }
    }

    static DEVICE float weight_at(const u8* chunk, int row, int k) {
        return half_at(chunk + scale_offset(row, k)) * (signed char)chunk[code_offset(row, k)];
    }

    static DEVICE float group_sum(float first, float second, u32 scales) {
        return first * from_half(scales) + second * from_half(scales >> 16);
    }
    static DEVICE float scale_pair(float even, float odd, u32 even_bits, u32 odd_bits) {
        return fmaf(odd, __uint_as_float(odd_bits), even * __uint_as_float(even_bits));
    }

    // Lane 4r + q takes groups 2q and 2q + 1, in an order of its own that spares the banks.
    static DEVICE float multiply_one(const u8* chunk, const u8* activations) {
        const int q = lane_id() % 4;
        float sums[2] = {};
#pragma unroll 1  // or its registers would make every layout's step spill
        for (int odd = 0; odd < 2; ++odd) {
            const int first = (2 * q + odd) * GROUP;
            int dots[2] = {};
#pragma unroll
            for (int i = 0; i < 4; ++i) {
                const uint4 w = ((const uint4*)(chunk + code_offset(lane_id() / 4, first)))[i ^ q];
                const uint4 x = ((const uint4*)(activations + first))[i ^ q];
                dots[i / 2] =
                    dp4a_s8_s8(w.x, x.x, dp4a_s8_s8(w.y, x.y, dp4a_s8_s8(w.z, x.z, dp4a_s8_s8(w.w, x.w, dots[i / 2]))));
            }
            const u32 scales = *(const u32*)(chunk + scale_offset(lane_id() / 4, first));
            sums[0] = sums[1];
            sums[1] = group_sum(q < 2 ? dots[0] : dots[1], q < 2 ? dots[1] : dots[0], scales);
        }
        const int4 groups = ((const int4*)(activations + CHUNK_WIDTH))[q];
        return scale_pair(sums[0], sums[1], groups.x, groups.z);
    }

    // An mma's first 8 rows take a group's first 32 inputs, and its other 8 the rest.
    static DEVICE float4 multiply_many(const u8* const (&chunks)[2], u32 lane, const uint4 (&x)[CHUNK_GROUPS],
                                       const uint4* groups) {
        const u32 first = lane % 4 < 2 ? ~0u : 0;
        float2 totals[2];
#pragma unroll
        for (int tile = 0; tile < 2; ++tile) {
            float parts[2][4];
#pragma unroll
            for (int pair = 0; pair < 4; ++pair) {
                const uint2 scales = *(const uint2*)(chunks[tile] + scale_offset(lane / 4, 2 * pair * GROUP));
                int c[2][4] = {};
#pragma unroll
                for (int odd = 0; odd < 2; ++odd) {
                    const int group = 2 * pair + odd;
                    const uint4 w = ((const uint4*)(chunks[tile] + code_offset(0, group * GROUP)))[lane];
                    mma_s8_s8(c[odd], {w.x & first, w.x & ~first, w.y & first, w.y & ~first}, x[group].x, x[group].y);
                    mma_s8_s8(c[odd], {w.z & first, w.z & ~first, w.w & first, w.w & ~first}, x[group].z, x[group].w);
                }
#pragma unroll
                for (int t = 0; t < 2; ++t)
                    parts[t][pair] =
                        scale_pair(group_sum(c[0][t], c[0][2 + t], scales.x), group_sum(c[1][t], c[1][2 + t], scales.y),
                                   word_of(groups[8 * pair], 2 * t), word_of(groups[8 * pair + 4], 2 * t));
            }
            totals[tile] = {sum_quarters(parts[0]), sum_quarters(parts[1])};
        }
        return {totals[0].x, totals[0].y, totals[1].x, totals[1].y};
    }

    static DEVICE float wide_scale(float scale, int) { return scale; }

    struct WideReader {
        const u8* chunk;
        u32 lane;

        DEVICE uint4 bytes(int group, int run) const {
            return masked(((const uint4*)(chunk + code_offset(0, group * GROUP)))[lane], lane / 2 % 2 == run ? ~0u : 0);
        }
        DEVICE float group_sum(int group, float first, float second) const {
            return EightBit::group_sum(first, second, *(const u32*)(chunk + scale_offset(lane / 4, group * GROUP)));
        }
        DEVICE float join(int, float even, float odd, u32 even_bits, u32 odd_bits) const {
            return scale_pair(even, odd, even_bits, odd_bits);
        }
    };

    static DEVICE const uint4* prompt_codes(const u8* chunk, int pair, int odd) {
        return (const uint4*)(chunk + code_offset(0, (2 * pair + odd) * GROUP)) + lane_id();
    }
    static DEVICE u32 prompt_bytes(const uint4 (&codes)[2], int odd, int i) { return word_of(codes[odd], i); }
    using PromptReader = BytePairReader<EightBit, 0>;
};
