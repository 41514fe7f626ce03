// Reads the blocks that files store weights in: Bonsai's packs, and ggml's common types.
#pragma once
#include "common/warp.cuh"

constexpr u32 EACH_BYTE = 0x01010101;

DEVICE float half_at(const u8* p) { return from_half(*(const u16*)p); }

// A block of SIZE weights has runs of SIZE / 8 and SIZE / 16 bytes with five digits, then SIZE / 64 with four.
template <int SIZE> DEVICE u32 base3_digit(const u8* block, u32 j) {
    constexpr u32 SECOND = SIZE / 8 * 5;
    constexpr u32 THIRD = SIZE / 16 * 15;
    const int byte = j < SECOND ? j % (SIZE / 8) : j < THIRD ? SIZE / 8 + j % (SIZE / 16) : THIRD / 5 + j % (SIZE / 64);
    const int digit = j < SECOND ? j / (SIZE / 8) : j < THIRD ? (j - SECOND) / (SIZE / 16) : (j - THIRD) / (SIZE / 64);
    const u32 power = 0x511b090301ull >> 8 * digit & 0xff;  // 3 to the power of `digit`.
    return (block[byte] * power & 0xff) * 3 >> 8;
}

// Returns, from a block of one of the packs, the weights j..j+3 plus one, one to a byte.
DEVICE u32 four_codes(int type_id, const u8* block, int j) {
    auto each = [&](auto code) { return code(j) | code(j + 1) << 8 | code(j + 2) << 16 | code(j + 3) << 24; };
    if (type_id == GGML_PTQ1_0) return each([&](int k) { return base3_digit<128>(block, k); });
    if (type_id == GGML_TQ1_0) return each([&](int k) { return base3_digit<256>(block, k); });
    if (type_id == GGML_TQ2_0) return each([&](int k) { return block[k / 128 * 32 + k % 32] >> k / 32 % 4 * 2 & 3; });
    constexpr u32 SPREAD_BITS = 1 | 1 << 7 | 1 << 14 | 1 << 21;
    if (type_id == GGML_Q1_0) return ((block[2 + j / 8] >> j % 8 & 15) * SPREAD_BITS & EACH_BYTE) * 2;
    const u32 byte = block[2 + j / 4];
    return (byte | byte << 6 | byte << 12 | byte << 18) & 3 * EACH_BYTE;
}

DEVICE u16 block_scale(const Blocks& source, const u8* block) { return *(const u16*)(block + source.scale_at); }

// Returns element j of a block of any type.
OP float block_element(const Blocks& source, const u8* block, int j) {
    auto two_bits = [&](int start) { return block[start + j / 128 * 32 + j % 32] >> j / 32 % 4 * 2 & 3; };
    auto one_bit = [&](int start) { return block[start + j % 32] >> j / 32 & 1; };
    switch (source.type_id) {
    case GGML_F32:
        return *(const float*)block;
    case GGML_F16:
        return half_at(block);
    case GGML_BF16:
        return low_bf16(*(const u16*)block);
    case GGML_Q4_0:
        return half_at(block) * ((block[2 + j % 16] >> j / 16 * 4 & 15) - 8);
    case GGML_Q4_1:
        return half_at(block) * (block[4 + j % 16] >> j / 16 * 4 & 15) + half_at(block + 2);
    case GGML_Q8_0:
        return half_at(block) * (signed char)block[2 + j];
    case GGML_Q2_K:  // a 4-bit scale and minimum to 16
        return half_at(block + 80) * (block[j / 16] & 15) * two_bits(16) - half_at(block + 82) * (block[j / 16] >> 4);
    case GGML_Q3_K: {  // high bits, low pairs of bits, a 6-bit scale to 16
        const int run = j / 16;
        const int scale = (block[96 + run % 8] >> run / 8 * 4 & 15) | (block[104 + run % 4] >> run / 4 * 2 & 3) << 4;
        return half_at(block + 108) * (scale - 32) * (two_bits(32) + 4 * one_bit(0) - 4);
    }
    case GGML_Q4_K:
    case GGML_Q5_K: {  // eight runs of 32, each with a 6-bit scale and minimum
        const bool has_fifth = source.type_id == GGML_Q5_K;
        const u8* packed = block + 4 + j / 32;
        auto six_bits = [&](int which) {
            return j < 128 ? packed[4 * which] & 63 : (packed[4] >> 4 * which & 15) | packed[4 * which - 4] >> 6 << 4;
        };
        const int low = block[(has_fifth ? 48 : 16) + j / 64 * 32 + j % 32] >> j / 32 % 2 * 4 & 15;
        return half_at(block) * six_bits(0) * (low + 16 * (has_fifth && one_bit(16))) -
               half_at(block + 2) * six_bits(1);
    }
    case GGML_Q6_K: {  // low nibbles, high pairs of bits, an int8 scale to 16
        const int low = block[j / 128 * 64 + j % 64] >> j / 64 % 2 * 4 & 15;
        return half_at(block + 208) * (signed char)block[192 + j / 16] * ((low | two_bits(128) << 4) - 32);
    }
    default: {
        const int code = four_codes(source.type_id, block, j & ~3) >> j % 4 * 8 & 3;
        return from_half(block_scale(source, block)) * (code - 1);
    }
    }
}

// Returns the scale for turning weights of at most `top` into bytes. A block of whole multiples keeps its scale, and so
// stays exact.
DEVICE u16 byte_scale(const Blocks& source, const u8* block, float top) {
    if (source.scale_at >= 0) return block_scale(source, block);
    const u16 nearest = to_half(top * (1.f / 127));
    return nearest + (from_half(nearest) * 127 < top);
}
DEVICE int byte_code(float value, u16 scale) { return scale & 0x7fff ? int(rintf(value / from_half(scale))) : 0; }
