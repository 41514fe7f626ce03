// The rotation of Bonsai 2's activations, on tensor cores.
#pragma once
#include "common/warp.cuh"

// A warp's 256 outputs, for each of N packets a thread, of an unnormalised Hadamard transform of `block`
// bf16 values. Two multiplications by the 16 x 16 matrix transform 256 values and leave each in its lane;
// the rest is a signed sum of siblings. Packets from `count` on are not read, and their outputs mean nothing.
template <int N> DEVICE void hadamard(const uint4* packets, int count, int warp, int block, float (&x)[N][8]) {
    constexpr u32 NEGATE = 0x80008000;
    const int row = lane_id() / 4;
    const int siblings = block / 256;
    const int place = warp & (siblings - 1);
    const u32 ones = (row & 1 ? 0xbf803f80 : 0x3f803f80) ^ (__popc(row & lane_id() % 4 * 2) & 1 ? NEGATE : 0);
    float half_way[N][2][4] = {};
#pragma unroll 1
    for (int sibling = 0; sibling < siblings; ++sibling) {
        const u32 h = ones ^ (__popc(sibling & place) & 1 ? NEGATE : 0);
#pragma unroll
        for (int n = 0; n < N; ++n) {
            if (n == N - 1 && n * THREADS >= count) break;
            const uint4 packet = packets[(n * THREADS < count ? n * THREADS : 0) + (sibling - place) * 32];
            mma_bf16(half_way[n][0], {h, h, h, h ^ NEGATE}, packet.x, packet.y);
            mma_bf16(half_way[n][1], {h, h, h, h ^ NEGATE}, packet.z, packet.w);
        }
    }
#pragma unroll
    for (int n = 0; n < N; ++n)
#pragma unroll
        for (int i = 0; i < 4; i += 2) {
            const float (&low)[4] = half_way[n][0];
            const float (&high)[4] = half_way[n][1];
            float c[4] = {};
            mma_bf16(c, {ones, ones, ones, ones ^ NEGATE}, to_bf16_pair(low[i], low[i + 1]),
                     to_bf16_pair(high[i], high[i + 1]));
            x[n][i] = c[0];
            x[n][i + 1] = c[1];
            x[n][i + 4] = c[2];
            x[n][i + 5] = c[3];
        }
}
