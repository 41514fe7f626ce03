// y = W x for one token. A block owns whole rows, its warps take chunks from the ring, and a thread adds
// up each row's chunks in order: no atomics, and the same bits whatever the grid.
#pragma once
#include "step/adapter.cuh"
#include "step/argmax.cuh"
#include "step/gates.cuh"
#include "step/result.cuh"
#include "step/ring.cuh"

// Returns the partial sums, as [chunk][row]. They lie behind the input: a wide matrix has a large input, but a block
// has few of its tiles, so the two fit together.
DEVICE float* partials(int columns) { return (float*)(activations() + (columns + 1) * ACTIVATION_BYTES); }

DEVICE GateSums* gate_sums(const OneRowOp& op) {  // One for each of this block's gate rows.
    return (GateSums*)((u8*)partials(op.phase().matrix.columns) + PARTIAL_BYTES);
}

DEVICE Slice whole_input(const OneRowOp& op) {
    return {(const uint4*)op.input(), op.phase().matrix.width, op.phase().matrix.columns};
}

template <int N, bool ROTATED, int GATHERERS = THREADS> OP void gather_input(OneRowOp op) {
    gather_packets<N, ROTATED, GATHERERS>(op, whole_input(op));
}

template <bool ROTATED> OP void gather_with_gates(OneRowOp op) {
    const GateRow first(op, blockIdx.x);
    gather_packets<GATE_PACKETS, ROTATED>(op, whole_input(op), [&](const uint4(&packets)[GATE_PACKETS]) {
        GateSums* sums = gate_sums(op);
        first.multiply(packets, *sums);
        for (int row = blockIdx.x + gridDim.x; row < gate_rows(op); row += gridDim.x)
            GateRow(op, row).multiply(packets, *++sums);
    });
}

// The first warps have just posted, and would be the last to have their packets, so a narrow input does without them.
template <bool ROTATED> DEVICE void gather(const OneRowOp& op) {
    constexpr int GATHERERS = ROTATED ? THREADS : THREADS - 4 * 32;
    const Matrix& matrix = op.phase().matrix;
    if (op.phase().gates)
        gather_with_gates<ROTATED>(op);
    else if (matrix.width > 2 * 8 * GATHERERS)
        gather_input<MAX_WIDTH / SLICE_WIDTH, ROTATED>(op);
    else if (ROTATED || gatherer() < min(GATHERERS, matrix.columns * (CHUNK_WIDTH / 8)))
        gather_input<2, ROTATED, GATHERERS>(op);
}

// Multiplies a warp's chunks of some tiles. It is set up before the input has arrived.
template <class Layout> struct WarpMatvec {
    static constexpr int SLOT = Layout::SLOT_CHUNKS;
    static constexpr int CHUNK = Layout::CHUNK_BYTES;
    // One warp takes all of a small slot, on a different scheduler in each team. In a large slot, the team's warps
    // take turns at its pairs of chunks.
    static constexpr bool IS_SMALL = SLOT < 2 * TEAM_WARPS;
    static constexpr int STRIDE = 2 * TEAM_WARPS;
    static_assert(SLOT == 2 || SLOT % STRIDE == 0, "a warp takes chunks in pairs");

    int columns;
    int chunks;
    u32 reciprocal;
    int slot_bytes;
    int first_chunk = (warp_id() + IS_SMALL * warp_id() / TEAM_WARPS) % TEAM_WARPS * 2;
    const u8* source;
    RingReader reader = RingReader::saved();

    DEVICE WarpMatvec(const OneRowOp& op, int first_tile, int tiles)
        : columns(op.phase().matrix.columns), chunks(tiles * columns), reciprocal(op.phase().tile_split.reciprocal),
          slot_bytes(TIER >= 80 ? op.step().slot_bytes : SLOT * CHUNK),
          source(RingReader::source(op.step(), op.phase().matrix.weights + u64(first_tile) * columns * CHUNK) +
                 first_chunk * CHUNK) {}

    // A chunk past the end is computed from stale bytes and never read.
    DEVICE void multiply_pair(const u8* weights, int first) const {
        const int column = first - (first * reciprocal >> 16) * columns;
        const u8* inputs = activations() + column * ACTIVATION_BYTES;
        const float even = Layout::multiply_one(weights, inputs);
        float sum = trade(even, Layout::multiply_one(weights + CHUNK, inputs + ACTIVATION_BYTES), 1);
        sum += swap_lanes(sum, 2);
        if (lane_id() % 4 < 2) partials(columns)[(first + lane_id() % 4) * TILE_ROWS + lane_id() / 4] = sum;
    }

    DEVICE void run() {
        const int pieces = (chunks + SLOT - 1) / u32(SLOT);
        while (reader.piece < pieces) {
            const int first = reader.piece * SLOT + first_chunk;
            const u8* weights = source + reader.acquire() * slot_bytes;
#pragma unroll
            for (int at = 0; at < SLOT; at += STRIDE)
                if (first + at < chunks && (!IS_SMALL || !first_chunk)) multiply_pair(weights + at * CHUNK, first + at);
            reader.release(TEAMS);
        }
        reader.piece -= pieces;
        __syncwarp();
        RingReader::saved() = reader;
    }
};

template <int N, int SLICES> DEVICE void add_in_order(float (&slices)[SLICES], const float*& parts, int first = 0) {
#pragma unroll
    for (int i = first; i < first + N; ++i, parts += TILE_ROWS)
        slices[i % SLICES] += *parts;
}

template <int SLICES> DEVICE float row_sum(int columns) {
    const float* parts = partials(columns) + threadIdx.x / TILE_ROWS * columns * TILE_ROWS + threadIdx.x % TILE_ROWS;
    float slices[SLICES] = {};
#pragma unroll 1
    for (int left = columns / 8; left > 0; --left)
        add_in_order<8>(slices, parts);
    if (columns & 4) add_in_order<4>(slices, parts);
    if (columns & 2) add_in_order<2>(slices, parts);
    if (columns & 1) SLICES > 1 && columns & 2 ? add_in_order<1>(slices, parts, 2) : add_in_order<1>(slices, parts);
    if constexpr (SLICES > 1) return sum_quarters(slices);
    return slices[0];
}

// While the others multiply, the helper warp finds the 1 / rms of the norm before the matmul,
// and finishes any dense gates.
OP void help_with_norms() {
    for (;;) {
        sync_with_helper(INPUT_READY);
        const OneRowOp op = {{header().helper_phase}};
        if (op.index < 0) return store_state();
        *(volatile int*)&header().supplied_phase = op.index;
        const bool is_residual = op.phase().kind == RESIDUAL;
        const float scale = is_residual ? 1 : await_inverse_rms(op);
        header().inverse_rms = scale;
        const GateSums* sums = gate_sums(op);
        for (int row = blockIdx.x; op.phase().gates && row < gate_rows(op); row += gridDim.x)
            post_gate(op, row, *sums++, scale);
        signal_threads(MATMUL_DONE, THREADS + 32);
        if (is_residual) store_state();  // This takes longer than the matmul after a delta rule.
    }
}

// A round takes as many of the block's tiles as its partial sums have room for, after the first `done` tiles.
// Each thread finishes one row of the round.
struct Round {
    int tile;
    int tiles;
    int row;
    bool live;
    bool is_last;

    DEVICE Round(const Phase& phase, int done) {
        const BlockTiles block(phase);
        tile = block.first + done;
        tiles = min(phase.tile_split.round_tiles, block.last - tile);
        is_last = tile + tiles == block.last;
        row = tile * TILE_ROWS + threadIdx.x;
        live = threadIdx.x < tiles * TILE_ROWS;
    }
};

struct RoundResult {
    int done : 24;  // The block's tiles that are done, or 0 after the last round. Both fields share a register.
    int posting_warps : 8;  // See `end_phase`. It is 0 until the last round, and for the head.
};

OP float with_adapter(OneRowOp op, int row, float y) {
    float added[1] = {};
    expand(op, row, added);
    return fmaf(added[0], header().inverse_rms, y);
}

template <class Layout> OP RoundResult multiply_round(OneRowOp op, int done) {
    const Phase& phase = op.phase();
    float gain = 1;
    float residual = 0;
    {  // Multiplying leaves no registers to keep a round in.
        const Round round(phase, done);
        const float* gain_address = round.live && phase.gain ? phase.gain + output_of(phase.kind, round.row) : nullptr;
        const float* residual_address = round.live && phase.kind == RESIDUAL ? op.step().residual + round.row : nullptr;
        WarpMatvec<Layout> warp_matvec(op, round.tile, round.tiles);
        if (!done) phase.matrix.rotation ? gather<true>(op) : gather<false>(op);  // Its wait hides the work above.
        // A call waits for all loads, so these come after it.
        if (gain_address) gain = fetch(gain_address);
        if (residual_address) residual = fetch(residual_address);
        sync_with_helper(INPUT_READY);
        if (!done) op.mark(PREPARED);
        warp_matvec.run();
    }
    const Round round(phase, done);
    const OpKind kind = phase.kind;
    const int columns = round.live ? phase.matrix.columns : 0;
    const u32 tag = op.tag(phase.output_tag);
    const int posting_warps = (round.tiles * TILE_ROWS + 31) / 32u;
    const bool signals = round.is_last && kind != LOGITS;
    const bool is_adapted = HAS_ADAPTERS && phase.adapter.rank;
    finish_copies();
    sync_with_helper(MATMUL_DONE);
    op.mark(COMPUTED);

    if (warp_id() < posting_warps) {
        float y = kind == RESIDUAL ? row_sum<K_SLICES>(columns) : row_sum<1>(columns) * header().inverse_rms;
        if (signals) signal_threads(SUMS_READ, THREADS);
        if (is_adapted) y = with_adapter(op, round.row, y);
        finish_row(op, kind, round.row, y, gain, residual, tag, round.live);
    }
    return {round.is_last ? 0 : done + round.tiles, signals ? posting_warps : 0};
}

// Runs a matmul phase, and returns the number of warps that are still posting its results.
DEVICE int matvec(const OneRowOp& op) {
    if (!threadIdx.x) header().helper_phase = op.index;
    RoundResult result = {};
    do {
        with_layout(op.phase().matrix.layout,
                    [&](auto layout) { result = multiply_round<decltype(layout)>(op, result.done); });
    } while (result.done);
    if (!result.posting_warps) post_candidate(op);
    return result.posting_warps;
}
