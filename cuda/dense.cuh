// A drafter's matrices. Whatever their type in the file, they become int8 with a scale to 32 weights.
#pragma once
#include "repack.cuh"

DEVICE float half_at(const u8* p) { return from_half(*(const u16*)p); }

// Element j of a block of one of ggml's types.
DEVICE float block_element(const Blocks& source, const u8* block, int j) {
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
    case GGML_Q4_K: {  // eight runs of 32, each with a 6-bit scale and minimum
        const u8* packed = block + 4 + j / 32;
        auto six_bits = [&](int which) {
            return j < 128 ? packed[4 * which] & 63 : (packed[4] >> 4 * which & 15) | packed[4 * which - 4] >> 6 << 4;
        };
        return half_at(block) * six_bits(0) * (block[16 + j / 64 * 32 + j % 32] >> j / 32 % 2 * 4 & 15) -
               half_at(block + 2) * six_bits(1);
    }
    case GGML_Q6_K: {  // low nibbles, high pairs of bits, an int8 scale to 16
        const int low = block[j / 128 * 64 + j % 64] >> j / 64 % 2 * 4 & 15;
        const int high = block[128 + j / 128 * 32 + j % 32] >> j / 32 % 4 * 2 & 3;
        return half_at(block + 208) * (signed char)block[192 + j / 16] * ((low | high << 4) - 32);
    }
    default: {  // Bonsai's own packs
        const int code = four_codes(source.type_id, block, j & ~3) >> j % 4 * 8 & 3;
        return from_half(pack_scale(source, block)) * (code - 1);
    }
    }
}

DEVICE void convert_weight(const Convert& job, int index) {
    if (index >= job.target.rows * job.target.width) return;
    const u8* block = job.source.data + index / job.source.block_size * job.source.block_bytes;
    const float value = block_element(job.source, block, index % job.source.block_size);
    const u16 scale = job.source.type_id == GGML_Q8_0
                          ? *(const u16*)block
                          : to_half(lane_max(fabsf(value)) * (1.f / 127));  // Q8_0 stays exact
    job.target.codes[index] = scale & 0x7fff ? min(255, max(0, int(value / from_half(scale) + 128.5f))) : 128;
    if (!lane_id()) job.target.scales[index / 32] = scale;
}

DEVICE float dense_at(const Dense& matrix, int row, int k) {
    const u64 index = u64(row) * matrix.width + k;
    return from_half(matrix.scales[index / 32]) * (matrix.codes[index] - 128);
}

// A block multiplies 32 rows by 8 tokens, in bf16. Its warps share out the inputs, 64 at a time.
DEVICE void dense_product(const DraftJob& job) {
    static_assert(DENSE_ROWS == 32 && DENSE_TOKENS == 8, "two mma tiles");
    constexpr u32 MANTISSA_OF_32768 = 0x47000000;
    constexpr float CODE_OFFSET = 32768 + 128;
    const Dense& matrix = job.matrix;
    const int token_blocks = (job.count + 7) / 8;
    const int first_token = blockIdx.x % token_blocks * 8;
    const int first_row = blockIdx.x / token_blocks * 32;
    const int g = lane_id() / 4;
    const int q = lane_id() % 4;
    const float* x = job.source + min(first_token + g, job.count - 1) * job.source_stride + 16 * q;
    float c[2][4] = {};
#pragma unroll 1
    for (int k = warp_id() * 64; k < matrix.width; k += blockDim.x * 2) {
        uint4 codes[4];
        float scales[4];
#pragma unroll
        for (int r = 0; r < 4; ++r) {
            const u64 index = u64(min(first_row + 8 * r + g, matrix.rows - 1)) * matrix.width + k + 16 * q;
            codes[r] = fetch((const uint4*)(matrix.codes + index));
            scales[r] = from_half(matrix.scales[index / 32]);
        }
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            auto pair = [&](int r, int byte) {  // a code lands in the mantissa of 32768
                auto weight = [&](int b) {
                    return fmaf(__uint_as_float(__byte_perm(word_of(codes[r], i), MANTISSA_OF_32768, 0x7404 + 16 * b)),
                                scales[r], -CODE_OFFSET * scales[r]);
                };
                return to_bf16_pair(weight(byte), weight(byte + 1));
            };
            const float4 inputs = ((const float4*)(x + k))[i];
#pragma unroll
            for (int r = 0; r < 4; r += 2)
                mma_bf16(c[r / 2], {pair(r, 0), pair(r + 1, 0), pair(r, 2), pair(r + 1, 2)},
                         to_bf16_pair(inputs.x, inputs.y), to_bf16_pair(inputs.z, inputs.w));
        }
    }
    using WarpSums = float[DENSE_TOKENS][DENSE_ROWS + 4];
    static_assert(sizeof(WarpSums) == DENSE_WARP_BYTES, "gpu_abi.py disagrees");
    WarpSums* sums = (WarpSums*)shared_memory();
#pragma unroll
    for (int i = 0; i < 8; ++i)
        sums[warp_id()][2 * q + i % 2][i / 2 * 8 + g] = c[i / 4][i % 4];
    __syncthreads();
    for (int token = warp_id(); token < min(8, job.count - first_token) && first_row + lane_id() < matrix.rows;
         token += blockDim.x / 32) {
        float* target = job.target + u64(first_token + token) * job.target_stride + first_row + lane_id();
        float sum = job.accumulate ? *target : 0;
        for (int warp = 0; warp < blockDim.x / 32; ++warp)
            sum += sums[warp][token][lane_id()];
        *target = sum;
    }
}
