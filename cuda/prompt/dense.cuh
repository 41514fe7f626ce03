// Multiplies a prompt's tokens by a few dense rows, which read a matmul's input before its rotation: the delta net's
// gates, and an adapter's A.
#pragma once
#include "prompt/halves.cuh"
#include "step/deltanet.cuh"

// A block takes 16 rows and DENSE_TOKENS tokens, and its warps divide up the inputs. `weights(row, k)` gives eight of a
// row's weights in the type that `inputs` has and `mma` takes, and `store(token, row, sum)` gets each result.
template <class Weights, class Mma, class Store>
DEVICE void multiply_dense(int rows, int width, int tokens, const u16* inputs, Weights weights, Mma mma, Store store) {
    static_assert(DENSE_TOKENS * TILE_SIZE == THREADS, "a thread to a result");
    const int row_blocks = (rows + TILE_SIZE - 1) / TILE_SIZE;
    const int first_token = blockIdx.x / row_blocks * DENSE_TOKENS;
    const int first_row = blockIdx.x % row_blocks * TILE_SIZE;
    const int g = lane_id() / 4;
    const int q = lane_id() % 4;
    float c[DENSE_TOKENS / 8][4] = {};
#pragma unroll 2
    for (int k = warp_id() * 32 + 8 * q; k < width; k += WARPS * 32) {
        const uint4 upper = weights(min(first_row + g, rows - 1), k);
        const uint4 lower = weights(min(first_row + g + 8, rows - 1), k);
#pragma unroll
        for (int n = 0; n < DENSE_TOKENS / 8; ++n) {
            const int token = min(first_token + 8 * n + g, tokens - 1);
            const uint4 x = *(const uint4*)(inputs + token * width + k);
            mma(c[n], uint4{upper.x, lower.x, upper.y, lower.y}, x.x, x.y);
            mma(c[n], uint4{upper.z, lower.z, upper.w, lower.w}, x.z, x.w);
        }
    }
    float (*sums)[THREADS] = (float (*)[THREADS])shared_memory();
#pragma unroll
    for (int i = 0; i < DENSE_TOKENS / 2; ++i)
        sums[warp_id()][(i / 4 * 8 + 2 * q + i % 2) * TILE_SIZE + i / 2 % 2 * 8 + g] = c[i / 4][i % 4];
    __syncthreads();
    float sum = 0;
#pragma unroll
    for (int warp = 0; warp < WARPS; ++warp)
        sum += sums[warp][threadIdx.x];
    const int token = first_token + threadIdx.x / TILE_SIZE;
    const int row = first_row + threadIdx.x % TILE_SIZE;
    if (token < tokens && row < rows) store(token, row, sum);
}

// Computes alpha and beta, from inputs in fp16.
DEVICE void prefill_gates(const GatesArgs& args) {
    const Shape& shape = args.shape;
    multiply_dense(
        2 * shape.value_heads, shape.hidden, args.tokens, args.normed,
        [&](int row, int k) {
            float w[8];
            load_eight(args.weights + row * shape.hidden + k, w);
            return uint4{to_half_pair(w[0], w[1]), to_half_pair(w[2], w[3]), to_half_pair(w[4], w[5]),
                         to_half_pair(w[6], w[7])};
        },
        [](auto&&... operands) { mma_f16(operands...); },
        [&](int token, int row, float sum) {
            args.activations[u64(token) * args.stride + gate_index(shape, row / 2, row % 2)] = sum;
        });
}

// Computes an adapter's A x, from inputs in bf16 and into that type.
DEVICE void prefill_shrink(const ShrinkArgs& args) {
    const Adapter& adapter = args.adapter;
    multiply_dense(
        adapter.rows, args.width, args.tokens, args.inputs,
        [&](int row, int k) { return adapter.a[(row * args.width + k) / 8]; },
        [](auto&&... operands) { mma_bf16(operands...); },
        [&](int token, int row, float sum) {
            ((u16*)adapter.shrunk)[token * adapter.rows + row] = to_bf16_pair(sum, 0);
        });
}
