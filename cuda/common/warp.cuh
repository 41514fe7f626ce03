// Small maths, warp reductions, and stand-ins for the instructions that older tiers lack.
#pragma once
#include "common/ptx.cuh"

constexpr u32 ALL_LANES = ~0u;
constexpr float LOG2_E = 1.4426950409f;

enum NamedBarrier { CONSUMERS = 1, INPUT_READY, MATMUL_DONE, SUMS_READ, ROWS_POSTED, FIRST_DUO };
DEVICE void sync_consumers() { sync_threads(CONSUMERS, THREADS); }
DEVICE void sync_with_helper(NamedBarrier id) { sync_threads(id, THREADS + 32); }

DEVICE int lane_id() { return threadIdx.x % 32; }
DEVICE int warp_id() { return threadIdx.x / 32; }
// Like `warp_id`, but the compiler can tell that all lanes agree, and so uses the warp's uniform registers.
DEVICE int uniform_warp() { return __shfl_sync(ALL_LANES, warp_id(), 0); }
DEVICE float infinity() { return __uint_as_float(0x7f800000); }
DEVICE u32 word_of(uint4 v, int i) { return i == 0 ? v.x : i == 1 ? v.y : i == 2 ? v.z : v.w; }
DEVICE float low_bf16(u32 pair) { return __uint_as_float(pair << 16); }
DEVICE float high_bf16(u32 pair) { return __uint_as_float(pair & 0xffff0000); }
DEVICE float fetch(const float* p) { return __uint_as_float(fetch((const u32*)p)); }
DEVICE float4 fetch(const float4* p) {
    const uint4 v = fetch((const uint4*)p);
    return {__uint_as_float(v.x), __uint_as_float(v.y), __uint_as_float(v.z), __uint_as_float(v.w)};
}
DEVICE void load_eight(const float* from, float (&x)[8]) {
    const float4 low = ((const float4*)from)[0];
    const float4 high = ((const float4*)from)[1];
    x[0] = low.x;
    x[1] = low.y;
    x[2] = low.z;
    x[3] = low.w;
    x[4] = high.x;
    x[5] = high.y;
    x[6] = high.z;
    x[7] = high.w;
}
DEVICE void store_eight(float* to, const float (&x)[8]) {
    ((float4*)to)[0] = {x[0], x[1], x[2], x[3]};
    ((float4*)to)[1] = {x[4], x[5], x[6], x[7]};
}
// Divides small numbers, such as counts of heads, in a quarter of the instructions of an exact division.
DEVICE int small_quotient(int a, int b) { return __fdividef(a + .5f, b); }
DEVICE int small_remainder(int a, int b) { return a - small_quotient(a, b) * b; }
DEVICE float sigmoid(float x) { return __fdividef(1, 1 + fast_exp2(-LOG2_E * x)); }
DEVICE float silu(float x) { return x * sigmoid(x); }
// The last term turns an overflow into NaN. Otherwise it would pass as a factor of zero.
DEVICE float inverse_rms(float squares, int count, float eps) {
    return rsqrtf(__fdividef(squares, count) + eps) + 0 * squares;
}
DEVICE float dot(float4 a, float4 b, float sum = 0) {
    return fmaf(a.x, b.x, fmaf(a.y, b.y, fmaf(a.z, b.z, fmaf(a.w, b.w, sum))));
}

template <class T> DEVICE T swap_lanes(T v, int mask) { return __shfl_xor_sync(ALL_LANES, v, mask); }
template <class T> DEVICE T from_lane(T v, int lane) { return __shfl_sync(ALL_LANES, v, lane); }

// Two lanes that differ in `bit` add up two values: the lower lane gets the first sum, and the other the second.
template <class T> DEVICE T trade(T first, T second, int bit) {
    return (lane_id() & bit ? second : first) + swap_lanes(lane_id() & bit ? first : second, bit);
}

// Sums over each aligned group of N lanes. Every lane gets the result.
template <int N = 32, class T> DEVICE T lane_sum(T v) {
#pragma unroll
    for (int mask = N / 2; mask; mask /= 2)
        v += swap_lanes(v, mask);
    return v;
}

#if TIER < 80
DEVICE void copy_word(u32* destination, const u32* source) { *destination = *source; }
DEVICE void finish_copies() {}
DEVICE void fence_copies() {}
DEVICE float max_or_nan(float a, float b) { return a != a || a > b ? a : b; }
DEVICE u32 to_bf16_pair(float low, float high) {
    auto rounded = [](float x) { return x != x ? 0x7fc00000 : __float_as_uint(x) + 0x8000; };
    return __byte_perm(rounded(low), rounded(high), 0x7632);
}

DEVICE u32 to_half_pair(float low, float high) { return to_half(low) | u32(to_half(high)) << 16; }

template <class T, class Dot> DEVICE void mma_by_shuffles(T (&c)[4], uint4 a, u32 b0, u32 b1, Dot word_dot) {
    const int quad = lane_id() & ~3;
    const int column = lane_id() % 4 * 8;
#pragma unroll 1
    for (int k = 0; k < 4; ++k) {
        const uint4 row = {from_lane(a.x, quad + k), from_lane(a.y, quad + k), from_lane(a.z, quad + k),
                           from_lane(a.w, quad + k)};
#pragma unroll
        for (int j = 0; j < 2; ++j) {
            const u32 low = from_lane(b0, column + 4 * j + k);
            const u32 high = from_lane(b1, column + 4 * j + k);
            c[j] += word_dot(row.x, low) + word_dot(row.z, high);
            c[2 + j] += word_dot(row.y, low) + word_dot(row.w, high);
        }
    }
}
#if TIER < 75
DEVICE void mma_u8_s8(int (&c)[4], uint4 a, u32 b0, u32 b1) {
    mma_by_shuffles(c, a, b0, b1, [](u32 x, u32 y) { return dp4a_u8_s8(x, y, 0); });
}
DEVICE void mma_s8_s8(int (&c)[4], uint4 a, u32 b0, u32 b1) {
    mma_by_shuffles(c, a, b0, b1, [](u32 x, u32 y) { return dp4a_s8_s8(x, y, 0); });
}
DEVICE void mma_f16(float (&c)[4], uint4 a, u32 b0, u32 b1) {
    mma_by_shuffles(c, a, b0, b1, [](u32 x, u32 y) {
        return fmaf(from_half(x), from_half(y), from_half(x >> 16) * from_half(y >> 16));
    });
}
#endif
DEVICE void mma_bf16(float (&c)[4], uint4 a, u32 b0, u32 b1) {
    mma_by_shuffles(c, a, b0, b1,
                    [](u32 x, u32 y) { return fmaf(low_bf16(x), low_bf16(y), high_bf16(x) * high_bf16(y)); });
}
#endif

template <int N = 32> DEVICE float lane_max(float v) {
#pragma unroll
    for (int mask = N / 2; mask; mask /= 2)
        v = max_or_nan(v, swap_lanes(v, mask));
    return v;
}

// Each group of LANES lanes asks for a range in L2.
template <int LANES> DEVICE void prefetch_lines(const u8* start, int bytes) {
    constexpr int LINE = 128;
    for (int at = lane_id() % LANES * LINE; at < bytes + LINE / 2; at += LANES * LINE)
        prefetch_line(start + at);
}

#if TIER >= 80
template <bool READ_ONCE> DEVICE void copy_async(u8* destination, const u8* source, int bytes, u64* barrier) {
    copy_together(bytes, barrier, [&] { start_copy<READ_ONCE>(destination, source, bytes, barrier); });
}

// Asks for a range in L2, and waits for the middle of it: many at once would hold up the hand-offs.
template <bool READ_ONCE = true> DEVICE void prefetch_paced(const u8* start, int bytes) {
    prefetch<READ_ONCE>(start, bytes);
    if (peek((const u32*)start + bytes / 8) == 1) prefetch_line(start);  // Any use of the value makes the thread wait.
}
#endif

// A whole warp asks for a range in L2.
DEVICE void prefetch_range(const void* start, int bytes) {
#if TIER >= 80
    if (is_copying_lane()) prefetch(start, bytes);
#else
    prefetch_lines<32>((const u8*)start, bytes);
#endif
}

// 16-byte pieces on their way to shared memory, in a thread's registers while it computes.
template <int PIECES, int BLOCK> struct Staged {
    uint4 pieces[(PIECES + BLOCK - 1) / BLOCK];

    // `source(first)` is where the block's pieces from `first` on lie.
    template <class Source> DEVICE void request(Source source) {
#pragma unroll
        for (int first = 0; first < PIECES; first += BLOCK)
            if (first + BLOCK <= PIECES || first + threadIdx.x < PIECES)
                pieces[first / BLOCK] = fetch((const uint4*)source(first) + threadIdx.x);
    }
    DEVICE void store(void* destination) const {
#pragma unroll
        for (int first = 0; first < PIECES; first += BLOCK)
            if (first + BLOCK <= PIECES || first + threadIdx.x < PIECES)
                ((uint4*)destination)[first + threadIdx.x] = pieces[first / BLOCK];
    }
};

// Traps if a polling loop never ends.
struct SpinLimit {
    u32 tries = 0;
    DEVICE void count() {
        if (++tries == MAX_TRIES) __trap();
    }
};

// A short kernel starts with this. The next kernel may then start at once, and wait in this one's place.
DEVICE void overlap_with_neighbours() {
    release_next_kernel();
    await_last_kernel();
}

// A place in a ring of slots, with the parity that its barriers are waited on by.
struct Cursor {
    int slot;
    int lap;
    DEVICE void advance(int by, int slots) {
        slot += by;
        if (slot >= slots) {
            slot -= slots;
            lap ^= 1;
        }
    }
};

// The largest value so far, with its index.
struct Best {
    float value;
    int index;
    DEVICE bool beats(Best other) const {  // The lowest index wins a tie. `||` would branch.
        return (value > other.value) | ((value == other.value) & (index < other.index));
    }
    DEVICE void take(Best other) {
        const bool is_beaten = other.beats(*this);
        value = is_beaten ? other.value : value;
        index = is_beaten ? other.index : index;
    }
    DEVICE void across_warp() {
#pragma unroll
        for (int mask = 16; mask; mask /= 2)
            take({swap_lanes(value, mask), swap_lanes(index, mask)});
    }
};
