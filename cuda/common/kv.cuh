// The KV cache, and the work on one head before it is stored there. A layer's keys (or values) are a plane of
// codes [KV head][position][channel], then for q8_0 and q4_0 a plane of fp16 scales, one per 32 channels.
// Kernels move pieces of 8 channels. Quantised heads are stored after a Hadamard rotation.
#pragma once
#include "common/warp.cuh"

static_assert(KV_BLOCK == 32, "a scale serves four pieces");

// It is below any score, and finite, so that a tile in which a query has no key changes nothing.
constexpr float NO_SCORE = -1e37f;

// A sequence may read its first positions from a prefix that it shares. It writes only to its tail.
DEVICE KvSegment tail_of(const Row& row) { return {row.kv, row.capacity, row.prefix_length}; }
DEVICE KvSegment segment_at(const Row& row, int position) {
    return position < row.prefix_length ? KvSegment{row.prefix, row.prefix_capacity, 0} : tail_of(row);
}

// One head's keys or values in one segment. Its pointers are to where position 0 would lie.
struct KvCache {
    u8* codes;
    u16* scales;
    int type;

    DEVICE KvCache(const Shape& shape, const AttentionLayer& layer, const KvSegment& segment, bool is_keys, int kv_head)
        : type(is_keys ? shape.key_type : shape.value_type) {
        const int row = shape.head_size / 8;
        const long long first = (long long)(kv_head * segment.capacity - segment.start) * row;
        u8* plane = segment.kv + u64(segment.capacity) * (is_keys ? layer.keys : layer.values);
        codes = plane + first * piece_bytes();
        scales = (u16*)(plane + u64(shape.kv_heads * segment.capacity) * (row * piece_bytes())) + (first >> 2);
    }
    DEVICE int piece_bytes() const { return 16 >> type; }

    DEVICE int key_bytes(const Shape& shape) const { return shape.head_size / 8 * piece_bytes(); }

    // A whole warp asks for the codes of some positions in L2.
    DEVICE void prefetch(const Shape& shape, int first, int count) const {
        prefetch_range(codes + first * key_bytes(shape), count * key_bytes(shape));
    }

    // Starts loading N pieces: `first + offset(i)` if `wanted(i)`, else zeros. A quantised piece has its scale in z.
    template <int N, class Offset, class Wanted>
    DEVICE void request(uint4 (&pieces)[N], u32 first, Offset offset, Wanted wanted) const {
        const u16* scale = scales + first / 4;  // The offsets are multiples of 4.
#pragma unroll
        for (int i = 0; i < N; ++i)
            pieces[i] = {};
        if (type == F16) {
#pragma unroll
            for (int i = 0; i < N; ++i)
                if (wanted(i)) pieces[i] = fetch((const uint4*)codes + first + offset(i));
        } else if (type == Q8_0) {
#pragma unroll
            for (int i = 0; i < N; ++i) {
                if (wanted(i)) {
                    const uint2 v = fetch((const uint2*)codes + first + offset(i));
                    pieces[i] = {v.x, v.y, fetch(scale + offset(i) / 4), 0};
                }
            }
        } else {
#pragma unroll
            for (int i = 0; i < N; ++i)
                if (wanted(i))
                    pieces[i] = {fetch((const u32*)codes + first + offset(i)), 0, fetch(scale + offset(i) / 4), 0};
        }
    }

    // Turns pieces into 8 halves each. Codes are unsigned, and land in the mantissa of 1024.
    template <int N> DEVICE void dequantise(uint4 (&pieces)[N]) const {
        constexpr u32 BASE = 0x64006400;
        if (type == Q8_0) {
#pragma unroll
            for (uint4& p : pieces) {
                auto pair = [&](u32 word, u32 which) {
                    return scale_halves(__byte_perm(word, BASE, which), BASE + 0x00800080, __byte_perm(p.z, 0, 0x1010));
                };
                p = {pair(p.x, 0x5150), pair(p.x, 0x5352), pair(p.y, 0x5150), pair(p.y, 0x5352)};
            }
        } else if (type == Q4_0) {
#pragma unroll
            for (uint4& p : pieces) {
                auto pair = [&](int shift) {
                    return scale_halves((p.x >> shift & 0x000f000f) | BASE, BASE + 0x00080008,
                                        __byte_perm(p.z, 0, 0x1010));
                };
                p = {pair(0), pair(4), pair(8), pair(12)};
            }
        }
    }

    // One warp stores a head, N channels to a lane, and gets back what readers will see.
    template <int N> DEVICE void store(int position, float (&x)[N]) const {
        const u32 first = (position * 32 + lane_id()) * N;  // The lane's first channel.
        if (type == F16) {
#pragma unroll
            for (int i = 0; i < N; i += 2) {
                const u32 pair = ((u32*)codes)[(first + i) / 2] = to_half_pair(x[i], x[i + 1]);
                x[i] = from_half(pair);
                x[i + 1] = from_half(pair >> 16);
            }
            return;
        }
        float high = x[0];
        float low = -x[0];
#pragma unroll
        for (int i = 1; i < N; ++i) {
            high = max_or_nan(high, x[i]);
            low = max_or_nan(low, -x[i]);
        }
        high = lane_max<32 / N>(high);
        low = lane_max<32 / N>(low);
        const float exact_scale =
            type == Q8_0 ? max_or_nan(high, low) * (1.f / 127) : (high > low ? -high : low) * .125f;
        const float inverse = exact_scale ? __fdividef(1, exact_scale) : 0;
        const u16 scale = to_half(exact_scale);
        if (first % 32 == 0) scales[first / 32] = scale;
        u32 bytes[N / 4] = {};
        u32 nibbles = 0;
#pragma unroll
        for (int i = 0; i < N; ++i) {
            const int code = type == Q8_0 ? int(x[i] * inverse + 128.5f) : min(15, int(x[i] * inverse + 8.5f));
            x[i] = from_half(scale) * (code - (type == Q8_0 ? 128 : 8));
            bytes[i / 4] |= code << i % 4 * 8;
            nibbles |= code << (i % 2 * 16 + (first % 8 + i) / 2 * 4);
        }
        if (N == 4) nibbles |= swap_lanes(nibbles, 1);
        if (type == Q4_0 && first % 8 == 0) ((u32*)codes)[first / 8] = nibbles;
#pragma unroll
        for (int i = 0; i < N / 4; ++i)
            if (type == Q8_0) ((u32*)codes)[first / 4 + i] = bytes[i];
    }
};

// The normalised Hadamard transform of each run of SIZE values. N of them lie in a lane, and the next N in the lane
// LANE_STEP further on.
template <int SIZE, int LANE_STEP = 1, int N> DEVICE void rotate_lanes(float (&x)[N]) {
#pragma unroll
    for (int stride = 1; stride < N; stride *= 2)
#pragma unroll
        for (int i = 0; i < N; ++i) {
            if (!(i & stride)) {
                const float a = x[i];
                const float b = x[i + stride];
                x[i] = a + b;
                x[i + stride] = a - b;
            }
        }
#pragma unroll 1
    for (int stride = LANE_STEP; stride < SIZE / N * LANE_STEP; stride *= 2)
#pragma unroll
        for (float& value : x)
            value = fmaf(lane_id() & stride ? -1 : 1, value, swap_lanes(value, stride));
#pragma unroll
    for (float& value : x)
        value *= rsqrtf(SIZE);
}

// Where a head lies in the projection: q (each head followed by its gate, if it has one), then k, then v.
DEVICE int query_stride(const Shape& shape) { return shape.head_size * (shape.gated_queries ? 2 : 1); }
DEVICE int key_start(const Shape& shape, int kv_head) {
    return shape.heads * query_stride(shape) + kv_head * shape.head_size;
}
DEVICE int value_start(const Shape& shape, int kv_head) { return key_start(shape, shape.kv_heads + kv_head); }
DEVICE int gate_of(const Shape& shape, int output) { return output + (output / shape.head_size + 1) * shape.head_size; }

constexpr float TURN_UNIT = 1.4629180793e-9f;  // 2 pi / 2^32

// Norm, RoPE and the cache's rotation for a query or key, N channels to a lane. It is set up before the input has
// arrived.
template <int N> struct HeadTransform {
    float from_self[N];  // These factors of a channel and of its RoPE partner include the norm's weights.
    float from_partner[N];
    int partner;

    DEVICE HeadTransform(const Shape& shape, const float* norm, int position) {
        const int half = shape.rope_size / 2;
        const int first = lane_id() * N;
        const bool turns = first < 2 * half;
        const bool is_low = first < half;
        partner = !turns ? lane_id() : lane_id() + (is_low ? half : -half) / N;
#pragma unroll
        for (int i = 0; i < N; ++i) {
            const u64 turn = turns ? shape.rope_turns[first + i - (is_low ? 0 : half)] : 0;
            const float angle = int(turn * position >> 32) * TURN_UNIT;
            const float gain = turns ? shape.rope_gain : 1;
            from_self[i] = __cosf(angle) * gain * norm[first + i];
            from_partner[i] = __sinf(angle) * (is_low ? -gain : gain) * norm[partner * N + i];
        }
    }
    DEVICE void apply(const Shape& shape, float (&x)[N]) const {
        float squares = 0;
#pragma unroll
        for (float value : x)
            squares += value * value;
        const float scale = rsqrtf(lane_sum(squares) * (1.f / (32 * N)) + shape.eps);
#pragma unroll
        for (int i = 0; i < N; ++i)
            x[i] = (x[i] * from_self[i] + from_lane(x[i], partner) * from_partner[i]) * scale;
        if (shape.key_type != F16) rotate_lanes<32 * N>(x);
    }
};

// Softmax ignores a shift that all keys share, and without it they round better.
template <int N> DEVICE void centre_key(const AttentionLayer& layer, int kv_head, float (&x)[N]) {
#pragma unroll
    for (int i = 0; i < N; ++i)
        if (layer.mean_keys) x[i] -= layer.mean_keys[(kv_head * 32 + lane_id()) * N + i];
}

template <int N> DEVICE void store_halves(u16* head, const float (&x)[N]) {
#pragma unroll
    for (int i = 0; i < N; i += 2)
        ((u32*)head)[(lane_id() * N + i) / 2] = to_half_pair(x[i], x[i + 1]);
}

// Channels 2i and 2i + 1 of two pieces, as (first's, second's) for each.
DEVICE uint2 interleave(uint4 first, uint4 second, int i) {
    return {__byte_perm(word_of(first, i), word_of(second, i), 0x5410),
            __byte_perm(word_of(first, i), word_of(second, i), 0x7632)};
}
