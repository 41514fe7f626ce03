// Applies a matrix's adapter in a wide step, rounding exactly as `step/adapter.cuh` does.
//
// A wide step has millions of results, so the count of instructions for each sets the pace. A thread therefore uses
// each weight for several tokens, and each input for several rows.
#pragma once
#include "step/adapter.cuh"
#include "step/result.cuh"
#include "wide/gates.cuh"

static_assert(SHRINK_TOKENS == 4, "`four_lane_sums` adds up a row's sums");

// Asks L2 for this block's share of both factors. A is read next, and B after the matmul.
DEVICE void prefetch_factors(const Phase& phase) {
    const Adapter& adapter = phase.adapter;
    auto prefetch_share = [](const uint4* packets, int count) {
        const int share = (count + gridDim.x - 1) / gridDim.x;
        const int first = blockIdx.x * share;
        if (first < count) prefetch_range(packets + first, min(share, count - first) * sizeof(uint4));
    };
    prefetch_share(adapter.a, adapter.rows * (phase.matrix.width / 8));
    prefetch_share(adapter.b, phase.matrix.tiles * adapter.rank);
}

// A block multiplies SHRINK_ROWS rows of A by the inputs of SHRINK_TOKENS tokens, from the op's on.
DEVICE void shrink_rows(const WideOp& first, int first_row) {
    const Adapter& adapter = first.phase().adapter;
    const int count = first.phase().matrix.width / 8;
    const int stride = first.step().stride / sizeof(uint4);
    const uint4* rows = adapter.a + first_row * count;
    const uint4* inputs = (const uint4*)first.input();
    float sums[SHRINK_ROWS][SHRINK_TOKENS] = {};
#pragma unroll 1
    for (int at = gatherer(); at < count; at += THREADS) {
        uint4 weights[SHRINK_ROWS];
        uint4 packets[SHRINK_TOKENS];
#pragma unroll
        for (int row = 0; row < SHRINK_ROWS; ++row)
            weights[row] = __ldcg(rows + row * count + at);
#pragma unroll
        for (int token = 0; token < SHRINK_TOKENS; ++token)
            packets[token] = __ldcg(inputs + token * stride + at);
#pragma unroll
        for (int token = 0; token < SHRINK_TOKENS; ++token) {
            float x[8];
            packets[token].x &= ~1;
            unpack(packets[token], x);
#pragma unroll
            for (int row = 0; row < SHRINK_ROWS; ++row)
                add_products(sums[row][token], weights[row], x);
        }
    }
    auto& warp_sums = *(float (*)[SHRINK_TOKENS][SHRINK_ROWS][WARPS])scratch();
#pragma unroll
    for (int row = 0; row < SHRINK_ROWS; ++row)
        warp_sums[lane_id() / 8][row][warp_id()] = four_lane_sums(sums[row]);
    sync_consumers();
    const int token = warp_id() / SHRINK_ROWS;
    const int row = warp_id() % SHRINK_ROWS;
    if (token < SHRINK_TOKENS) post_shrunk(first.at(first.token + token), first_row + row, warp_sums[token][row]);
}

// A matmul with an adapter leaves its bare sums as the phase's input. A thread adds B (A x) to those of two
// neighbouring rows in each of a pair of tiles, for EXPAND_TOKENS tokens, and stores what the matmul would have.
struct Expansion {
    const Step& step;
    const Phase& phase;
    int first_token;
    int first_tile;
    int place;  // Of the first row in each tile.
    float2 added[2][EXPAND_TOKENS] = {};

    template <class T> DEVICE T* of_token(const void* buffer, int token) const {
        return (T*)((const u8*)buffer + u64(u32(first_token + token)) * u32(step.stride));
    }
    DEVICE int tile_at(int i) const { return min(first_tile + i, phase.matrix.tiles - 1); }
    DEVICE u32 row_at(int i) const { return tile_at(i) * TILE_ROWS + place; }

    DEVICE void expand() {
        const Adapter& adapter = phase.adapter;
#pragma unroll 1
        for (int first = 0; first < adapter.rank; first += RANK_UNIT) {
#pragma unroll
            for (int i = 0; i < 2; ++i) {
                const uint4* packets = packets_of_b(adapter, tile_at(i), first) + place;
                const u32* shrunk = adapter.shrunk + first_shrunk(adapter, tile_at(i)) + first;
                const uint4 weights[2] = {packets[0], packets[1]};
#pragma unroll
                for (int token = 0; token < EXPAND_TOKENS; ++token) {
                    float x[RANK_UNIT];
                    load_eight(of_token<const float>(shrunk, token), x);
                    add_products(added[i][token].x, weights[0], x);
                    add_products(added[i][token].y, weights[1], x);
                }
            }
        }
    }

    // The whole sum goes into the first split-K slice, for `add_k_slices` to finish.
    DEVICE void join_slices(int i) const {
        const u32 slice = phase.matrix.tiles * TILE_ROWS / 2;
        float2 totals[EXPAND_TOKENS];
#pragma unroll
        for (int token = 0; token < EXPAND_TOKENS; ++token) {
            const float2* sums = of_token<const float2>(phase.input, token) + row_at(i) / 2;
            const float2 parts[K_SLICES] = {sums[0], sums[slice], sums[2 * slice], sums[3 * slice]};
            totals[token].x = added[i][token].x + sum_quarters({parts[0].x, parts[1].x, parts[2].x, parts[3].x});
            totals[token].y = added[i][token].y + sum_quarters({parts[0].y, parts[1].y, parts[2].y, parts[3].y});
        }
#pragma unroll
        for (int token = 0; token < EXPAND_TOKENS; ++token) {
            float2* sums = of_token<float2>(phase.input, token) + row_at(i) / 2;
            sums[0] = totals[token];
            sums[slice] = sums[2 * slice] = sums[3 * slice] = {-0.f, -0.f};  // Adding these changes no bit.
        }
    }

    DEVICE float2 result(int i, int token) const {
        const float inverse_rms = step.inverse_rms[first_token + token];
        const float2 sums = of_token<const float2>(phase.input, token)[row_at(i) / 2];
        return {fmaf(added[i][token].x, inverse_rms, sums.x), fmaf(added[i][token].y, inverse_rms, sums.y)};
    }

    DEVICE void store_gated(const float2 (&gates)[EXPAND_TOKENS], const float2 (&ups)[EXPAND_TOKENS]) const {
        const u32 output = output_of(SWIGLU, row_at(0));
        const float2 gain = phase.gain ? ((const float2*)phase.gain)[output / 2] : float2{1, 1};
#pragma unroll
        for (int token = 0; token < EXPAND_TOKENS; ++token) {
            const u32 low = packet_bits(silu(gates[token].x) * ups[token].x * gain.x, !place);
            const u32 high = packet_bits(silu(gates[token].y) * ups[token].y * gain.y, false);
            of_token<u32>(phase.output, token)[output / 2] = __byte_perm(low, high, 0x7632);
        }
    }

    DEVICE void store_rows(int i, const float2 (&results)[EXPAND_TOKENS]) const {
        const u32 kept_bits = phase.kind == PROJECT ? ~1u : ~0u;  // The last bit is a tag.
#pragma unroll
        for (int token = 0; token < EXPAND_TOKENS; ++token)
            of_token<uint2>(phase.output, token)[row_at(i) / 2] = {__float_as_uint(results[token].x) & kept_bits,
                                                                   __float_as_uint(results[token].y) & kept_bits};
    }

    DEVICE void run() {
        const bool has_second_tile = first_tile + 1 < phase.matrix.tiles;
        expand();
        if (phase.kind == RESIDUAL) {
            join_slices(0);
            if (has_second_tile) join_slices(1);
            return;
        }
        float2 results[2][EXPAND_TOKENS];
#pragma unroll
        for (int i = 0; i < 2 * EXPAND_TOKENS; ++i)
            results[i % 2][i / 2] = result(i % 2, i / 2);
        if (phase.kind == SWIGLU) return store_gated(results[0], results[1]);
        store_rows(0, results[0]);
        if (has_second_tile) store_rows(1, results[1]);
    }
};
