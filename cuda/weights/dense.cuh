// A drafter's matrices. Whatever their type in the file, they become int8 with a scale to 32 weights.
#pragma once
#include "weights/blocks.cuh"

DEVICE void convert_weight(const Convert& job, int index) {
    if (index >= job.target.rows * job.target.width) return;
    const u8* block = job.source.data + index / job.source.block_size * job.source.block_bytes;
    const float value = block_element(job.source, block, index % job.source.block_size);
    const u16 scale = byte_scale(job.source, block, lane_max(fabsf(value)));
    job.target.codes[index] = byte_code(value, scale) + 128;
    if (!lane_id()) job.target.scales[index / 32] = scale;
}

DEVICE float dense_at(const Dense& matrix, int row, int k) {
    const u64 index = u64(row) * matrix.width + k;
    return from_half(matrix.scales[index / 32]) * (matrix.codes[index] - 128);
}

// A block multiplies 32 rows by 8 tokens, in bf16. Its warps share out the inputs, 64 at a time.
// `extra` may hold each row's place in the result.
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
    static_assert(sizeof(WarpSums) == DENSE_WARP_BYTES, "gpu/abi.py disagrees");
    WarpSums* sums = (WarpSums*)shared_memory();
#pragma unroll
    for (int i = 0; i < 8; ++i)
        sums[warp_id()][2 * q + i % 2][i / 2 * 8 + g] = c[i / 4][i % 4];
    __syncthreads();
    for (int token = warp_id(); token < min(8, job.count - first_token) && first_row + lane_id() < matrix.rows;
         token += blockDim.x / 32) {
        const int row = first_row + lane_id();
        float* target =
            job.target + u64(first_token + token) * job.target_stride + (job.extra ? int(job.extra[row]) : row);
        float sum = job.accumulate ? *target : 0;
        for (int warp = 0; warp < blockDim.x / 32; ++warp)
            sum += sums[warp][token][lane_id()];
        *target = sum;
    }
}
