// What all layouts of weights in VRAM have in common. `gpu_abi.py` has their sizes.
//
// A matrix is a list of 8-row tiles, a tile a list of chunks, a chunk 8 rows x 512 inputs. A layout offers
//   repack        a warp writes a chunk, from a file's blocks
//   weight_at     one weight, for the embedding
//   SHIFT_MASK    of a group's number: the power of two that its products come out multiplied by
//   multiply_one  a chunk times one token
//   multiply_many two chunks times STEP_ROWS tokens, rounding exactly as `multiply_one` does
//   PromptReader  a tile as bf16 fragments
#pragma once
#include "blocks.cuh"

constexpr int CHUNK_GROUPS = CHUNK_WIDTH / GROUP;
// Floats this large step by one, so adding it rounds a small number into the low bits.
constexpr int ROUNDING_OFFSET = 3 << 22;
constexpr int ROUNDING_OFFSET_BITS = 0x4b400000;
static_assert(TILE_ROWS == 8 && CHUNK_GROUPS == 8, "a warp's lanes and an mma's columns are laid out for these");

// What faces a chunk: 512 int8 values, then for each group its scale and the sum that turns codes into
// signed weights. Both allow for that power of two.
struct GroupScale {
    float scale;
    int offset;
};
static_assert(CHUNK_WIDTH + CHUNK_GROUPS * sizeof(GroupScale) == ACTIVATION_BYTES, "gpu_abi.py disagrees");

DEVICE float sum_quarters(const float (&p)[4]) { return (p[0] + p[1]) + (p[2] + p[3]); }  // as four lanes do
DEVICE uint4 masked(uint4 v, u32 mask) { return {v.x & mask, v.y & mask, v.z & mask, v.w & mask}; }
