// The arithmetic of attention in a step, on one tile of keys after another. Half of a block's warps score a tile's
// keys. The other half sum its values, each 64 channels of 32 keys. Both go from VRAM straight into mma fragments.
// A query's bits depend only on its own keys and on the order of their tiles, and not on the queries beside it.
#pragma once
#include "step/merge.cuh"

// The keys or the values of one segment of a cache.
struct __align__(16) KvSource {
    KvCache cache;
    int length;  // The position at which they end.
    int stride;  // The keys from one of a split's tiles to its next.
};

template <int D, int QUERIES> struct TileScratch {
    static constexpr int TILE = TILE_VALUES / D;
    static constexpr int KEY_SUBSETS = TILE / 32;
    union {
        struct {  // Rows are padded, to spread them over the banks.
            u16 queries[QUERIES][D + 32];
            u16 weights[QUERIES][TILE + 16];  // The softmax's numerators.
        };
        float2 sums[KEY_SUBSETS][8][D / 2 + 2];
    };
    float2 maxima[QUERIES][4];
    float tops[8];
    float totals[KEY_SUBSETS][8];
};

// The row and head of a query.
template <class Op> struct Query {
    Op op;
    int head;
    bool exists;
};

// Returns a score in powers of two. A key that the query does not see will weigh exactly nothing.
template <int D> DEVICE float scaled_score(float dot, bool is_seen) {
    return is_seen ? dot * (LOG2_E * rsqrtf(D)) : -infinity();
}

// Starts loading a slab of 64 channels, for two runs of 16 keys from `first` on. Lane 4g + q gets piece g of keys
// 4q..4q+3 of each run.
template <int D> DEVICE void request_values(const KvCache& cache, uint4 (&data)[8], int first, int slab, int length) {
    constexpr int ROW = D / 8;
    const int key = first + 4 * (lane_id() % 4);
    cache.request(
        data, key * ROW + slab * 8 + lane_id() / 4, [&](int i) { return (i / 4 * 16 + i % 4) * ROW; },
        [&](int i) { return key + i / 4 * 16 + i % 4 < length; });
}

// Returns a pair of channels from each piece of such a run, as the rows of an mma.
DEVICE uint4 value_rows(const uint4* run, int pair) {
    const uint2 low = interleave(run[0], run[1], pair);
    const uint2 high = interleave(run[2], run[3], pair);
    return {low.x, low.y, high.x, high.y};
}

// Adds a run's weights to the softmax's denominators of queries 2q and 2q + 1.
DEVICE void add_weights(float (&totals)[2], uint2 weights) {
    constexpr u32 ONES = 0x3c003c00;
    float sums[4] = {totals[0], totals[1]};
    mma_f16(sums, {ONES, 0, ONES, 0}, weights.x, weights.y);
    totals[0] = sums[0];
    totals[1] = sums[1];
}

// Multiplies a slab's sums for query 2q + i.
DEVICE void rescale_query(float (&sums)[4][4], int i, float factor) {
#pragma unroll
    for (float (&sum)[4] : sums) {
        sum[i] *= factor;
        sum[2 + i] *= factor;
    }
}

// Queries come in octets, which are half the rows of an mma when scoring, and its columns when summing.
template <int D, int QUERIES> struct TileAttention {
    using Scratch = TileScratch<D, QUERIES>;
    static constexpr int TILE = Scratch::TILE;
    static constexpr int OCTETS = QUERIES / 8;
    static constexpr int KEY_GROUPS = TILE / 64;
    static constexpr int ROW = D / 8;
    static constexpr int SLABS = D / 64;
    using Scores = float[(OCTETS + 1) / 2][KEY_GROUPS][4];

    Scratch& shared;
    int g = lane_id() / 4;  // A lane's group and its place in that, as PTX numbers them for mma.
    int q = lane_id() % 4;
    int warp = warp_id() % 8;
    uint4 data[8];
    float top[OCTETS];  // The highest score so far, of query g in each octet.
    float sums[OCTETS][4][4];  // For queries 2q and 2q + 1.
    float totals[OCTETS][2];

    // Starts loading the keys or the values of the tile at position `first`.
    DEVICE void request(int first, bool keys, KvSource source) {
        const KvCache& cache = source.cache;
        const int length = source.length;
        if (first >= length) return;
        if (keys) {
            const int key = first + warp * 8 + g;
            cache.request(
                data, key * ROW + q, [&](int i) { return i / (D / 32) * 64 * ROW + i % (D / 32) * 4; },
                [&](int i) { return key + i / (D / 32) * 64 < length; });
        } else {
            request_values<D>(cache, data, first + warp / SLABS * 32, warp % SLABS, length);
        }
        // The tile after it waits in L2.
        const int next = first + source.stride;
        const int line = threadIdx.x % (THREADS / 2) * 128;
        if (next + TILE <= length && line < TILE * ROW * cache.piece_bytes())
            prefetch_line(cache.codes + u64(next) * ROW * cache.piece_bytes() + line);
        if (next + TILE <= length && line < TILE_VALUES / 16 && cache.type != F16)
            prefetch_line((u8*)(cache.scales + next * (D / 32)) + line);
    }

    DEVICE void clear_tops() {
#pragma unroll
        for (float& value : top)
            value = NO_SCORE;
    }

    DEVICE void clear_sums() {
#pragma unroll
        for (int i = 0; i < OCTETS * 16; ++i)
            sums[i / 16][i / 4 % 4][i % 4] = totals[i / 16][i % 2] = 0;
    }

    // Takes in the tile's maxima, and returns the factor that rescales the earlier sums.
    DEVICE float raise_top(int octet) {
        const float2 maxima = shared.maxima[8 * octet + g][q];
        const float old = top[octet];
        top[octet] = fmaxf(old, lane_max<4>(fmaxf(maxima.x, maxima.y)));
        return fast_exp2(old - top[octet]);
    }

    // Multiplies the keys that were requested by all queries. Afterwards the next keys may be requested.
    DEVICE void multiply_keys(const KvCache& cache, Scores& scores) {
        cache.dequantise(data);
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            const int piece = i % (D / 32) * 4 + q;
#pragma unroll
            for (int octet = 0; octet < OCTETS; octet += 2) {
                auto piece_of = [&](int which) {
                    return which < OCTETS ? ((const uint4*)shared.queries[8 * which + g])[piece] : uint4{};
                };
                const uint4 upper = piece_of(octet);
                const uint4 lower = piece_of(octet + 1);
                float (&sum)[4] = scores[octet / 2][i / (D / 32)];
                mma_f16(sum, {upper.x, lower.x, upper.y, lower.y}, data[i].x, data[i].y);
                mma_f16(sum, {upper.z, lower.z, upper.w, lower.w}, data[i].z, data[i].w);
            }
        }
    }

    // Scales the scores, and shares their maxima. Query g of each octet sees the keys before `ends`.
    DEVICE void find_maxima(Scores& scores, int first, const int (&ends)[OCTETS]) {
#pragma unroll
        for (int octet = 0; octet < OCTETS; ++octet) {
            float warp_top = -infinity();
#pragma unroll
            for (int i = 0; i < 2 * KEY_GROUPS; ++i) {
                float& score = scores[octet / 2][i / 2][octet % 2 * 2 + i % 2];
                const int key = first + i / 2 * 64 + warp * 8 + 2 * q + i % 2;
                score = scaled_score<D>(score, key < ends[octet]);
                warp_top = fmaxf(warp_top, score);
            }
            ((float*)shared.maxima[8 * octet + g])[warp] = lane_max<4>(warp_top);
        }
        sync_consumers();
    }

    // Turns those scores into weights.
    DEVICE void weigh(const Scores& scores) {
#pragma unroll
        for (int octet = 0; octet < OCTETS; ++octet) {
            raise_top(octet);
#pragma unroll
            for (int group = 0; group < KEY_GROUPS; ++group) {
                const float* pair = scores[octet / 2][group] + octet % 2 * 2;
                *(u32*)&shared.weights[8 * octet + g][group * 64 + warp * 8 + 2 * q] =
                    to_half_pair(fast_exp2(pair[0] - top[octet]), fast_exp2(pair[1] - top[octet]));
            }
        }
        sync_consumers();
    }

    DEVICE void rescale_sums() {
#pragma unroll
        for (int octet = 0; octet < OCTETS; ++octet) {
            const float row_rescale = raise_top(octet);
#pragma unroll
            for (int i = 0; i < 2; ++i) {
                const float rescale = from_lane(row_rescale, (2 * q + i) * 4);
                totals[octet][i] *= rescale;
                rescale_query(sums[octet], i, rescale);
            }
        }
    }

    // Readies the values that were requested, and the sums. The other warps `weigh` meanwhile.
    DEVICE void open_values(const KvCache& cache) {
        sync_consumers();
        rescale_sums();
        cache.dequantise(data);
    }

    DEVICE void add_values() {
        sync_consumers();
#pragma unroll
        for (int i = 0; i < 8; i += 4) {
            uint2 weights[OCTETS];
#pragma unroll
            for (int octet = 0; octet < OCTETS; ++octet) {
                weights[octet] = *(const uint2*)&shared.weights[8 * octet + g][warp / SLABS * 32 + 4 * i + 4 * q];
                add_weights(totals[octet], weights[octet]);
            }
#pragma unroll
            for (int pair = 0; pair < 4; ++pair) {
                const uint4 rows = value_rows(data + i, pair);
#pragma unroll
                for (int octet = 0; octet < OCTETS; ++octet)
                    mma_f16(sums[octet][pair], rows, weights[octet].x, weights[octet].y);
            }
        }
    }

    DEVICE void store_sums(int octet) {
        shared.tops[g] = top[octet];
#pragma unroll
        for (int i = 0; i < 2; ++i) {
            shared.totals[warp / SLABS][2 * q + i] = totals[octet][i];
#pragma unroll
            for (int pair = 0; pair < 4; ++pair)
                shared.sums[warp / SLABS][2 * q + i][warp % SLABS * 32 + 4 * g + pair] = {sums[octet][pair][i],
                                                                                          sums[octet][pair][2 + i]};
        }
    }

    // Posts the results of a split. The queries that `query_at` says exist must come first.
    template <class QueryAt> DEVICE void finish(bool has_sums, int split, QueryAt query_at) {
#pragma unroll
        for (int octet = 0; octet < OCTETS; ++octet) {
            if (octet && !query_at(8 * octet).exists) return;
            sync_consumers();  // The sums take the place of the weights.
            if (has_sums) store_sums(octet);
            sync_consumers();
            const int pair = threadIdx.x % (D / 2);
#pragma unroll 1
            for (int index = threadIdx.x / (D / 2); index < 8; index += THREADS / (D / 2)) {
                const auto query = query_at(8 * octet + index);
                if (!query.exists) break;
                float x = 0;
                float y = 0;
                float total = 0;
#pragma unroll
                for (int i = 0; i < Scratch::KEY_SUBSETS; ++i) {
                    x += shared.sums[i][index][pair].x;
                    y += shared.sums[i][index][pair].y;
                    total += shared.totals[i][index];
                }
                post_split(query.op, split, query.head, pair, {__fdividef(x, total), __fdividef(y, total)},
                           shared.tops[index] + __log2f(total));
            }
        }
    }
};
