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
    int first, last;
    DEVICE explicit Share(const Phase& phase) {
        const int block = blockIdx.x, extra = phase.extra_units;
        first = (block * phase.block_units + min(block, extra)) * phase.unit_tiles;
        last = first + (phase.block_units + (block < extra)) * phase.unit_tiles;
    }
};

// Jobs smaller than the grid go to the last blocks, which have the fewest tiles.
DEVICE int first_job() { return gridDim.x - 1 - blockIdx.x; }

struct Cursor {
    int slot, lap;
    DEVICE void advance(int by, int slots) {
        slot += by;
        if (slot >= slots) slot -= slots, lap ^= 1;
    }
};

// A warp's place in the ring. Its team takes every TEAMS-th slot.
struct __align__(16) Reader {
    Cursor at;
    int piece;  // its next one, counted from the start of the round
    int slots;

    static DEVICE Reader& saved() { return *(Reader*)(header().readers + warp_id()); }
    static DEVICE void start(const Step& step) { saved() = {{warp_id() / TEAM_WARPS, 0}, warp_id() / TEAM_WARPS, step.slots}; }
    static DEVICE const u8* source(const Step& step, const u8* round) { return TIER >= 80 ? shared_memory() + step.ring_offset : round; }

    // Returns how many slots from `source` the piece lies.
    DEVICE int acquire() const {
#if TIER >= 80
        barrier_wait(header().full + at.slot, at.lap);
#endif
        return TIER >= 80 ? at.slot : piece;
    }
    DEVICE void release() {
#if TIER >= 80
        __syncwarp();
        if (!lane_id()) barrier_arrive(header().empty + at.slot);
        at.advance(TEAMS, slots);
#endif
        piece += TEAMS;
    }
};

#if TIER >= 80
DEVICE void open_ring(const Step& step) {
    if (threadIdx.x < step.slots) {
        barrier_init(header().full + threadIdx.x, COPY_ARRIVALS);
        barrier_init(header().empty + threadIdx.x, TEAM_WARPS);
    }
}

// Few copies are in flight at once, because every hand-off queues behind them.
DEVICE void stream_weights(const Step& step) {
    const int chunk = chunk_bytes(step.layout), piece = slot_bytes(step.layout);
    Cursor next = {0, 0}, oldest = {0, 0};
    int in_flight = 0;
    u32 last_issue = 0;
    for (int base = step.first; base < step.last; base += 32) {
        // A lane to a phase, so that the stream stops for descriptors once in 32 phases.
        const Phase& mine = step.phases[min(base + lane_id(), step.last - 1)];
        const Share share(mine);
        const int my_kind = mine.kind, tile_bytes = mine.columns * chunk;
        const u64 my_start = my_kind == DELTA ? u64(mine.state) : u64(mine.weights) + u64(share.first) * tile_bytes;
        const int my_bytes = (share.last - share.first) * tile_bytes, my_round = mine.round_tiles * tile_bytes;

        for (int i = 0; i < min(32, step.last - base); ++i) {
            const int kind = from_lane(my_kind, i), bytes = from_lane(my_bytes, i), round = from_lane(my_round, i);
            const u8* start = (const u8*)from_lane(my_start, i);
            constexpr int STATE_BYTES = DELTA_SIZE * DELTA_SIZE * 4;
            if (kind == DELTA && first_job() < step.value_heads && !(step.tune0 & 256)) prefetch(start + first_job() * STATE_BYTES, STATE_BYTES);
            if (kind > LOGITS) continue;
            int ahead = 0;
            for (int done = 0, round_end = 0; done < bytes;) {
                if (done == round_end) round_end = min(bytes, done + round);
                const int size = min(piece, round_end - done);
                if (step.tune2) {
                    ahead = max(ahead, done);
                    while (ahead < min(bytes, done + step.tune2 * piece) && !__any_sync(ALL_LANES, barrier_test(header().empty + next.slot, next.lap ^ 1))) {
                        const u32 time = from_lane(u32(clock()), 0);
                        if (time - last_issue < step.tune3) { __nanosleep(40); continue; }
                        last_issue = time;
                        prefetch(start + ahead, min(piece, bytes - ahead));
                        ahead += piece;
                    }
                }
                barrier_wait(header().empty + next.slot, next.lap ^ 1);
                if (in_flight == step.in_flight) {
                    barrier_wait(header().full + oldest.slot, oldest.lap);
                    oldest.advance(1, step.slots);
                } else {
                    ++in_flight;
                }
                __syncwarp();  // no lane may still be waiting on the barrier that this copy re-arms
                copy_async(shared_memory() + step.ring_offset + next.slot * piece, start + done, size, header().full + next.slot);
                if (step.tune2 && done >= ahead) last_issue = from_lane(u32(clock()), 0);
                next.advance(1, step.slots);
                done += size;
            }
        }
    }
    finish_copies();
}
#else
DEVICE void open_ring(const Step&) {}
DEVICE void stream_weights(const Step&) {}
#endif
