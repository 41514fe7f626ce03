// Y = W X for a prompt's tokens, from the same packed weights as decoding: how the work is cut up, and where results
// go. A warp unpacks its tiles in registers, in pairs (a gate and an up tile, where they alternate).
// `matmul_warpgroup.cuh` and `matmul_grouped.cuh` do the arithmetic, and choose the form of the inputs.
#pragma once
#include "common/adapter.cuh"
#include "step/handoff.cuh"
#include "weights/layouts.cuh"

constexpr int WARP_PAIRS = WARP_TILES / 2;
constexpr int BLOCK_TILES = MATMUL_WARPS * WARP_TILES;
constexpr int PREPARE_WARPS = PREPARE_THREADS / 32;

// A token's input, on its way to that form. The widest input fills all of Turing's shared memory. So the warps'
// results lie behind it, and only norms and folded matrices touch those.
struct PrepareScratch {
    uint4* packets;  // In bf16.
    float* sums;
    float* tops;

    DEVICE explicit PrepareScratch(const Matrix& matrix)
        : packets((uint4*)shared_memory()), sums((float*)(packets + matrix.columns * CHUNK_WIDTH / 8)),
          tops(sums + FEW_PREPARE_THREADS / 32) {}
};
static_assert(sizeof(float) * (FEW_PREPARE_THREADS / 32 + PREPARE_WARPS) == PREPARE_RESULT_BYTES,
              "gpu/abi.py disagrees");

// Inputs lie in stages, each a few of the inputs for all tokens, in whole blocks of them.
DEVICE u8* stage_of(u8* inputs, u32 tokens, int stage, int token) {
    return inputs +
           (stage * ((tokens + MATMUL_TOKENS - 1) / MATMUL_TOKENS * MATMUL_TOKENS) + token) * STAGE_TOKEN_BYTES;
}

// A block's piece of the work: all segments of the inputs for the first `whole_tokens`, and one split-K slice for the
// others, which then fill the card's last wave. Blocks that run together share their weights.
// A matrix's segments do not depend on the count of tokens, so neither do the bits of its results.
// Units 2i and 2i + 1 take the same inputs, except in the last blocks of rows. On Hopper they may run as twins, so an
// odd count is made up with a unit past the last row.
template <int N> struct Unit {
    static constexpr bool IS_PAIRED = TIER >= 90 && N == MATMUL_TOKENS;
    int token;
    int tile;  // This warp's first tile.
    int slice;
    int first;  // This and `last` count chunks of weights.
    int last;
    bool shares_inputs;

    static DEVICE int row_blocks(const MatmulArgs& args) { return (args.matrix.tiles + BLOCK_TILES - 1) / BLOCK_TILES; }
    static DEVICE int count(const MatmulArgs& args, int tokens) {
        return (tokens + N - 1) / N * row_blocks(args) + IS_PAIRED & ~int(IS_PAIRED);
    }
    static DEVICE int count(const MatmulArgs& args) {
        return count(args, args.whole_tokens) + count(args, args.tokens - args.whole_tokens) * args.k_slices;
    }
    static DEVICE int start_of(const MatmulArgs& args, int segment) {
        return args.matrix.columns * segment / args.segments;
    }
    DEVICE Unit(const MatmulArgs& args, int index, int warp) {
        const bool is_whole = index < count(args, args.whole_tokens);
        const int tokens = is_whole ? args.whole_tokens : args.tokens - args.whole_tokens;
        const int token_blocks = (tokens + N - 1) / N;
        index -= is_whole ? 0 : count(args, args.whole_tokens);
        slice = index / count(args, tokens);
        index -= slice * count(args, tokens);
        const int paired_rows = args.matrix.tiles / BLOCK_TILES & ~1;
        shares_inputs = index < paired_rows * token_blocks;
        const int row_block = shares_inputs ? index / (2 * token_blocks) * 2 + index % 2 : index / token_blocks;
        token = (is_whole ? 0 : args.whole_tokens) + (index >> shares_inputs) % token_blocks * N;
        tile = row_block * BLOCK_TILES + warp * WARP_TILES;
        first = start_of(args, slice);
        last = args.k_slices > 1 && !is_whole ? start_of(args, slice + 1) : args.matrix.columns;
    }
    // A last wave that is not full goes to the last blocks, which have had the few rows at the matrix's end.
    static DEVICE int index_from(const MatmulArgs& args, int start) {
        return start + (start && start + gridDim.x > count(args) ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
    }
    DEVICE int tile_within(const MatmulArgs& args, int i) const { return min(tile + i, args.matrix.tiles - 1); }
};

// A warp's tiles, a chunk at a time.
template <class Layout, class Reader = typename Layout::PromptReader> struct WarpTiles {
    Reader readers[WARP_TILES];

    template <int N> DEVICE void request(const MatmulArgs& args, const Unit<N>& unit, int chunk) {
        constexpr int LANES = 32 / WARP_TILES;
        auto address = [&](int i) {
            return args.matrix.weights +
                   u64(unit.tile_within(args, i) * args.matrix.columns + chunk) * Layout::CHUNK_BYTES;
        };
        if (chunk == unit.last) return;
#pragma unroll
        for (int i = 0; i < WARP_TILES; ++i)
            readers[i].request(address(i));
        if (chunk + 1 == unit.last) return;
        if (!BULK_COPIES)
            return prefetch_lines<LANES>(address(lane_id() / LANES) + Layout::CHUNK_BYTES, Layout::CHUNK_BYTES);
#pragma unroll
        for (int i = 0; i < WARP_TILES; ++i)
            prefetch_range(address(i) + Layout::CHUNK_BYTES, Layout::CHUNK_BYTES);
    }
    DEVICE void open() {
#pragma unroll
        for (auto& reader : readers)
            reader.open();
    }
    DEVICE void advance(int pair) {
#pragma unroll
        for (auto& reader : readers)
            reader.advance(pair);
    }
};

// In lane 4r + q, [n][2t + j] is row r of a pair's tile t, for token 8n + 2q + j.
template <int N> using PairSums = float[N / 8][4];

template <int N> DEVICE void apply_token_scales(const MatmulArgs& args, int first_token, PairSums<N>& c) {
#pragma unroll
    for (int n = 0; n < N / 8; ++n) {
        const float2 scales = ((const float2*)(args.token_scales + first_token))[4 * n + lane_id() % 4];
#pragma unroll
        for (int i = 0; i < 4; ++i)
            c[n][i] *= i % 2 ? scales.y : scales.x;
    }
}

// Adds B (A x). The tiles of a pair may read different slots, so each has half of an mma's inputs to itself.
template <int N> DEVICE void add_adapter(const MatmulArgs& args, const Unit<N>& unit, int pair, PairSums<N>& c) {
    const Adapter& adapter = args.adapter;
    const int tiles[2] = {unit.tile_within(args, 2 * pair), unit.tile_within(args, 2 * pair + 1)};
    const u16* of_token = (const u16*)adapter.shrunk + (unit.token + lane_id() / 4) * adapter.rows + lane_id() % 4 * 2;
#pragma unroll 1
    for (int first = 0; first < adapter.rank; first += RANK_UNIT) {
        auto weights = [&](int i) { return ((const u32*)packets_of_b(adapter, tiles[i], first))[lane_id()]; };
        const uint4 both = {weights(0), 0, 0, weights(1)};
#pragma unroll
        for (int n = 0; n < N / 8; ++n) {
            auto shrunk = [&](int i) {
                return *(const u32*)(of_token + 8 * n * adapter.rows + first_shrunk(adapter, tiles[i]) + first);
            };
            mma_bf16(c[n], both, shrunk(0), shrunk(1));
        }
    }
}

template <int N>
DEVICE void store_results(const MatmulArgs& args, int first_token, int slice, int tile, const PairSums<N>& c) {
    const int tiles = args.matrix.tiles;
    const int token = first_token + lane_id() % 4 * 2;
    const int stride = kept(args.stride);  // Otherwise its multiples are hoisted out of the loop, and spilled.
    const int left = tile < tiles ? args.tokens - token : 0;
    const u64 first = u64(slice * (args.tokens - args.whole_tokens) + token) * stride +
                      (args.is_swiglu ? tile / 2 : tile) * TILE_ROWS + lane_id() / 4;
    auto for_each_token = [&](auto* out, auto take) {
#pragma unroll
        for (int i = 0; i < N / 4; out += i++ % 2 ? 7 * stride : stride)
            take(out, i / 2 * 8 + i % 2, c[i / 2][i % 2], c[i / 2][2 + i % 2]);
    };
    if (args.is_swiglu)  // The next matmul's input is bf16 anyway, and its gain is only signs.
        return for_each_token((u16*)args.output + first, [&](u16* out, int ahead, float gate, float up) {
            const u16 value = to_bf16_pair(silu(gate) * up, 0);
            if (ahead < left) *out = value;
        });
    const int second_left = tile + 1 < tiles ? left : 0;
    if (args.residuals && (args.k_slices == 1 || first_token < args.whole_tokens))  // Each has one writer.
        return for_each_token(args.residuals + first, [&](float* out, int ahead, float upper, float lower) {
            if (ahead < left) add_later(out, upper);
            if (ahead < second_left) add_later(out + TILE_ROWS, lower);
        });
    for_each_token(args.output + first, [&](float* out, int ahead, float upper, float lower) {
        if (ahead < left) out[0] = upper;
        if (ahead < second_left) out[TILE_ROWS] = lower;
    });
}

// A block that takes all segments keeps their running total here: registers have no room for it.
template <int N, bool TWINS> struct Totals {
    static constexpr int STRIDE = MATMUL_WARPS * 32;
    static constexpr int PAIR = N / 8 * STRIDE;
    float4* totals;

    DEVICE Totals(const MatmulArgs& args, int pair) {
        float4* shared =
            (float4*)(shared_memory<TWINS>() + MATMUL_HEADER_BYTES + MATMUL_STAGES * N * STAGE_TOKEN_BYTES);
        totals = (args.totals ? args.totals + blockIdx.x * WARP_PAIRS * PAIR : shared) + pair * PAIR + threadIdx.x;
    }
    DEVICE void add_to(PairSums<N>& c) const {
#pragma unroll
        for (int n = 0; n < N / 8; ++n) {
            const float4 total = totals[n * STRIDE];
            c[n][0] += total.x;
            c[n][1] += total.y;
            c[n][2] += total.z;
            c[n][3] += total.w;
        }
    }
    DEVICE void keep(const PairSums<N>& c) const {
#pragma unroll
        for (int n = 0; n < N / 8; ++n)
            totals[n * STRIDE] = {c[n][0], c[n][1], c[n][2], c[n][3]};
    }
};

// Runs this block's units. A tier's `Matmul` either `skips` a unit, or will `start` it and `multiply` each segment.
template <int N, bool TWINS = false, class Matmul>
DEVICE void multiply_units(const MatmulArgs& args, Matmul& tier_matmul) {
    for (int start = 0, index; (index = Unit<N>::index_from(args, start)) < Unit<N>::count(args); start += gridDim.x) {
        const Unit<N> unit(args, index, uniform_warp());
        if (tier_matmul.skips(args, unit)) continue;
        tier_matmul.start(args, unit);
        for (int segment = unit.slice, first = unit.first; first < unit.last; ++segment) {
            const int last = Unit<N>::start_of(args, segment + 1);
            PairSums<N> c[WARP_PAIRS] = {};
            tier_matmul.multiply(args, unit, first, last, c);
            first = last;
#pragma unroll
            for (int pair = 0; pair < WARP_PAIRS; ++pair) {
                apply_token_scales<N>(args, unit.token, c[pair]);
                if (HAS_ADAPTERS && !segment) add_adapter<N>(args, unit, pair, c[pair]);
                if (segment > unit.slice) Totals<N, TWINS>(args, pair).add_to(c[pair]);
                if (last < unit.last)
                    Totals<N, TWINS>(args, pair).keep(c[pair]);
                else
                    store_results<N>(args, unit.token, unit.slice, unit.tile + 2 * pair, c[pair]);
            }
        }
    }
}
