// Weights depend on no activation, so one warp of each block copies its part of every matrix into a
// ring in shared memory, running ahead through the hand-offs. Tier 70 has no ring and reads VRAM directly.
#pragma once
#include "common/kv.cuh"
#include "step/handoff.cuh"
#include "weights/layouts.cuh"

constexpr int TEAM_WARPS = WARPS / TEAMS;

// The tiles of a phase that this block owns.
struct BlockTiles {
    int first;
    int last;
    DEVICE explicit BlockTiles(const Phase& phase) {
        auto start = [&](int block) {
            return (block * phase.tile_split.block_units + min(block, phase.tile_split.extra_units)) *
                   phase.tile_split.unit_tiles;
        };
        first = start(blockIdx.x);
        last = start(blockIdx.x + 1);
    }
};

// Items smaller than the grid go to the last blocks, which have the fewest tiles.
DEVICE int first_item() { return gridDim.x - 1 - blockIdx.x; }

constexpr int HEAD_STATE_BYTES = DELTA_SIZE * DELTA_SIZE * sizeof(float);

// Where there is room, a head's state comes and goes through the ring in a step of one row: its loads and stores
// would hold up the hand-offs. Each team gets a quarter of its rows, in two pieces.
constexpr int STATE_PIECES = HEAD_STATE_BYTES / STATE_PIECE_BYTES;
static_assert(STATE_PIECES == 2 * TEAMS, "gpu/abi.py disagrees");

template <class Op> DEVICE bool is_state_in_ring(const Step& step) {
    return Op::IS_ONE_ROW && BULK_COPIES && step.slots >= 2 * STATE_PIECES && gridDim.x >= step.value_heads;
}
DEVICE int state_offset(int piece) { return (piece % TEAMS * 2 + piece / TEAMS) * STATE_PIECE_BYTES; }

// Writes a head's state from the ring back to VRAM. The helper does so after the delta rule's hand-off is over.
DEVICE void store_state() {
#if BULK_COPIES
    u8* state = header().unstored_state;
    if (!state) return;
    const Step& step = header().step;
    auto slot_of = [&](int piece) {
        Cursor at = {header().unstored_slot, 0};
        at.advance(piece, step.slots);
        return at.slot;
    };
    if (is_copying_lane()) {
        fence_copies();  // In the writing warps, this would wait for what they have just posted.
#pragma unroll 1
        for (int piece = 0; piece < STATE_PIECES; ++piece)
            store_async(state + state_offset(piece),
                        shared_memory() + step.ring_offset + slot_of(piece) * step.slot_bytes, STATE_PIECE_BYTES);
        finish_stores();
    }
    __syncwarp();
    static_assert(STATE_PIECES * TEAM_WARPS == 32, "a lane stands in for a warp");
    barrier_arrive(header().empty + slot_of(lane_id() / TEAM_WARPS));
    header().unstored_state = nullptr;
#endif
}

// Calls `take(first row, head)` for this block's part of the delta net's heads, in all of a step's sequences.
template <class Op, class Take> DEVICE void for_each_head(Take take) {
    const int heads = header().step.value_heads;
    if constexpr (!Op::IS_ONE_ROW) {
        for (int item = first_item(); item < header().rows.sequences * heads; item += gridDim.x)
            take(header().rows.firsts[item / heads], item % heads);
    } else {
        for (int head = first_item(); head < heads; head += gridDim.x)
            take(0, head);
    }
}

// A warp's place in the ring. Its team takes every TEAMS-th slot.
struct __align__(16) RingReader {
    Cursor at;
    int piece;  // The warp's next piece, counted from the start of the round.
    int slots;

    static DEVICE RingReader& saved() { return *(RingReader*)(header().readers + warp_id()); }
    static DEVICE void start(const Step& step) {
        saved() = {{warp_id() / TEAM_WARPS, 0}, warp_id() / TEAM_WARPS, step.slots};
    }
    static DEVICE const u8* source(const Step& step, const u8* round) {
        return TIER >= 80 ? shared_memory() + step.ring_offset : round;
    }

    // Returns how many slots from `source` the piece lies.
    DEVICE int acquire() const {
#if TIER >= 80
        barrier_wait(header().full + at.slot, at.lap);
#endif
        return TIER >= 80 ? at.slot : piece;
    }
    DEVICE void release(int stride) {
#if TIER >= 80
        __syncwarp();
        if (!lane_id()) barrier_arrive(header().empty + at.slot);
        at.advance(stride, slots);
#endif
        piece += stride;
    }
};

struct Piece {
    int offset;  // Within the block's weights.
    int size;
};

// The order in which the ring brings a block's weights in a step of one row: as they lie, with each round starting a
// slot. `cut` gets a phase's `key` and `piece_chunks` in bytes.
struct TileOrder {
    using Op = OneRowOp;
    static constexpr int COPIES = 1;  // The copies that fill one slot.
    static constexpr int FEEDERS = BULK_COPIES ? 1 : 2;  // cp.async is slow to issue, so two warps may take turns.
    static constexpr bool WRITES_SLOTS = false;
    static constexpr bool PREFETCHES_CACHE = true;
    static constexpr bool LOOKS_AHEAD = false;  // Whether weights go into L2 while the ring is full.

    static DEVICE int key(const Phase& phase) { return phase.tile_split.round_tiles * phase.matrix.columns; }
    static DEVICE int piece_chunks(const Phase& phase) { return phase.matrix.slot_chunks; }
    template <class Copy> static DEVICE void cut(int bytes, int round, int piece, Copy copy) {
        for (int start = 0; start < bytes; start += round)
#pragma unroll 1
            for (int at = start, end = min(start + round, bytes); at < end; at += piece)
                copy({{at, min(piece, end - at)}});
    }
};

#if TIER >= 80
DEVICE void open_ring(const Step& step) {
    if (threadIdx.x < step.slots) {
        barrier_init(header().full + threadIdx.x, COPY_LANES);
        barrier_init(header().empty + threadIdx.x, TEAM_WARPS);
    }
}

// Asks for the first tiles that `attention.cuh` will give this block, in a step of one row.
OP void prefetch_cache(const Phase& phase) {
    const Step& step = header().step;
    const Row& row = header().rows.all[0];
    const int split = first_item() / step.kv_heads;
    const int tile = TILE_VALUES / step.head_size;
    const int stride = step.max_splits * tile;
    const int tiles = step.look_ahead_bytes / int(2 * TILE_VALUES * sizeof(u16));
    if (!split || split > step.max_splits) return;
    for (int first = (split - 1) * tile; first < min(row.position, tiles * stride); first += stride)
        for (int is_keys = 1; is_keys >= 0; --is_keys) {
            const KvCache cache(step, phase.attention, segment_at(row, first), is_keys, first_item() % step.kv_heads);
            const int key_bytes = cache.key_bytes(step);
            prefetch_paced(cache.codes + first * key_bytes, min(tile, row.position - first) * key_bytes);
        }
}

// In a graph, this keeps VRAM busy until the next kernel's ring takes over.
OP void prefetch_block_tiles(const Phase& phase, int most) {
    const BlockTiles block(phase);
    const int tile_bytes = phase.matrix.columns * phase.matrix.chunk_bytes;
    prefetch_paced(phase.matrix.weights + u64(block.first) * tile_bytes,
                   min(most, (block.last - block.first) * tile_bytes));
}

// Few copies are in flight while a matmul's input is still on its way, because hand-offs queue behind them; more
// once the block is waiting for weights. The inner loop must stay short: it has 370 ns for a slot on an H100, and
// shares its scheduler with four busy warps.
template <class Order> OP void feed_ring(int feeder = 0) {
    constexpr int STATES = -1;  // This and the next stand in place of a matmul's key.
    constexpr int PREFETCH_CACHE = -2;
    constexpr int PACED_BYTES = 24 << 10;
    const Step& step = header().step;
    const int slots = step.slots;
    const int slot_bytes = step.slot_bytes;
    const int look_ahead = Order::LOOKS_AHEAD ? step.look_ahead_bytes : 0;
    u8* const ring = shared_memory() + step.ring_offset;
    Cursor next = {0, 0};
    // A team must never wait on a slot whose last copy, for another team, may still be under way. Only bulk copies
    // can overtake each other, since a team's slots all have one feeder.
    const bool may_overtake = Order::Op::IS_ONE_ROW && BULK_COPIES && slots % TEAMS;
    const int in_flight = min(step.in_flight, may_overtake ? slots - TEAMS : slots);
    // A feeder can tell laps apart only in its own slots, so two take turns only if all these counts are even.
    const int turn_mask = Order::FEEDERS > 1 && (slots | in_flight) % 2 == 0;
    const int in_flight_ahead = step.in_flight_ahead + (step.in_flight_ahead & turn_mask);
    if (feeder > turn_mask) return;
    for (int base = step.first; base < step.last; base += 32) {
        // Each lane reads one phase, so that the copies stop for descriptors once in 32 phases.
        const Phase& phase = step.phases[min(base + lane_id(), step.last - 1)];
        const BlockTiles block(phase);
        const int tile_bytes = phase.matrix.columns * phase.matrix.chunk_bytes;
        const int lane_piece = Order::piece_chunks(phase) * phase.matrix.chunk_bytes;
        const float* lane_gates = phase.kind == PROJECT && blockIdx.x < 2 * step.value_heads ? phase.gates : nullptr;
        const u8* lane_start = phase.matrix.weights + u64(block.first) * tile_bytes;
        int lane_bytes = 0;
        int lane_key = 0;
        if (is_matmul(phase.kind)) {
            lane_bytes = (block.last - block.first) * tile_bytes;
            lane_key = Order::key(phase) * phase.matrix.chunk_bytes;
        } else if (phase.kind == DELTA) {
            lane_bytes = HEAD_STATE_BYTES;
            lane_start = (const u8*)u64(phase.delta.state);
            lane_key = STATES;
        } else if (phase.kind == ATTEND) {
            lane_bytes = 2 * sizeof(float) * step.head_size;
            lane_start = (const u8*)phase.attention.norms;
            lane_key = PREFETCH_CACHE;
        }

        for (int i = 0, count = min(32, step.last - base); i < count; ++i) {
            const int bytes = from_lane(lane_bytes, i);
            const int key = from_lane(lane_key, i);
            const int piece = from_lane(lane_piece, i);
            const u8* source = (const u8*)from_lane(u64(lane_start), i);
            const float* gates = (const float*)from_lane(u64(lane_gates), i);
            if (!bytes || (Order::FEEDERS > 1 && feeder && key < 0) || !is_copying_lane()) continue;
            auto copy = [&](const Piece(&pieces)[Order::COPIES], const u8* start) {
                if (Order::FEEDERS > 1 && (next.slot & turn_mask) != feeder) return next.advance(1, slots);
                const bool is_ahead = base + i > *(volatile int*)&header().supplied_phase;
                barrier_wait(header().empty + next.slot, next.lap ^ 1);
                const int oldest = next.slot - (is_ahead ? in_flight_ahead : in_flight);
                barrier_wait(header().full + (oldest < 0 ? oldest + slots : oldest), next.lap ^ (oldest < 0));
                if (Order::WRITES_SLOTS) fence_copies();
#pragma unroll
                for (int part = 0; part < Order::COPIES; ++part)
                    copy_async<true>(ring + next.slot * slot_bytes + part * (slot_bytes / 2),
                                     start + pieces[part].offset, pieces[part].size, header().full + next.slot);
                next.advance(1, slots);
            };
            if (gates && !feeder) prefetch(gates + blockIdx.x * step.hidden, step.hidden * sizeof(float));
            if (key == PREFETCH_CACHE) {
                if (!blockIdx.x) prefetch(source, bytes);
                if (Order::PREFETCHES_CACHE) prefetch_cache(step.phases[base + i]);
            } else if (key == STATES) {
                for_each_head<typename Order::Op>([&](int first, int head) {
                    const u8* state = header().rows.all[first].state + u64(source) + head * HEAD_STATE_BYTES;
                    if (is_state_in_ring<typename Order::Op>(step)) {
#pragma unroll 1
                        for (int piece = 0; piece < STATE_PIECES; ++piece)
                            copy({{state_offset(piece), STATE_PIECE_BYTES}}, state);
                    } else {
                        prefetch(state, bytes);
                    }
                });
            } else {
                int asked = 0;
                Order::cut(bytes, key, piece, [&](const Piece(&pieces)[Order::COPIES]) {
                    const int end = min(bytes, pieces[0].offset + look_ahead);
                    for (asked = max(asked, pieces[0].offset); Order::LOOKS_AHEAD && asked < end;
                         asked += PACED_BYTES) {
                        if (barrier_passed(header().empty + next.slot, next.lap ^ 1)) break;
                        prefetch_paced(source + asked, min(PACED_BYTES, end - asked));
                    }
                    copy(pieces, source);
                });
            }
        }
    }
    if (step.prefetched_bytes && !feeder && is_copying_lane())
        prefetch_block_tiles(step.phases[step.last], step.prefetched_bytes);
    finish_copies();
}
#else
DEVICE void open_ring(const Step&) {}
template <class Order> DEVICE void feed_ring(int = 0) {}
#endif
