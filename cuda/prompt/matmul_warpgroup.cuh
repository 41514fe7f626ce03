// Hopper's matmuls. Its tensor cores leave no time for a scale on each group, so both kinds sum whole rows.
//
// In bf16, weights are unpacked with their scale. Rotated inputs have no outliers, so they can take int8 with one
// scale a token; each group's scale is then folded into its weights, as a whole multiple of one scale for the row.
// A stage is 128 swizzled bytes for each token, in the order that lanes meet their codes. One warp copies the stages
// into a ring in shared memory.
#pragma once
#include "prompt/matmul.cuh"

constexpr int MATMUL_THREADS = MATMUL_WARPS * 32 + 32;
static_assert(STAGE_TOKEN_BYTES == 128 && WARP_PAIRS == 1, "wgmma's swizzle, and its 16 rows to a warp");

// Writes a prepared token into the stages, and returns the token's scale.
DEVICE float store_inputs(const PrepareArgs& args, int token, PrepareScratch& shared) {
    const int packets = args.matrix.columns * CHUNK_WIDTH / 8;
    auto store = [&](int index, auto word) {  // A piece has a word for each of a row's four lanes.
        ((uint4*)stage_of(args.inputs, gridDim.x, index / 8, token))[index % 8 ^ token % 8] = {word(0), word(1),
                                                                                               word(2), word(3)};
    };
    if (!args.is_folded) {
        for (int i = threadIdx.x; i < packets; i += PREPARE_THREADS)
            store(i, [&](int q) { return ((const u32*)shared.packets)[i / 8 * 32 + 8 * q + i % 8]; });
        return 1;
    }
    float top = 0;
    for (int i = threadIdx.x; i < packets; i += PREPARE_THREADS) {
        float x[8];
        unpack(shared.packets[i], x);
        top = max_or_nan(top, largest_of(x));
    }
    shared.tops[warp_id()] = lane_max(top);
    __syncthreads();
    top = lane_max<PREPARE_WARPS>(shared.tops[lane_id() % PREPARE_WARPS]);
    const float inverse = __fdividef(127, top);
    for (int i = threadIdx.x; i < packets / 2; i += PREPARE_THREADS)
        store(i, [&](int q) {
            const uint2 four = ((const uint2*)shared.packets)[i / 4 * 16 + 4 * q + i % 4];
            const float x[4] = {low_bf16(four.x), high_bf16(four.x), low_bf16(four.y), high_bf16(four.y)};
            return to_bytes(x, inverse);
        });
    return top * (1.f / 127);
}

// A warp finds the row scales of a tile. A row's largest weight is 127 times its scale, or 126 if that weight has the
// fourth code. Rounding a group's scale to a multiple of the row's errs by row_scale^2 / 12 on average. Each group's
// error counts against its own scale, because a trained model's small weights may meet large inputs.
template <class Layout> DEVICE void measure_rows(const MeasureArgs& args) {
    const int tile = blockIdx.x * SMALL_WARPS + warp_id();
    if (tile >= args.matrix.tiles) return;
    typename Layout::PromptReader reader;
    float top = 0, inverse_squares = 0;
    for (int chunk = 0; chunk < args.matrix.columns; ++chunk) {
        reader.request(args.matrix.weights + u64(tile * args.matrix.columns + chunk) * Layout::CHUNK_BYTES);
        reader.open();
#pragma unroll
        for (int pair = 0; pair < CHUNK_PAIRS; reader.advance(++pair))
#pragma unroll
            for (int i = 0; i < 8; ++i) {
                const float scale = fabsf(reader.scale(i / 4));
                top = max_or_nan(top, scale * (reader.has_fourth_code(i / 4, i % 4) ? 127.f / 63 : 1));
                if (i % 4 == 0 && scale) inverse_squares += __fdividef(1, scale * scale);
            }
    }
    const float row_scale = lane_max<4>(top) * (1.f / 127);
    const float error = lane_sum(row_scale * row_scale / 12 * inverse_squares) / (32 * args.matrix.width / GROUP);
    args.row_scales[tile * TILE_ROWS + lane_id() / 4] = row_scale;
    args.tile_errors[tile] = error;
}

template <int N, bool TWINS> struct StageRing {
    u64 full[MATMUL_STAGES];
    u64 empty[MATMUL_STAGES];
    u64 empty_at_twin[MATMUL_STAGES];

    static DEVICE StageRing& shared() { return *(StageRing*)shared_memory<TWINS>(); }
    static DEVICE u8* slot(int index) {
        return shared_memory<TWINS>() + MATMUL_HEADER_BYTES + index * N * STAGE_TOKEN_BYTES;
    }

    // Twins take turns at copying a stage to both, which halves the reads from L2 and so saves power.
    DEVICE void feed(const MatmulArgs& args, int chunk_stages) {
        constexpr int BYTES = N * STAGE_TOKEN_BYTES;
        Cursor at = {0, 0};
        u32 twins_laps = 0;  // A bit for each slot.
        for (int start = 0, index; (index = Unit<N>::index_from(args, start)) < Unit<N>::count(args);
             start += gridDim.x) {
            const Unit<N> unit(args, index, 0);
            for (int stage = unit.first * chunk_stages; stage < unit.last * chunk_stages; ++stage) {
                const u8* source = stage_of(args.inputs, args.tokens, stage, unit.token);
                barrier_wait(empty + at.slot, at.lap ^ 1);
                copy_together(BYTES, full + at.slot, [&] {
                    if (!(HAS_TWINS && TWINS && unit.shares_inputs))
                        return start_copy<false>(slot(at.slot), source, BYTES, full + at.slot);
                    if ((at.slot ^ blockIdx.x) & 1) return barrier_arrive_at_twin(empty_at_twin + at.slot);
                    barrier_wait(empty_at_twin + at.slot, twins_laps >> at.slot & 1);
                    twins_laps ^= 1 << at.slot;
                    start_copy_to_twins(slot(at.slot), source, BYTES, full + at.slot);
                });
                at.advance(1, MATMUL_STAGES);
            }
        }
    }
    template <class T> DEVICE void multiply(Cursor& at, T (&c)[N / 8][4], uint4 (&a)[4]) {
        pin(a);
        barrier_wait(full + at.slot, at.lap);
        __syncwarp();
        pin(c);
        warpgroup_begin();
#pragma unroll
        for (int i = 0; i < 4; ++i)
            warpgroup_mma(c, a[i], described(slot(0)) % (1 << 14) + at.slot * (N * STAGE_TOKEN_BYTES / 16) + 2 * i);
        warpgroup_commit();
        warpgroup_await(c);
        release(at);
    }
    DEVICE void release(Cursor& at) {
        if (!lane_id()) barrier_arrive(empty + at.slot);
        at.advance(1, MATMUL_STAGES);
    }
};
static_assert(sizeof(StageRing<8, false>) <= MATMUL_HEADER_BYTES, "the stages would overlap");

// Few tokens leave registers for bytes to be loaded ahead in, as other layouts' codes always are.
template <class Layout, int N> struct PromptReaderOf {
    using Type = typename Layout::PromptReader;
};
template <> struct PromptReaderOf<EightBit, FEW_TOKENS> {
    using Type = BytePairReader<EightBit, 3>;
};

template <int N, class Layout, bool FOLDED> struct WarpgroupMatmul {
    static constexpr int STAGES = FOLDED ? CHUNK_PAIRS : CHUNK_GROUPS;  // The stages of one chunk.
    static constexpr bool TWINS = Unit<N>::IS_PAIRED && !FOLDED;  // In int8, twins lose more by waiting for each other.
    WarpTiles<Layout, typename PromptReaderOf<Layout, N>::Type> tiles;
    Cursor at = {0, 0};
    float inverse_row_scales[2];

    DEVICE float row_scale_of(const MatmulArgs& args, const Unit<N>& unit, int tile) const {
        return args.row_scales[unit.tile_within(args, tile) * TILE_ROWS + lane_id() / 4];
    }
    // A warpgroup past the last row only lets the stages go by.
    DEVICE bool skips(const MatmulArgs& args, const Unit<N>& unit) {
        if (unit.tile / (4 * WARP_TILES) * (4 * WARP_TILES) < args.matrix.tiles) return false;
        auto& ring = StageRing<N, TWINS>::shared();
#pragma unroll 1
        for (int left = (unit.last - unit.first) * STAGES; left; --left) {
            barrier_wait(ring.full + at.slot, at.lap);
            __syncwarp();
            ring.release(at);
        }
        return true;
    }
    DEVICE void start(const MatmulArgs& args, const Unit<N>& unit) {
        tiles = {};
        tiles.request(args, unit, unit.first);
#pragma unroll
        for (int tile = 0; tile < 2 && FOLDED; ++tile)
            inverse_row_scales[tile] = __fdividef(1, fmaxf(row_scale_of(args, unit, tile), 1e-30f));
    }

    // Returns the weights for inputs 32i..32i+31 of a stage in int8, or 16i..16i+15 in bf16, for one tile.
    DEVICE uint2 weights(int stage, int i, int tile) const {
        const auto& reader = tiles.readers[tile];
        if constexpr (FOLDED) {
            const int multiple =
                __float_as_uint(fmaf(reader.scale(i / 2), inverse_row_scales[tile], float(ROUNDING_OFFSET))) -
                ROUNDING_OFFSET_BITS;
            return {reader.bytes(i / 2, i % 2 * 2, multiple), reader.bytes(i / 2, i % 2 * 2 + 1, multiple)};
        } else {
            return reader.bf16(stage % 2, i);
        }
    }

    template <class T>
    DEVICE void add_chunks(const MatmulArgs& args, const Unit<N>& unit, int first, int last, T (&c)[N / 8][4]) {
        // Few tokens give a load less time to arrive, and many leave no registers for it to wait in.
        constexpr int REQUESTING_STAGE = N == FEW_TOKENS ? 0 : STAGES - 1;
#pragma unroll 1
        for (int chunk = first; chunk < last; ++chunk) {
            tiles.open();
#pragma unroll
            for (int stage = 0; stage < STAGES; ++stage) {
                uint4 a[4];
#pragma unroll
                for (int i = 0; i < 4; ++i) {
                    const uint2 upper = weights(stage, i, 0);
                    const uint2 lower = weights(stage, i, 1);
                    a[i] = {upper.x, lower.x, upper.y, lower.y};
                }
                if (FOLDED || stage % 2) tiles.advance((stage + 1) * CHUNK_PAIRS / STAGES);
                if (stage == REQUESTING_STAGE) tiles.request(args, unit, chunk + 1);
                StageRing<N, TWINS>::shared().multiply(at, c, a);
            }
        }
    }

    DEVICE void multiply(const MatmulArgs& args, const Unit<N>& unit, int first, int last, PairSums<N> (&c)[1]) {
        if constexpr (FOLDED) {
            int sums[N / 8][4] = {};
            add_chunks(args, unit, first, last, sums);
            const float row_scales[2] = {row_scale_of(args, unit, 0), row_scale_of(args, unit, 1)};
#pragma unroll
            for (int i = 0; i < N / 2; ++i)
                c[0][i / 4][i % 4] = sums[i / 4][i % 4] * row_scales[i / 2 % 2];
        } else {
            add_chunks(args, unit, first, last, c[0]);
        }
    }
};

template <int N, class Layout, bool FOLDED = false> DEVICE void matmul(const MatmulArgs& args) {
    WarpgroupMatmul<N, Layout, FOLDED> tier_matmul;
    constexpr bool TWINS = tier_matmul.TWINS;
    auto& ring = StageRing<N, TWINS>::shared();
    if (threadIdx.x < MATMUL_STAGES) {
        barrier_init(ring.full + threadIdx.x, COPY_LANES);
        barrier_init(ring.empty + threadIdx.x, MATMUL_WARPS);
        barrier_init(ring.empty_at_twin + threadIdx.x, 1);
    }
    TWINS ? sync_twins() : __syncthreads();
    if (uniform_warp() < MATMUL_WARPS)
        multiply_units<N, TWINS>(args, tier_matmul);
    else if (is_copying_lane())
        ring.feed(args, tier_matmul.STAGES);
}
