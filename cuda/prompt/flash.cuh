// Causal attention for a prompt's tokens. Queries are kept in fp16, and results are written before the gate.
#pragma once
#include "common/kv.cuh"
#include "prompt/halves.cuh"
#include "prompt/prefill_chunk.cuh"

// Each warp takes one head of one token. It prepares a query, or puts a key or a value into the cache.
template <int D> DEVICE void append_heads(const AttentionArgs& args) {
    constexpr int N = D / 32;
    const Shape& shape = args.shape;
    const int heads = shape.heads + 2 * shape.kv_heads;
    const int index = blockIdx.x * SMALL_WARPS + warp_id();
    const int token = index / heads;
    const int head = index % heads;
    const PrefillChunk chunk = prefill_chunk_of_token(args.chunks, token);
    if (!chunk.row) return;
    const Row& sequence = *chunk.row;
    const int position = sequence.position + args.offset + chunk.item;
    const int past_queries = head - shape.heads;
    const bool is_query = past_queries < 0;
    const bool is_value = past_queries >= shape.kv_heads;
    const float* source = args.activations + u64(token) * args.stride +
                          (is_query ? head * query_stride(shape) : key_start(shape, past_queries));
    float x[N];
#pragma unroll
    for (int i = 0; i < N; ++i)
        x[i] = source[lane_id() * N + i];
    if (!is_value)
        HeadTransform<N>(shape, args.layer.norms + !is_query * D, position).apply(shape, x);
    else if (shape.value_type != F16)
        rotate_lanes<VALUE_ROTATION>(x);
    if (!is_query && !is_value) centre_key(args.layer, past_queries, x);
    if (is_query)
        store_halves(args.queries + (token * shape.heads + head) * D, x);
    else
        KvCache(shape, args.layer, tail_of(sequence), !is_value, past_queries % shape.kv_heads).store(position, x);
}

constexpr int KEY_TILES = FLASH_KEYS / TILE_SIZE;
static_assert(PREFIX_ALIGNMENT % FLASH_KEYS == 0, "a tile lies in one segment");

// FLASH_KEYS keys or values on their way from the cache to shared memory, where they are fp16 whatever its type.
template <int D> struct CacheTile {
    static constexpr int ROW = D / 8;
    static constexpr int KEYS_AT_ONCE = FLASH_THREADS / ROW;
    uint4 pieces[FLASH_KEYS / KEYS_AT_ONCE];

    // `kept` stops a pointer for each cache and type from being held through the loop.
    DEVICE void request(const KvCache& cache, int first, int length) {
        const int left = length - first - threadIdx.x / ROW;
        cache.request(
            pieces, kept(first * ROW + threadIdx.x), [](int i) { return i * FLASH_THREADS; },
            [&](int i) { return i * KEYS_AT_ONCE < left; });
    }
    DEVICE void store(const KvCache& cache, Halves destination) {
        cache.dequantise(pieces);
#pragma unroll
        for (int i = 0; i < FLASH_KEYS / KEYS_AT_ONCE; ++i)
            *(uint4*)destination.piece(i * KEYS_AT_ONCE | threadIdx.x / ROW % KEYS_AT_ONCE, threadIdx.x % ROW) =
                pieces[i];
        fence_copies();
    }
};

// The running softmax of a lane's two rows.
template <int D> struct Softmax {
    float top[2] = {NO_SCORE, NO_SCORE};
    float total[2] = {};

    // Turns scores into weights, and rescales the earlier sums to match.
    DEVICE void weigh(Tile (&scores)[KEY_TILES], Left (&weights)[KEY_TILES], Tile (&sums)[D / TILE_SIZE]) {
        const float scale = LOG2_E * rsqrtf(D);
        float highest[2] = {-infinity(), -infinity()};
        float rescale[2];
#pragma unroll
        for (Tile& tile : scores)
            for_each_value(tile, [&](float score, int half, int) { highest[half] = fmaxf(highest[half], score); });
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const float old = top[half];
            top[half] = fmaxf(old, max_of_row(highest[half]) * scale);
            rescale[half] = fast_exp2(old - top[half]);
            total[half] *= rescale[half];
        }
#pragma unroll
        for (int n = 0; n < KEY_TILES; ++n) {
            for_each_value(scores[n], [&](float& score, int half, int) {
                score = fast_exp2(fmaf(score, scale, -top[half]));
                total[half] += score;
            });
            weights[n] = Left::of(scores[n]);
        }
        if (!__ballot_sync(ALL_LANES, rescale[0] != 1 || rescale[1] != 1))
            return;  // This is usual once the maxima have settled.
#pragma unroll
        for (Tile& tile : sums)
            for_each_value(tile, [&](float& sum, int half, int) { sum *= rescale[half]; });
    }
};

// The splits' results lie behind the output, and after them the log2 of each one's softmax denominators.
DEVICE float* split_results(const AttentionArgs& args, int split) {
    return args.output + (1 + split) * args.tokens * args.shape.heads * args.shape.head_size;
}
DEVICE float* split_weights(const AttentionArgs& args, int split) {
    return split_results(args, args.splits) + split * args.tokens * args.shape.heads;
}

// A block joins the splits of one head of one token, with a thread for each channel.
DEVICE void join_flash_splits(const AttentionArgs& args) {
    const float exponent = lane_id() < args.splits ? split_weights(args, lane_id())[blockIdx.x] : -infinity();
    const float weight = fast_exp2(exponent - lane_max(exponent));
    const int at = blockIdx.x * blockDim.x + threadIdx.x;
    float sum = 0;
#pragma unroll 8
    for (int split = 0; split < args.splits; ++split)
        sum = fmaf(from_lane(weight, split), split_results(args, split)[at], sum);
    args.output[at] = __fdividef(sum, lane_sum(weight));
}

// A block takes up to FLASH_QUERIES pairs of token and query head that share a KV head, 16 to a warp. Tiles of keys
// start at fixed positions and hidden keys weigh exactly nothing, so a token's bits do not depend on its batch.
//
// A drafter has too few queries to fill a card, so it SPLITS the keys, and `join_splits` adds up the results.
template <int D, bool SPLITS = false> DEVICE void flash(const AttentionArgs& args) {
    constexpr int ROW = D / 8;
    const Halves queries = {shared_memory(), FLASH_QUERIES};
    const Halves keys = {queries.start + FLASH_QUERIES * D * sizeof(u16), FLASH_KEYS};
    const Halves values = {keys.start + FLASH_KEYS * D * sizeof(u16), FLASH_KEYS};
    const Shape& shape = args.shape;
    const int group = shape.query_group;
    const int kv_head = blockIdx.x % shape.kv_heads;
    const int splits = SPLITS ? args.splits : 1;
    const int split = blockIdx.x / shape.kv_heads % splits;
    const PrefillChunk chunk = prefill_chunk_of(
        args.chunks, (gridDim.x - 1 - blockIdx.x) / shape.kv_heads / splits,  // The longest come first.
        [&](int tokens) { return (tokens * group + args.block_queries - 1) / args.block_queries; });
    if (!chunk.row) return;
    const Row& sequence = *chunk.row;
    const int block_row = chunk.item * args.block_queries;
    const int end_row = min(block_row + args.block_queries, chunk.tokens * group);
    const int start = sequence.position + args.offset;
    // With a window, the tokens are a drafter's block, and all see each other.
    int length = start + (args.window ? chunk.tokens : (end_row - 1) / group + 1);
    int first_key = args.window ? max(0, start - args.window) / FLASH_KEYS * FLASH_KEYS : 0;
    if (SPLITS) {
        const int split_keys = (length - first_key + splits * FLASH_KEYS - 1) / (splits * FLASH_KEYS) * FLASH_KEYS;
        first_key += split * split_keys;
        length = min(length, first_key + split_keys);
    }
    const bool has_rows = TIER >= 90 || block_row + warp_id() * TILE_SIZE < end_row;  // Other warps only copy tiles.
    auto row_of = [&](int half) { return block_row + warp_id() * TILE_SIZE + 8 * half + tile_row(); };
    auto head_of = [&](int row) {
        return ((chunk.first + row / group) * shape.heads + kv_head * group + row % group) * D;
    };

    KvCache key_cache(shape, args.layer, segment_at(sequence, first_key), true, kv_head);
    KvCache value_cache(shape, args.layer, segment_at(sequence, first_key), false, kv_head);
    const int last_of_prefix = sequence.prefix_length - FLASH_KEYS;
    CacheTile<D> staged;
    staged.request(key_cache, first_key, length);
#pragma unroll 8
    for (int row = threadIdx.x / ROW; row < FLASH_QUERIES; row += FLASH_THREADS / ROW) {
        const u16* query = args.queries + head_of(min(block_row + row, end_row - 1));
        *(uint4*)queries.piece(row, threadIdx.x % ROW) = __ldg((const uint4*)query + threadIdx.x % ROW);
    }
    staged.store(key_cache, keys);
    staged.request(value_cache, first_key, length);
    __syncthreads();

    Tile sums[D / TILE_SIZE] = {};
    Softmax<D> softmax;
    for (int first = first_key; first < length; first += FLASH_KEYS) {
        if (first == last_of_prefix) {  // This turn requests the tail's first tile.
            key_cache = {shape, args.layer, tail_of(sequence), true, kv_head};
            value_cache = {shape, args.layer, tail_of(sequence), false, kv_head};
        }
        Tile scores[KEY_TILES] = {};
        Left weights[KEY_TILES];
        if (has_rows) start_dots<D>(scores, queries, keys);
        staged.store(value_cache, values);
        staged.request(key_cache, first + FLASH_KEYS, length);
        await_sums(scores);
        if (has_rows && (args.window || first + FLASH_KEYS > start)) {
            const int positions[2] = {start + min(row_of(0), end_row - 1) / group,
                                      start + min(row_of(1), end_row - 1) / group};
#pragma unroll
            for (int n = 0; n < KEY_TILES; ++n)
                for_each_value(scores[n], [&](float& score, int half, int column) {
                    const int key = first + n * TILE_SIZE + column;
                    const int behind = positions[half] - key;
                    if (args.window ? key >= length || behind >= args.window : behind < 0) score = -infinity();
                });
        }
        if (has_rows) softmax.weigh(scores, weights, sums);
        __syncthreads();

        if (has_rows) start_mix(sums, weights, values);
        staged.store(key_cache, keys);
        staged.request(value_cache, first + FLASH_KEYS, length);
        await_sums(sums);
        __syncthreads();
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
        const float total = sum_of_row(softmax.total[half]);
        const float scale = SPLITS && !total ? 0 : __fdividef(1, total);
        if (row_of(half) >= end_row) continue;
        const int head = head_of(row_of(half));
        float* out = (SPLITS ? split_results(args, split) : args.output) + head + tile_column();
        if (SPLITS) split_weights(args, split)[head / D] = softmax.top[half] + __log2f(total);
#pragma unroll
        for (int n = 0; n < D / 8; ++n)
            *(float2*)(out + 8 * n) = {sums[n / 2][n % 2][2 * half] * scale, sums[n / 2][n % 2][2 * half + 1] * scale};
    }
}
