// Attention over the cache in a wide step. Each query gets the bits that `step/tiles.cuh` would give it.
//
// A wide step has thousands of short items: one split of one KV head, for one row. A whole block would spend its time
// at barriers, so here a duo of warps takes an item. Each warp scores half of a tile's keys, and then sums half of the
// channels of its values.
// If the rows share many keys, `sharing.cuh` runs in place of this.
#pragma once
#include "step/tiles.cuh"

static_assert(MAX_QUERY_GROUP == 8, "an item's queries are an mma's columns");

template <int D> struct DuoScratch {
    // Rows are padded, to spread them over the banks.
    u16 queries[8][D + 32];
    float scores[8][TILE_VALUES / D + 16];

    // The first duos take the scratch area, and the others lie behind the step's rows.
    static DEVICE DuoScratch& shared() {
        constexpr int IN_SCRATCH = MIXER_BYTES / sizeof(DuoScratch);
        static_assert(WIDE_OP_BYTES + (DUOS - IN_SCRATCH) * sizeof(DuoScratch) <= WIDE_ATTENTION_BYTES,
                      "gpu/abi.py disagrees");
        const int duo = warp_id() / 2;
        if (duo < IN_SCRATCH) return ((DuoScratch*)scratch())[duo];
        return ((DuoScratch*)(shared_memory() + WIDE_OP_BYTES))[duo - IN_SCRATCH];
    }
};

// Calls `use` with a cache whose type the compiler knows, so that its loops are compiled for each type. Volta's
// stand-in for mma is too long for that.
template <class Use> DEVICE void with_known_type(KvCache cache, Use use) {
    if (TIER < 75 || cache.type == F16) return use(cache);
    if (cache.type == Q8_0) return use(cache);
    cache.type = Q4_0;
    use(cache);
}

DEVICE void sync_duo() { sync_threads(FIRST_DUO + warp_id() / 2, 64); }

template <int D> struct DuoSplit {
    static constexpr int TILE = TILE_VALUES / D;
    static constexpr int KEY_SUBSETS = TILE / 32;
    static constexpr int ROW = D / 8;
    static constexpr int SLABS = D / 128;  // A warp's share of the slabs of 64 channels.

    WideOp op;
    int kv_head;
    int split;
    const Step& step = op.step();
    DuoScratch<D>& shared = DuoScratch<D>::shared();
    int g = lane_id() / 4;  // A lane's group and its place in that, as PTX numbers them for mma.
    int q = lane_id() % 4;
    int half = warp_id() % 2;
    u32 prefetched = 0;  // How many of the item's stages have been asked for. A stage is 32 keys, or their values.
    float top = NO_SCORE;  // The highest score so far, of query g.
    float sums[KEY_SUBSETS][SLABS][4][4] = {};  // For queries 2q and 2q + 1.
    float totals[KEY_SUBSETS][2] = {};

    DEVICE KvCache cache_at(int first, bool is_keys) const {
        return {step, op.phase().attention, segment_at(op.row(), first), is_keys, kv_head};
    }

    DEVICE int tile_start(int tile) const { return (split - 1 + tile * step.max_splits) * TILE; }

    // Asks L2 for this warp's half of `in_flight` stages, from this one on. VRAM is quicker at whole stages than at the
    // scattered loads that follow.
    DEVICE void prefetch_from(u32 stage) {
#pragma unroll 1
        for (prefetched = max(prefetched, stage); prefetched < stage + step.in_flight; ++prefetched) {
            const bool is_keys = prefetched / KEY_SUBSETS % 2 == 0;
            const int start = tile_start(prefetched / (2 * KEY_SUBSETS)) + prefetched % KEY_SUBSETS * 32 + half * 16;
            if (start >= op.position()) continue;
            const KvCache cache = cache_at(start, is_keys);
            const int count = min(16, op.position() - start);
            cache.prefetch(step, start, count);
            if (cache.type != F16 && lane_id() < count) prefetch_line(cache.scales + (start + lane_id()) * (D / 32));
        }
    }

    DEVICE void load_queries() {
        const uint4* prepared = op.token_copy((const uint4*)op.phase().output) + kv_head * step.query_group * ROW;
#pragma unroll
        for (int i = 0; i < 8 * ROW; i += 64) {
            const int piece = i + threadIdx.x % 64;
            ((uint4*)shared.queries[piece / ROW])[piece % ROW] =
                piece < step.query_group * ROW ? prepared[piece] : uint4{};
        }
    }

    // A round takes 128 channels of 16 keys, which are the rows of an mma.
    DEVICE void score_keys(const KvCache& cache, int first, int stage) {
        const int left = op.position() - first;
#pragma unroll 1
        for (int key = half * 16 + g; key < TILE; key += 32) {
            prefetch_from(stage++);
            float dots[4] = {};
#pragma unroll
            for (int round = 0; round < D / 128; ++round) {
                const int piece = 16 * round + q;
                uint4 data[8];
                cache.request(
                    data, (first + key) * ROW + piece, [](int i) { return i / 4 * 8 * ROW + i % 4 * 4; },
                    [&](int i) { return key + i / 4 * 8 < left; });
                cache.dequantise(data);
#pragma unroll
                for (int i = 0; i < 4; ++i) {
                    const uint4 query = ((const uint4*)shared.queries[g])[piece + 4 * i];
                    mma_f16(dots, {data[i].x, data[4 + i].x, data[i].y, data[4 + i].y}, query.x, query.y);
                    mma_f16(dots, {data[i].z, data[4 + i].z, data[i].w, data[4 + i].w}, query.z, query.w);
                }
            }
#pragma unroll
            for (int i = 0; i < 4; ++i)
                shared.scores[2 * q + i % 2][key + i / 2 * 8] = scaled_score<D>(dots[i], key + i / 2 * 8 < left);
        }
    }

    // Returns query g's scores for keys 4q..4q+3 of a run of 16.
    DEVICE float4 scores_of(int run) const { return ((const float4*)shared.scores[g])[4 * run + q]; }

    // Takes in the tile's maxima, and rescales the earlier sums.
    DEVICE void raise_top() {
        const float old = top;
#pragma unroll
        for (int run = 0; run < TILE / 16; ++run) {
            const float4 four = scores_of(run);
            top = fmaxf(top, fmaxf(fmaxf(four.x, four.y), fmaxf(four.z, four.w)));
        }
        top = lane_max<4>(top);
        const float row_rescale = fast_exp2(old - top);
#pragma unroll
        for (int i = 0; i < 2; ++i) {
            const float rescale = from_lane(row_rescale, (2 * q + i) * 4);
#pragma unroll
            for (int subset = 0; subset < KEY_SUBSETS; ++subset) {
                totals[subset][i] *= rescale;
#pragma unroll
                for (float (&slab)[4][4] : sums[subset])
                    rescale_query(slab, i, rescale);
            }
        }
    }

    DEVICE uint2 weights_of(int run) const {
        const float4 four = scores_of(run);
        return {to_half_pair(fast_exp2(four.x - top), fast_exp2(four.y - top)),
                to_half_pair(fast_exp2(four.z - top), fast_exp2(four.w - top))};
    }

    // A round takes one slab of 32 keys.
    DEVICE void sum_values(const KvCache& cache, int first, int stage) {
#pragma unroll
        for (int subset = 0; subset < KEY_SUBSETS; ++subset) {
            const int start = first + 32 * subset;
            if (start >= op.position()) return;
            prefetch_from(stage + subset);
#pragma unroll
            for (int slab = 0; slab < SLABS; ++slab) {
                uint4 data[8];
                request_values<D>(cache, data, start, half * SLABS + slab, op.position());
                cache.dequantise(data);
#pragma unroll
                for (int run = 0; run < 2; ++run) {
                    const uint2 weights = weights_of(2 * subset + run);
                    if (!slab) add_weights(totals[subset], weights);
#pragma unroll
                    for (int pair = 0; pair < 4; ++pair)
                        mma_f16(sums[subset][slab][pair], value_rows(data + 4 * run, pair), weights.x, weights.y);
                }
            }
        }
    }

    // Stores what `post_split` would, for query 2q + i.
    DEVICE void store_query(int i) {
        const SplitResults results(op);
        const int head = kv_head * step.query_group + 2 * q + i;
        const bool exists = 2 * q + i < step.query_group;
        float total = 0;
#pragma unroll
        for (const float (&of_subset)[2] : totals)
            total += of_subset[i];
        const float weight = from_lane(top, (2 * q + i) * 4) + __log2f(total);
        if (exists && !half && !g) *results.weight_at(step, split, head) = weight;
#pragma unroll
        for (int slab = 0; slab < SLABS; ++slab) {
            float x[8] = {};
#pragma unroll
            for (int channel = 0; channel < 8; ++channel) {
#pragma unroll
                for (int subset = 0; subset < KEY_SUBSETS; ++subset)
                    x[channel] += sums[subset][slab][channel / 2][channel % 2 * 2 + i];
                x[channel] = __fdividef(x[channel], total);
            }
            if (step.value_type != F16) rotate_lanes<VALUE_ROTATION, 4>(x);
            if (exists) store_eight(results.values_at(step, split, head) + (half * SLABS + slab) * 64 + 8 * g, x);
        }
    }

    DEVICE void run() {
        prefetch_from(0);
        load_queries();
        for (int tile = 0; tile_start(tile) < op.position(); ++tile) {
            const int first = tile_start(tile);
            const int stage = tile * 2 * KEY_SUBSETS;
            sync_duo();  // The queries are there, and the last scores have been read.
            with_known_type(cache_at(first, true), [&](const KvCache& cache) { score_keys(cache, first, stage); });
            sync_duo();
            raise_top();
            with_known_type(cache_at(first, false),
                            [&](const KvCache& cache) { sum_values(cache, first, stage + KEY_SUBSETS); });
        }
        store_query(0);
        store_query(1);
    }
};

template <int D> DEVICE void attend_split(WideOp op, int kv_head, int split) { DuoSplit<D>{op, kv_head, split}.run(); }

// Items differ in length, and blocks in their share of VRAM's rate. So after its first item, a duo takes whichever is
// next. `append` has cleared the count of those.
DEVICE void attend_in_duos() {
    const Step& step = header().step;
    int rows = 0;
    int longest = 0;
    for (; rows < step.tokens && wide_rows()[rows].kv; ++rows)
        longest = max(longest, wide_rows()[rows].position);
    const int splits = active_splits(step, longest) - 1;
    const int duo = uniform_warp() / 2;
    int& next_item = ((int*)(wide_rows() + WIDE_ROWS))[duo];
    await_last_kernel();
    for (int item = duo * gridDim.x + blockIdx.x; item < rows * step.kv_heads * splits;
         item = from_lane(next_item, 0)) {
        const int head_of_all = small_quotient(item, splits);
        const WideOp op = {{0, small_quotient(head_of_all, step.kv_heads)}};
        const int kv_head = small_remainder(head_of_all, step.kv_heads);
        const int split = 1 + item - head_of_all * splits;
        if (split < active_splits(step, op.position()))
            step.head_size == 256 ? attend_split<256>(op, kv_head, split) : attend_split<128>(op, kv_head, split);
        sync_duo();  // Both warps have read `next_item`.
        if (threadIdx.x % 64 == 0) next_item = DUOS * gridDim.x + atomicAdd(step.arrivals, 1u);
        sync_duo();
    }
}
