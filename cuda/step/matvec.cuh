// y = W x for one token. A block owns whole rows, its warps take chunks from the ring, and a thread adds
// up each row's chunks in order: no atomics, and the same bits whatever the grid.
#pragma once
#include "step/gates.cuh"
#include "step/pick.cuh"
#include "step/result.cuh"
#include "step/ring.cuh"

// As [chunk][row], behind the input. A block has few tiles of a wide matrix, so the two share their room well.
DEVICE float* partials(int columns) { return (float*)(activations() + (columns + 1) * ACTIVATION_BYTES); }

DEVICE GateSums* gate_sums(const Now& now) {  // for each of this block's rows
    return (GateSums*)((u8*)partials(now.phase().columns) + PARTIAL_BYTES);
}

DEVICE Slice whole_input(const Now& now) { return {(const uint4*)now.input(), now.phase().width, now.phase().columns}; }

template <int N, bool ROTATED> OP void gather_input(Now now) { gather_packets<N, ROTATED>(now, whole_input(now)); }

template <bool ROTATED> OP void gather_with_gates(Now now) {
    const GateRow first(now, blockIdx.x);
    gather_packets<GATE_PACKETS, ROTATED>(now, whole_input(now), [&](const uint4(&packets)[GATE_PACKETS]) {
        GateSums* sums = gate_sums(now);
        first.multiply(packets, *sums);
        for (int row = blockIdx.x + gridDim.x; row < gate_rows(now); row += gridDim.x)
            GateRow(now, row).multiply(packets, *++sums);
    });
}

template <bool ROTATED> DEVICE void gather(const Now& now) {
    if (now.phase().constants)
        gather_with_gates<ROTATED>(now);
    else if (now.phase().width <= MAX_HIDDEN)
        gather_input<MAX_HIDDEN / SLICE_WIDTH, ROTATED>(now);
    else
        gather_input<MAX_WIDTH / SLICE_WIDTH, ROTATED>(now);
}

// A warp's part in multiplying some tiles. Making one needs no input.
template <class Layout> struct Products {
    static constexpr int SLOT = Layout::SLOT_CHUNKS;
    static constexpr int CHUNK = Layout::CHUNK_BYTES;
    // Then one warp takes a slot, on another scheduler in each team. Else they take turns at its pairs of chunks.
    static constexpr bool IS_SMALL = SLOT < 2 * TEAM_WARPS;
    static constexpr int STRIDE = 2 * TEAM_WARPS;
    static_assert(SLOT == 2 || SLOT % STRIDE == 0, "a warp takes chunks in pairs");

    int columns;
    int chunks;
    u32 reciprocal;
    int slot_bytes;
    int own = (warp_id() + IS_SMALL * warp_id() / TEAM_WARPS) % TEAM_WARPS * 2;
    const u8* source;
    Reader reader = Reader::saved();

    DEVICE Products(const Now& now, int first_tile, int tiles)
        : columns(now.phase().columns), chunks(tiles * columns), reciprocal(now.phase().reciprocal),
          slot_bytes(TIER >= 80 ? now.step().slot_bytes : SLOT * CHUNK),
          source(Reader::source(now.step(), now.phase().weights + u64(first_tile) * columns * CHUNK) + own * CHUNK) {}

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
            const int first = reader.piece * SLOT + own;
            const u8* weights = source + reader.acquire() * slot_bytes;
#pragma unroll
            for (int at = 0; at < SLOT; at += STRIDE)
                if (first + at < chunks && (!IS_SMALL || !own)) multiply_pair(weights + at * CHUNK, first + at);
            reader.release(TEAMS);
        }
        reader.piece -= pieces;
        __syncwarp();
        Reader::saved() = reader;
    }
};

template <int N> DEVICE void add_in_order(float& sum, const float*& parts) {
#pragma unroll
    for (int i = 0; i < N; ++i, parts += TILE_ROWS)
        sum += *parts;
}

DEVICE float row_sum(int columns) {
    const float* parts = partials(columns) + threadIdx.x / TILE_ROWS * columns * TILE_ROWS + threadIdx.x % TILE_ROWS;
    float sum = 0;
#pragma unroll 1
    for (int left = columns / 8; left > 0; --left)
        add_in_order<8>(sum, parts);
    if (columns & 4) add_in_order<4>(sum, parts);
    if (columns & 2) add_in_order<2>(sum, parts);
    if (columns & 1) add_in_order<1>(sum, parts);
    return sum;
}

constexpr int INPUT_READY = 2;  // barriers
constexpr int PRODUCTS_DONE = 3;

// While the others multiply, the helper warp finds the factor that the norm before the product still owes,
// and finishes any dense gates.
OP void help_with_norms() {
    for (;;) {
        sync_with_helper<INPUT_READY>();
        const Now now = {header().helper_phase};
        if (now.index < 0) return store_state();
        *(volatile int*)&header().supplied_phase = now.index;
        const bool is_residual = now.phase().kind == RESIDUAL;
        const float scale = is_residual ? 1 : await_inverse_rms(now);
        header().inverse_rms = scale;
        const GateSums* sums = gate_sums(now);
        for (int row = blockIdx.x; now.phase().constants && row < gate_rows(now); row += gridDim.x)
            post_gate(now, row, *sums++, scale);
        signal_consumers<PRODUCTS_DONE>();
        if (is_residual) store_state();  // takes longer than the product after a delta rule
    }
}

// As many of the block's tiles as its partial sums hold, after `done` of them, and a thread's row in those.
struct Round {
    int tile;
    int tiles;
    int row;
    bool live;
    bool is_last;

    DEVICE Round(const Phase& phase, int done) {
        const Share share(phase);
        tile = share.first + done;
        tiles = min(phase.round_tiles, share.last - tile);
        is_last = tile + tiles == share.last;
        row = tile * TILE_ROWS + threadIdx.x;
        live = threadIdx.x < tiles * TILE_ROWS;
    }
};

// Returns the new count of tiles done, or 0 after the last round.
template <class Layout> OP int multiply(Now now, int done) {
    const Phase& phase = now.phase();
    float gain = 1;
    float residual = 0;
    {  // The products leave no registers to keep a round in.
        const Round round(phase, done);
        if (round.live && phase.gain) gain = fetch(phase.gain + output_of(phase.kind, round.row));
        if (round.live && phase.kind == RESIDUAL) residual = fetch(now.step().residual + round.row);
        Products<Layout> products(now, round.tile, round.tiles);
        if (!done) phase.rotation ? gather<true>(now) : gather<false>(now);  // last, so that its wait hides the rest
        sync_with_helper<INPUT_READY>();
        if (!done) now.mark(2);
        products.run();
    }
    const Round round(phase, done);
    const int kind = phase.kind;
    const int columns = round.live ? phase.columns : 0;
    const u32 tag = now.tag(phase.output_tag);
    sync_with_helper<PRODUCTS_DONE>();
    now.mark(3);

    if (warp_id() * 32 < round.tiles * TILE_ROWS)
        finish_row(now, kind, round.row, row_sum(columns) * header().inverse_rms, gain, residual, tag, round.live);
    return round.is_last ? 0 : done + round.tiles;
}

DEVICE void matvec(const Now& now) {
    const Phase& phase = now.phase();
    if (!threadIdx.x) header().helper_phase = now.index;
    int done = 0;
    do {
        with_layout(now.phase().layout, [&](auto layout) { done = multiply<decltype(layout)>(now, done); });
    } while (done);
    if (phase.kind == LOGITS) post_candidate(now);
}
