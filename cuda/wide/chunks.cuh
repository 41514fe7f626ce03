// The arithmetic of a wide matmul: a warp's two chunks times N tokens.
#pragma once
#include "weights/layouts.cuh"
#if TIER < 90
#include "common/dots.cuh"
#endif

// One column's inputs for an item's tokens: their values for each pair of groups, and likewise their scales.
struct ItemInputs {
    u8* all_values;
    float2* all_scales;
    int tokens;

    // A column has all items' values first, to keep them aligned.
    DEVICE ItemInputs(const u8* column, int column_tokens, int first_token, int item_tokens)
        : all_values((u8*)column + first_token * CHUNK_WIDTH),
          all_scales((float2*)(column + column_tokens * CHUNK_WIDTH) + first_token * CHUNK_PAIRS), tokens(item_tokens) {
    }
    DEVICE u8* values(int pair, int token = 0) const { return all_values + (pair * tokens + token) * 2 * GROUP; }
    DEVICE float2* scales(int pair, int token) const { return all_scales + pair * tokens + token; }

    // Returns the place of inputs 16q + 4i..+3 of a group: as wgmma reads them, or as `add_dots` does.
    DEVICE u32& word(int token, int group, int q, int i) const {
        if (TIER >= 90) return ((u32*)values(group / 2, token))[((group % 2 * 4 + i) ^ token % 8) * 4 + q];
        return ((u32*)values(group / 2, token & ~7))[((group % 2 * 8 + token % 8) * 4 + q) * 4 + i];
    }
};
static_assert(COLUMN_TOKEN_BYTES == CHUNK_WIDTH + CHUNK_GROUPS * sizeof(float), "gpu/abi.py disagrees");

// In lane 4r + q, [n][2t + j] is row r of tile t, for token 8n + 2q + j.
template <int N> using Sums = float[N / 8][4];

// The exact sums of a group or of a pair of groups for each of those, which Hopper finds in the background.
template <int N> struct GroupDots {
    int c[N / 8][4];

    // Adds up GROUPS groups from `first` on. `bytes(tile, group)` gives their weights.
    template <int GROUPS, class Bytes> DEVICE void start(Bytes bytes, const ItemInputs& inputs, int first) {
#if TIER >= 90
        uint4 a[GROUPS][2];
#pragma unroll
        for (int i = 0; i < GROUPS; ++i) {
            const uint4 upper = bytes(0, first + i);
            const uint4 lower = bytes(1, first + i);
            a[i][0] = {upper.x, lower.x, upper.y, lower.y};
            a[i][1] = {upper.z, lower.z, upper.w, lower.w};
        }
        pin(a);
        warpgroup_begin();
        const u64 b = descriptor(described(inputs.all_values)) + first / 2 * N * 8 + first % 2 * 4;
        warpgroup_group(c, a[0], b);
        if constexpr (GROUPS > 1) warpgroup_add_group(c, a[1], b + 4);
        warpgroup_commit();
#else
#pragma unroll
        for (int group = first; group < first + GROUPS; ++group) {
            const RowOperand rows[2] = {RowOperand::of(bytes(0, group)), RowOperand::of(bytes(1, group))};
            const GroupValues* values = (const GroupValues*)inputs.values(group / 2);
#pragma unroll
            for (int n = 0; n < N / 8; ++n) {
                if (group == first) c[n][0] = c[n][1] = c[n][2] = c[n][3] = ROUNDING_OFFSET_BITS;
                add_dots<true>(c[n], rows[0], rows[1], values[2 * n + group % 2]);
            }
        }
#endif
    }
    // `later` says that another has been started since.
    DEVICE void finish(Sums<N>& dots, bool later) {
#if TIER >= 90
        warpgroup_await(c, later);
#endif
#pragma unroll
        for (int i = 0; i < N / 2; ++i) {  // Older cards are slow to convert integers.
            const int sum = c[i / 4][i % 4];
            dots[i / 4][i % 4] = TIER >= 90 ? sum : __int_as_float(sum) - ROUNDING_OFFSET;
        }
    }
};

template <int N, class Layout>
DEVICE void add_chunks(Sums<N>& sums, const u8* const (&chunks)[2], u32 lane, const ItemInputs& inputs) {
    constexpr int PARTS = Layout::SCALE_WIDTH < GROUP ? 2 : 1;  // The parts of a group that each have a scale.
    constexpr int GROUPS = Layout::IS_PAIRED ? 2 : 1;  // The groups that share one.
    constexpr int PAIR_STEPS = 2 * PARTS / GROUPS;
    constexpr int COUNT = CHUNK_PAIRS * PAIR_STEPS;
    constexpr int AHEAD = TIER >= 90;  // This many steps are started early.
    const typename Layout::WideReader readers[2] = {{chunks[0], lane}, {chunks[1], lane}};
    GroupDots<N> queue[AHEAD + 1];
    Sums<N> parts[PAIR_STEPS];  // The sums of a pair of groups.
    Sums<N> halves[2];  // The pairs are added up as `sum_quarters` does.
#pragma unroll
    for (int step = -AHEAD; step < COUNT; ++step) {
        if (const int next = step + AHEAD; next < COUNT) {
            auto bytes = [&](int tile, int group) { return readers[tile].bytes(group, next % PARTS); };
            queue[next % (AHEAD + 1)].template start<GROUPS>(bytes, inputs, next * GROUPS / PARTS);
        }
        if (step < 0) continue;
        if (TIER < 75 && PARTS > 1) __syncwarp();  // Otherwise all the inputs are loaded at once, and spilled.
        queue[step % (AHEAD + 1)].finish(parts[step % PAIR_STEPS], step + 1 < COUNT);
        if ((step + 1) % PAIR_STEPS) continue;
        const int pair = step / PAIR_STEPS;
#pragma unroll
        for (int n = 0; n < N / 8; ++n) {
            const uint4 scales = ((const uint4*)inputs.scales(pair, 8 * n))[lane % 4];
#pragma unroll
            for (int i = 0; i < 4; ++i) {
                auto group = [&](int odd) {
                    if constexpr (PARTS == 1)
                        return parts[odd][n][i];
                    else
                        return readers[i / 2].group_sum(2 * pair + odd, parts[2 * odd][n][i], parts[2 * odd + 1][n][i]);
                };
                const u32 even_scale = word_of(scales, i % 2 * 2);
                float part;
                if constexpr (Layout::IS_PAIRED)
                    part = readers[i / 2].scale(pair, parts[0][n][i], even_scale);
                else
                    part = readers[i / 2].join(pair, group(0), group(1), even_scale, word_of(scales, i % 2 * 2 + 1));
                float& half = halves[pair / 2][n][i];
                half = pair % 2 ? half + part : part;
                if (pair == CHUNK_PAIRS - 1) sums[n][i] += halves[0][n][i] + half;
            }
        }
    }
}
