// The start of every product: wait for the input, rotate it if the model asks, and quantise it to int8
// in shared memory. A thread takes packets of 8 values, so 8 lanes make a group and a warp 256 inputs.
#pragma once
#include "handoff.cuh"
#include "packs.cuh"

DEVICE u8* activations() { return scratch() + PARTIAL_BYTES; }

struct Quantised {
    uint2 values;
    GroupScale group;
};

DEVICE Quantised quantise(const float (&x)[8], float gain, int shift) {
    float top = 1e-30f;
#pragma unroll
    for (int i = 0; i < 8; ++i) top = max_or_nan(top, fabsf(x[i]));
    top = lane_max<8>(top);
    const float inverse = __fdividef(127, top);
    auto byte = [&](int i) { return __float_as_uint(fmaf(x[i], inverse, 12582912.f)); };  // rounds into the low byte
    auto word = [&](int i) { return __byte_perm(__byte_perm(byte(i), byte(i + 1), 0x40), __byte_perm(byte(i + 2), byte(i + 3), 0x40), 0x5410); };
    const uint2 values = {word(0), word(4)};
    const int sum = lane_sum<8>(dp4a_u8_s8(0x01010101, values.x, dp4a_u8_s8(0x01010101, values.y, 0)));
    return {values, {top * gain, -sum * (1 << shift)}};
}

// This warp's 256 outputs of an unnormalised Hadamard transform of `block` values. Two products with the
// 16 x 16 matrix transform 256 values and leave each in its lane; the rest is a signed sum of siblings.
DEVICE void hadamard(const uint4* packets, int index, int block, float (&x)[8]) {
    constexpr u32 NEGATE = 0x80008000;
    const int row = lane_id() / 4, siblings = block / 256, own = index / 32 & (siblings - 1);
    const u32 ones = (row & 1 ? 0xbf803f80 : 0x3f803f80) ^ (__popc(row & lane_id() % 4 * 2) & 1 ? NEGATE : 0);
    float half_way[2][4] = {};
#pragma unroll 1
    for (int sibling = 0; sibling < siblings; ++sibling) {
        const uint4 packet = packets[index + (sibling - own) * 32];
        const u32 h = ones ^ (__popc(sibling & own) & 1 ? NEGATE : 0);
        mma_bf16(half_way[0], {h, h, h, h ^ NEGATE}, packet.x, packet.y);
        mma_bf16(half_way[1], {h, h, h, h ^ NEGATE}, packet.z, packet.w);
    }
#pragma unroll
    for (int i = 0; i < 4; i += 2) {
        float c[4] = {};
        mma_bf16(c, {ones, ones, ones, ones ^ NEGATE}, to_bf16_pair(half_way[0][i], half_way[0][i + 1]),
                 to_bf16_pair(half_way[1][i], half_way[1][i + 1]));
        x[i] = c[0], x[i + 1] = c[1], x[i + 4] = c[2], x[i + 5] = c[3];
    }
}

// For inputs of at most N packets a thread.
template <int N> OP void gather(Now now) {
    const Phase& phase = now.phase();
    const uint4* input = (const uint4*)phase.input + threadIdx.x;
    const int count = phase.width / 8 - threadIdx.x, rotation = phase.rotation;
    const u32 tag = now.tag(phase.input_tag);
    const int warp_count = phase.columns * (CHUNK_WIDTH / 8) - warp_id() * 32;  // the last chunk is padded with zeros

    if (now.step().tune0 >> phase.kind & 1) {
        if (!threadIdx.x) for (Patience patience; stale(peek((const u32*)(input + blockIdx.x * 5 % count)), tag); patience.spend()) {}
        sync_consumers();
    }
    uint4 packets[N];
#pragma unroll
    for (int i = 0; i < N; ++i) packets[i] = i * THREADS < count ? peek(input + i * THREADS) : uint4{tag, 0, 0, 0};
    for (Patience patience;; patience.spend()) {
        u32 wrong = 0;
#pragma unroll
        for (int i = 0; i < N; ++i) wrong |= packets[i].x ^ tag;
        if (!(wrong & 1)) break;
        if (now.step().tune1) __nanosleep(now.step().tune1);
#pragma unroll
        for (int i = 0; i < N; ++i)
            if (stale(packets[i].x, tag)) packets[i] = peek(input + i * THREADS);
    }
#pragma unroll
    for (int i = 0; i < N; ++i) packets[i].x &= ~1;
    __syncwarp();
    now.mark(1);

    const int group = threadIdx.x / 8 % 8, shift = code_shift(now.step().layout, group);
    const float gain = __uint_as_float((127 - shift) << 23) * (1.f / 127);
    auto store = [&](int i, Quantised quantised) {
        u8* target = activations() + (threadIdx.x / 64 + i * (THREADS / 64)) * ACTIVATION_BYTES;
        ((uint2*)target)[threadIdx.x % 64] = quantised.values;
        if (threadIdx.x % 8 == 0) ((GroupScale*)(target + CHUNK_WIDTH))[group] = quantised.group;
    };
    // Branches would keep the packets from overlapping, so only the last is ever skipped.
    const bool has_last = (N - 1) * THREADS < warp_count;
    Quantised results[N] = {};
    float x[8];
    if (rotation) {
        uint4* staged = (uint4*)scratch();
#pragma unroll
        for (int i = 0; i < N; ++i)
            if (i * THREADS < warp_count) staged[threadIdx.x + i * THREADS] = packets[i];
        sync_consumers();
#pragma unroll
        for (int i = 0; i < N; ++i) {
            if (i * THREADS >= warp_count) continue;
            hadamard(staged, threadIdx.x + i * THREADS, rotation, x);
            results[i] = quantise(x, gain * rsqrtf(rotation), shift);
        }
        sync_consumers();  // the results overwrite the staged packets
    } else {
#pragma unroll
        for (int i = 0; i < N; ++i) {
            if (i == N - 1 && !has_last) continue;
            unpack(packets[i], x);
            results[i] = quantise(x, gain, shift);
        }
    }
#pragma unroll
    for (int i = 0; i < N; ++i)
        if (i * THREADS < warp_count) store(i, results[i]);
}
