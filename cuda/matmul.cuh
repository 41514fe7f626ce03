// Y = W X for a prompt's tokens, in bf16, from the same packed weights as decoding.
//
// A warp takes two tiles (a gate and an up tile, where they alternate) and unpacks them in registers into
// mma fragments, scale included. They are stored as [stage][token][64 inputs], with the inputs in the
// order that lanes meet their codes, and a row's 16-byte pieces swizzled as wgmma reads them. One warp
// copies the stages into shared memory; tier 70 reads them from VRAM.
#pragma once
#include "layouts.cuh"

static_assert(STAGE_ROW_BYTES == 64 * sizeof(u16), "wgmma's swizzle needs rows of this size");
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
    ((uint4*)(tiles + (u64(target) * PREFILL_TOKENS + token) * STAGE_ROW_BYTES))[lane % 8] =
        ((const uint4*)spare)[lane];
    __syncwarp();
}

template <int N> DEVICE void multiply_stage(float (&c)[N / 8][4], const uint4 (&a)[4], const u8* stage) {
#ifdef WARPGROUP_MMA
    warpgroup_mma<N>(c, a, stage);
#else
#pragma unroll
    for (int half = 0; half < 2; ++half)
#pragma unroll
        for (int n = 0; n < N / 8; ++n) {
            const uint4 b = load_matrices([&](int token, int piece) {
                return stage + token * STAGE_ROW_BYTES + ((4 * half + piece) ^ token) * 16 + n * 8 * STAGE_ROW_BYTES;
            });
            mma_bf16(c[n], a[2 * half], b.x, b.y);
            mma_bf16(c[n], a[2 * half + 1], b.z, b.w);
        }
#endif
}

// A block's piece of the work: all segments of the inputs, or one. Blocks that run together share their weights.
// A matrix's segments do not depend on the count of tokens, so neither do the bits of its results.
template <int N> struct Unit {
    int token;
    int tile;
    int share;
    int first;  // these two count chunks
    int last;

    static DEVICE int count(const Prefill& job) { return (job.tokens + N - 1) / N * job.shares * row_blocks(job); }
    static DEVICE int start_of(const Prefill& job, int segment) { return job.phase.columns * segment / job.segments; }
    static DEVICE int row_blocks(const Prefill& job) {
        return (job.phase.rows / TILE_ROWS + 2 * MATMUL_WARPS - 1) / (2 * MATMUL_WARPS);
    }
    DEVICE Unit(const Prefill& job, int index) {
        const int token_blocks = (job.tokens + N - 1) / N;
        const int rest = index / token_blocks;
        token = index % token_blocks * N;
        tile = rest % row_blocks(job) * 2 * MATMUL_WARPS;
        share = rest / row_blocks(job);
        first = start_of(job, share);
        last = job.shares > 1 ? start_of(job, share + 1) : job.phase.columns;
    }
    DEVICE const u8* stage(const Prefill& job, int index) const {
        return job.tiles + (u64(index) * PREFILL_TOKENS + token) * STAGE_ROW_BYTES;
    }
};

struct StageRing {
    u64 full[MATMUL_STAGES];
    u64 empty[MATMUL_STAGES];
    DEVICE u8* slot(int index, int tokens) {
        return (u8*)this + MATMUL_HEADER_BYTES + index * tokens * STAGE_ROW_BYTES;
    }
};

static_assert(sizeof(StageRing) <= MATMUL_HEADER_BYTES, "the stages would overlap");

template <int N>
DEVICE void store_results(const Prefill& job, const Unit<N>& unit, int tile, const float (&c)[N / 8][4]) {
    const int kind = job.phase.kind;
    const int tiles = job.phase.rows / TILE_ROWS;
    const int token = unit.token + lane_id() % 4 * 2;
    const int stride = kind == RESIDUAL ? job.phase.rows : job.stride;
    const int left = tile < tiles ? job.tokens - token : 0;
    float* out = kind == RESIDUAL ? job.parts + u64(unit.share) * job.tokens * stride : job.wide;
    out += u64(token) * stride + (kind == SWIGLU ? tile / 2 : tile) * TILE_ROWS + lane_id() / 4;
#pragma unroll
    for (int i = 0; i < N / 4; out += i++ % 2 ? 7 * stride : stride) {
        const bool live = i / 2 * 8 + i % 2 < left;
        const float first = c[i / 2][i % 2];
        const float second = c[i / 2][2 + i % 2];
        if (live) out[0] = kind == SWIGLU ? silu(first) * second : first;
        if (live && kind != SWIGLU && tile + 1 < tiles) out[TILE_ROWS] = second;
    }
}

// A block that takes all segments keeps their running total here: registers have no room for it.
template <int N> struct Totals {
    static constexpr int STRIDE = MATMUL_WARPS * 32;
    float4* own;

    DEVICE Totals(const Prefill& job, StageRing& ring)
        : own((job.totals ? job.totals + blockIdx.x * (N / 8 * STRIDE) : (float4*)ring.slot(MATMUL_STAGES, N)) +
              threadIdx.x) {}
    DEVICE void add_to(float (&c)[N / 8][4]) const {
#pragma unroll
        for (int n = 0; n < N / 8; ++n) {
            const float4 total = own[n * STRIDE];
            c[n][0] += total.x;
            c[n][1] += total.y;
            c[n][2] += total.z;
            c[n][3] += total.w;
        }
    }
    DEVICE void keep(const float (&c)[N / 8][4]) const {
#pragma unroll
        for (int n = 0; n < N / 8; ++n)
            own[n * STRIDE] = {c[n][0], c[n][1], c[n][2], c[n][3]};
    }
};

template <int N, class Layout> DEVICE void multiply_units(const Prefill& job, StageRing& ring) {
    Cursor at = {0, 0};
    for (int index = blockIdx.x; index < Unit<N>::count(job); index += gridDim.x) {
        const Unit<N> unit(job, index);
        const int tile = unit.tile + 2 * warp_id();
        typename Layout::PromptReader readers[2];
#pragma unroll
        for (int r = 0; r < 2; ++r) {
            readers[r].tile = job.phase.weights + u64(min(tile + r, job.phase.rows / TILE_ROWS - 1)) *
                                                      job.phase.columns * Layout::CHUNK_BYTES;
            readers[r].start(2 * unit.first);
        }
        for (int segment = unit.share + 1, half = 2 * unit.first; half < 2 * unit.last; ++segment) {
            float c[N / 8][4] = {};
#pragma unroll 1
            for (const int end = 2 * Unit<N>::start_of(job, segment); half < end; ++half) {
                const int next = min(half + 1, 2 * unit.last - 1);
                const int ahead = half / 2 + 2;
                if (ahead < unit.last)
                    prefetch_lines<16>((lane_id() < 16 ? readers[0].tile : readers[1].tile) +
                                           ahead * Layout::CHUNK_BYTES,
                                       Layout::CHUNK_BYTES);
#pragma unroll
                for (auto& reader : readers)
                    reader.advance(next);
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
            if (segment > unit.share + 1) Totals<N>(job, ring).add_to(c);
            if (half < 2 * unit.last)
                Totals<N>(job, ring).keep(c);
            else
                store_results(job, unit, tile, c);
        }
    }
}

template <int N, class Layout> DEVICE void matmul(const Prefill& job) {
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
                copy_async<false>(ring.slot(at.slot, N), unit.stage(job, stage), N * STAGE_ROW_BYTES,
                                  ring.full + at.slot);
            }
        }
        finish_copies();
    }
#endif
    if (warp_id() == MATMUL_WARPS) return;
    multiply_units<N, Layout>(job, ring);
}
