// A drafter's matmul for a few tokens, whose time goes into waiting for VRAM. Prefill's matmul would leave most of the
// card idle, so here a small block takes one pair of tiles and STEP_ROWS tokens, with a decode step's int8 arithmetic.
#pragma once
#include "prompt/prepare.cuh"

// A chunk's inputs for STEP_ROWS tokens, as `multiply_many` takes them.
struct ChunkInputs {
    uint2 values[CHUNK_GROUPS][STEP_ROWS][GROUP / 8];
    uint2 groups[CHUNK_GROUPS][STEP_ROWS];

    static DEVICE ChunkInputs* of(u8* inputs, const Matrix& matrix, int token) {
        return (ChunkInputs*)inputs + token / STEP_ROWS * matrix.columns;
    }
};

// Quantises a prepared token into `ChunkInputs`, and returns the token's scale.
DEVICE float store_chunks(const PrepareArgs& args, int token, PrepareScratch& shared) {
    ChunkInputs* chunks = ChunkInputs::of(args.inputs, args.matrix, token);
    const int group = threadIdx.x / 8 % CHUNK_GROUPS;
    const int shift = group & args.matrix.shift_mask;
#pragma unroll 3
    for (int i = threadIdx.x; i < args.matrix.columns * CHUNK_WIDTH / 8; i += FEW_PREPARE_THREADS) {
        float x[8];
        unpack(shared.packets[i], x);
        const Quantised quantised = quantise(x, unshifting_gain(shift), shift);
        u32 offset;
        with_drafters_layout(args.matrix.layout,
                             [&](auto layout) { offset = layout.many_offset(quantised.group.offset); });
        const int place = args.matrix.layout == FourBit::ID ? FourBit::packet_place(i % 8) : i % 8;
        chunks[i / 64].values[group][token % STEP_ROWS][place] = quantised.values;
        if (i % 8 == 0)
            chunks[i / 64].groups[group][token % STEP_ROWS] = {__float_as_uint(quantised.group.scale), offset};
    }
    return 1;
}

// The warps take turns at the columns. Blocks that share their weights run side by side.
template <class Layout> DEVICE void multiply_few(const MatmulArgs& args) {
    const Matrix& matrix = args.matrix;
    const int token_blocks = (args.tokens + STEP_ROWS - 1) / STEP_ROWS;
    const int token = blockIdx.x % token_blocks * STEP_ROWS;
    const int tile = blockIdx.x / token_blocks * 2;
    const int warps = blockDim.x / 32;
    auto tile_at = [&](int index) { return args.listed_tiles ? args.listed_tiles[index] : index; };
    const int tiles[2] = {tile_at(tile), tile_at(min(tile + 1, matrix.tiles - 1))};
    auto chunk = [&](int i, int column) {
        return matrix.weights + u64(tiles[i] * matrix.columns + column) * Layout::CHUNK_BYTES;
    };
    auto prefetch_column = [&](int column) {
        if (column >= matrix.columns) return;
        prefetch_range(chunk(0, column), Layout::CHUNK_BYTES);
        prefetch_range(chunk(1, column), Layout::CHUNK_BYTES);
    };
    prefetch_column(warp_id());  // The weights need not wait for the last kernel.
    await_last_kernel();
    float4 sums = {};
#pragma unroll 1
    for (int column = warp_id(); column < matrix.columns; column += warps) {
        // On many other cards, the warps' next columns would overflow L2. On Hopper, asking for more is slower.
        if (TIER >= 90) prefetch_column(column + warps);
        const ChunkInputs& inputs = ChunkInputs::of(args.inputs, matrix, token)[column];
        uint4 x[CHUNK_GROUPS];
#pragma unroll
        for (int group = 0; group < CHUNK_GROUPS; ++group)
            x[group] = ((const uint4*)inputs.values[group])[lane_id()];
        const float4 part = Layout::multiply_many({chunk(0, column), chunk(1, column)}, lane_id(), x,
                                                  (const uint4*)inputs.groups + lane_id() % 4);
        sums = {sums.x + part.x, sums.y + part.y, sums.z + part.z, sums.w + part.w};
    }
    float4* all = (float4*)shared_memory() + threadIdx.x;
    *all = sums;
    __syncthreads();
    if (warp_id()) return;
    PairSums<STEP_ROWS> c = {};
    for (int warp = 0; warp < warps; ++warp) {
#pragma unroll
        for (int i = 0; i < 4; ++i)
            c[0][i] += (&all[32 * warp].x)[i];
    }
    apply_token_scales<STEP_ROWS>(args, token, c);
    store_results<STEP_ROWS>(args, token, 0, tile, c);
}
