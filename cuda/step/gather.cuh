// Starts a matmul in a decode step: waits for the input, rotates it if the model asks, and quantises it to int8
// in shared memory. A thread takes packets of 8 values, so 8 lanes make a group and a warp 256 inputs.
#pragma once
#include "common/hadamard.cuh"
#include "step/handoff.cuh"
#include "weights/layouts.cuh"

DEVICE u8* activations() { return scratch(); }

// The warps count from the end, so that those with an extra packet are not those that own rows.
DEVICE u32 gatherer() { return threadIdx.x ^ (THREADS - 32); }

// Part of a matmul's input.
struct Slice {
    const uint4* packets;
    int width;
    int columns;
};

struct Ignore {
    template <class T> DEVICE void operator()(const T&) const {}
};

template <int N, int GATHERERS = THREADS, class Op>
DEVICE void await_packets(const Op& op, const Slice& slice, uint4 (&packets)[N]) {
    const Phase& phase = op.phase();
    const uint4* input = slice.packets + gatherer();
    const int count = slice.width / 8 - gatherer();
    const u32 tag = op.tag(phase.input_tag);
#pragma unroll
    for (int i = 0; i < N; ++i)
        packets[i] = i * GATHERERS < count ? peek(input + i * GATHERERS) : uint4{tag, 0, 0, 0};
    for (SpinLimit spins; !Op::IS_WIDE; spins.count()) {
        u32 wrong = 0;
#pragma unroll
        for (int i = 0; i < N; ++i)
            wrong |= packets[i].x ^ tag;
        if (!__ballot_sync(ALL_LANES, wrong & 1)) break;
#pragma unroll
        for (int i = 0; i < N; ++i)
            if (stale(packets[i].x, tag)) packets[i] = peek(input + i * GATHERERS);
    }
#pragma unroll
    for (int i = 0; i < N; ++i)
        packets[i].x &= ~1;
    op.mark(ARRIVED);
}

// Quantises packets, after rotating them in the scratch area if need be. `store` takes a column, and this thread's
// packet of it.
template <int N, bool ROTATED, int GATHERERS = THREADS, class Op, class Store>
DEVICE void quantise_packets(const Op& op, const Slice& slice, const uint4 (&packets)[N], Store store) {
    static_assert(GATHERERS % 64 == 0 && (!ROTATED || GATHERERS == THREADS), "they take whole columns, or blocks");
    const Phase& phase = op.phase();
    const int rotation = phase.matrix.rotation;
    const int warp_count =
        slice.columns * (CHUNK_WIDTH / 8) - int(gatherer() & ~31);  // The last chunk is padded with zeros.
    const bool is_all_highest = Op::IS_ONE_ROW && TIER >= 80 && phase.matrix.layout == Binary::ID;  // See `group_dots`.
    const int shift = (is_all_highest ? ~0 : gatherer() / 8 % 8) & phase.matrix.shift_mask;
    const bool is_paired = ROTATED && has_paired_inputs(phase.matrix);
    float gain = unshifting_gain(shift);
    float x[N][8];
    if constexpr (ROTATED) {
        uint4* staged = (uint4*)scratch() + gatherer();
#pragma unroll
        for (int i = 0; i < N; ++i)
            if (i * GATHERERS < warp_count) staged[i * GATHERERS] = packets[i];
        sync_consumers();
        hadamard(staged, warp_count, gatherer() / 32, rotation, x);
        gain *= rsqrtf(rotation);
        sync_consumers();  // The results overwrite the staged packets.
    } else {
#pragma unroll
        for (int i = 0; i < N; ++i)
            unpack(packets[i], x[i]);
    }
    // A branch between two packets would keep their work from overlapping, so there is only this one.
    auto convert = [&](int count) {
        Quantised results[N] = {};
#pragma unroll
        for (int i = 0; i < count; ++i)
            results[i] = quantise<(ROTATED && PAIRS_GROUPS)>(x[i], gain, shift, is_paired);
#pragma unroll
        for (int i = 0; i < count; ++i)
            if (count == N || i * GATHERERS < warp_count) store(gatherer() / 64 + i * (GATHERERS / 64), results[i]);
        // A pair of chunks may run on into the next tile, so the first column follows an odd count of them again.
        if (Op::IS_ONE_ROW && slice.columns % 2 && gatherer() < 64) store(slice.columns, results[0]);
    };
    (N - 1) * GATHERERS < warp_count ? convert(N) : convert(N - 1);
}

// Each of the first GATHERERS threads gathers at most N packets. `take` sees them before they are quantised.
template <int N, bool ROTATED, int GATHERERS = THREADS, class Op, class Take = Ignore>
DEVICE void gather_packets(const Op& op, const Slice& slice, Take take = {}) {
    uint4 packets[N];
    await_packets<N, GATHERERS>(op, slice, packets);
    take(packets);
    quantise_packets<N, ROTATED, GATHERERS>(op, slice, packets, [](int column, Quantised quantised) {
        u8* destination = activations() + column * ACTIVATION_BYTES;
        ((uint2*)destination)[gatherer() % 64] = quantised.values;
        if (gatherer() % 8 == 0) ((GroupScale*)(destination + CHUNK_WIDTH))[gatherer() / 8 % 8] = quantised.group;
    });
}
