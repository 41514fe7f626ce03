// Flash decoding. For each KV head, split 0 appends the new token to the cache and scores it; split s > 0
// takes every n-th tile of older keys, for all the query heads that share them. `merge` joins the
// splits. The input holds q (each head followed by its gate in qwen35), k and v.
// The cache is fp16 [KV head][position][channel].
#pragma once
#include "ring.cuh"

template <int D> struct AttentionScratch {
    union {
        float raw[MAX_QUERY_GROUP + 2][D];  // normed q heads, k, v
        u16 weights[MAX_QUERY_GROUP][TILE_VALUES / D + 16];  // softmax numerators; rows are padded to spread over the banks
    };
    u16 heads[MAX_QUERY_GROUP + 2][D + 32];  // `raw` after RoPE
    float2 turns[D / 2];
    float2 maxima[MAX_QUERY_GROUP][4];
};
static_assert(sizeof(AttentionScratch<256>) <= MIXER_BYTES, "the ring would overlap");
constexpr int KEY_ROW = MAX_QUERY_GROUP, VALUE_ROW = KEY_ROW + 1;

DEVICE int query_stride(const Step& step) { return step.head_size * (step.value_heads ? 2 : 1); }
DEVICE int active_splits(const Now& now) {
    return 1 + min(now.step().max_splits, (now.position() * now.step().head_size + TILE_VALUES - 1) / TILE_VALUES);
}

// A split's result for two channels, with the log2 of its softmax denominator.
DEVICE void post_split(const Now& now, int split, int head, int channel, float first, float second, float weight) {
    const int at = ((split * now.step().heads + head) * now.step().head_size + channel) / 2;
    post(now.step().splits + at, {__float_as_uint(first), __float_as_uint(second), __float_as_uint(weight), now.serial()});
}

// Waits for this KV head's queries, and its key and value if `with_token`, then applies norms and RoPE.
template <int D> DEVICE void prepare_heads(const Now& now, int kv_head, bool with_token, AttentionScratch<D>& shared) {
    const Step& step = now.step();
    const int group = step.heads / step.kv_heads, row = warp_id(), half = step.rope_size / 2;
    const int pair = THREADS - 1 - threadIdx.x;
    const bool wanted = row < group || (with_token && (row == KEY_ROW || row == VALUE_ROW));
    if (pair < half) {
        const float angle = int(step.rope_turns[pair] * now.position() >> 32) * 1.4629180793e-9f;  // 2 pi / 2^32
        shared.turns[pair] = {__cosf(angle) * step.rope_gain, __sinf(angle) * step.rope_gain};
    }
    if (wanted) {
        const int queries = step.heads * query_stride(step);
        const int source = row < group ? (kv_head * group + row) * query_stride(step) : queries + ((row - KEY_ROW) * step.kv_heads + kv_head) * D;
        float x[D / 32], squares = 0;
#pragma unroll
        for (int i = 0; i < D / 32; ++i) x[i] = row == VALUE_ROW ? 1 : fetch(now.phase().table + (row == KEY_ROW) * D + 32 * i + lane_id());
#pragma unroll
        for (int i = 0; i < D / 32; ++i) shared.raw[row][32 * i + lane_id()] = x[i];
        await_floats(x, (const u32*)now.phase().input + source + lane_id(), 32, now.tag(now.phase().input_tag));
#pragma unroll
        for (int i = 0; i < D / 32; ++i) squares += x[i] * x[i];
        const float scale = row == VALUE_ROW ? 1 : rsqrtf(lane_sum(squares) * (1.f / D) + step.eps);
#pragma unroll
        for (int i = 0; i < D / 32; ++i) shared.raw[row][32 * i + lane_id()] *= x[i] * scale;
    }
    now.mark(1);
    sync_consumers();
    if (row <= VALUE_ROW) {
#pragma unroll
        for (int i = lane_id(); i < D; i += 32) {
            float x = wanted ? shared.raw[row][i] : 0;
            if (wanted && row != VALUE_ROW && i < 2 * half) {
                const float2 turn = shared.turns[i < half ? i : i - half];
                x = x * turn.x + (i < half ? -shared.raw[row][i + half] : shared.raw[row][i - half]) * turn.y;
            }
            shared.heads[row][i] = to_half(x);
        }
    }
    sync_consumers();
    now.mark(2);
}

template <int D> OP void attend_token(Now now, int kv_head) {
    AttentionScratch<D>& shared = *(AttentionScratch<D>*)scratch();
    prepare_heads(now, kv_head, true, shared);
    const int group = now.step().heads / now.step().kv_heads, row = warp_id();
    if (row < group) {
        float score = 0;
#pragma unroll
        for (int i = lane_id(); i < D; i += 32) score += from_half(shared.heads[row][i]) * from_half(shared.heads[KEY_ROW][i]);
        score = lane_sum(score) * (LOG2_E * rsqrtf(D));
#pragma unroll
        for (int i = 2 * lane_id(); i < D; i += 64)
            post_split(now, 0, kv_head * group + row, i, from_half(shared.heads[VALUE_ROW][i]), from_half(shared.heads[VALUE_ROW][i + 1]), score);
    } else if ((row == KEY_ROW || row == VALUE_ROW) && lane_id() < D / 8) {
        uint4* cache = (uint4*)(row == KEY_ROW ? now.phase().state : now.phase().history);
        cache[(u64(kv_head) * now.step().context + now.position()) * (D / 8) + lane_id()] = ((const uint4*)shared.heads[row])[lane_id()];
    }
}

// Half the warps score a tile's keys and the other half sum its values, each a slice of the channels.
// Both go from VRAM straight into mma fragments, and the first tile is on its way before the queries exist.
template <int D> OP void attend_cache(Now now, int kv_head, int split) {
    constexpr int TILE = TILE_VALUES / D, KEY_RUNS = TILE / 64, CHANNEL_RUNS = D / 128;  // mma shapes per warp
    AttentionScratch<D>& shared = *(AttentionScratch<D>*)scratch();
    const int g = lane_id() / 4, q = lane_id() % 4, warp = warp_id() % 8, length = now.position();
    const bool scores_keys = warp_id() < 8;
    u32 data[32];
    auto request = [&](int first) {
        const u64 origin = (u64(kv_head) * now.step().context + first) * (D / 2);
        if (scores_keys) {
            const uint4* rows = (const uint4*)((const u32*)now.phase().state + origin) + (warp * 8 + g) * (D / 8) + q;
#pragma unroll
            for (int i = 0; i < 8; ++i) {
                const int key = i / (D / 32) * 64;
                const uint4 v = first + key + warp * 8 + g < length ? fetch(rows + key * (D / 8) + i % (D / 32) * 4) : uint4{};
                data[4 * i] = v.x, data[4 * i + 1] = v.y, data[4 * i + 2] = v.z, data[4 * i + 3] = v.w;
            }
        } else {
            const u32* rows = (const u32*)now.phase().history + origin + 4 * q * (D / 2) + warp * 8 * CHANNEL_RUNS + g;
            const int count = length - first - 4 * q;
#pragma unroll
            for (int i = 0; i < 32; ++i) {
                const int key = i / (4 * CHANNEL_RUNS) * 16 + i % 4;
                data[i] = key < count ? fetch(rows + key * (D / 2) + i / 4 % CHANNEL_RUNS * 8) : 0;
            }
        }
    };
    int first = (split - 1) * TILE;
    request(first);
    prepare_heads(now, kv_head, false, shared);

    float top = -infinity(), sums[CHANNEL_RUNS][4] = {}, totals[4] = {};  // `top` is for head g; the others for heads 2q and 2q + 1
    for (int next; first < length; first = next) {
        next = first + now.step().max_splits * TILE;
        float scores[KEY_RUNS][4] = {};
        if (scores_keys) {
#pragma unroll
            for (int i = 0; i < 8; ++i) {
                const uint4 query = ((const uint4*)shared.heads[g])[i % (D / 32) * 4 + q];
                mma_f16(scores[i / (D / 32)], {query.x, 0, query.y, 0}, data[4 * i], data[4 * i + 1]);
                mma_f16(scores[i / (D / 32)], {query.z, 0, query.w, 0}, data[4 * i + 2], data[4 * i + 3]);
            }
            if (next < length) request(next);
            float warp_top = -infinity();
#pragma unroll
            for (int i = 0; i < 2 * KEY_RUNS; ++i) {
                float& score = scores[i / 2][i % 2];
                score = first + i / 2 * 64 + warp * 8 + 2 * q + i % 2 < length ? score * (LOG2_E * rsqrtf(D)) : -infinity();
                warp_top = fmaxf(warp_top, score);
            }
            ((float*)shared.maxima[g])[warp] = lane_max<4>(warp_top);
        }
        sync_consumers();

        const float new_top = fmaxf(top, lane_max<4>(fmaxf(shared.maxima[g][q].x, shared.maxima[g][q].y)));
        const float fade = fast_exp2(top - new_top);
        top = new_top;
#pragma unroll
        for (int run = 0; run < KEY_RUNS; ++run)
            if (scores_keys) *(u32*)&shared.weights[g][run * 64 + warp * 8 + 2 * q] = to_half_pair(fast_exp2(scores[run][0] - top), fast_exp2(scores[run][1] - top));
        sync_consumers();
        if (scores_keys) continue;

#pragma unroll
        for (int i = 0; i < 2; ++i) {
            const float head_fade = from_lane(fade, (2 * q + i) * 4);
            totals[i] *= head_fade;
#pragma unroll
            for (int run = 0; run < CHANNEL_RUNS; ++run) sums[run][i] *= head_fade, sums[run][2 + i] *= head_fade;
        }
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            constexpr u32 ONES = 0x3c003c00;
            const u32* v = data + 4 * i;
            const uint2 weights = *(const uint2*)&shared.weights[g][i / CHANNEL_RUNS * 16 + 4 * q];
            const uint4 transposed = {__byte_perm(v[0], v[1], 0x5410), __byte_perm(v[0], v[1], 0x7632), __byte_perm(v[2], v[3], 0x5410), __byte_perm(v[2], v[3], 0x7632)};
            mma_f16(sums[i % CHANNEL_RUNS], transposed, weights.x, weights.y);
            if (i % CHANNEL_RUNS == 0) mma_f16(totals, {ONES, 0, ONES, 0}, weights.x, weights.y);
        }
        if (next < length) request(next);
    }
    now.mark(3);
    if (scores_keys) return;
    const int group = now.step().heads / now.step().kv_heads;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
        const float weight = from_lane(top, (2 * q + i) * 4) + __log2f(totals[i]), scale = __fdividef(1, totals[i]);
#pragma unroll
        for (int run = 0; run < CHANNEL_RUNS; ++run)
            if (2 * q + i < group)
                post_split(now, split, kv_head * group + 2 * q + i, (warp * CHANNEL_RUNS + run) * 16 + 2 * g, sums[run][i] * scale, sums[run][2 + i] * scale, weight);
    }
}

template <int D> OP void attend(Now now) {
    const int kv_heads = now.step().kv_heads;
    for (int job = first_job(); job < kv_heads * active_splits(now); job += gridDim.x) {
        if (job < kv_heads) attend_token<D>(now, job);
        else attend_cache<D>(now, job % kv_heads, job / kv_heads);
        sync_consumers();
    }
}

// A thread to an output, 128 to a block, in the blocks that are the last to get a split.
OP void merge(Now now) {
    constexpr int BATCH = 4, SPAN = 128;
    const Step& step = now.step();
    const Phase& phase = now.phase();
    const int width = step.heads * step.head_size, count = active_splits(now);
    const int job = blockIdx.x + threadIdx.x / SPAN * gridDim.x;
    for (int output = job * SPAN + threadIdx.x % SPAN; output < width; output += THREADS * gridDim.x) {
        float gain = phase.gain ? fetch(phase.gain + output) : 1;
        if (step.value_heads) {
            const int gate = output + (output / step.head_size + 1) * step.head_size;
            gain *= sigmoid(await_float((const u32*)phase.input + gate, now.tag(phase.input_tag)));
        }
        float top = -infinity(), sum = 0, total = 0;
        for (int first = 0; first < count; first += BATCH) {
            uint4 packets[BATCH];
            for (Patience patience;; patience.spend()) {
                u32 wrong = 0;
#pragma unroll
                for (int i = 0; i < BATCH; ++i) {
                    packets[i] = {0, 0, __float_as_uint(-infinity()), now.serial()};
                    if (first + i < count) packets[i] = peek(step.splits + ((first + i) * width + output) / 2);
                }
#pragma unroll
                for (int i = 0; i < BATCH; ++i) wrong |= packets[i].w ^ now.serial();
                if (!wrong) break;
            }
            float new_top = top;
#pragma unroll
            for (int i = 0; i < BATCH; ++i) new_top = fmaxf(new_top, __uint_as_float(packets[i].z));
            const float fade = fast_exp2(top - new_top);
            top = new_top, sum *= fade, total *= fade;
#pragma unroll
            for (int i = 0; i < BATCH; ++i) {
                const float weight = fast_exp2(__uint_as_float(packets[i].z) - top);
                sum += weight * __uint_as_float(output % 2 ? packets[i].y : packets[i].x), total += weight;
            }
        }
        now.mark(1);
        post_packet((uint4*)phase.output, output, __fdividef(sum, total) * gain, now.tag(phase.output_tag), true);
    }
}
