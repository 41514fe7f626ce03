// Flash decoding. For each KV head, split 0 appends the new token to the cache and scores it; split s > 0
// takes every n-th tile of older keys, for all the query heads that share them. `merge.cuh` joins the splits.
#pragma once
#include "step/tiles.cuh"

constexpr int KEY_WARP = MAX_QUERY_GROUP;  // Each warp before this one takes a query.
constexpr int VALUE_WARP = KEY_WARP + 1;

// Queries that one item scores: the heads that share a KV head, for one token or for a run of them.
template <class Op> constexpr int QUERIES_OF = Op::IS_ONE_ROW ? MAX_QUERY_GROUP : 2 * MAX_QUERY_GROUP;

template <int N, class Op> DEVICE void await_head(const Op& op, int start, float (&x)[N]) {
    const u32* words = op.input() + start + lane_id() * N;
    await_floats(x, [&](int i) { return words + i; }, op.tag(op.phase().input_tag));
    __syncwarp();
}

// Waits for a query or key, and applies its norm and RoPE. Its loads overlap with those of the transform's constants.
template <int N, class Op> DEVICE void await_with_rope(const Op& op, int start, const float* norm, float (&x)[N]) {
    u32 words[N];
#pragma unroll
    for (int i = 0; i < N; ++i)
        words[i] = peek(op.input() + start + lane_id() * N + i);
    const HeadTransform<N> transform(op.step(), norm, op.position());
    u32 wrong = 0;
#pragma unroll
    for (int i = 0; i < N; ++i) {
        wrong |= words[i] ^ op.tag(op.phase().input_tag);
        x[i] = untagged(words[i]);
    }
    if (__ballot_sync(ALL_LANES, wrong & 1)) await_head(op, start, x);
    op.mark(ARRIVED);
    transform.apply(op.step(), x);
}

template <int D> struct TokenScratch {
    float key[D];
    float value[D];
};

template <int D, class Op> OP void attend_token(Op op, int kv_head) {
    constexpr int N = D / 32;
    TokenScratch<D>& shared = *(TokenScratch<D>*)scratch();
    const Step& step = op.step();
    const int group = step.query_group;
    const int warp = warp_id();
    const int head = kv_head * group + warp;
    float x[N] = {};
    if (warp < group || warp == KEY_WARP) {
        const int start = warp == KEY_WARP ? key_start(step, kv_head) : head * query_stride(step);
        await_with_rope(op, start, op.phase().attention.norms + (warp == KEY_WARP) * D, x);
        if (warp == KEY_WARP) centre_key(op.phase().attention, kv_head, x);
    } else if (warp == VALUE_WARP) {
        await_head(op, value_start(step, kv_head), x);
        if (step.value_type != F16) rotate_lanes<VALUE_ROTATION>(x);
    }
    if (warp == KEY_WARP || warp == VALUE_WARP) {
        KvCache(step, op.phase().attention, tail_of(op.row()), warp == KEY_WARP, kv_head).store(op.position(), x);
#pragma unroll
        for (int i = 0; i < N; ++i)
            (warp == KEY_WARP ? shared.key : shared.value)[lane_id() * N + i] = x[i];
    }
    sync_consumers();
    op.mark(PREPARED);
    if (warp >= group) return;
    if (Op::IS_WIDE)
        store_halves(op.token_copy((u16*)op.phase().output) + head * D, x);  // All its splits read the query here.
    float score = 0;
#pragma unroll
    for (int i = 0; i < N; ++i)
        score += x[i] * shared.key[lane_id() * N + i];
    score = lane_sum(score) * (LOG2_E * rsqrtf(D));
#pragma unroll 1
    for (int pair = lane_id(); pair < D / 2; pair += 32)
        post_split(op, 0, head, pair, ((const float2*)shared.value)[pair], score);
}

struct SplitItem {  // It fits one register.
    int kv_head : 10;
    int split : 12;
    int first_query : 10;
};

template <int D, class Op> struct SplitScratch {
    TileScratch<D, QUERIES_OF<Op>> tiles;
    // These are each [values, keys]. The loops have no registers for them.
    KvSource sources[2];  // Where the next tile lies.
    KvSource tails[2];
};
static_assert(sizeof(SplitScratch<128, MultiRowOp>) <= MIXER_BYTES &&
                  sizeof(SplitScratch<256, MultiRowOp>) <= MIXER_BYTES,
              "the ring would overlap");

// One split of one KV head, for some of a run's queries.
template <int D, class Op> struct Split {
    using Tiles = TileAttention<D, QUERIES_OF<Op>>;
    static constexpr int TILE = Tiles::TILE;
    static constexpr int OCTETS = Tiles::OCTETS;

    Op op;
    SplitItem item;
    bool scores_keys;
    SplitScratch<D, Op>& shared = *(SplitScratch<D, Op>*)scratch();
    Tiles tiles = {shared.tiles};
    const Step& step = op.step();

    DEVICE Query<Op> query_at(int index) const {
        const int group = step.query_group;
        if (OCTETS > 1) index += item.first_query;
        const bool exists = index < group * op.run_length();
        if constexpr (!Op::IS_ONE_ROW)
            return {op.at(op.token + (exists ? small_quotient(index, group) : 0)),
                    item.kv_head * group + small_remainder(index, group), exists};
        else
            return {op, item.kv_head * group + index, exists};
    }

    DEVICE int first_key() const { return (item.split - 1) * TILE; }
    DEVICE const KvSource& tail(bool keys) const { return shared.tails[keys]; }
    DEVICE void request(int first, bool keys) { tiles.request(first, keys, shared.sources[keys]); }
    // The scoring warps call it between a tile's two barriers, when no warp reads the sources.
    DEVICE void leave_prefix_for(int first) {
        const u32 word = threadIdx.x - THREADS / 2;
        if (word < sizeof(shared.tails) / 4 && first >= op.row().prefix_length)
            ((u32*)shared.sources)[word] = ((const u32*)shared.tails)[word];
    }
    DEVICE KvSource source_at(int position) const {
        const Row& row = op.row();
        const int length = position < row.prefix_length ? row.prefix_length : op.position() + op.run_length() - 1;
        const KvCache cache(step, op.phase().attention, segment_at(row, position), scores_keys, item.kv_head);
        return {cache, length, step.max_splits * TILE};
    }

    // Returns whether this item reads keys that other blocks store in this phase.
    DEVICE bool reads_drafts() const {
        auto owns = [&](int key) { return u32(key) / TILE % step.max_splits == item.split - 1; };
        return op.run_length() > 1 && (owns(op.position()) || owns(op.position() + op.run_length() - 2));
    }

    // Prepares the queries. Unless the item reads drafts, its first tile is on its way before they arrive.
    DEVICE void start() {
        if (!reads_drafts()) tiles.request(first_key(), scores_keys, source_at(first_key()));
        if (const int is_tail = threadIdx.x % (THREADS / 2); is_tail < 2)
            (is_tail ? shared.tails : shared.sources)[scores_keys] =
                source_at(is_tail ? op.row().prefix_length : first_key());
        if (!scores_keys || OCTETS > 1) {
            const Query<Op> query = query_at(warp_id());
            float x[D / 32] = {};
            if (query.exists) await_with_rope(query.op, query.head * query_stride(step), op.phase().attention.norms, x);
            store_halves(shared.tiles.queries[warp_id()], x);
        }
        tiles.clear_tops();
        if (reads_drafts()) {
            await_grid();
            request(first_key(), scores_keys);
        } else {
            sync_consumers();
        }
        op.mark(PREPARED);
    }

    DEVICE void score_keys() {
        int ends[OCTETS];
#pragma unroll
        for (int octet = 0; octet < OCTETS; ++octet)
            ends[octet] = query_at(8 * octet + tiles.g).op.position();
        for (int first = first_key(), length = tail(true).length; first < length;) {
            typename Tiles::Scores scores = {};
            tiles.multiply_keys(tail(true).cache, scores);
            tiles.find_maxima(scores, first, ends);
            leave_prefix_for(first + tail(true).stride);
            tiles.weigh(scores);
            request(first += tail(true).stride, true);
        }
        tiles.clear_sums();  // Clearing them only now frees their registers for the loop above.
    }

    DEVICE void sum_values() {
        tiles.clear_sums();
        for (int first = first_key(); first < tail(false).length;) {
            tiles.open_values(tail(false).cache);
            tiles.add_values();
            request(first += tail(false).stride, false);
        }
        op.mark(COMPUTED);
    }

    DEVICE void finish() {
        tiles.finish(!scores_keys, item.split, [&](int index) { return query_at(index); });
    }
};

enum class Role { SCORES, SUMS, EITHER };

template <int D, Role ROLE, class Op> OP void attend_as(Op op, SplitItem item) {
    Split<D, Op> split = {op, item, ROLE == Role::EITHER ? warp_id() >= 8 : ROLE == Role::SCORES};
    split.start();
    split.scores_keys ? split.score_keys() : split.sum_values();
    split.finish();
}

// One function for both roles is less code to fetch. Runs of rows need more registers, so they get one for each role.
template <int D, class Op> DEVICE void attend_cache(const Op& op, SplitItem item) {
    if constexpr (Op::IS_ONE_ROW)
        attend_as<D, Role::EITHER>(op, item);
    else if (warp_id() >= 8)
        attend_as<D, Role::SCORES>(op, item);
    else
        attend_as<D, Role::SUMS>(op, item);
}

// Numbers the items of a run of rows. The items that share a split's tiles come side by side, so VRAM is read once for
// them all.
template <class Op> struct RunItems {
    int parts;
    int count;

    DEVICE explicit RunItems(const Op& run)
        : parts((run.run_length() * run.step().query_group + QUERIES_OF<Op> - 1) / QUERIES_OF<Op>),
          count(parts * run.step().kv_heads * (active_splits(run.step(), run.position() + run.run_length() - 1) - 1)) {}
    DEVICE SplitItem at(const Step& step, int item) const {
        const int index = small_quotient(item, parts);
        return {small_remainder(index, step.kv_heads), 1 + small_quotient(index, step.kv_heads),
                (item - index * parts) * QUERIES_OF<Op>};
    }
};

template <int D> OP void attend(OneRowOp op) {
    for (int item = first_item(); item < op.step().kv_heads * active_splits(op.step(), op.position());
         item += gridDim.x) {
        const int kv_heads = op.step().kv_heads;
        if (item < kv_heads)
            attend_token<D>(op, item);
        else
            attend_cache<D>(op, {small_remainder(item, kv_heads), small_quotient(item, kv_heads), 0});
        sync_consumers();
    }
}
