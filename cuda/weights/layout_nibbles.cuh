// Q4_0's codes and scales, for a drafter's matrices. No step reads this layout. A chunk holds
// [pair of groups][row][q][run of 32], each a word with weights 8q..8q+7 of that run, and then `EightBit`'s scales.
// A word's low nibbles come first. Codes are signed, so a nibble at the top of a byte is its weight times 16.
#pragma once
#include "weights/layout_bytes.cuh"

struct FourBit : FourBitSizes {
    static constexpr int PAIR_RUNS = 2 * GROUP / SCALE_WIDTH;
    static constexpr float BYTE_UNIT = 1.f / 16;

    static DEVICE u32 many_offset(int) { return 0; }
    static DEVICE int scale_offset(int row, int k) {
        return EightBit::scale_offset(row, k) - EightBit::CODE_BYTES + CODE_BYTES;
    }
    static DEVICE const uint4* pair_codes(const u8* chunk, int pair) { return (const uint4*)chunk + 32 * pair; }
    static DEVICE u32 bytes_of(u32 word, bool is_high) { return (is_high ? word : word << 4) & 0xf0f0f0f0; }

    // Rounds other types as ggml does: the weight that is largest in size becomes -8.
    template <class SourceRow> static DEVICE float run_scale(const SourceRow& row, int first) {
        if (row.source.type_id == GGML_Q4_0) return from_half(row.scale(first));
        float top = 0;
        for (int k = first; k < first + SCALE_WIDTH; ++k)
            if (!(fabsf(row.value(k)) <= fabsf(top))) top = row.value(k);
        return top * -.125f;
    }
    template <class SourceRow> static DEVICE void repack(u8* chunk, const SourceRow& row) {
        const int run = lane_id() % 4;
        for (int pair = 0; pair < CHUNK_PAIRS; ++pair) {
            const int first = (pair * PAIR_RUNS + run) * SCALE_WIDTH;
            const float scale = run_scale(row, first);
            const float inverse = scale ? 1 / scale : 0;
            *(u16*)(chunk + scale_offset(lane_id() / 4, first)) = to_half(scale);
            for (int q = 0; q < 4; ++q) {
                u32 word = 0;
                for (int i = 0; i < 8; ++i) {
                    const int code = min(15, int(row.value(first + 8 * q + i) * inverse + 8.5f));
                    word |= u32(code ^ 8) << (i % 4 * 8 + i / 4 * 4);
                }
                ((u32*)(pair_codes(chunk, pair) + lane_id() - run + q))[run] = word;
            }
        }
    }

    // Returns where a group's packet of 8 inputs goes, so that each mma takes one run, and so one scale.
    static DEVICE int packet_place(int packet) { return packet % 4 * 2 + packet / 4; }

    static DEVICE float4 multiply_many(const u8* const (&chunks)[2], u32 lane, const uint4 (&x)[CHUNK_GROUPS],
                                       const uint4* groups) {
        float totals[4] = {};
#pragma unroll
        for (int pair = 0; pair < CHUNK_PAIRS; ++pair) {
            uint4 codes[2];
            uint2 scales[2];
#pragma unroll
            for (int tile = 0; tile < 2; ++tile) {
                codes[tile] = fetch(pair_codes(chunks[tile], pair) + lane);
                scales[tile] = *(const uint2*)(chunks[tile] + scale_offset(lane / 4, 2 * pair * GROUP));
            }
#pragma unroll
            for (int odd = 0; odd < 2; ++odd) {
                const int group = 2 * pair + odd;
                float sums[4] = {};
#pragma unroll
                for (int run = 0; run < 2; ++run) {
                    const u32 upper = word_of(codes[0], 2 * odd + run);
                    const u32 lower = word_of(codes[1], 2 * odd + run);
                    int c[4] = {ROUNDING_OFFSET_BITS, ROUNDING_OFFSET_BITS, ROUNDING_OFFSET_BITS, ROUNDING_OFFSET_BITS};
                    mma_s8_s8(
                        c,
                        {bytes_of(upper, false), bytes_of(lower, false), bytes_of(upper, true), bytes_of(lower, true)},
                        word_of(x[group], 2 * run), word_of(x[group], 2 * run + 1));
#pragma unroll
                    for (int i = 0; i < 4; ++i) {
                        const float scale = from_half((odd ? scales[i / 2].y : scales[i / 2].x) >> 16 * run);
                        sums[i] = fmaf(__int_as_float(c[i]) - ROUNDING_OFFSET, scale, sums[i]);
                    }
                }
#pragma unroll
                for (int i = 0; i < 4; ++i)
                    totals[i] = fmaf(sums[i], __uint_as_float(word_of(groups[4 * group], i % 2 * 2)), totals[i]);
            }
        }
        return {totals[0] * BYTE_UNIT, totals[1] * BYTE_UNIT, totals[2] * BYTE_UNIT, totals[3] * BYTE_UNIT};
    }

    // In prefill, lane q takes weights 16q..16q+15 of a group, which lie in two other lanes' words.
    static DEVICE const uint4* prompt_codes(const u8* chunk, int pair, int index) {
        return pair_codes(chunk, pair) + (lane_id() & ~3) + lane_id() % 2 * 2 + index;
    }
    static DEVICE u32 prompt_bytes(const uint4 (&codes)[2], int odd, int i) {
        return bytes_of(word_of(codes[i / 2], 2 * odd + lane_id() / 2 % 2), i % 2);
    }
    using PromptReader = BytePairReader<FourBit, 0>;
};
