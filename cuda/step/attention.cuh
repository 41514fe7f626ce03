// Flash decoding. For each KV head, split 0 appends the new token to the cache and scores it; split s > 0
// takes every n-th tile of older keys, for all the query heads that share them. `merge` joins the splits.
#pragma once
#include "common/kv.cuh"
#include "step/ring.cuh"

constexpr int KEY_WARP = MAX_QUERY_GROUP;  // Each warp before this one takes a query.
constexpr int VALUE_WARP = KEY_WARP + 1;

// Queries that one item scores: the heads that share a KV head, for one token or for a run of them.
template <class Op> constexpr int QUERIES_OF = Op::HAS_RUNS ? 2 * MAX_QUERY_GROUP : MAX_QUERY_GROUP;

// The keys or the values that an item reads.
struct __align__(16) KvSource {
    KvCache cache;
    int length;
    int stride;  // The keys from one of the item's tiles to its next.
};

template <int D, class Op> struct AttentionScratch {
    static constexpr int QUERIES = QUERIES_OF<Op>;
    static constexpr int TILE = TILE_VALUES / D;
    static constexpr int KEY_SUBSETS = TILE / 32;
    union {
        struct {  // Rows are padded, to spread them over the banks.
            u16 queries[QUERIES][D + 32];
            u16 weights[QUERIES][TILE + 16];  // The softmax's numerators.
            float key[D];
            float value[D];
        };
        float2 sums[KEY_SUBSETS][MAX_QUERY_GROUP][D / 2 + 2];
    };
    KvSource sources[2];  // For values, then keys. The loops have no registers for them.
    float2 maxima[QUERIES][4];
    float tops[MAX_QUERY_GROUP];
    float totals[KEY_SUBSETS][MAX_QUERY_GROUP];
};
static_assert(sizeof(AttentionScratch<128, MultiRowOp>) <= MIXER_BYTES &&
                  sizeof(AttentionScratch<256, MultiRowOp>) <= MIXER_BYTES,
              "the ring would overlap");

DEVICE int active_splits(const Step& step, int position) {
    return 1 + min(step.max_splits, int(u32(position * step.head_size + TILE_VALUES - 1) / TILE_VALUES));
}

// Posts a split's result for one pair of channels, with the log2 of its softmax denominator.
template <class Op> DEVICE void post_split(const Op& op, int split, int head, int pair, float2 result, float weight) {
    float x[2] = {result.x, result.y};
    if (op.step().value_type != F16) rotate_lanes<VALUE_ROTATION>(x);
    const int at = (split * op.step().heads + head) * (op.step().head_size / 2) + pair;
    post(op.token_copy(op.step().splits) + at,
         {__float_as_uint(x[0]), __float_as_uint(x[1]), __float_as_uint(weight), op.serial()});
}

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

template <int D, class Op> OP void attend_token(Op op, int kv_head) {
    constexpr int N = D / 32;
    AttentionScratch<D, Op>& shared = *(AttentionScratch<D, Op>*)scratch();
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
        KvCache(step, op.phase().attention, op.row(), warp == KEY_WARP, kv_head).store(op.position(), x);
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

// The token and head of one of a run's queries.
template <class Op> struct Query {
    Op op;
    int head;
    bool exists;

    DEVICE Query(const Op& run, int kv_head, int index) : op(run) {
        const int group = run.step().query_group;
        exists = index < group * run.run_length();
        if constexpr (Op::HAS_RUNS) {
            op = run.at(run.token + (exists ? small_quotient(index, group) : 0));
            index = small_remainder(index, group);
        }
        head = kv_head * group + index;
    }
};

struct SplitItem {  // It fits one register.
    int kv_head : 10;
    int split : 12;
    int first_query : 10;
};

// One split of one KV head, for some of a run's queries. Half the warps score a tile's keys. The other half sum
// its values, each 64 channels of 32 keys. Both go from VRAM straight into mma fragments.
// Keys past a query's own position weigh exactly nothing, so it gets the same bits in a run as alone.
template <int D, class Op> struct Split {
    using Scratch = AttentionScratch<D, Op>;
    static constexpr int TILE = Scratch::TILE;
    static constexpr int QUERIES = QUERIES_OF<Op>;
    static constexpr int QUERY_HALVES = QUERIES / 8;  // The halves of an mma's 16 rows that hold queries.
    static constexpr int KEY_GROUPS = TILE / 64;
    static constexpr int ROW = D / 8;
    static constexpr int SLABS = D / 64;

    Op op;
    SplitItem item;
    bool scores_keys;
    Scratch& shared = *(Scratch*)scratch();
    const Step& step = op.step();
    int g = lane_id() / 4;  // A lane's group and its place in that, as PTX numbers them for mma.
    int q = lane_id() % 4;
    int warp = warp_id() % 8;
    uint4 data[8];
    float top[QUERY_HALVES];  // The highest score so far, of query g in each half.
    float sums[QUERY_HALVES][4][4];  // For queries 2q and 2q + 1.
    float totals[QUERY_HALVES][2];

    DEVICE Query<Op> query_at(int query_index) const {
        return {op, item.kv_head, (QUERY_HALVES > 1 ? item.first_query : 0) + query_index};
    }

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
            const int key = first + warp / SLABS * 32 + 4 * q;
            cache.request(
                data, key * ROW + warp % SLABS * 8 + g, [&](int i) { return (i / 4 * 16 + i % 4) * ROW; },
                [&](int i) { return key + i / 4 * 16 + i % 4 < length; });
        }
        // The tile after it waits in L2.
        const int next = first + source.stride;
        const int line = threadIdx.x % (THREADS / 2) * 128;
        if (next + TILE <= length && line < TILE * ROW * cache.piece_bytes())
            prefetch_line(cache.codes + u64(next) * ROW * cache.piece_bytes() + line);
        if (next + TILE <= length && line < TILE_VALUES / 16 && cache.type != F16)
            prefetch_line((u8*)(cache.scales + next * (D / 32)) + line);
    }

    // Returns whether this item reads keys that other blocks store in this phase.
    DEVICE bool reads_drafts() const {
        auto owns = [&](int key) { return u32(key) / TILE % step.max_splits == item.split - 1; };
        return !Op::IS_WIDE && op.run_length() > 1 &&
               (owns(op.position()) || owns(op.position() + op.run_length() - 2));
    }

    // Prepares the queries. Unless the item reads drafts, its first tile is on its way before they arrive.
    DEVICE void start() {
        const KvSource source = {{step, op.phase().attention, op.row(), scores_keys, item.kv_head},
                                 op.position() + op.run_length() - 1,
                                 step.max_splits * TILE};
        if (!reads_drafts()) request((item.split - 1) * TILE, scores_keys, source);
        if (threadIdx.x % (THREADS / 2) == 0) shared.sources[scores_keys] = source;
        if (!scores_keys || QUERY_HALVES > 1) {
            const Query<Op> query = query_at(warp_id());
            if constexpr (Op::IS_WIDE) {
                const uint4* prepared =
                    query.op.token_copy((const uint4*)op.phase().output) + query.head * ROW + lane_id();
                if (lane_id() < ROW)
                    ((uint4*)shared.queries[warp_id()])[lane_id()] = query.exists ? *prepared : uint4{};
            } else {
                float x[D / 32] = {};
                if (query.exists)
                    await_with_rope(query.op, query.head * query_stride(step), op.phase().attention.norms, x);
                store_halves(shared.queries[warp_id()], x);
            }
        }
#pragma unroll
        for (float& value : top)
            value = -infinity();
        if (reads_drafts()) {
            await_grid();
            request((item.split - 1) * TILE, scores_keys, shared.sources[scores_keys]);
        } else {
            sync_consumers();
        }
        op.mark(PREPARED);
    }

    // Takes in the tile's maxima, and returns the factor that rescales the earlier sums.
    DEVICE float raise_top(int half) {
        const float2 maxima = shared.maxima[8 * half + g][q];
        const float old = top[half];
        top[half] = fmaxf(old, lane_max<4>(fmaxf(maxima.x, maxima.y)));
        return fast_exp2(old - top[half]);
    }

    DEVICE void clear_sums() {
#pragma unroll
        for (int i = 0; i < QUERY_HALVES * 16; ++i)
            sums[i / 16][i / 4 % 4][i % 4] = totals[i / 16][i % 2] = 0;
    }

    DEVICE void score_keys() {
        int ends[QUERY_HALVES];
#pragma unroll
        for (int half = 0; half < QUERY_HALVES; ++half)
            ends[half] = query_at(8 * half + g).op.position();
        for (int first = (item.split - 1) * TILE, length = shared.sources[true].length; first < length;) {
            float scores[KEY_GROUPS][4] = {};
            shared.sources[true].cache.dequantise(data);
#pragma unroll
            for (int i = 0; i < 8; ++i) {
                const int piece = i % (D / 32) * 4 + q;
                const uint4 upper = ((const uint4*)shared.queries[g])[piece];
                const uint4 lower = QUERY_HALVES > 1 ? ((const uint4*)shared.queries[QUERIES - 8 + g])[piece] : uint4{};
                mma_f16(scores[i / (D / 32)], {upper.x, lower.x, upper.y, lower.y}, data[i].x, data[i].y);
                mma_f16(scores[i / (D / 32)], {upper.z, lower.z, upper.w, lower.w}, data[i].z, data[i].w);
            }
#pragma unroll
            for (int half = 0; half < QUERY_HALVES; ++half) {
                float warp_top = -infinity();
#pragma unroll
                for (int i = 0; i < 2 * KEY_GROUPS; ++i) {
                    float& score = scores[i / 2][2 * half + i % 2];
                    const int key = first + i / 2 * 64 + warp * 8 + 2 * q + i % 2;
                    score = key < ends[half] ? score * (LOG2_E * rsqrtf(D)) : -infinity();
                    warp_top = fmaxf(warp_top, score);
                }
                ((float*)shared.maxima[8 * half + g])[warp] = lane_max<4>(warp_top);
            }
            sync_consumers();
#pragma unroll
            for (int half = 0; half < QUERY_HALVES; ++half) {
                raise_top(half);
#pragma unroll
                for (int group = 0; group < KEY_GROUPS; ++group)
                    *(u32*)&shared.weights[8 * half + g][group * 64 + warp * 8 + 2 * q] =
                        to_half_pair(fast_exp2(scores[group][2 * half] - top[half]),
                                     fast_exp2(scores[group][2 * half + 1] - top[half]));
            }
            sync_consumers();
            const KvSource source = shared.sources[true];
            request(first += source.stride, true, source);
        }
        clear_sums();  // Clearing them only now frees their registers for the loop above.
    }

    DEVICE void sum_values() {
        clear_sums();
        for (int first = (item.split - 1) * TILE; first < shared.sources[false].length;) {
            sync_consumers();
#pragma unroll
            for (int half = 0; half < QUERY_HALVES; ++half) {
                const float row_rescale = raise_top(half);
#pragma unroll
                for (int i = 0; i < 2; ++i) {
                    const float rescale = from_lane(row_rescale, (2 * q + i) * 4);
                    totals[half][i] *= rescale;
#pragma unroll
                    for (float (&sum)[4] : sums[half]) {
                        sum[i] *= rescale;
                        sum[2 + i] *= rescale;
                    }
                }
            }
            shared.sources[false].cache.dequantise(data);
            sync_consumers();
#pragma unroll
            for (int i = 0; i < 8; i += 4) {
                constexpr u32 ONES = 0x3c003c00;
                uint2 weights[QUERY_HALVES];
#pragma unroll
                for (int half = 0; half < QUERY_HALVES; ++half) {
                    weights[half] = *(const uint2*)&shared.weights[8 * half + g][warp / SLABS * 32 + 4 * i + 4 * q];
                    float total[4] = {totals[half][0], totals[half][1]};
                    mma_f16(total, {ONES, 0, ONES, 0}, weights[half].x, weights[half].y);
                    totals[half][0] = total[0];
                    totals[half][1] = total[1];
                }
#pragma unroll
                for (int pair = 0; pair < 4; ++pair) {
                    const uint2 low = interleave(data[i], data[i + 1], pair);
                    const uint2 high = interleave(data[i + 2], data[i + 3], pair);
#pragma unroll
                    for (int half = 0; half < QUERY_HALVES; ++half)
                        mma_f16(sums[half][pair], {low.x, low.y, high.x, high.y}, weights[half].x, weights[half].y);
                }
            }
            const KvSource source = shared.sources[false];
            request(first += source.stride, false, source);
        }
        op.mark(COMPUTED);
    }

    DEVICE void store_sums(int half) {
        shared.tops[g] = top[half];
#pragma unroll
        for (int i = 0; i < 2; ++i) {
            shared.totals[warp / SLABS][2 * q + i] = totals[half][i];
#pragma unroll
            for (int pair = 0; pair < 4; ++pair)
                shared.sums[warp / SLABS][2 * q + i][warp % SLABS * 32 + 4 * g + pair] = {sums[half][pair][i],
                                                                                          sums[half][pair][2 + i]};
        }
    }

    DEVICE void finish() {
#pragma unroll
        for (int half = 0; half < QUERY_HALVES; ++half) {
            if (half && !query_at(8 * half).exists) return;
            sync_consumers();  // The sums take the place of the weights.
            if (!scores_keys) store_sums(half);
            sync_consumers();
            const int pair = threadIdx.x % (D / 2);
#pragma unroll 1
            for (int query_index = threadIdx.x / (D / 2); query_index < 8; query_index += THREADS / (D / 2)) {
                const Query<Op> query = query_at(8 * half + query_index);
                if (!query.exists) break;
                float x = 0;
                float y = 0;
                float total = 0;
#pragma unroll
                for (int i = 0; i < Scratch::KEY_SUBSETS; ++i) {
                    x += shared.sums[i][query_index][pair].x;
                    y += shared.sums[i][query_index][pair].y;
                    total += shared.totals[i][query_index];
                }
                post_split(query.op, item.split, query.head, pair, {__fdividef(x, total), __fdividef(y, total)},
                           shared.tops[query_index] + __log2f(total));
            }
        }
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
    if constexpr (!Op::HAS_RUNS)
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

constexpr int MERGE_WIDTH = 16;  // A warp joins this many outputs.
constexpr int MERGE_LANES = 4;

// Four lanes divide up the splits of a pair of outputs, so that one round of loads is enough.
template <int AT_ONCE, class Op> DEVICE void merge_by(const Op& op, int first_output, int count) {
    constexpr int LANES = MERGE_LANES;
    const Step& step = op.step();
    const Phase& phase = op.phase();
    const int pairs = step.heads * step.head_size / 2;
    const int output = first_output + lane_id() % MERGE_WIDTH;
    const u32 serial = op.serial();
    const uint4* results = op.token_copy(step.splits) + first_output / 2 + lane_id() / LANES;
    const int first = lane_id() % LANES;
    float gain = phase.gain ? fetch(phase.gain + output) : 1;
    const u32* gate = op.input() + gate_of(step, output);
    const u32 early_gate = Op::IS_WIDE && step.gated_queries ? fetch(gate) : 0;
    if (!Op::IS_WIDE && step.gated_queries) gain *= sigmoid(await_float(gate, op.tag(phase.input_tag)));
    uint4 packets[AT_ONCE];
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i)
        packets[i] = {0, 0, __float_as_uint(-infinity()), serial + (first + i * LANES < count)};
    for (SpinLimit spins;; spins.count()) {
        u32 wrong = 0;
#pragma unroll
        for (int i = 0; i < AT_ONCE; ++i)
            if (packets[i].w != serial) packets[i] = peek(results + (first + i * LANES) * pairs);
#pragma unroll
        for (const uint4& packet : packets)
            wrong |= packet.w ^ serial;
        if (!wrong) break;
    }
    op.mark(ARRIVED);
    if (Op::IS_WIDE && step.gated_queries) gain *= sigmoid(untagged(early_gate));
    float top = -infinity();
#pragma unroll
    for (const uint4& packet : packets)
        top = fmaxf(top, __uint_as_float(packet.z));
    top = lane_max<LANES>(top);
    float2 sums = {};
    float total = 0;
#pragma unroll
    for (const uint4& packet : packets) {
        const float weight = fast_exp2(__uint_as_float(packet.z) - top);
        sums = {fmaf(weight, __uint_as_float(packet.x), sums.x), fmaf(weight, __uint_as_float(packet.y), sums.y)};
        total += weight;
    }
    const float half = trade(sums.x, sums.y, 1);
    const float result = __fdividef(half + swap_lanes(half, 2), lane_sum<LANES>(total));
    const float value = from_lane(result, lane_id() % MERGE_WIDTH / 2 * LANES + lane_id() % 2);
    post_packet(op.token_copy((uint4*)phase.output), output, value * gain, op.tag(phase.output_tag),
                lane_id() < MERGE_WIDTH);
}

template <class Op> DEVICE void merge_outputs(const Op& op, int first_output) {
    const int count = active_splits(op.step(), op.position());
    count <= MERGE_LANES ? merge_by<1>(op, first_output, count)
                         : merge_by<MERGED_AT_ONCE / MERGE_LANES>(op, first_output, count);
}

// Merging starts at the first blocks, which are the least likely to have had a split. Returns the number of warps that
// post.
OP int merge(OneRowOp op) {
    constexpr int TOGETHER = 8;
    end_phase();  // Merging needs no scratch area.
    if (warp_id() < TOGETHER) signal_threads(SUMS_READ, THREADS);
    const int first = ((blockIdx.x + warp_id() / TOGETHER * gridDim.x) * TOGETHER + warp_id() % TOGETHER) * MERGE_WIDTH;
    for (int output = first; output < op.step().heads * op.step().head_size; output += WARPS * MERGE_WIDTH * gridDim.x)
        merge_outputs(op, output);
    return TOGETHER;
}
