// The matmuls of all tiers but Hopper, in int8. Each group of 64 inputs is summed exactly, and then gets the scales
// of its weights and of its token. A stage is a pair of groups, which all threads bring into shared memory.
#pragma once
#include "common/dots.cuh"
#include "prompt/matmul.cuh"

constexpr int MATMUL_THREADS = MATMUL_WARPS * 32;

// An integer that is not negative is a subnormal float already, in units of 2^-149. So a sum starts from an offset,
// and one fma with its token's scale and bias undoes that, and turns codes into signed weights. The offset is no
// larger than it must be, because the bias rounds in proportion to it.
constexpr int DOT_OFFSET = 1 << 21;
constexpr float SCALE_GAIN = 0x1p85f, SUM_UNIT = 0x1p-64f;  // 2^149 in two parts, which each fit a float
static_assert(GROUP * 127 * 255 <= DOT_OFFSET, "a sum could be negative");

// A pair of groups of eight tokens.
struct PairInputs {
    uint4 values[2][8][GROUP / 16];
    float scales[8][2];
    float biases[8][2];
};
static_assert(sizeof(PairInputs) == 8 * STAGE_TOKEN_BYTES && MATMUL_STAGES == 2, "gpu/abi.py disagrees");

// Two groups that share a weight scale save an fma, and share a bias. Volta has no registers for both.
DEVICE constexpr int groups_at_once(int scale_width) { return TIER >= 75 && scale_width > GROUP ? 2 : 1; }

// Writes a prepared token into the stages, and returns the token's scale.
DEVICE float store_inputs(const PrepareArgs& args, int token, PrepareScratch& shared) {
    const int code_step = args.matrix.layout == Binary::ID ? 2 : 1;
    const bool is_signed = args.matrix.layout == EightBit::ID || args.matrix.layout == FourBit::ID;
    for (int i = threadIdx.x; i < args.matrix.columns * CHUNK_WIDTH / 8; i += PREPARE_THREADS) {
        const int odd = i / 8 % 2;
        const int shift = i / 8 & args.matrix.shift_mask;
        float x[8];
        unpack(shared.packets[i], x);
        const auto [values, group] = quantise(x, unshifting_gain(shift), shift);
        const float bias = group.scale * SUM_UNIT * ((is_signed ? 0 : group.offset) - code_step * DOT_OFFSET);
        const float both = bias + swap_lanes(bias, 8);
        PairInputs& inputs = *(PairInputs*)stage_of(args.inputs, gridDim.x, i / 16, token & ~7);
        ((uint2*)inputs.values[odd][token % 8])[i % 8] = values;
        if (i % 8) continue;
        inputs.scales[token % 8][odd] = group.scale * SCALE_GAIN * code_step;
        with_drafters_layout(args.matrix.layout, [&](auto layout) {
            inputs.biases[token % 8][odd] = groups_at_once(layout.SCALE_WIDTH) > 1 ? both : bias;
        });
    }
    return 1 / SUM_UNIT;
}

template <int N, class Layout> struct GroupedMatmul {
    static constexpr bool SIGNED = Layout::CODE_BITS >= 4;
    static constexpr int GROUPS = groups_at_once(Layout::SCALE_WIDTH);
    static constexpr int PARTS = Layout::SCALE_WIDTH < GROUP ? 2 : 1;  // The parts of a group that each have a scale.
    static constexpr int STAGE_BYTES = N * STAGE_TOKEN_BYTES;
    static constexpr bool REQUESTS_EARLY = TIER >= 75 && N == FEW_TOKENS;  // Otherwise no registers are spare.
    WarpTiles<Layout> tiles;
    Staged<STAGE_BYTES / 16, MATMUL_THREADS> staged;

    DEVICE void request_stage(const MatmulArgs& args, const Unit<N>& unit, int stage) {
        if (stage < unit.last * CHUNK_PAIRS)
            staged.request(
                [&](int first) { return stage_of(args.inputs, args.tokens, stage, unit.token) + first * 16; });
    }
    DEVICE bool skips(const MatmulArgs&, const Unit<N>&) const { return false; }
    DEVICE void start(const MatmulArgs& args, const Unit<N>& unit) {
        tiles.request(args, unit, unit.first);
        request_stage(args, unit, unit.first * CHUNK_PAIRS);
    }

    // Adds what lies under one weight scale, from group `first` of the pair on.
    DEVICE void add_part(PairSums<N> (&c)[WARP_PAIRS], const PairInputs* inputs, int first, int part) const {
        const u32 mask = PARTS == 1 || lane_id() / 2 % 2 == part ? ~0u : 0;
        RowOperand rows[GROUPS][WARP_TILES];
        float scales[WARP_TILES];
#pragma unroll
        for (int i = 0; i < GROUPS * WARP_TILES; ++i) {
            const auto& reader = tiles.readers[i / GROUPS];
            auto word = [&](int j) { return reader.in_place(first + i % GROUPS, j) & mask; };
            rows[i % GROUPS][i / GROUPS] = RowOperand::of({word(0), word(1), word(2), word(3)});
            scales[i / GROUPS] = reader.scale(first, part);
        }
#pragma unroll
        for (int n = 0; n < N / 8; ++n) {
            const float4 token_scales = ((const float4*)inputs[n].scales)[threadIdx.x % 4];
            const float4 biases = ((const float4*)inputs[n].biases)[threadIdx.x % 4];
            auto of = [](float4 v, int i, int odd) { return i % 2 ? odd ? v.w : v.z : odd ? v.y : v.x; };
#pragma unroll
            for (int pair = 0; pair < WARP_PAIRS; ++pair) {
                float sums[4] = {of(biases, 0, first), of(biases, 1, first), of(biases, 0, first),
                                 of(biases, 1, first)};
#pragma unroll
                for (int group = 0; group < GROUPS; ++group) {
                    int dots[4] = {DOT_OFFSET, DOT_OFFSET, DOT_OFFSET, DOT_OFFSET};
                    add_dots<SIGNED>(dots, rows[group][2 * pair], rows[group][2 * pair + 1],
                                     inputs[n].values[first + group]);
#pragma unroll
                    for (int i = 0; i < 4; ++i)
                        sums[i] = fma_subnormal(__int_as_float(dots[i]), of(token_scales, i, first + group), sums[i]);
                }
#pragma unroll
                for (int i = 0; i < 4; ++i)
                    c[pair][n][i] = fmaf(sums[i], scales[2 * pair + i / 2], c[pair][n][i]);
            }
        }
    }

    DEVICE void multiply(const MatmulArgs& args, const Unit<N>& unit, int first, int last,
                         PairSums<N> (&c)[WARP_PAIRS]) {
#pragma unroll 1
        for (int chunk = first; chunk < last; ++chunk) {
            tiles.open();
            if (REQUESTS_EARLY) tiles.request(args, unit, chunk + 1);
#pragma unroll 1
            for (int pair = 0; pair < CHUNK_PAIRS; tiles.advance(++pair)) {
                PairInputs* inputs = (PairInputs*)(shared_memory() + MATMUL_HEADER_BYTES + pair % 2 * STAGE_BYTES);
                staged.store(inputs);
                __syncthreads();
                request_stage(args, unit, chunk * CHUNK_PAIRS + pair + 1);
#pragma unroll
                for (int group = 0; group < 2; group += GROUPS)
#pragma unroll 1
                    for (int part = 0; part < PARTS; ++part)
                        add_part(c, inputs, group, part);
            }
            if (!REQUESTS_EARLY) tiles.request(args, unit, chunk + 1);
        }
    }
};

template <int N, class Layout> DEVICE void matmul(const MatmulArgs& args) {
    GroupedMatmul<N, Layout> tier_matmul;
    multiply_units<N>(args, tier_matmul);
}
