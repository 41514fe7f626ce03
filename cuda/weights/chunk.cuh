// What all layouts of weights in VRAM have in common. `gpu/abi.py` has their sizes.
//
// A matrix is a list of 8-row tiles, a tile a list of chunks, a chunk 8 rows x 512 inputs. A layout offers
//   repack        a warp writes a chunk, from a file's blocks
//   weight_at     one weight, for the embedding
//   SHIFT_MASK    of a group's number: the power of two that its dot products come out multiplied by
//   IS_PAIRED     true if it adds up the sums of a pair of groups before it scales them: see `quantise`
//   multiply_one  a chunk times one token
//   multiply_many two chunks times STEP_ROWS tokens, rounding exactly as `multiply_one` does
//   WideReader    a chunk for `wide/matmul.cuh`, likewise. Lane 4r + q gets row r's weights 16q..16q+15 of a group as
//                 signed `bytes`, for each part under one scale, and `join`s a pair of groups' sums
//   PromptReader  a tile for `matmul.cuh`: `request` a chunk, `open` it, and `advance` to each pair of groups. Of
//                 a group, lane 4r + q gets row r's `scale`, and its weights 16q + 4i..+3 `in_place` or in `bf16`
#pragma once
#include "weights/blocks.cuh"

constexpr int CHUNK_GROUPS = CHUNK_WIDTH / GROUP;
constexpr int CHUNK_PAIRS = CHUNK_GROUPS / 2;
constexpr bool PAIRS_GROUPS = TIER >= PAIRING_TIER;  // See `quantise`.
// Floats this large step by one, so adding it rounds a small number into the low bits.
constexpr int ROUNDING_OFFSET = 3 << 22;
constexpr int ROUNDING_OFFSET_BITS = 0x4b400000;
static_assert(TILE_ROWS == 8 && CHUNK_GROUPS == 8, "a warp's lanes and an mma's columns are laid out for these");

// A chunk's quantised inputs are 512 int8 values, then for each group its scale and the sum that turns codes into
// signed weights. Both allow for that power of two.
struct GroupScale {
    float scale;
    int offset;
};
static_assert(CHUNK_WIDTH + CHUNK_GROUPS * sizeof(GroupScale) == ACTIVATION_BYTES, "gpu/abi.py disagrees");

// Returns four values times a factor, rounded to int8.
DEVICE u32 to_bytes(const float* x, float factor) {
    auto byte = [&](int i) { return __float_as_uint(fmaf(x[i], factor, float(ROUNDING_OFFSET))); };
    return __byte_perm(__byte_perm(byte(0), byte(1), 0x40), __byte_perm(byte(2), byte(3), 0x40), 0x5410);
}
DEVICE float largest_of(const float (&x)[8]) {
    float top = 1e-30f;  // It is never zero, so that it can be a divisor.
#pragma unroll
    for (float value : x)
        top = max_or_nan(top, fabsf(value));
    return top;
}

struct Quantised {
    uint2 values;
    GroupScale group;
};

// Eight lanes quantise a group, whose codes will come out shifted. Its scale is multiplied by `gain`.
//
// With MAY_PAIR, the scale has only 10 bits. A group's sum has 14, so their product is exact. If it `is_paired`, the
// two groups of a pair get one scale. A matmul may then add their sums before it scales them, or after, with the same
// bits.
template <bool MAY_PAIR = false>
DEVICE Quantised quantise(const float (&x)[8], float gain, int shift, bool is_paired = false) {
    constexpr u32 TEN_BITS = 0xffffc000;
    float top = lane_max<8>(largest_of(x));
    if (MAY_PAIR) top = max_or_nan(top, swap_lanes(top, 8 * is_paired));
    const float scale = MAY_PAIR ? __uint_as_float(__float_as_uint(top * gain) & TEN_BITS) : top * gain;
    const float inverse = MAY_PAIR ? __fdividef(127 * gain, scale) : __fdividef(127, top);
    const uint2 values = {to_bytes(x, inverse), to_bytes(x + 4, inverse)};
    const int sum = lane_sum<8>(dp4a_u8_s8(EACH_BYTE, values.x, dp4a_u8_s8(EACH_BYTE, values.y, 0)));
    return {values, {scale, -sum * (1 << shift)}};
}
DEVICE float unshifting_gain(int shift) { return __uint_as_float((127 - shift) << 23) * (1.f / 127); }

DEVICE float sum_quarters(const float (&p)[4]) {
    return (p[0] + p[1]) + (p[2] + p[3]);
}  // Four lanes add in this order.
DEVICE uint4 masked(uint4 v, u32 mask) { return {v.x & mask, v.y & mask, v.z & mask, v.w & mask}; }
