// Weights depend on no activation, so one warp of each block streams its share of every matrix into a
// ring in shared memory, running ahead through the hand-offs. Tier 70 has no ring and reads VRAM directly.
#pragma once
#include "handoff.cuh"
#include "packs.cuh"

constexpr int TEAM_WARPS = WARPS / TEAMS;
__host__ __device__ constexpr int slot_chunks(int layout) { return layout == BINARY ? 16 : 8; }
__host__ __device__ constexpr int slot_bytes(int layout) { return slot_chunks(layout) * chunk_bytes(layout); }

// The tiles of a phase that this block owns.
struct Share {
    int first;
    int last;
    DEVICE explicit Share(const Phase& phase) {
        auto start = [&](int block) {
            return (block * phase.block_units + min(block, phase.extra_units)) * phase.unit_tiles;
        };
        first = start(blockIdx.x);
        last = start(blockIdx.x + 1);
    }
};

// Jobs smaller than the grid go to the last blocks, which have the fewest tiles.
DEVICE int first_job() { return gridDim.x - 1 - blockIdx.x; }

// A warp's place in the ring. Its team takes every TEAMS-th slot.
struct __align__(16) Reader {
    Cursor at;
    int piece;  // its next one, counted from the start of the round
    int slots;

    static DEVICE Reader& saved() { return *(Reader*)(header().readers + warp_id()); }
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

// The order of a share's pieces when decoding: as they lie, with each round starting a slot.
// `key` is the one number about a phase that `cut` needs.
struct WholeRows {
    static DEVICE int piece_bytes(int layout) { return slot_bytes(layout); }
    static DEVICE int key(const Phase& phase, int chunk) { return phase.round_tiles * phase.columns * chunk; }
    template <class Copy> static DEVICE void cut(int bytes, int round, int layout, Copy copy) {
        const int piece = piece_bytes(layout);
        for (int start = 0; start < bytes; start += round)
#pragma unroll 1
            for (int at = start, end = min(start + round, bytes); at < end; at += piece)
                copy(at, min(piece, end - at));
    }
};

#if TIER >= 80
DEVICE void open_ring(const Step& step, int readers) {
    if (threadIdx.x < step.slots) {
        barrier_init(header().full + threadIdx.x, COPY_LANES);
        barrier_init(header().empty + threadIdx.x, readers);
    }
}

// Few copies are in flight at once, because every hand-off queues behind them. The inner loop must stay
// short: it has 370 ns for a slot on an H100, and shares its scheduler with four busy warps.
template <class Order> OP void stream_weights() {
    const Step& step = header().step;
    const int chunk = chunk_bytes(step.layout);
    const int piece = Order::piece_bytes(step.layout);
    const int slots = step.slots;
    u8* const ring = shared_memory() + step.ring_offset;
    Cursor next = {0, 0};
    Cursor oldest = {slots - step.in_flight, 1};
    for (int base = step.first; base < step.last; base += 32) {
        // A lane to a phase, so that the stream stops for descriptors once in 32 phases.
        const Phase& mine = step.phases[min(base + lane_id(), step.last - 1)];
        const Share share(mine);
        const int tile_bytes = mine.columns * chunk;
        const int heads = step.value_heads;
        const u8* my_start = mine.weights + u64(share.first) * tile_bytes;
        int my_bytes = 0;  // no key: the op loads these bytes itself, and finds them in L2
        int my_key = 0;
        if (mine.kind <= LOGITS) {
            my_bytes = (share.last - share.first) * tile_bytes;
            my_key = Order::key(mine, chunk);
        }
        if (mine.kind == DELTA && first_job() < heads) {
            my_bytes = DELTA_SIZE * DELTA_SIZE * 4;
            my_start = (u8*)mine.state + first_job() * my_bytes;
        }
        if (mine.kind == ATTEND && !blockIdx.x) {
            my_bytes = 8 * step.head_size;
            my_start = (u8*)mine.table;
        }
        if (mine.kind == GATES && blockIdx.x < heads) {
            my_bytes = step.hidden * 8;
            my_start = (u8*)mine.table + blockIdx.x * my_bytes;
        }

        for (int i = 0, count = min(32, step.last - base); i < count; ++i) {
            const int bytes = from_lane(my_bytes, i);
            const int key = from_lane(my_key, i);
            const u8* source = (const u8*)from_lane(u64(my_start), i);
            if (!bytes || !is_copying_lane()) continue;
            if (!key) {
                prefetch(source, bytes);
                continue;
            }
            Order::cut(bytes, key, step.layout, [&](int offset, int size) {
                barrier_wait(header().empty + next.slot, next.lap ^ 1);
                barrier_wait(header().full + oldest.slot, oldest.lap);
                copy_async<true>(ring + next.slot * piece, source + offset, size, header().full + next.slot);
                next.advance(1, slots);
                oldest.advance(1, slots);
            });
        }
    }
    finish_copies();
}
#else
DEVICE void open_ring(const Step&, int) {}
template <class Order> DEVICE void stream_weights() {}
#endif
