// Flash decoding. For each KV head, split 0 appends the new token to the cache and scores it; split s > 0
// takes every n-th tile of older keys, for all the query heads that share them. `merge` joins the splits.
#pragma once
#include "kv.cuh"
#include "ring.cuh"

constexpr int KEY_WARP = MAX_QUERY_GROUP;  // the warps before them take a query each
constexpr int VALUE_WARP = KEY_WARP + 1;

template <int D> struct AttentionScratch {
    static constexpr int TILE = TILE_VALUES / D;
    static constexpr int KEY_SUBSETS = TILE / 32;
    union {
        struct {  // rows are padded to spread over the banks
            u16 queries[MAX_QUERY_GROUP][D + 32];
            u16 weights[MAX_QUERY_GROUP][TILE + 16];  // softmax numerators
            float key[D];
            float value[D];
        };
        float2 sums[KEY_SUBSETS][MAX_QUERY_GROUP][D / 2 + 2];
    };
    float2 maxima[MAX_QUERY_GROUP][4];
    float tops[MAX_QUERY_GROUP];
    float totals[KEY_SUBSETS][MAX_QUERY_GROUP];
};
static_assert(sizeof(AttentionScratch<128>) <= MIXER_BYTES && sizeof(AttentionScratch<256>) <= MIXER_BYTES,
              "the ring would overlap");

DEVICE int active_splits(const Step& step, int position) {
    return 1 + min(step.max_splits, (position * step.head_size + TILE_VALUES - 1) / TILE_VALUES);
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

template <int D> OP void attend_token(Now now, int kv_head) {
    constexpr int N = D / 32;
    AttentionScratch<D>& shared = *(AttentionScratch<D>*)scratch();
    const Step& step = now.step();
    const int group = step.heads / step.kv_heads;
    const int warp = warp_id();
    const int head = kv_head * group + warp;
    float x[N] = {};
    if (warp < group || warp == KEY_WARP) {
        const HeadTransform<N> transform(step, now.phase().constants + (warp == KEY_WARP) * D, now.position());
        await_head(now, warp == KEY_WARP ? key_start(step, kv_head) : head * query_stride(step), x);
        now.mark(1);
        transform.apply(step, x);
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

// Half the warps score a tile's keys. The other half sum its values, each 64 channels of 32 keys. Both go
// from VRAM straight into mma fragments, and the first tile is on its way before the queries exist.
template <int D> OP void attend_cache(Now now, int kv_head, int split) {
    using Scratch = AttentionScratch<D>;
    constexpr int TILE = Scratch::TILE;
    constexpr int RUNS = TILE / 64;
    constexpr int ROW = D / 8;
    constexpr int SLABS = D / 64;
    Scratch& shared = *(Scratch*)scratch();
    const Step& step = now.step();
    const int g = lane_id() / 4;
    const int q = lane_id() % 4;
    const int warp = warp_id() % 8;
    const int length = now.position();
    const bool scores_keys = warp_id() >= 8;
    uint4 data[8];
    auto request = [&](int first) {
        const Cache cache(step, now.phase(), now.row(), scores_keys, kv_head);
        if (scores_keys) {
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
        const int next = first + step.max_splits * TILE;
        const int line = threadIdx.x % (THREADS / 2) * 128;
        if (next + TILE <= length && line < TILE * ROW * cache.piece_bytes())
            prefetch_line(cache.codes + u64(next) * ROW * cache.piece_bytes() + line);
        if (next + TILE <= length && line < TILE_VALUES / 16 && cache.type != F16)
            prefetch_line((u8*)(cache.scales + next * (D / 32)) + line);
    };
    int first = (split - 1) * TILE;
    request(first);
    if (!scores_keys) {
        const int group = step.heads / step.kv_heads;
        float x[D / 32] = {};
        if (warp < group) {
            const HeadTransform<D / 32> transform(step, now.phase().constants, length);
            await_head(now, (kv_head * group + warp) * query_stride(step), x);
            now.mark(1);
            transform.apply(step, x);
        }
        store_halves(shared.queries[warp], x);
    }
    sync_consumers();
    now.mark(2);

    float top = -infinity();  // `top` is for head g; the others for heads 2q and 2q + 1
    float sums[4][4] = {};
    float totals[4] = {};
    for (int next; first < length; first = next) {
        next = first + step.max_splits * TILE;
        float scores[RUNS][4] = {};
        Cache(step, now.phase(), now.row(), scores_keys, kv_head).widen(data);
        if (scores_keys) {
#pragma unroll
            for (int i = 0; i < 8; ++i) {
                const uint4 query = ((const uint4*)shared.queries[g])[i % (D / 32) * 4 + q];
                mma_f16(scores[i / (D / 32)], {query.x, 0, query.y, 0}, data[i].x, data[i].y);
                mma_f16(scores[i / (D / 32)], {query.z, 0, query.w, 0}, data[i].z, data[i].w);
            }
            float warp_top = -infinity();
#pragma unroll
            for (int i = 0; i < 2 * RUNS; ++i) {
                float& score = scores[i / 2][i % 2];
                score =
                    first + i / 2 * 64 + warp * 8 + 2 * q + i % 2 < length ? score * (LOG2_E * rsqrtf(D)) : -infinity();
                warp_top = fmaxf(warp_top, score);
            }
            ((float*)shared.maxima[g])[warp] = lane_max<4>(warp_top);
        }
        sync_consumers();

        const float new_top = fmaxf(top, lane_max<4>(fmaxf(shared.maxima[g][q].x, shared.maxima[g][q].y)));
        const float fade = fast_exp2(top - new_top);
        top = new_top;
#pragma unroll
        for (int run = 0; run < RUNS; ++run)
            if (scores_keys)
                *(u32*)&shared.weights[g][run * 64 + warp * 8 + 2 * q] =
                    to_half_pair(fast_exp2(scores[run][0] - top), fast_exp2(scores[run][1] - top));
        sync_consumers();

        if (!scores_keys) {
#pragma unroll
            for (int i = 0; i < 2; ++i) {
                const float head_fade = from_lane(fade, (2 * q + i) * 4);
                totals[i] *= head_fade;
#pragma unroll
                for (float (&sum)[4] : sums) {
                    sum[i] *= head_fade;
                    sum[2 + i] *= head_fade;
                }
            }
#pragma unroll
            for (int i = 0; i < 8; i += 4) {
                constexpr u32 ONES = 0x3c003c00;
                const uint2 weights = *(const uint2*)&shared.weights[g][warp / SLABS * 32 + 4 * i + 4 * q];
                mma_f16(totals, {ONES, 0, ONES, 0}, weights.x, weights.y);
#pragma unroll
                for (int pair = 0; pair < 4; ++pair) {
                    const uint2 low = interleave(data[i], data[i + 1], pair);
                    const uint2 high = interleave(data[i + 2], data[i + 3], pair);
                    mma_f16(sums[pair], {low.x, low.y, high.x, high.y}, weights.x, weights.y);
                }
            }
        }
        if (next < length) request(next);
    }
    now.mark(3);

    sync_consumers();  // the sums take the place of the weights
    if (!scores_keys) {
        shared.tops[g] = top;
#pragma unroll
        for (int i = 0; i < 2; ++i) {
            shared.totals[warp / SLABS][2 * q + i] = totals[i];
#pragma unroll
            for (int pair = 0; pair < 4; ++pair)
                shared.sums[warp / SLABS][2 * q + i][warp % SLABS * 32 + 4 * g + pair] = {sums[pair][i],
                                                                                          sums[pair][2 + i]};
        }
    }
    sync_consumers();
    const int group = step.heads / step.kv_heads;
    const int pair = threadIdx.x % (D / 2);
    for (int head = threadIdx.x / (D / 2); head < group; head += THREADS / (D / 2)) {
        float x = 0;
        float y = 0;
        float total = 0;
#pragma unroll
        for (int i = 0; i < Scratch::KEY_SUBSETS; ++i) {
            x += shared.sums[i][head][pair].x;
            y += shared.sums[i][head][pair].y;
            total += shared.totals[i][head];
        }
        post_split(now, split, kv_head * group + head, pair, {__fdividef(x, total), __fdividef(y, total)},
                   shared.tops[head] + __log2f(total));
    }
}

template <int D> OP void attend(Now now) {
    for (int job = first_job(); job < now.step().kv_heads * active_splits(now.step(), now.position());
         job += gridDim.x) {
        const int kv_heads = now.step().kv_heads;
        if (job < kv_heads)
            attend_token<D>(now, job);
        else
            attend_cache<D>(now, job % kv_heads, job / kv_heads);
        sync_consumers();
    }
}

// A thread to an output; whole warps call it.
OP void merge_output(Now now, int output) {
    constexpr int AT_ONCE = 4;
    const Step& step = now.step();
    const Phase& phase = now.phase();
    const int width = step.heads * step.head_size;
    const int count = active_splits(now.step(), now.position());
    float gain = phase.gain ? fetch(phase.gain + output) : 1;
    if (step.gated_queries) gain *= sigmoid(await_float(now.input() + gate_of(step, output), now.tag(phase.input_tag)));
    float top = -infinity();
    float sum = 0;
    float total = 0;
    for (int first = 0; first < count; first += AT_ONCE) {
        uint4 packets[AT_ONCE];
        for (Patience patience;; patience.spend()) {
            u32 wrong = 0;
#pragma unroll
            for (int i = 0; i < AT_ONCE; ++i) {
                packets[i] = {0, 0, __float_as_uint(-infinity()), now.serial()};
                if (first + i < count) packets[i] = peek(now.own(step.splits) + ((first + i) * width + output) / 2);
            }
#pragma unroll
            for (int i = 0; i < AT_ONCE; ++i)
                wrong |= packets[i].w ^ now.serial();
            if (!wrong) break;
        }
        float new_top = top;
#pragma unroll
        for (int i = 0; i < AT_ONCE; ++i)
            new_top = fmaxf(new_top, __uint_as_float(packets[i].z));
        const float fade = fast_exp2(top - new_top);
        top = new_top;
        sum *= fade;
        total *= fade;
#pragma unroll
        for (int i = 0; i < AT_ONCE; ++i) {
            const float weight = fast_exp2(__uint_as_float(packets[i].z) - top);
            sum += weight * __uint_as_float(output % 2 ? packets[i].y : packets[i].x);
            total += weight;
        }
    }
    now.mark(1);
    post_packet(now.own((uint4*)phase.output), output, __fdividef(sum, total) * gain, now.tag(phase.output_tag), true);
}

// 128 outputs to a block, in the blocks that are the last to get a split.
DEVICE void merge(const Now& now) {
    const int first = (blockIdx.x + threadIdx.x / 128 * gridDim.x) * 128 + threadIdx.x % 128;
    for (int output = first; output < now.step().heads * now.step().head_size; output += THREADS * gridDim.x)
        merge_output(now, output);
}
