// y = W x for up to WIDE_ROWS tokens, rounding exactly as `matvec.cuh` does for one.
//
// A block takes part of the rows through one split-K slice of the columns, a unit of rows at a time. A stage is one
// column: its inputs for all tokens, and its chunk of each of the unit's tiles. An item of a unit is a pair of tiles
// for each of a team's four warps, by N tokens. Cards without asynchronous copies read the stages' parts straight from
// VRAM.
#pragma once
#include "step/result.cuh"
#include "wide/chunks.cuh"

struct WideRing {
    u64 full[MAX_STAGES];
    u64 empty[MAX_STAGES];

    static DEVICE WideRing& shared() { return *(WideRing*)shared_memory(); }
    static DEVICE u8* stage(const WideMatmulArgs& args, int slot) {
        return shared_memory() + RING_HEADER_BYTES + slot * args.stage_bytes;
    }
};
static_assert(sizeof(WideRing) <= RING_HEADER_BYTES, "the stages would overlap");

DEVICE int block_k_slice(const WideMatmulArgs& args) { return blockIdx.x % args.k_slices; }
DEVICE int input_bytes(const WideMatmulArgs& args) { return args.tokens * COLUMN_TOKEN_BYTES; }

// Items are numbered through the tokens, then down the rows.
template <int N> struct WideUnit {
    int first_tile;
    int tiles;
    int skipped;  // The unit before has taken this many items of its first rows.
    int items;

    static DEVICE int shift(const WideMatmulArgs& args) { return __popc(args.tokens / N - 1); }
    DEVICE int token_of(const WideMatmulArgs& args, int item) const { return (skipped + item) * N & (args.tokens - 1); }
    DEVICE int tile_of(const WideMatmulArgs& args, int item) const {
        return (skipped + item >> shift(args)) * ITEM_TILES;
    }
};

template <int N, class Take> DEVICE void for_each_unit(const WideMatmulArgs& args, Take take) {
    const int shift = WideUnit<N>::shift(args);
    const int all = (args.matrix.tiles + ITEM_TILES - 1) / ITEM_TILES << shift;
    auto start = [&](u32 block) { return all * block / (gridDim.x / args.k_slices); };
    const int end = start(blockIdx.x / args.k_slices + 1);
#pragma unroll 1
    for (int first = start(blockIdx.x / args.k_slices); first < end; first += args.unit_items) {
        const int items = min(args.unit_items, end - first);
        const int tile = (first >> shift) * ITEM_TILES;
        const int last_tile = min(((first + items - 1 >> shift) + 1) * ITEM_TILES, args.matrix.tiles);
        take(WideUnit<N>{tile, last_tile - tile, first - (first >> shift << shift), items});
    }
}

template <class Layout> DEVICE const u8* chunk_at(const WideMatmulArgs& args, int tile, int column) {
    return args.matrix.weights + u64(tile * args.matrix.columns + column) * Layout::CHUNK_BYTES;
}

#if TIER >= 80
constexpr int STATE_PREFETCH_BYTES = 16 << 10;

// A wide matmul leaves VRAM half idle, so the one before a delta rule asks for the first heads' states, a piece with
// each column. Returns the next piece.
DEVICE int prefetch_state(const WideMatmulArgs& args, int piece) {
    const int of_a_row = args.state_bytes / STATE_PREFETCH_BYTES;
    if (piece >= min(args.tokens * of_a_row, args.prefetched_bytes / STATE_PREFETCH_BYTES)) return piece;
    const Row& row = row_of(args.tables, piece / of_a_row);
    if (row.run_length)
        prefetch<false>(row.state + args.state + piece % of_a_row * STATE_PREFETCH_BYTES, STATE_PREFETCH_BYTES);
    return piece + gridDim.x;
}

// The first feeding warp copies the inputs. The others divide up the weights, which need not wait for the last kernel.
template <int N, class Layout> DEVICE void feed_stages(const WideMatmulArgs& args, int feeder) {
    constexpr int CHUNK = Layout::CHUNK_BYTES;
    constexpr int WEIGHT_FEEDERS = FEEDING_WARPS - 1;
    WideRing& ring = WideRing::shared();
    if (!feeder) await_last_kernel();
    if (!is_copying_lane()) return;
    Cursor at = {0, 0};
    int piece = blockIdx.x;
    for_each_unit<N>(args, [&](WideUnit<N> unit) {
        const int feeder_tiles = (unit.tiles + WEIGHT_FEEDERS - feeder) / WEIGHT_FEEDERS;
#pragma unroll 1
        for (int column = block_k_slice(args); column < args.matrix.columns; column += args.k_slices) {
            u8* stage = WideRing::stage(args, at.slot);
            u64* full = ring.full + at.slot;
            barrier_wait(ring.empty + at.slot, at.lap ^ 1);
            at.advance(1, args.stages);
            if (!feeder) {
                copy_async<false>(stage, args.inputs + column * input_bytes(args), input_bytes(args), full);
                piece = prefetch_state(args, piece);
                continue;
            }
            copy_together(feeder_tiles * CHUNK, full, [&] {
#pragma unroll 1
                for (int i = feeder - 1; i < unit.tiles; i += WEIGHT_FEEDERS)
                    start_copy<true>(stage + input_bytes(args) + i * CHUNK,
                                     chunk_at<Layout>(args, unit.first_tile + i, column), CHUNK, full);
            });
        }
    });
    finish_copies();
}
#endif

// Stores what `finish_row` would, except for a residual matmul: `add_k_slices` finishes that.
template <int N> DEVICE void store_pair(const WideMatmulArgs& args, int tile, int first_token, const Sums<N>& sums) {
    const int row = tile * TILE_ROWS + lane_id() / 4;
    const int token = first_token + lane_id() % 4 * 2;
    const float gain = args.kind == SWIGLU && args.gain ? args.gain[output_of(SWIGLU, row)] : 1;
    auto for_each_token = [&](auto take) {
        float2 scales[N / 8];
#pragma unroll
        for (int n = 0; n < N / 8; ++n)
            scales[n] = args.kind == RESIDUAL ? float2{1, 1} : *(const float2*)(args.inverse_rms + token + 8 * n);
#pragma unroll
        for (int i = 0; i < N / 4; ++i) {
            const float scale = i % 2 ? scales[i / 2].y : scales[i / 2].x;
            take(args.output + u64(token + i / 2 * 8 + i % 2) * args.stride, sums[i / 2][i % 2] * scale,
                 sums[i / 2][2 + i % 2] * scale);
        }
    };
    if (args.kind == SWIGLU)
        return for_each_token([&](u8* output, float gate, float up) {
            ((u16*)output)[output_of(SWIGLU, row)] = packet_bits(silu(gate) * up * gain, row % 8 == 0) >> 16;
        });
    const u32 kept_bits = args.kind == PROJECT ? ~1u : ~0u;  // The last bit is a tag.
    for_each_token(
        [&, at = block_k_slice(args) * args.matrix.tiles * TILE_ROWS + row](u8* output, float first, float second) {
            ((u32*)output)[at] = __float_as_uint(first) & kept_bits;
            if (tile + 1 < args.matrix.tiles) ((u32*)output)[at + TILE_ROWS] = __float_as_uint(second) & kept_bits;
        });
}

template <int N, class Layout> DEVICE void multiply_stages(const WideMatmulArgs& args, int warp) {
    constexpr int CHUNK = Layout::CHUNK_BYTES;
    const u32 lane = kept(lane_id());
    auto item = [&](int i) { return warp / 4 + i * (WIDE_MATMUL_WARPS / 4); };
    Cursor at = {0, 0};
    if (args.kind == RESIDUAL && !blockIdx.x && !warp)  // `add_k_slices` would have to wait behind weights for it.
        prefetch_range(args.gain, args.matrix.tiles * TILE_ROWS * sizeof(float));
    await_last_kernel();
    for_each_unit<N>(args, [&](WideUnit<N> unit) {
        auto warp_tile = [&](int i) { return unit.tile_of(args, item(i)) + warp % 4 * 2; };
        Sums<N> sums[TEAM_ITEMS] = {};
        int tokens[TEAM_ITEMS];
        int weights[TEAM_ITEMS];  // Where each item's weights lie in a stage.
#pragma unroll
        for (int i = 0; i < TEAM_ITEMS; ++i) {
            tokens[i] = kept(unit.token_of(args, item(i)));
            weights[i] = kept(input_bytes(args) + warp_tile(i) * CHUNK);
        }
#pragma unroll 1
        for (int column = block_k_slice(args); column < args.matrix.columns; column += args.k_slices) {
            const u8* stage = TIER >= 80 ? WideRing::stage(args, at.slot) : args.inputs + column * input_bytes(args);
            if (TIER >= 80) barrier_wait(WideRing::shared().full + at.slot, at.lap);
            __syncwarp();
#pragma unroll
            for (int i = 0; i < TEAM_ITEMS; ++i) {
                if (item(i) >= unit.items) break;
                // Tiles past the matrix's end are stale bytes, or its last tile.
                const u8* chunks[2] = {stage + weights[i], stage + weights[i] + CHUNK};
                for (int j = 0; TIER < 80 && j < 2; ++j)
                    chunks[j] = chunk_at<Layout>(args, unit.first_tile + min(warp_tile(i) + j, unit.tiles - 1), column);
                if (TIER < 80 && column + args.k_slices < args.matrix.columns)
                    prefetch_lines<16>((lane < 16 ? chunks[0] : chunks[1]) + args.k_slices * CHUNK, CHUNK);
                add_chunks<N, Layout>(sums[i], chunks, lane, {stage, args.tokens, tokens[i], N});
            }
            __syncwarp();
            if (TIER >= 80 && !lane) barrier_arrive(WideRing::shared().empty + at.slot);
            at.advance(1, args.stages);
        }
#pragma unroll
        for (int i = 0; i < TEAM_ITEMS; ++i)
            if (item(i) < unit.items && warp_tile(i) < unit.tiles)
                store_pair<N>(args, unit.first_tile + warp_tile(i), unit.token_of(args, item(i)), sums[i]);
    });
}

constexpr int WIDE_MATMUL_THREADS = 32 * (WIDE_MATMUL_WARPS + (TIER >= 80 ? FEEDING_WARPS : 0));

template <int N, class Layout> DEVICE void wide_matmul(const WideMatmulArgs& args) {
    const int warp = uniform_warp();
#if TIER >= 80
    if (threadIdx.x < args.stages) {
        barrier_init(WideRing::shared().full + threadIdx.x, FEEDING_WARPS * COPY_LANES);
        barrier_init(WideRing::shared().empty + threadIdx.x, WIDE_MATMUL_WARPS);
    }
    __syncthreads();
    if (warp >= WIDE_MATMUL_WARPS) {
        set_registers<32, false>();
        return feed_stages<N, Layout>(args, warp - WIDE_MATMUL_WARPS);
    }
    set_registers<160, true>();
#endif
    multiply_stages<N, Layout>(args, warp);
}
