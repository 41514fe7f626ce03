// Y = W X for a batch of tokens, in bf16, from the same packed weights as decoding.
//
// A warp takes two tiles (a gate and an up tile, where they alternate) and unpacks them in registers into
// mma fragments, scale included. The batch is stored as [stage][token][64 inputs], with the inputs in the
// order that lanes meet their codes, and a row's 16-byte pieces swizzled as wgmma reads them. One warp
// streams the stages into shared memory; tier 70 reads them from VRAM.
#pragma once
#include "packs.cuh"

constexpr int STAGE_ROW = 128;
constexpr int CHUNK_STAGES = CHUNK_WIDTH / 64;

// A warp stores 256 inputs of a token, 8 to a lane, through 512 bytes of shared memory.
DEVICE void store_inputs(u8* tiles, int token, int first, const float (&x)[8], u32* spare) {
    const int lane = lane_id();
    const int stage = lane % 2 * 2 + lane / 16;
    const int odd_group = lane / 8 % 2;
    const int q = lane / 2 % 4;
#pragma unroll
    for (int i = 0; i < 4; ++i)
        spare[stage * 32 + ((i / 2 * 4 + odd_group * 2 + i % 2) ^ token % 8) * 4 + q] =
            to_bf16_pair(x[2 * i], x[2 * i + 1]);
    __syncwarp();
    const int target = first / CHUNK_WIDTH * CHUNK_STAGES + lane / 16 * 4 + first / 256 % 2 * 2 + lane / 8 % 2;
    ((uint4*)(tiles + (u64(target) * BATCH + token) * STAGE_ROW))[lane % 8] = ((const uint4*)spare)[lane];
    __syncwarp();
}

template <int N> DEVICE void multiply_stage(float (&c)[N / 8][4], const uint4 (&a)[4], const u8* stage) {
#ifdef WARPGROUP_MMA
    warpgroup_mma<N>(c, a, stage);
#else
    const int g = lane_id() / 4;
    const u32* row = (const u32*)(stage + g * STAGE_ROW) + lane_id() % 4;
#pragma unroll
    for (int i = 0; i < 4; ++i)
#pragma unroll
        for (int n = 0; n < N / 8; ++n)
            mma_bf16(c[n], a[i], row[n * 256 + (2 * i ^ g) * 4], row[n * 256 + ((2 * i + 1) ^ g) * 4]);
#endif
}

// A block's piece of the work. Blocks that run together share their weights.
template <int N> struct Unit {
    int token;  // the last two count chunks
    int tile;
    int share;
    int first;
    int last;

    static DEVICE int count(const Batch& job) { return (job.tokens + N - 1) / N * job.shares * row_blocks(job); }
    static DEVICE int row_blocks(const Batch& job) {
        return (job.phase.rows / TILE_ROWS + 2 * MATMUL_WARPS - 1) / (2 * MATMUL_WARPS);
    }
    DEVICE Unit(const Batch& job, int index) {
        const int token_blocks = (job.tokens + N - 1) / N;
        const int rest = index / token_blocks;
        token = index % token_blocks * N;
        tile = rest % row_blocks(job) * 2 * MATMUL_WARPS;
        share = rest / row_blocks(job);
        first = job.phase.columns * share / job.shares;
        last = job.phase.columns * (share + 1) / job.shares;
    }
    DEVICE const u8* stage(const Batch& job, int index) const {
        return job.tiles + (u64(index) * BATCH + token) * STAGE_ROW;
    }
};

struct StageRing {
    u64 full[MATMUL_STAGES];
    u64 empty[MATMUL_STAGES];
    DEVICE u8* slot(int index, int tokens) { return (u8*)this + 1024 + index * tokens * STAGE_ROW; }
};

// One tile's share of a warp's weights. A lane's codes for four stages, half a chunk, come in one load.
template <int LAYOUT> struct TileReader {
    static constexpr int CHUNK = chunk_bytes(LAYOUT);
    const u8* tile;
    uint4 words;
    uint4 scales;
    uint4 next_words;
    uint4 next_scales;

    DEVICE void request(u32 half) {
        const u8* chunk = tile + half / 2 * CHUNK;
        if (LAYOUT != BINARY)
            next_words = fetch((const uint4*)chunk + half % 2 * 32 + lane_id());
        else
            (uint2&)next_words = fetch((const uint2*)chunk + 2 * lane_id() + half % 2);
        if (LAYOUT == TERNARY_G64)
            next_scales = fetch((const uint4*)(chunk + code_bytes(LAYOUT)) + lane_id() / 4);
        else
            (uint2&)next_scales = fetch((const uint2*)(chunk + code_bytes(LAYOUT)) + lane_id() / 4);
    }
    DEVICE void advance() {
        words = LAYOUT == BINARY ? uint4{next_words.x, next_words.x >> 1, next_words.y, next_words.y >> 1} : next_words;
        scales = next_scales;
    }

    // A byte permute looks two codes up in a table of the four weights that they can stand for.
    DEVICE void unpack(u32 (&pairs)[4][2]) {
        u32 table[2][2];
#pragma unroll
        for (int odd = 0; odd < 2; ++odd) {
            const float d = from_half(odd && LAYOUT == TERNARY_G64 ? scales.x >> 16 : scales.x);
            table[odd][0] = to_bf16_pair(-d, LAYOUT == BINARY ? d : 0);
            table[odd][1] = to_bf16_pair(d, 2 * d);
        }
        const u32 codes[4] = {words.x, words.y, words.z, words.w};
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const u32 selector = (codes[i] & (LAYOUT == BINARY ? 0x01010101 : 0x03030303)) * 0x22 + 0x10101010;
            pairs[i][0] = permute(table[i % 2][0], table[i % 2][1], selector);
            pairs[i][1] = permute(table[i % 2][0], table[i % 2][1], selector >> 16);
        }
        words = {words.x >> 2, words.y >> 2, words.z >> 2, words.w >> 2};
        scales = LAYOUT == TERNARY_G64 ? uint4{scales.y, scales.z, scales.w, 0}
                                       : uint4{__byte_perm(scales.x, scales.y, 0x5432), scales.y >> 16, 0, 0};
    }
};

template <int N>
DEVICE void store_results(const Batch& job, const Unit<N>& unit, int tile, const float (&c)[N / 8][4]) {
    const int kind = job.phase.kind;
    const int tiles = job.phase.rows / TILE_ROWS;
    const int token = unit.token + lane_id() % 4 * 2;
    const int stride = kind == RESIDUAL ? job.phase.rows : job.stride;
    const int left = tile < tiles ? job.tokens - token : 0;
    float* out = kind == RESIDUAL ? job.parts + u64(unit.share) * job.tokens * stride : job.wide;
    out += u64(token) * stride + (kind == SWIGLU ? tile / 2 : tile) * TILE_ROWS + lane_id() / 4;
#pragma unroll
    for (int i = 0; i < N / 4; out += i++ % 2 ? 7 * stride : stride) {
        const int offset = i / 2 * 8 + i % 2;
        const float first = c[i / 2][i % 2];
        const float second = c[i / 2][2 + i % 2];
        if (offset < left) out[0] = kind == SWIGLU ? silu(first) * second : first;
        if (offset < left && kind != SWIGLU && tile + 1 < tiles) out[TILE_ROWS] = second;
    }
}

template <int N, int LAYOUT> DEVICE void multiply_units(const Batch& job, StageRing& ring) {
    Cursor at = {0, 0};
    for (int index = blockIdx.x; index < Unit<N>::count(job); index += gridDim.x) {
        const Unit<N> unit(job, index);
        const int tile = unit.tile + 2 * warp_id();
        TileReader<LAYOUT> readers[2];
#pragma unroll
        for (int r = 0; r < 2; ++r) {
            readers[r].tile = job.phase.weights + u64(min(tile + r, job.phase.rows / TILE_ROWS - 1)) *
                                                      job.phase.columns * chunk_bytes(LAYOUT);
            readers[r].request(2 * unit.first);
        }
        float c[N / 8][4] = {};
#pragma unroll 1
        for (int half = 2 * unit.first; half < 2 * unit.last; ++half) {
            const int next = min(half + 1, 2 * unit.last - 1);
            const int ahead = half / 2 + 2;
            const int line = lane_id() % 16 * 128;
            if (ahead < unit.last && line < chunk_bytes(LAYOUT) + 64)
                prefetch_line((lane_id() < 16 ? readers[0].tile : readers[1].tile) + ahead * chunk_bytes(LAYOUT) +
                              line);
#pragma unroll
            for (auto& reader : readers) {
                reader.advance();
                reader.request(next);
            }
#pragma unroll(TIER >= 90 ? 4 : 1)
            for (int stage = 0; stage < 4; ++stage) {
                u32 pairs[2][4][2];
#pragma unroll
                for (int r = 0; r < 2; ++r)
                    readers[r].unpack(pairs[r]);
                uint4 a[4];
#pragma unroll
                for (int i = 0; i < 4; ++i)
                    a[i] = {pairs[0][i][0], pairs[1][i][0], pairs[0][i][1], pairs[1][i][1]};
#if TIER >= 80
                barrier_wait(ring.full + at.slot, at.lap);
                __syncwarp();
                multiply_stage<N>(c, a, ring.slot(at.slot, N));
                __syncwarp();
                if (!lane_id()) barrier_arrive(ring.empty + at.slot);
                at.advance(1, MATMUL_STAGES);
#else
                multiply_stage<N>(c, a, unit.stage(job, 4 * half + stage));
#endif
            }
        }
        store_results(job, unit, tile, c);
    }
}

template <int N> DEVICE void matmul(const Batch& job) {
    StageRing& ring = *(StageRing*)shared_memory();
#if TIER >= 80
    if (threadIdx.x < MATMUL_STAGES) {
        barrier_init(ring.full + threadIdx.x, COPY_LANES);
        barrier_init(ring.empty + threadIdx.x, MATMUL_WARPS);
    }
    __syncthreads();
    if (warp_id() == MATMUL_WARPS && is_copying_lane()) {
        Cursor at = {0, 0};
        for (int index = blockIdx.x; index < Unit<N>::count(job); index += gridDim.x) {
            const Unit<N> unit(job, index);
            for (int stage = unit.first * CHUNK_STAGES; stage < unit.last * CHUNK_STAGES;
                 ++stage, at.advance(1, MATMUL_STAGES)) {
                barrier_wait(ring.empty + at.slot, at.lap ^ 1);
                copy_async<false>(ring.slot(at.slot, N), unit.stage(job, stage), N * STAGE_ROW, ring.full + at.slot);
            }
        }
        finish_copies();
    }
#endif
    if (warp_id() == MATMUL_WARPS) return;
    if (job.step.layout == TERNARY)
        multiply_units<N, TERNARY>(job, ring);
    else if (job.step.layout == BINARY)
        multiply_units<N, BINARY>(job, ring);
    else
        multiply_units<N, TERNARY_G64>(job, ring);
}
