// y = W x for up to 8 tokens, rounding exactly as `matvec.cuh` does for one.
//
// A column warp keeps one chunk's worth of all tokens' inputs in registers, and goes down that column of the
// block's tiles, a pair at a time. Wide matrices take several windows of columns. It leaves its sums in the
// ring's slot, over the weights that they came from. The summing warps add them up, two tokens to a warp, and
// free the slot.
#pragma once
#include "step/adapter.cuh"
#include "step/gather.cuh"
#include "step/result.cuh"
#include "step/ring.cuh"

static_assert(STEP_ROWS == 8 && WARPS - COLUMN_WARPS == 4, "the tokens are an mma's columns");
constexpr int ROUND_PAIRS = 4;
constexpr int ROUND_TILES = 2 * ROUND_PAIRS;  // The sums of these tiles stay in registers from window to window.

static_assert(COLUMN_WARPS % K_SLICES == 0, "a warp's columns belong to one split-K slice");
DEVICE int window_width(int columns) { return min(columns, COLUMN_WARPS); }

// Whether a layout's weights come through the ring. If not, its slots carry only the sums.
DEVICE constexpr bool is_in_ring(int chunk_bytes) { return TIER >= 80 && chunk_bytes <= MAX_WINDOW_CHUNK_BYTES; }
DEVICE constexpr int column_stride(int chunk_bytes) { return is_in_ring(chunk_bytes) ? chunk_bytes : COLUMN_SUM_BYTES; }

// The order in which the ring brings a block's weights: by round, then window, then pair of tiles. Each tile has half
// of the slot.
struct Windows {
    using Op = MultiRowOp;
    static constexpr int COPIES = 2;
    static constexpr int FEEDERS = 1;
    static constexpr bool WRITES_SLOTS = true;
    static constexpr bool PREFETCHES_CACHE = false;
    static constexpr bool LOOKS_AHEAD = true;

    static DEVICE int key(const Phase& phase) { return phase.matrix.columns; }
    static DEVICE int piece_chunks(const Phase& phase) {
        return window_width(max(phase.matrix.columns, 1)) * (is_in_ring(phase.matrix.chunk_bytes) ? 1 : -1);
    }
    template <class Copy> static DEVICE void cut(int bytes, int tile, int piece, Copy copy) {
        constexpr int LEAST = 16;  // A copy of this many bytes only serves to count as an arrival.
        const int window = max(piece, -piece);
        for (int round = 0; round < bytes; round += ROUND_TILES * tile) {
            for (int start = 0; start < tile; start += window)
#pragma unroll 1
                for (int at = round, end = min(round + ROUND_TILES * tile, bytes); at < end; at += 2 * tile) {
                    const int size = piece < 0 ? LEAST : min(window, tile - start);
                    const bool is_pair = at + tile < end;
                    copy({{at + start, size}, {at + start + is_pair * tile, is_pair ? size : LEAST}});
                }
        }
    }
};

// A matmul's input for all tokens, in packets of three words and a tag. Lane q of a token gets 36 words for each
// column: its 16 inputs of each group, then the GroupScales of groups 2q and 2q + 1.
struct QuantisedInput {
    uint4 inverse_rms[STEP_ROWS];
    uint4 packets[MAX_WIDTH / CHUNK_WIDTH][COLUMN_PACKETS][STEP_ROWS][4];

    // Matmuls take turns at two of these, so that a slow block can still read the last.
    static DEVICE QuantisedInput& of(const MultiRowOp& op) {
        return ((QuantisedInput*)op.step().quantised)[op.phase().kind == RESIDUAL];
    }
    static DEVICE u32 tag(const MultiRowOp& op) { return op.index + 1; }

    // Posts one of a column's packets, from what `gather` left for it.
    DEVICE void post_part(const MultiRowOp& op, int column, int place, const u32* activations) {
        const int q = place % 4;
        auto word = [&](int i) {
            const int index = place / 4 * 3 + i;
            return activations[index / 4 * 16 + 4 * q + index % 4];
        };
        post(&packets[column][place / 4][op.token][q], {word(0), word(1), word(2), tag(op)});
    }

    DEVICE void await_column(const MultiRowOp& op, int column, bool is_early, uint4 (&words)[CHUNK_GROUPS + 1]) const {
        const uint4* source = &packets[column][0][min(lane_id() / 4, op.step().tokens - 1)][lane_id() % 4];
        // Polls slow the stores that they wait for, so they go to one packet.
        for (SpinLimit spins; is_early && peek(&source->w) != tag(op);)
            spins.count();
        __syncwarp();
        uint4 loaded[COLUMN_PACKETS];
        for (SpinLimit spins;; spins.count()) {
            u32 wrong = 0;
#pragma unroll
            for (int i = 0; i < COLUMN_PACKETS; ++i)
                loaded[i] = peek(source + i * STEP_ROWS * 4);
#pragma unroll
            for (const uint4& packet : loaded)
                wrong |= packet.w ^ tag(op);
            if (!__ballot_sync(ALL_LANES, wrong)) break;
        }
        auto word = [&](int i) { return word_of(loaded[i / 3], i % 3); };
#pragma unroll
        for (int i = 0; i <= CHUNK_GROUPS; ++i)
            words[i] = {word(4 * i), word(4 * i + 1), word(4 * i + 2), word(4 * i + 3)};
    }

    DEVICE float await_inverse_rms(const MultiRowOp& op, int token) const {
        uint4 packet;
        for (SpinLimit spins; (packet = peek(inverse_rms + token)).w != tag(op);)
            spins.count();
        return __uint_as_float(packet.x);
    }
};
static_assert(sizeof(QuantisedInput) == QUANTISED_BYTES, "gpu/abi.py disagrees");

struct ColumnScratch {
    uint2 groups[COLUMN_WARPS][CHUNK_GROUPS][STEP_ROWS];
    static DEVICE ColumnScratch& shared() { return *(ColumnScratch*)scratch(); }
};
static_assert(sizeof(ColumnScratch) <= MIXER_BYTES, "the ring would overlap");

// Returns where a column keeps the float4 of `multiply_many` for a row and two tokens, free of bank conflicts.
DEVICE int sum_offset(int row, int tokens) { return sizeof(float4) * (tokens * TILE_ROWS + (row ^ 2 * tokens)); }
static_assert(32 * sizeof(float4) == COLUMN_SUM_BYTES, "gpu/abi.py disagrees");

DEVICE Cursor& saved_cursor() { return *(Cursor*)(header().readers + warp_id()); }

// Each summing warp takes two tokens, and a warp that has none stays out.
DEVICE int summing_warps(const Step& step) { return (step.tokens + 1) / 2; }

DEVICE void open_columns(const Step& step) {
    if (threadIdx.x < step.slots) {
        barrier_init(header().full + threadIdx.x, Windows::COPIES * COPY_LANES);
        barrier_init(header().summed + threadIdx.x, COLUMN_WARPS);
        barrier_init(header().empty + threadIdx.x, summing_warps(step));
    }
    if (warp_id() < WARPS) saved_cursor() = {};
}

// The order is swizzled so that, in a window of 10 columns, the scheduler that also feeds the ring gets only two.
DEVICE int warp_column() { return warp_id() ^ 2; }

// Takes this warp's column of `count` tiles. A warp without one has a negative column, and only passes things on.
template <class Layout> OP void multiply_window(MultiRowOp op, int tile, int count, int column) {
    constexpr int CHUNK = Layout::CHUNK_BYTES;
    // All that needs no input comes before the wait for it.
    const int first_slot = kept(op.step().ring_offset + warp_column() * column_stride(CHUNK));
    const u32 lane = kept(lane_id());
    const int groups_at = kept((u8*)ColumnScratch::shared().groups[warp_column()] - shared_memory());
    const int written_groups = kept(groups_at + lane % 4 * 2 * STEP_ROWS * sizeof(uint2) + lane / 4 * sizeof(uint2));
    const int read_groups = kept(groups_at + lane % 4 * sizeof(uint4));
    const int supplied = kept(threadIdx.x ? -1 : op.index);  // One thread tells the feeder.
    Cursor next = saved_cursor();
    uint4 words[CHUNK_GROUPS + 1] = {};
    if (column >= 0) {
        QuantisedInput::of(op).await_column(op, column, column < COLUMN_WARPS, words);
        const uint4 pair = words[CHUNK_GROUPS];
        uint2* groups = (uint2*)(shared_memory() + written_groups);
        groups[0] = {pair.x, Layout::many_offset(Layout::IS_PAIRED ? pair.y + pair.w : pair.y)};
        groups[STEP_ROWS] = {pair.z, Layout::many_offset(pair.w)};
    }
    if (column < COLUMN_WARPS) op.mark(PREPARED);
    if (supplied >= 0) *(volatile int*)&header().supplied_phase = supplied;
    const uint4 x[CHUNK_GROUPS] = {words[0], words[1], words[2], words[3], words[4], words[5], words[6], words[7]};
#pragma unroll 1
    for (const int end = tile + count; tile < end; tile += 2) {
        const Cursor at = next;
        next.advance(1, op.step().slots);
        const int slot_bytes = op.step().slot_bytes;
        u8* slot = shared_memory() + first_slot + at.slot * slot_bytes;
        const u8* chunks[2] = {slot, slot + slot_bytes / 2};  // A last, odd tile has stale bytes for a partner.
        if constexpr (!is_in_ring(CHUNK)) {
            const int tile_bytes = op.phase().matrix.columns * CHUNK;
            for (int i = 0; i < 2; ++i) {
                chunks[i] = op.phase().matrix.weights + u64(min(tile + i, end - 1)) * tile_bytes + column * CHUNK;
                if (column >= 0 && tile + 2 + i < end) prefetch_lines<32>(chunks[i] + 2 * tile_bytes, CHUNK);
            }
        }
        TIER >= 80 ? barrier_wait(header().full + at.slot, at.lap) : barrier_wait(header().empty + at.slot, at.lap ^ 1);
        __syncwarp();
        if (column >= 0)
            *(float4*)(slot + sum_offset(lane / 4, lane % 4)) =
                Layout::multiply_many(chunks, lane, x, (const uint4*)(shared_memory() + read_groups));
        __syncwarp();
        if (!lane) barrier_arrive(header().summed + at.slot);
    }
    saved_cursor() = next;
    __syncwarp();
}

// Some columns of a round of the block's tiles. If one window has all the columns, it has all the tiles too.
struct Window {
    int tile;
    int tiles;  // There are none past the last window.
    int column;  // This warp's column.
};

OP Window window_at(MultiRowOp op, int index) {
    const BlockTiles block(op.phase());
    const int columns = op.phase().matrix.columns;
    const int width = window_width(columns);
    const int windows = (columns + COLUMN_WARPS - 1) / COLUMN_WARPS;
    const int round = windows == 1 ? block.last - block.first : ROUND_TILES;
    const int tile = block.first + small_quotient(index, windows) * round;
    const int start = small_remainder(index, windows) * width;
    return {tile, min(round, block.last - tile),
            warp_column() < min(width, columns - start) ? start + warp_column() : -1};
}

// Only the index lives across calls: multiplying leaves no registers.
DEVICE void multiply_columns(const MultiRowOp& op) {
    for (int index = 0;; ++index) {
        const Window window = window_at(op, index);
        if (window.tiles <= 0) return;
        with_layout_for_many(op.phase().matrix, [&](auto layout) {
            multiply_window<decltype(layout)>(op, window.tile, window.tiles, window.column);
        });
    }
}

// Brings the next of a round's values to the front, because a loop cannot index registers.
DEVICE void rotate(float (&values)[ROUND_PAIRS]) {
    const float first = values[0];
#pragma unroll
    for (int i = 0; i < ROUND_PAIRS; ++i)
        values[i] = i + 1 < ROUND_PAIRS ? values[i + 1] : first;
}
template <int SLICES> DEVICE void rotate(float (&slices)[SLICES][ROUND_PAIRS]) {
#pragma unroll
    for (auto& slice : slices)
        rotate(slice);
}

// Lane 16h + r finishes row r of each pair of tiles, for one of its warp's two tokens.
template <int SLICES, bool IS_ADAPTED> OP void sum_columns(MultiRowOp step_op) {
    const int token = 2 * (warp_id() - COLUMN_WARPS) + lane_id() / 16;
    const MultiRowOp op = step_op.at(token);
    const Phase& phase = op.phase();
    const BlockTiles block(phase);
    const int columns = phase.matrix.columns;
    const int width = window_width(columns);
    const OpKind kind = SLICES > 1 ? RESIDUAL : phase.kind;
    const u32 tag = op.tag(phase.output_tag);
    const bool is_used = token < op.step().tokens;
    const int stride = column_stride(phase.matrix.chunk_bytes);
    const int slots = op.step().slots;
    const int slot_bytes = op.step().slot_bytes;
    const int first_slot = op.step().ring_offset + sum_offset(lane_id() % TILE_ROWS, token / 2) +
                           sizeof(float) * (lane_id() / TILE_ROWS % 2 * 2 + token % 2);
    const float scale = SLICES > 1 || !is_used ? 1 : QuantisedInput::of(op).await_inverse_rms(op, token);
    Cursor at = saved_cursor();
    for (int tile = block.first; tile < block.last; tile += ROUND_TILES) {
        auto row_of = [&](int pair) { return (tile + 2 * pair) * TILE_ROWS + lane_id() % 16; };
        auto is_live = [&](int pair) { return is_used && row_of(pair) < block.last * TILE_ROWS; };
        float added[ROUND_PAIRS] = {};
        if (IS_ADAPTED) expand(op.at(is_used ? token : 0), row_of(0), added);
        float sums[SLICES][ROUND_PAIRS] = {};
        float gains[ROUND_PAIRS];
        float residuals[ROUND_PAIRS];
#pragma unroll
        for (int pair = 0; pair < ROUND_PAIRS; ++pair) {
            gains[pair] = is_live(pair) && phase.gain ? fetch(phase.gain + output_of(kind, row_of(pair))) : 1;
            residuals[pair] = is_live(pair) && SLICES > 1 ? fetch(op.token_copy(op.step().residual) + row_of(pair)) : 0;
        }
        for (int start = 0; start < columns; start += width)
#pragma unroll 1
            for (int pair = 0; pair < ROUND_PAIRS;
                 ++pair, rotate(sums), rotate(gains), rotate(residuals), rotate(added)) {
                if (tile + 2 * pair >= block.last) continue;
                const u8* parts = shared_memory() + first_slot + at.slot * slot_bytes;
                barrier_wait(header().summed + at.slot, at.lap);
#pragma unroll
                for (int column = 0; column < COLUMN_WARPS; ++column)
                    sums[column % SLICES][0] +=
                        column < min(width, columns - start) ? *(const float*)(parts + column * stride) : 0;
                __syncwarp();
                if (!lane_id()) barrier_arrive(header().empty + at.slot);
                at.advance(1, slots);
                if (start + width < columns) continue;
                float y = sums[0][0] * scale;
                if constexpr (SLICES > 1) y = sum_quarters({sums[0][0], sums[1][0], sums[2][0], sums[3][0]});
                if (IS_ADAPTED) y = fmaf(added[0], scale, y);
                finish_row(op, kind, row_of(pair), y, gains[0], residuals[0], tag, is_live(pair));
            }
    }
    __syncwarp();
    saved_cursor() = at;
}

DEVICE void multiply_tokens(const MultiRowOp& op) {
    if (warp_id() < COLUMN_WARPS) return multiply_columns(op);
    if (warp_id() - COLUMN_WARPS >= summing_warps(op.step())) return;
    const bool is_residual = op.phase().kind == RESIDUAL;
    if (HAS_ADAPTERS && op.phase().adapter.rank)
        is_residual ? sum_columns<K_SLICES, true>(op) : sum_columns<1, true>(op);
    else
        is_residual ? sum_columns<K_SLICES, false>(op) : sum_columns<1, false>(op);
}
