// A pass holds prefill chunks of several prompts, end to end. These functions find the chunk that a token or another
// item of work belongs to. Only the ops that touch a sequence need that. Whole warps call them.
#pragma once
#include "common/table.cuh"

static_assert(LONG_PASS_TOKENS / TOKENS_PER_PREFILL_CHUNK <= 32, "each lane reads one prefill chunk");

// A kernel's items are numbered through all chunks. `count(tokens)` gives the items in a chunk of that length.
struct PrefillChunk {
    const Row* row;  // It is null for an item past the last.
    int first;  // The chunk's first token, in the pass.
    int tokens;
    int before;  // The items in the chunks before it.
    int item;  // The item's number within the chunk.
};

// Returns the sum of the values of the lanes before this one.
DEVICE int sum_before(int value) {
    int sum = value;
#pragma unroll
    for (int by = 1; by < 32; by *= 2) {
        const int earlier = from_lane(sum, lane_id() - by & 31);
        sum += lane_id() >= by ? earlier : 0;
    }
    return sum - value;
}

// `choose` gets the end of each lane's items, and names a lane.
template <class Count, class Choose>
DEVICE PrefillChunk choose_prefill_chunk(const PrefillChunks& all, Count count, Choose choose) {
    if (all.count == 1) return {&row_of(all.tables, 0), 0, all.tokens, 0};
    const int tokens = lane_id() < all.count ? row_of(all.tables, lane_id()).run_length : 0;
    const int before = sum_before(count(tokens));
    const int index = choose(before + count(tokens));
    return {&row_of(all.tables, index), from_lane(sum_before(tokens), index), from_lane(tokens, index),
            from_lane(before, index)};
}

template <class Count> DEVICE PrefillChunk prefill_chunk_at(const PrefillChunks& all, int index, Count count) {
    return choose_prefill_chunk(all, count, [&](int) { return index; });
}

template <class Count> DEVICE PrefillChunk prefill_chunk_of(const PrefillChunks& all, int item, Count count) {
    PrefillChunk chunk = choose_prefill_chunk(
        all, count, [&](int end) { return min(__popc(__ballot_sync(ALL_LANES, end <= item)), 31); });
    chunk.item = item - chunk.before;
    if (chunk.item >= count(chunk.tokens)) chunk.row = nullptr;
    return chunk;
}

DEVICE PrefillChunk prefill_chunk_of_token(const PrefillChunks& all, int token) {
    return prefill_chunk_of(all, token, [](int tokens) { return tokens; });
}
DEVICE int last_token(const PrefillChunks& all, int index) {
    const PrefillChunk chunk = prefill_chunk_at(all, index, [](int) { return 0; });
    return chunk.first + chunk.tokens - 1;
}
