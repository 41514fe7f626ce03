// The products of all tiers but Hopper, in int8. Each group of 64 inputs is summed exactly, and then gets the scales
// of its weights and of its token. A stage is a pair of groups, which all threads bring into shared memory.
#pragma once
#include "matmul.cuh"

constexpr int MATMUL_THREADS = MATMUL_WARPS * 32;

// A group of eight tokens. A sum that starts from ROUNDING_OFFSET_BITS is a float already, and one fma with its
// token's scale and that bias undoes the offset.
struct GroupInputs {
    uint4 values[8][GROUP / 16];
    float2 scales_and_biases[8];
};
static_assert(2 * sizeof(GroupInputs) == 8 * STAGE_TOKEN_BYTES && MATMUL_STAGES == 2, "gpu_abi.py disagrees");

// Returns the token's scale.
DEVICE float store_inputs(const Prefill& job, int token, PrepareScratch& shared) {
    for (int i = threadIdx.x; i < job.phase.columns * CHUNK_WIDTH / 8; i += PREPARE_THREADS) {
        float x[8];
        unpack(shared.packets[i], x);
        const float top = lane_max<8>(largest_of(x));
        const float inverse = __fdividef(127, top);
        const float scale = __uint_as_float(__float_as_uint(top * (1.f / 127)) & ~3);  // so that the bias is exact
        GroupInputs& group = ((GroupInputs*)stage_of(job, i / 16, token & ~7))[i / 8 % 2];
        ((uint2*)group.values[token % 8])[i % 8] = {to_bytes(x, inverse), to_bytes(x + 4, inverse)};
        if (i % 8 == 0) group.scales_and_biases[token % 8] = {scale, -ROUNDING_OFFSET * scale};
    }
    return 1;
}

// A group of a tile, as a lane needs it for `add_dots`.
#if TIER >= 75
struct RowOperand {
    uint4 words;

    static DEVICE RowOperand of(uint4 own) { return {own}; }
};

DEVICE void add_dots(int (&c)[4], const RowOperand& upper, const RowOperand& lower, const GroupInputs& inputs) {
    const uint4 x = ((const uint4*)inputs.values)[lane_id()];
    mma_s8_s8(c, {upper.words.x, lower.words.x, upper.words.y, lower.words.y}, x.x, x.y);
    mma_s8_s8(c, {upper.words.z, lower.words.z, upper.words.w, lower.words.w}, x.z, x.w);
}
#else
// Without tensor cores a lane needs all 64 inputs of its rows and tokens. Its quarter i is that of lane q ^ i.
struct RowOperand {
    uint4 quarters[4];

    static DEVICE RowOperand of(uint4 own) {
        auto from = [&](int i) {
            return uint4{swap_lanes(own.x, i), swap_lanes(own.y, i), swap_lanes(own.z, i), swap_lanes(own.w, i)};
        };
        return {{own, from(1), from(2), from(3)}};
    }
};

DEVICE void add_dots(int (&c)[4], const RowOperand& upper, const RowOperand& lower, const GroupInputs& inputs) {
    const u32 q = threadIdx.x % 4;
#pragma unroll
    for (int i = 0; i < 16; ++i) {
        const uint4 w = (i & 2 ? lower : upper).quarters[i / 4];
        const uint4 x = inputs.values[2 * q + i % 2][q ^ i / 4];
        c[i % 4] = dp4a_s8_s8(w.x, x.x, dp4a_s8_s8(w.y, x.y, dp4a_s8_s8(w.z, x.z, dp4a_s8_s8(w.w, x.w, c[i % 4]))));
    }
}
#endif

template <int N, class Layout> struct GroupedProduct {
    static constexpr int RUNS = Layout::SCALE_WIDTH < GROUP ? 2 : 1;  // of a group, each with its own scale
    static constexpr int STAGE_BYTES = N * STAGE_TOKEN_BYTES;
    static constexpr bool REQUESTS_EARLY = TIER >= 75 && N == FEW_TOKENS;  // else its registers are needed
    WarpTiles<Layout> tiles;
    Staged<STAGE_BYTES / 16, MATMUL_THREADS> staged;

    DEVICE void request_stage(const Prefill& job, const Unit<N>& unit, int stage) {
        if (stage < unit.last * CHUNK_PAIRS)
            staged.request([&](int first) { return stage_of(job, stage, unit.token) + first * 16; });
    }
    DEVICE void start(const Prefill& job, const Unit<N>& unit) {
        tiles.request(job, unit, unit.first);
        request_stage(job, unit, unit.first * CHUNK_PAIRS);
    }

    DEVICE void add_run(PairSums<N> (&c)[WARP_PAIRS], const GroupInputs* inputs, int odd, int run) const {
        const u32 mask = RUNS == 1 || lane_id() / 2 % 2 == run ? ~0u : 0;
        RowOperand rows[WARP_TILES];
        float scales[WARP_TILES];
#pragma unroll
        for (int tile = 0; tile < WARP_TILES; ++tile) {
            auto word = [&](int i) { return tiles.readers[tile].bytes(odd, i) & mask; };
            rows[tile] = RowOperand::of({word(0), word(1), word(2), word(3)});
            scales[tile] = tiles.readers[tile].scale(odd, run);
        }
#pragma unroll
        for (int n = 0; n < N / 8; ++n) {
            const GroupInputs& tokens = inputs[2 * n + odd];
            const float4 factors = ((const float4*)tokens.scales_and_biases)[threadIdx.x % 4];
#pragma unroll
            for (int pair = 0; pair < WARP_PAIRS; ++pair) {
                int dots[4] = {ROUNDING_OFFSET_BITS, ROUNDING_OFFSET_BITS, ROUNDING_OFFSET_BITS, ROUNDING_OFFSET_BITS};
                add_dots(dots, rows[2 * pair], rows[2 * pair + 1], tokens);
#pragma unroll
                for (int i = 0; i < 4; ++i) {
                    const float sum =
                        fmaf(__int_as_float(dots[i]), i % 2 ? factors.z : factors.x, i % 2 ? factors.w : factors.y);
                    c[pair][n][i] = fmaf(sum, scales[2 * pair + i / 2], c[pair][n][i]);
                }
            }
        }
    }

    DEVICE void multiply(const Prefill& job, const Unit<N>& unit, int first, int last, PairSums<N> (&c)[WARP_PAIRS]) {
#pragma unroll 1
        for (int chunk = first; chunk < last; ++chunk) {
            tiles.open();
            if (REQUESTS_EARLY) tiles.request(job, unit, chunk + 1);
#pragma unroll 1
            for (int pair = 0; pair < CHUNK_PAIRS; tiles.advance(++pair)) {
                GroupInputs* inputs = (GroupInputs*)(shared_memory() + MATMUL_HEADER_BYTES + pair % 2 * STAGE_BYTES);
                staged.store(inputs);
                __syncthreads();
                request_stage(job, unit, chunk * CHUNK_PAIRS + pair + 1);
#pragma unroll(TIER >= 75 ? 2 : 1)
                for (int odd = 0; odd < 2; ++odd)
#pragma unroll 1
                    for (int run = 0; run < RUNS; ++run)
                        add_run(c, inputs, odd, run);
            }
            if (!REQUESTS_EARLY) tiles.request(job, unit, chunk + 1);
        }
    }
};

template <int N, class Layout> DEVICE void matmul(const Prefill& job) {
    GroupedProduct<N, Layout> product;
    multiply_units<N>(job, product);
}
