// Codes of one or two bits, then fp16 scales by row. Lane 4r + q owns inputs 16q..16q+15 of each of the eight
// groups of row r. The codes in one byte belong to different groups. Masked in place, a code comes out of the
// matmul times a power of two, and that factor folds into its group's scale for free.
#pragma once
#include "weights/layout_words.cuh"

// `Storage` says how a lane's words lie in a chunk. One-bit codes fill only the first four.
template <class Storage, bool PAIRED = false> struct MaskedCodes : Storage {
    using Storage::CODE_BITS;
    using Storage::CODE_BYTES;
    using Storage::SCALE_WIDTH;
    static constexpr bool ONE_BIT = CODE_BITS == 1;
    static constexpr bool SCALE_PER_GROUP = SCALE_WIDTH == GROUP;
    static constexpr bool IS_PAIRED = PAIRED;
    static constexpr int ROW_SCALES = CHUNK_WIDTH / SCALE_WIDTH;
    static constexpr u32 CODE_MASK = EACH_BYTE * ((1 << CODE_BITS) - 1);
    static_assert(CODE_BITS <= 2 && SCALE_WIDTH <= 2 * GROUP, "a lane takes a pair of groups");
    static_assert(!IS_PAIRED || !(ONE_BIT || SCALE_PER_GROUP), "a pair's groups need one shift and one scale");

    static DEVICE constexpr int code_shift(int group) { return group & Storage::SHIFT_MASK; }

    static DEVICE LaneWords words_of(const u8* chunk, u32 lane) {
        return Storage::expand(Storage::load(chunk, lane, [](auto* p) { return *p; }));
    }

    // Returns the word with a lane's inputs 4i..4i+3 of the even groups, or of the odd ones.
    static DEVICE u32 word_in(const LaneWords& words, int odd, int i) {
        return ONE_BIT ? word_of(words.first, i) : word_of(i < 2 ? words.first : words.second, i % 2 * 2 + odd);
    }

    // `row` is lane / 4's. It gives the two-bit codes of four inputs, one to a byte, and an input's scale.
    template <class SourceRow> static DEVICE void repack(u8* chunk, const SourceRow& row) {
        const int r = lane_id() / 4;
        const int q = lane_id() % 4;
        u32 words[4 * CODE_BITS] = {};
#pragma unroll 1
        for (int i = 0; i < 4 * CODE_BITS; ++i) {  // Neighbouring words take the groups in turn.
            u32 word = 0;
            for (int group = i % CODE_BITS; group < CHUNK_GROUPS; group += CODE_BITS)
                word |= row.codes(group * GROUP + 16 * q + i / CODE_BITS * 4) >> ONE_BIT << code_shift(group);
#pragma unroll
            for (int j = 0; j < 4 * CODE_BITS; ++j)
                words[j] = i == j ? word : words[j];
        }
        Storage::store(chunk, lane_id(), words);
        for (int i = q; i < ROW_SCALES; i += 4)
            ((u16*)(chunk + CODE_BYTES))[r * ROW_SCALES + i] = row.scale(i * SCALE_WIDTH);
    }

    static DEVICE float weight_at(const u8* chunk, int row, int k) {
        const LaneWords words = words_of(chunk, row * 4 + k % GROUP / 16);
        const int index = k % 16 / 4 * CODE_BITS + k / GROUP % CODE_BITS;
        const int code =
            word_of(index < 4 ? words.first : words.second, index % 4) >> (k % 4 * 8 + code_shift(k / GROUP));
        const u16 scale = ((const u16*)(chunk + CODE_BYTES))[row * ROW_SCALES + k / SCALE_WIDTH];
        return from_half(scale) * (ONE_BIT ? (code & 1) * 2 - 1 : (code & 3) - 1);
    }

    // Adds to `dots` the exact sums of code x activation for groups 2q and 2q + 1 of row r, in lane 4r + q.
    static DEVICE void group_dots(const u8* chunk, const u8* activations, int (&dots)[2]) {
        const int lane = lane_id();
        const int q = lane % 4;
        const auto [first, second] = words_of(chunk, lane);
#if TIER >= 80
        // The mma's rows are the 8 rows of an even group and of an odd one; its columns are the 8 groups.
        const uint4 x = ((const uint4*)activations)[lane];
        if constexpr (ONE_BIT) {
            // Masks are what limits this loop, so one serves two groups: a byte's top bit counts 128 if it is read
            // as unsigned and -128 if as signed, while bit 3 counts 8 either way. All sums come out times 256.
#pragma unroll
            for (int half = 0; half < 2; ++half) {
                auto bits = [&](u32 word, int odd) { return word * (8 >> (2 * half + odd)) & 0x88 * EACH_BYTE; };
                const uint4 front = {bits(first.x, 0), bits(first.x, 1), bits(first.y, 0), bits(first.y, 1)};
                const uint4 back = {bits(first.z, 0), bits(first.z, 1), bits(first.w, 0), bits(first.w, 1)};
                int plus[4] = {};
                int minus[4] = {};
                mma_u8_s8(plus, front, x.x, x.y);
                mma_s8_s8(minus, front, x.x, x.y);
                mma_u8_s8(plus, back, x.z, x.w);
                mma_s8_s8(minus, back, x.z, x.w);
                const int of_plus = q % 2 != half ? 0 : q < 2 ? 16 : 1;
                const int of_minus = q < 2 ? of_plus : -of_plus;
                dots[0] += of_plus * plus[0] + of_minus * minus[0];
                dots[1] += of_plus * plus[3] + of_minus * minus[3];
            }
        } else {
#pragma unroll
            for (int pair = 0; pair < 4; ++pair) {
                // Each mask keeps all lower codes too, so the last needs no AND; differences undo it.
                const u32 mask = EACH_BYTE * ((4 << 2 * pair) - 1);
                const int weight = (signed char)((0x1ffull << 8 * q) >> 8 >> 8 * pair);  // 1 for q, and -1 for q - 1
                int c[4] = {};
                mma_u8_s8(c, masked(first, mask), x.x, x.y);
                mma_u8_s8(c, masked(second, mask), x.z, x.w);
                dots[0] += weight * c[0];
                dots[1] += weight * c[3];
            }
        }
#else
#pragma unroll
        for (int odd = 0; odd < 2; ++odd) {
            const uint4 evens = {first.x, first.z, second.x, second.z};
            const uint4 odds = {first.y, first.w, second.y, second.w};
            const uint4 words = ONE_BIT ? first : odd ? odds : evens;
            int sums[4];
#pragma unroll
            for (int pair = 0; pair < 4; ++pair) {
                const int group = 2 * pair + odd;
                const uint4 w = masked(words, CODE_MASK << code_shift(group));
                const uint4 x = ((const uint4*)activations)[group * 4 + q];
                sums[pair] = dp4a_u8_s8(w.x, x.x, dp4a_u8_s8(w.y, x.y, dp4a_u8_s8(w.z, x.z, dp4a_u8_s8(w.w, x.w, 0))));
            }
            dots[odd] += (ONE_BIT ? 2 : 1) * trade(trade(sums[0], sums[1], 1), trade(sums[2], sums[3], 1), 2);
        }
#endif
    }

    // Returns two groups' sums times their activation and weight scales.
    static DEVICE float scale_pair(float even, float odd, u32 even_bits, u32 odd_bits, u32 scales) {
        const float first = even * __uint_as_float(even_bits);
        const float odd_scale = __uint_as_float(odd_bits);
        if (SCALE_PER_GROUP) return fmaf(odd * odd_scale, from_half(scales >> 16), first * from_half(scales));
        return fmaf(odd, odd_scale, first) * from_half(scales);
    }

    // Returns the same for a pair's sum, if its inputs are paired.
    static DEVICE float scale_paired(float sum, u32 scale_bits, u32 scales) {
        return sum * __uint_as_float(scale_bits) * from_half(scales);
    }

    // The four lanes of a row each return a quarter of its sum.
    static DEVICE float multiply_one(const u8* chunk, const u8* activations) {
        const int4 groups = ((const int4*)(activations + CHUNK_WIDTH))[lane_id() % 4];  // two GroupScales
        int dots[2] = {groups.y, groups.w};
        group_dots(chunk, activations, dots);
        const u8* scales = chunk + CODE_BYTES;
        const u32 lane_scales = SCALE_PER_GROUP ? ((const u32*)scales)[lane_id()] : ((const u16*)scales)[lane_id()];
        return scale_pair(dots[0], dots[1], groups.x, groups.z, lane_scales);
    }

    static DEVICE uint4 scales_of_row(const u8* chunk, u32 lane) {
        if (SCALE_PER_GROUP) return ((const uint4*)(chunk + CODE_BYTES))[lane / 4];
        const uint2 halves = ((const uint2*)(chunk + CODE_BYTES))[lane / 4];
        return {halves.x, halves.y, 0, 0};
    }
    static DEVICE u32 scales_of_pair(uint4 row, int pair) {
        return SCALE_PER_GROUP ? word_of(row, pair) : word_of(row, pair / 2) >> pair % 2 * 16;
    }

    // Sums that start from these bits are floats already, so one exact addition converts them and applies
    // their offset. One-bit sums are doubled first, which leaves no room for that.
    static constexpr int BIAS = ONE_BIT ? 0 : ROUNDING_OFFSET_BITS;
    static DEVICE u32 many_offset(int offset) { return ONE_BIT ? offset : __float_as_uint(offset - ROUNDING_OFFSET); }
    static DEVICE float group_sum(int dot, u32 offset) {
        return ONE_BIT ? 2 * dot + int(offset) : __int_as_float(dot) + __uint_as_float(offset);
    }

    // An mma's rows are those of two tiles, and its columns are the tokens. In lane 4g + q, `x` has token g's
    // inputs 16q..16q+15 of each group, and `groups[4 * group]` the scale and `many_offset` of tokens 2q and
    // 2q + 1. It returns those tokens' sums for row g of the first tile, then of the second. If IS_PAIRED, an even
    // group's offset is that of its pair.
    static DEVICE float4 multiply_many(const u8* const (&chunks)[2], u32 lane, const uint4 (&x)[CHUNK_GROUPS],
                                       const uint4* groups) {
        uint4 words[2][2];
        uint4 scales[2];
#pragma unroll
        for (int tile = 0; tile < 2; ++tile) {
            const LaneWords lane_words = words_of(chunks[tile], lane);
            words[tile][0] = lane_words.first;
            words[tile][1] = lane_words.second;
            scales[tile] = scales_of_row(chunks[tile], lane);
        }
        float parts[4][4];
#pragma unroll
        for (int pair = 0; pair < 4; ++pair) {
            int c[2][4] = {{BIAS, BIAS, BIAS, BIAS}, {BIAS, BIAS, BIAS, BIAS}};
#pragma unroll
            for (int i = 0; i < 4; ++i) {
                const int odd = i % 2;
                const int half = i / 2;
                const int group = 2 * pair + odd;
                const int low = ONE_BIT ? 2 * half : odd;
                const uint4 codes = {word_of(words[0][half], low), word_of(words[1][half], low),
                                     word_of(words[0][half], low + CODE_BITS),
                                     word_of(words[1][half], low + CODE_BITS)};
                mma_u8_s8(c[odd && !IS_PAIRED], masked(codes, CODE_MASK << code_shift(group)),
                          word_of(x[group], 2 * half), word_of(x[group], 2 * half + 1));
            }
            const uint4 even = groups[8 * pair];
            const uint4 odd = groups[8 * pair + 4];
#pragma unroll
            for (int i = 0; i < 4; ++i) {
                const int at = i % 2 * 2;
                const u32 scale = scales_of_pair(scales[i / 2], pair);
                const float first = group_sum(c[0][i], word_of(even, at + 1));
                const float second = group_sum(c[1][i], word_of(odd, at + 1));
                parts[i][pair] = IS_PAIRED ? scale_paired(first, word_of(even, at), scale)
                                           : scale_pair(first, second, word_of(even, at), word_of(odd, at), scale);
            }
        }
        return {sum_quarters(parts[0]), sum_quarters(parts[1]), sum_quarters(parts[2]), sum_quarters(parts[3])};
    }

    // With its code in a byte's top two bits, a weight is one XOR from -64 times its value, and needs no offset.
    static DEVICE float wide_scale(float scale, int group) { return scale * (-(1 << code_shift(group)) / 64.f); }

    struct WideReader {
        LaneWords words;
        uint4 scales;
        u32 flip;  // A constant that is hidden from the compiler, which would spend an instruction on each use.

        DEVICE WideReader(const u8* chunk, u32 lane)
            : words(words_of(chunk, lane)), scales(scales_of_row(chunk, lane)), flip(0x40 * EACH_BYTE + lane / 32) {}
        DEVICE uint4 bytes(int group, int) const {
            auto word = [&](int i) {
                const u32 top = word_in(words, group % 2, i) * (1 << (8 - CODE_BITS - code_shift(group)));
                return (top & CODE_MASK << (8 - CODE_BITS)) ^ flip;
            };
            return {word(0), word(1), word(2), word(3)};
        }
        DEVICE float join(int pair, float even, float odd, u32 even_bits, u32 odd_bits) const {
            return scale_pair(even, odd, even_bits, odd_bits, scales_of_pair(scales, pair));
        }
        DEVICE float scale(int pair, float sum, u32 scale_bits) const {
            return scale_paired(sum, scale_bits, scales_of_pair(scales, pair));
        }
    };

    struct PromptReader {
        typename Storage::Stored next;
        uint4 next_scales;
        LaneWords words;
        uint4 scales;
        int pair;

        DEVICE void request(const u8* chunk) {
            next = Storage::load(chunk, lane_id(), [](auto* p) { return fetch(p); });
            if (SCALE_PER_GROUP)
                next_scales = fetch((const uint4*)(chunk + CODE_BYTES) + lane_id() / 4);
            else
                (uint2&)next_scales = fetch((const uint2*)(chunk + CODE_BYTES) + lane_id() / 4);
        }
        DEVICE void open() {
            words = Storage::expand(next);
            scales = next_scales;
            pair = 0;
        }
        DEVICE void advance(int next_pair) {
            pair = next_pair;
            if (SCALE_PER_GROUP)
                scales = {scales.y, scales.z, scales.w, 0};
            else
                scales = {__byte_perm(scales.x, scales.y, 0x5432), scales.y >> 16, 0, 0};
        }

        DEVICE u32 word(int odd, int i) const { return word_in(words, odd, i); }
        DEVICE u32 codes(int odd, int i) const { return word(odd, i) >> code_shift(2 * pair + odd) & CODE_MASK; }
        DEVICE u32 in_place(int odd, int i) const { return word(odd, i) & CODE_MASK << code_shift(2 * pair + odd); }
        DEVICE float scale(int odd, int = 0) const {
            return from_half(odd && SCALE_PER_GROUP ? scales.x >> 16 : scales.x);
        }
        // Each byte stays within 0..255 until the last step, so none carries into the next.
        DEVICE u32 bytes(int odd, int i, int multiple) const {
            return (codes(odd, i) * (multiple << ONE_BIT) + (128 - multiple) * EACH_BYTE) ^ 128 * EACH_BYTE;
        }
        DEVICE bool has_fourth_code(int odd, int i) const { return codes(odd, i) & codes(odd, i) >> 1; }
        // A byte permute looks two codes up in a table of the four weights that they can stand for.
        DEVICE uint2 bf16(int odd, int i) const {
            constexpr u32 BOTH_NIBBLES = 0x22;  // code c selects bytes 2c and 2c + 1
            constexpr u32 HIGH_BYTES = 0x10 * EACH_BYTE;
            const float d = scale(odd);
            const u32 low = to_bf16_pair(-d, ONE_BIT ? d : 0);
            const u32 high = to_bf16_pair(d, 2 * d);
            const u32 selector = codes(odd, i) * BOTH_NIBBLES + HIGH_BYTES;
            return {permute(low, high, selector), permute(low, high, selector >> 16)};
        }
    };
};

struct Binary : MaskedCodes<PlainWords<BinarySizes>> {};
struct Ternary : MaskedCodes<PlainWords<TernarySizes>> {};
struct TernaryG64 : MaskedCodes<PlainWords<TernaryG64Sizes>> {};
struct Compact : MaskedCodes<Base3Words> {};
struct PairedTernary : MaskedCodes<PlainWords<TernarySizes>, true> {};
struct PairedCompact : MaskedCodes<Base3Words, true> {};
