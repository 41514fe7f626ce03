// Causal attention for a prompt's tokens. `mixer` holds its queries in fp16; results go to `parts`, before the gate.
#pragma once
#include "kv.cuh"

// A warp to each head of each token: queries are prepared, keys and values go into the cache.
template <int D> DEVICE void append_heads(const Prefill& job) {
    constexpr int N = D / 32;
    const Step& step = job.step;
    const int slots = step.heads + 2 * step.kv_heads;
    const int index = blockIdx.x * SMALL_WARPS + warp_id();
    const int token = index / slots;
    const int slot = index % slots;
    if (token >= job.tokens) return;
    const Row& own = step.table->rows.all[0];
    const int position = own.position + job.offset + token;
    const int past_queries = slot - step.heads;
    const bool is_query = past_queries < 0;
    const bool is_value = past_queries >= step.kv_heads;
    const float* source =
        job.wide + u64(token) * job.stride + (is_query ? slot * query_stride(step) : key_start(step, past_queries));
    float x[N];
#pragma unroll
    for (int i = 0; i < N; ++i)
        x[i] = source[lane_id() * N + i];
    if (!is_value)
        HeadTransform<N>(step, job.phase.constants + !is_query * D, position).apply(step, x);
    else if (step.value_type != F16)
        rotate_lanes<VALUE_ROTATION>(x);
    if (is_query)
        store_halves((u16*)job.mixer + (token * step.heads + slot) * D, x);
    else
        Cache(step, job.phase, own, !is_value, past_queries % step.kv_heads).store(position, x);
}

// 32 keys, widened. Keys are ordered so that lane q ends up with the scores of keys 8q..8q+7. Values are
// transposed: row e D/8 + p holds channel 8p + e.
template <int D> struct FlashScratch {
    uint4 keys[32][D / 8 + 4];
    uint2 values[D][8];
    Row row;
};
static_assert(sizeof(FlashScratch<256>) <= FLASH_SHARED_BYTES, "gpu_abi.py disagrees");

// A block takes up to FLASH_ROWS pairs of token and query head that share a KV head, 16 to a warp.
template <int D> DEVICE void flash(const Prefill& job) {
    constexpr int ROW = D / 8;
    FlashScratch<D>& shared = *(FlashScratch<D>*)shared_memory();
    const Step& step = job.step;
    // In shared memory, since the loop has no registers for it.
    const Row& own = shared.row;
    if (!threadIdx.x) shared.row = step.table->rows.all[0];
    __syncthreads();
    const int group = step.heads / step.kv_heads;
    const int rows = job.tokens * group;
    const int kv_head = blockIdx.x % step.kv_heads;
    const int block_row = (gridDim.x - 1 - blockIdx.x) / step.kv_heads * job.block_rows;  // longest first
    const int start = own.position + job.offset;
    const int end_row = min(block_row + job.block_rows, rows);
    const int length = start + (job.window ? job.tokens : (end_row - 1) / group + 1);
    const int g = lane_id() / 4;
    const int q = lane_id() % 4;
    auto row_of = [&](int half) { return block_row + warp_id() * 16 + half * 8 + g; };
    auto head_of = [&](int half) {
        const int row = min(row_of(half), rows - 1);
        return (row / group * step.heads + kv_head * group + row % group) * D;
    };
    uint4 queries[2][D / 32];
    uint4 staged[4];
#pragma unroll
    for (int i = 0; i < 2 * D / 32; ++i)
        queries[i % 2][i / 2] = ((const uint4*)((const u16*)job.mixer + head_of(i % 2)))[i / 2 * 4 + q];

    // With a window, the tokens are a drafter's block, and all see each other.
    const int first_key = job.window ? max(0, start - job.window) : 0;
    const bool has_rows = block_row + warp_id() * 16 < end_row;  // the other warps only stage

    // Thread 32w + 4g + q stages piece 4w + q of keys 4g..4g+3.
    const int piece = warp_id() * 4 + q;
    auto request = [&](bool is_keys, int first) {
        const int key = first + 4 * g;
        const int count = piece < ROW ? length - key : 0;
        const Cache cache(step, job.phase, own, is_keys, kv_head);
        cache.request(staged, key * ROW + piece, [&](int i) { return i * ROW; }, [&](int i) { return i < count; });
        // One block for each KV head brings later tiles into L2 for all.
        if (blockIdx.x < step.kv_heads && first + 288 <= length && threadIdx.x * 4 < ROW * cache.piece_bytes())
            prefetch_line(cache.codes + u64(first + 256) * ROW * cache.piece_bytes() + threadIdx.x * 128);
    };
    auto stage_keys = [&] {
        Cache(step, job.phase, own, true, kv_head).widen(staged);
#pragma unroll
        for (int i = 0; i < 4; ++i)
            if (piece < ROW) shared.keys[(g % 2 * 2 + i / 2) * 8 + g / 2 * 2 + i % 2][piece] = staged[i];
    };
    request(true, first_key);
    stage_keys();
    request(false, first_key);
    __syncthreads();

    float sums[ROW][4] = {};
    float top[2] = {-infinity(), -infinity()};
    float total[2] = {};
    const int own_key[2] = {start + min(row_of(0), rows - 1) / group, start + min(row_of(1), rows - 1) / group};
    const int behind = job.window ? job.window : 1 << 30;
    const int ahead = job.window ? job.tokens : 0;
    for (int first = first_key; first < length; first += 32) {
        float scores[4][4] = {};
#pragma unroll
        for (int i = 0; i < D / 32 && has_rows; ++i)
#pragma unroll
            for (int n = 0; n < 4; ++n) {
                const uint4 key = shared.keys[n * 8 + g][4 * i + q];
                const uint4 upper = queries[0][i];
                const uint4 lower = queries[1][i];
                mma_f16(scores[n], {upper.x, lower.x, upper.y, lower.y}, key.x, key.y);
                mma_f16(scores[n], {upper.z, lower.z, upper.w, lower.w}, key.z, key.w);
            }
        Cache(step, job.phase, own, false, kv_head).widen(staged);
#pragma unroll
        for (int pair = 0; pair < 4; ++pair) {
            const uint2 low = interleave(staged[0], staged[1], pair);
            const uint2 high = interleave(staged[2], staged[3], pair);
            if (piece < ROW) {
                shared.values[2 * pair * ROW + piece][g] = {low.x, high.x};
                shared.values[(2 * pair + 1) * ROW + piece][g] = {low.y, high.y};
            }
        }
        request(true, first + 32);

        u32 weights[2][4];
        float fade[2];
        const bool is_inside = !job.window && first + 32 <= start;
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            float score[8];
            float new_top = top[half];
#pragma unroll
            for (int i = 0; i < 8; ++i) {
                const int key = first + 8 * q + i;
                const bool visible =
                    is_inside || (key < length && key <= own_key[half] + ahead && own_key[half] - key < behind);
                score[i] = visible ? scores[i / 2][2 * half + i % 2] * (LOG2_E * rsqrtf(D)) : -infinity();
                new_top = fmaxf(new_top, score[i]);
            }
            new_top = lane_max<4>(new_top);
            fade[half] = fast_exp2(top[half] - new_top);
            top[half] = new_top;
            total[half] *= fade[half];
#pragma unroll
            for (float& value : score)
                total[half] += value = fast_exp2(value - new_top);
#pragma unroll
            for (int i = 0; i < 4; ++i)
                weights[half][i] = to_half_pair(score[2 * i], score[2 * i + 1]);
        }
        if (__ballot_sync(ALL_LANES, fade[0] != 1 || fade[1] != 1)) {  // rare once the maxima have settled
#pragma unroll
            for (int i = 0; i < 4 * ROW; ++i)
                sums[i / 4][i % 4] *= fade[i % 4 / 2];
        }
        __syncthreads();

#pragma unroll
        for (int n = 0; n < ROW && has_rows; ++n) {
            const uint4 value = ((const uint4*)shared.values[n * 8 + g])[q];
            mma_f16(sums[n], {weights[0][0], weights[1][0], weights[0][1], weights[1][1]}, value.x, value.y);
            mma_f16(sums[n], {weights[0][2], weights[1][2], weights[0][3], weights[1][3]}, value.z, value.w);
        }
        stage_keys();
        request(false, first + 32);
        __syncthreads();
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
        const float scale = __fdividef(1, lane_sum<4>(total[half]));
        float4* out = (float4*)(job.parts + head_of(half)) + 4 * q;
#pragma unroll
        for (int i = 0; i < ROW / 2; ++i) {  // four channels of piece 8 (i / 4) + 2q + i / 2 % 2
            auto sum = [&](int e) { return sums[(i % 2 * 4 + e) * (ROW / 8) + i / 4][2 * half + i / 2 % 2] * scale; };
            if (row_of(half) < end_row) out[i / 4 * 16 + i % 4] = {sum(0), sum(1), sum(2), sum(3)};
        }
    }
}
