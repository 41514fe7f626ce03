// Flash decoding. For each KV head, split 0 appends the new token to the cache and scores it; split s > 0
// takes every n-th tile of older keys, for all the query heads that share them. `merge` joins the splits.
#pragma once
#include "common/kv.cuh"
#include "step/ring.cuh"

constexpr int KEY_WARP = MAX_QUERY_GROUP;  // the warps before them take a query each
constexpr int VALUE_WARP = KEY_WARP + 1;

// Queries that one job scores: the heads that share a KV head, for one token or for a run of them.
#ifdef SEVERAL_ROWS
constexpr int QUERY_SLOTS = 2 * MAX_QUERY_GROUP;
#else
constexpr int QUERY_SLOTS = MAX_QUERY_GROUP;
#endif
constexpr int SLOT_HALVES = QUERY_SLOTS / 8;  // of an mma's 16 rows

// The keys or the values that a job reads.
struct __align__(16) Source {
    Cache cache;
    int length;
    int stride;  // from one of its tiles to the next
};

template <int D> struct AttentionScratch {
    static constexpr int TILE = TILE_VALUES / D;
    static constexpr int KEY_SUBSETS = TILE / 32;
    union {
        struct {  // rows are padded to spread over the banks
            u16 queries[QUERY_SLOTS][D + 32];
            u16 weights[QUERY_SLOTS][TILE + 16];  // softmax numerators
            float key[D];
            float value[D];
        };
        float2 sums[KEY_SUBSETS][MAX_QUERY_GROUP][D / 2 + 2];
    };
    Source sources[2];  // of values, then keys: the loops have no registers for them
    float2 maxima[QUERY_SLOTS][4];
    float tops[MAX_QUERY_GROUP];
    float totals[KEY_SUBSETS][MAX_QUERY_GROUP];
};
static_assert(sizeof(AttentionScratch<128>) <= MIXER_BYTES && sizeof(AttentionScratch<256>) <= MIXER_BYTES,
              "the ring would overlap");

DEVICE int active_splits(const Step& step, int position) {
    return 1 + min(step.max_splits, int(u32(position * step.head_size + TILE_VALUES - 1) / TILE_VALUES));
}

// A split's result for channels 2i and 2i + 1 in thread i, with the log2 of its softmax denominator.
DEVICE void post_split(const Now& now, int split, int head, int pair, float2 result, float weight) {
    float x[2] = {result.x, result.y};
    if (now.step().value_type != F16) rotate_lanes<VALUE_ROTATION>(x);
    const int at = (split * now.step().heads + head) * (now.step().head_size / 2) + pair;
    post(now.own(now.step().splits) + at,
         {__float_as_uint(x[0]), __float_as_uint(x[1]), __float_as_uint(weight), now.serial()});
}

template <int N> DEVICE void await_head(const Now& now, int start, float (&x)[N]) {
    const u32* words = now.input() + start + lane_id() * N;
    await_floats(x, [&](int i) { return words + i; }, now.tag(now.phase().input_tag));
    __syncwarp();
}

// A query or key, ready to use. Its words are on their way while the transform's constants are.
template <int N> DEVICE void await_turned(const Now& now, int start, const float* norm, float (&x)[N]) {
    u32 words[N];
#pragma unroll
    for (int i = 0; i < N; ++i)
        words[i] = peek(now.input() + start + lane_id() * N + i);
    const HeadTransform<N> transform(now.step(), norm, now.position());
    u32 wrong = 0;
#pragma unroll
    for (int i = 0; i < N; ++i) {
        wrong |= words[i] ^ now.tag(now.phase().input_tag);
        x[i] = untagged(words[i]);
    }
    if (__ballot_sync(ALL_LANES, wrong & 1)) await_head(now, start, x);
    now.mark(1);
    transform.apply(now.step(), x);
}

template <int D> OP void attend_token(Now now, int kv_head) {
    constexpr int N = D / 32;
    AttentionScratch<D>& shared = *(AttentionScratch<D>*)scratch();
    const Step& step = now.step();
    const int group = step.query_group;
    const int warp = warp_id();
    const int head = kv_head * group + warp;
    float x[N] = {};
    if (warp < group || warp == KEY_WARP) {
        const int start = warp == KEY_WARP ? key_start(step, kv_head) : head * query_stride(step);
        await_turned(now, start, now.phase().constants + (warp == KEY_WARP) * D, x);
        if (warp == KEY_WARP) centre_key(now.phase(), kv_head, x);
    } else if (warp == VALUE_WARP) {
        await_head(now, value_start(step, kv_head), x);
        if (step.value_type != F16) rotate_lanes<VALUE_ROTATION>(x);
    }
    if (warp == KEY_WARP || warp == VALUE_WARP) {
        Cache(step, now.phase(), now.row(), warp == KEY_WARP, kv_head).store(now.position(), x);
#pragma unroll
        for (int i = 0; i < N; ++i)
            (warp == KEY_WARP ? shared.key : shared.value)[lane_id() * N + i] = x[i];
    }
    sync_consumers();
    now.mark(2);
    if (warp >= group) return;
    float score = 0;
#pragma unroll
    for (int i = 0; i < N; ++i)
        score += x[i] * shared.key[lane_id() * N + i];
    score = lane_sum(score) * (LOG2_E * rsqrtf(D));
#pragma unroll 1
    for (int pair = lane_id(); pair < D / 2; pair += 32)
        post_split(now, 0, head, pair, ((const float2*)shared.value)[pair], score);
}

// The token and head of one of a run's queries.
struct Query {
    Now now;
    int head;
    bool exists;

    DEVICE Query(const Now& run, int kv_head, int index) : now(run) {
        const int group = run.step().query_group;
        exists = index < group * run.run();
#ifdef SEVERAL_ROWS
        now = run.at(run.token + (exists ? small_quotient(index, group) : 0));
        index = small_remainder(index, group);
#endif
        head = kv_head * group + index;
    }
};

struct SplitJob {  // in one register
    int kv_head : 10;
    int split : 12;
    int first_query : 10;
};

// One split of one KV head, for some of a run's queries. Half the warps score a tile's keys. The other half sum
// its values, each 64 channels of 32 keys. Both go from VRAM straight into mma fragments.
// Keys past a query's own position weigh exactly nothing, so it gets the same bits in a run as alone.
template <int D> struct Split {
    using Scratch = AttentionScratch<D>;
    static constexpr int TILE = Scratch::TILE;
    static constexpr int RUNS = TILE / 64;
    static constexpr int ROW = D / 8;
    static constexpr int SLABS = D / 64;

    Now now;
    SplitJob job;
    bool scores_keys;
    Scratch& shared = *(Scratch*)scratch();
    const Step& step = now.step();
    int g = lane_id() / 4;
    int q = lane_id() % 4;
    int warp = warp_id() % 8;
    uint4 data[8];
    float top[SLOT_HALVES];  // of slot g in each half
    float sums[SLOT_HALVES][4][4];  // for slots 2q and 2q + 1
    float totals[SLOT_HALVES][2];

    DEVICE Query query_at(int slot) const { return {now, job.kv_head, (SLOT_HALVES > 1 ? job.first_query : 0) + slot}; }

    DEVICE void request(int first, bool keys, Source source) {
        const Cache& cache = source.cache;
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

    // The first tile is on its way before the queries exist.
    DEVICE void start() {
        const Source source = {{step, now.phase(), now.row(), scores_keys, job.kv_head},
                               now.position() + now.run() - 1,
                               step.max_splits * TILE};
        request((job.split - 1) * TILE, scores_keys, source);
        if (threadIdx.x % (THREADS / 2) == 0) shared.sources[scores_keys] = source;
        if (!scores_keys || SLOT_HALVES > 1) {
            const Query query = query_at(warp_id());
            float x[D / 32] = {};
            if (query.exists) await_turned(query.now, query.head * query_stride(step), now.phase().constants, x);
            store_halves(shared.queries[warp_id()], x);
        }
#pragma unroll
        for (float& value : top)
            value = -infinity();
        sync_consumers();
        now.mark(2);
    }

    // Takes in the tile's maxima, and returns the factor that earlier sums owe.
    DEVICE float raise_top(int half) {
        const float2 maxima = shared.maxima[8 * half + g][q];
        const float old = top[half];
        top[half] = fmaxf(old, lane_max<4>(fmaxf(maxima.x, maxima.y)));
        return fast_exp2(old - top[half]);
    }

    DEVICE void clear_sums() {
#pragma unroll
        for (int i = 0; i < SLOT_HALVES * 16; ++i)
            sums[i / 16][i / 4 % 4][i % 4] = totals[i / 16][i % 2] = 0;
    }

    DEVICE void score_keys() {
        int ends[SLOT_HALVES];
#pragma unroll
        for (int half = 0; half < SLOT_HALVES; ++half)
            ends[half] = query_at(8 * half + g).now.position();
        for (int first = (job.split - 1) * TILE, length = shared.sources[true].length; first < length;) {
            float scores[RUNS][4] = {};
            shared.sources[true].cache.widen(data);
#pragma unroll
            for (int i = 0; i < 8; ++i) {
                const int piece = i % (D / 32) * 4 + q;
                const uint4 upper = ((const uint4*)shared.queries[g])[piece];
                const uint4 lower =
                    SLOT_HALVES > 1 ? ((const uint4*)shared.queries[QUERY_SLOTS - 8 + g])[piece] : uint4{};
                mma_f16(scores[i / (D / 32)], {upper.x, lower.x, upper.y, lower.y}, data[i].x, data[i].y);
                mma_f16(scores[i / (D / 32)], {upper.z, lower.z, upper.w, lower.w}, data[i].z, data[i].w);
            }
#pragma unroll
            for (int half = 0; half < SLOT_HALVES; ++half) {
                float warp_top = -infinity();
#pragma unroll
                for (int i = 0; i < 2 * RUNS; ++i) {
                    float& score = scores[i / 2][2 * half + i % 2];
                    const int key = first + i / 2 * 64 + warp * 8 + 2 * q + i % 2;
                    score = key < ends[half] ? score * (LOG2_E * rsqrtf(D)) : -infinity();
                    warp_top = fmaxf(warp_top, score);
                }
                ((float*)shared.maxima[8 * half + g])[warp] = lane_max<4>(warp_top);
            }
            sync_consumers();
#pragma unroll
            for (int half = 0; half < SLOT_HALVES; ++half) {
                raise_top(half);
#pragma unroll
                for (int run = 0; run < RUNS; ++run)
                    *(u32*)&shared.weights[8 * half + g][run * 64 + warp * 8 + 2 * q] = to_half_pair(
                        fast_exp2(scores[run][2 * half] - top[half]), fast_exp2(scores[run][2 * half + 1] - top[half]));
            }
            sync_consumers();
            const Source source = shared.sources[true];
            request(first += source.stride, true, source);
        }
        clear_sums();  // which frees their registers until here
    }

    DEVICE void sum_values() {
        clear_sums();
        for (int first = (job.split - 1) * TILE; first < shared.sources[false].length;) {
            sync_consumers();
#pragma unroll
            for (int half = 0; half < SLOT_HALVES; ++half) {
                const float own = raise_top(half);
#pragma unroll
                for (int i = 0; i < 2; ++i) {
                    const float fade = from_lane(own, (2 * q + i) * 4);
                    totals[half][i] *= fade;
#pragma unroll
                    for (float (&sum)[4] : sums[half]) {
                        sum[i] *= fade;
                        sum[2 + i] *= fade;
                    }
                }
            }
            shared.sources[false].cache.widen(data);
            sync_consumers();
#pragma unroll
            for (int i = 0; i < 8; i += 4) {
                constexpr u32 ONES = 0x3c003c00;
                uint2 weights[SLOT_HALVES];
#pragma unroll
                for (int half = 0; half < SLOT_HALVES; ++half) {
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
                    for (int half = 0; half < SLOT_HALVES; ++half)
                        mma_f16(sums[half][pair], {low.x, low.y, high.x, high.y}, weights[half].x, weights[half].y);
                }
            }
            const Source source = shared.sources[false];
            request(first += source.stride, false, source);
        }
        now.mark(3);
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
        for (int half = 0; half < SLOT_HALVES; ++half) {
            if (half && !query_at(8 * half).exists) return;
            sync_consumers();  // the sums take the place of the weights
            if (!scores_keys) store_sums(half);
            sync_consumers();
            const int pair = threadIdx.x % (D / 2);
#pragma unroll 1
            for (int slot = threadIdx.x / (D / 2); slot < 8; slot += THREADS / (D / 2)) {
                const Query query = query_at(8 * half + slot);
                if (!query.exists) break;
                float x = 0;
                float y = 0;
                float total = 0;
#pragma unroll
                for (int i = 0; i < Scratch::KEY_SUBSETS; ++i) {
                    x += shared.sums[i][slot][pair].x;
                    y += shared.sums[i][slot][pair].y;
                    total += shared.totals[i][slot];
                }
                post_split(query.now, job.split, query.head, pair, {__fdividef(x, total), __fdividef(y, total)},
                           shared.tops[slot] + __log2f(total));
            }
        }
    }
};

enum class Role { SCORES, SUMS, EITHER };

template <int D, Role ROLE> OP void attend_as(Now now, SplitJob job) {
    Split<D> own = {now, job, ROLE == Role::EITHER ? warp_id() >= 8 : ROLE == Role::SCORES};
    own.start();
    own.scores_keys ? own.score_keys() : own.sum_values();
    own.finish();
}

// One function for both roles is less code to fetch, but several rows need the registers that two leave.
template <int D> DEVICE void attend_cache(const Now& now, SplitJob job) {
    if constexpr (SLOT_HALVES == 1)
        attend_as<D, Role::EITHER>(now, job);
    else if (warp_id() >= 8)
        attend_as<D, Role::SCORES>(now, job);
    else
        attend_as<D, Role::SUMS>(now, job);
}

template <int D> OP void attend(Now now) {
    for (int job = first_job(); job < now.step().kv_heads * active_splits(now.step(), now.position());
         job += gridDim.x) {
        const int kv_heads = now.step().kv_heads;
        if (job < kv_heads)
            attend_token<D>(now, job);
        else
            attend_cache<D>(now, {small_remainder(job, kv_heads), small_quotient(job, kv_heads), 0});
        sync_consumers();
    }
}

constexpr int MERGE_WIDTH = 16;  // outputs that a warp joins
constexpr int MERGE_LANES = 4;

// Four lanes share out the splits of a pair of outputs, so that one round of loads is enough.
template <int AT_ONCE> DEVICE void merge_by(const Now& now, int first_output, int count) {
    constexpr int LANES = MERGE_LANES;
    const Step& step = now.step();
    const Phase& phase = now.phase();
    const int pairs = step.heads * step.head_size / 2;
    const int output = first_output + lane_id() % MERGE_WIDTH;
    const u32 serial = now.serial();
    const uint4* own = now.own(step.splits) + first_output / 2 + lane_id() / LANES;
    const int first = lane_id() % LANES;
    float gain = phase.gain ? fetch(phase.gain + output) : 1;
    if (step.gated_queries) gain *= sigmoid(await_float(now.input() + gate_of(step, output), now.tag(phase.input_tag)));
    uint4 packets[AT_ONCE];
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i)
        packets[i] = {0, 0, __float_as_uint(-infinity()), serial + (first + i * LANES < count)};
    for (Patience patience;; patience.spend()) {
        u32 wrong = 0;
#pragma unroll
        for (int i = 0; i < AT_ONCE; ++i)
            if (packets[i].w != serial) packets[i] = peek(own + (first + i * LANES) * pairs);
#pragma unroll
        for (const uint4& packet : packets)
            wrong |= packet.w ^ serial;
        if (!wrong) break;
    }
    now.mark(1);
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
    post_packet(now.own((uint4*)phase.output), output, value * gain, now.tag(phase.output_tag),
                lane_id() < MERGE_WIDTH);
}

DEVICE void merge_outputs(const Now& now, int first_output) {
    const int count = active_splits(now.step(), now.position());
    count <= MERGE_LANES ? merge_by<1>(now, first_output, count)
                         : merge_by<MERGED_AT_ONCE / MERGE_LANES>(now, first_output, count);
}

// The first blocks are the last to get a split. Each takes a few warps' worth.
OP void merge(Now now) {
    constexpr int TOGETHER = 8;
    const int first = ((blockIdx.x + warp_id() / TOGETHER * gridDim.x) * TOGETHER + warp_id() % TOGETHER) * MERGE_WIDTH;
    for (int output = first; output < now.step().heads * now.step().head_size;
         output += WARPS * MERGE_WIDTH * gridDim.x)
        merge_outputs(now, output);
}
