// Stands in for cuda/ptx.cuh, so that a host compiler can build the kernels. Every GPU thread is a fiber,
// and fibers take turns whenever one waits. It checks logic and bounds, not memory ordering or speed.
#pragma once
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#include <vector>

#define DEVICE inline
#define OP inline
#define KERNEL(...) extern "C" void
#define IN_TWINS
#define PARAMETER const
#define BULK_COPIES (ARCHITECTURE >= 90)
#define __host__
#define __device__
#define __align__(n) __attribute__((aligned(n)))

struct alignas(8) uint2 { unsigned x, y; };
struct alignas(16) uint4 { unsigned x, y, z, w; };
struct alignas(16) int4 { int x, y, z, w; };
struct alignas(8) int2 { int x, y; };
struct alignas(8) float2 { float x, y; };
struct alignas(16) float4 { float x, y, z, w; };
#include "abi.cuh"

constexpr u32 MAX_TRIES = 1 << 16;
inline struct { u32 x; } threadIdx, blockIdx, gridDim, blockDim;

struct Meeting { u32 arrived = 0, round = 0; };
struct Warp { Meeting meeting; uint4 posted[2][32][2]; };
struct Block { Meeting all, named[16]; int votes[2] = {}; u8* shared; Warp warps[32]; };
using Context = void* [5];  // The compiler's own jumps save less than the C library's.
struct Fiber { Context context; u32 thread, block; const u32* waits_on; u32 seen; bool done; };
inline Context scheduler;
inline Fiber* fiber;
inline Block* this_block;

[[gnu::noipa]] inline void jump_to(Context& context) { __builtin_longjmp(context, 1); }
[[gnu::noipa]] inline void switch_context(Context& from, Context& to) { if (!__builtin_setjmp(from)) jump_to(to); }
inline void yield() { switch_context(fiber->context, scheduler); }
inline void __trap() { fprintf(stderr, "trap in block %u, thread %u\n", blockIdx.x, threadIdx.x); abort(); }
inline bool arrive_last(Meeting& meeting, u32 count) {
    if (++meeting.arrived < count) return false;
    meeting.arrived = 0, ++meeting.round;
    return true;
}
inline void meet(Meeting& meeting, u32 count) {
    if (arrive_last(meeting, count)) return;
    fiber->waits_on = &meeting.round, fiber->seen = meeting.round;
    yield();
}
inline void __syncthreads() { meet(this_block->all, blockDim.x); }
inline void sync_threads(int id, int count) { meet(this_block->named[id], count); }
inline void __syncwarp() { meet(this_block->warps[threadIdx.x / 32].meeting, 32); }
inline void signal_threads(int id, int count) { __syncwarp(), arrive_last(this_block->named[id], count); }
inline int __syncthreads_count(bool vote) {
    this_block->votes[0] += vote;
    __syncthreads();
    if (!threadIdx.x) this_block->votes[1] = this_block->votes[0], this_block->votes[0] = 0;
    __syncthreads();
    return this_block->votes[1];
}

// Every lane's two values.
inline auto& exchange(uint4 first, uint4 second = {}) {
    Warp& warp = this_block->warps[threadIdx.x / 32];
    auto& posted = warp.posted[warp.meeting.round % 2];
    posted[threadIdx.x % 32][0] = first, posted[threadIdx.x % 32][1] = second;
    __syncwarp();
    return posted;
}
template <class To, class From> To cast(From from) {
    To to = {};
    memcpy(&to, &from, sizeof to < sizeof from ? sizeof to : sizeof from);
    return to;
}
template <class T> T __shfl_sync(u32, T v, int lane) { return cast<T>(exchange(cast<uint4>(v))[lane % 32][0]); }
template <class T> T __shfl_xor_sync(u32, T v, int mask) { return __shfl_sync(0, v, threadIdx.x ^ mask); }
inline u32 __ballot_sync(u32, bool vote) {
    auto& lanes = exchange({vote});
    u32 votes = 0;
    for (int i = 0; i < 32; ++i) votes |= lanes[i][0].x << i;
    return votes;
}

template <class T> T min(T a, T b) { return a < b ? a : b; }
template <class T> T max(T a, T b) { return a > b ? a : b; }
inline float __uint_as_float(u32 x) { return cast<float>(x); }
inline float __int_as_float(int x) { return cast<float>(x); }
inline u32 __float_as_uint(float x) { return cast<u32>(x); }
inline float __fdividef(float a, float b) { return a / b; }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline float fast_exp2(float x) { return exp2f(x); }
#define __cosf cosf
#define __sinf sinf
#define __log2f log2f
#define __popc __builtin_popcount
#define __ffs __builtin_ffs
inline u32 __byte_perm(u32 a, u32 b, u32 selector) {
    u32 result = 0;
    for (int i = 0; i < 4; ++i) result |= u32((u64(b) << 32 | a) >> 8 * (selector >> 4 * i & 7) & 255) << 8 * i;
    return result;
}
#define permute __byte_perm
inline float from_half(u16 bits) { return cast<_Float16>(bits); }
inline u16 to_half(float value) { return cast<u16>(_Float16(value)); }
inline u32 scale_halves(u32 pair, u32 offset, u32 scale) {
    auto half = [&](int shift) { return u32(to_half((from_half(pair >> shift) - from_half(offset >> shift)) * from_half(scale >> shift))) << shift; };
    return half(0) | half(16);
}
inline int dp4a_u8_s8(u32 a, u32 b, int sum) {
    for (int i = 0; i < 32; i += 8) sum += u8(a >> i) * (signed char)(b >> i);
    return sum;
}
inline int dp4a_s8_s8(u32 a, u32 b, int sum) {
    for (int i = 0; i < 32; i += 8) sum += (signed char)(a >> i) * (signed char)(b >> i);
    return sum;
}
inline float fma_subnormal(float a, float b, float sum) { return fmaf(a, b, sum); }
template <class T> T atomicExch(T* p, T v) { const T old = *p; *p = v; return old; }
inline void atomicMin(u32* p, u32 v) { *p = min(*p, v); }
template <class T> T atomicAdd(T* p, T v) { const T old = *p; *p += v; return old; }

template <bool = false> u8* shared_memory() { return this_block->shared; }
inline void check_shared_memory() {}

inline int kept(int value) { return value; }
template <int, bool> void set_registers() {}
inline void release_next_kernel() {}
inline void await_last_kernel() {}
inline u64 nanoseconds() { static u64 now; return now += 10; }
template <class T> T peek(const T* p) { yield(); return *p; }
inline void add_later(float* p, float v) { *p += v; }
inline void count_arrival(u32* counter) { ++*counter; }
inline u32 arrivals(const u32* counter) { return peek(counter); }
template <class T> void post(T* p, T v) { *p = v; }
template <class T> T __ldcs(const T* p) { return *p; }
template <class T> T __ldcg(const T* p) { return *p; }
template <class T> T __ldg(const T* p) { return *p; }
template <class T> void __stcs(T* p, T v) { *p = v; }
inline u32 fetch(const u16* p) { return *p; }
inline u32 fetch(const u32* p) { return *p; }
inline uint2 fetch(const uint2* p) { return *p; }
inline void prefetch_line(const void*) {}
inline uint4 fetch(const uint4* p) { return *p; }

#if TIER >= 80
inline float max_or_nan(float a, float b) { return a != a || a > b ? a : b; }
inline u32 to_bf16_pair(float low, float high) {
    auto rounded = [](float x) { return x != x ? 0x7fff : (cast<u32>(x) + 0x7fff + (cast<u32>(x) >> 16 & 1)) >> 16; };
    return rounded(low) | rounded(high) << 16;
}
inline u32 to_half_pair(float low, float high) { return to_half(low) | u32(to_half(high)) << 16; }
inline void fence_copies() {}
#endif
#include "ptx_mma.cuh"

struct Barrier { u32 round; u16 count, arrived; };
constexpr int COPY_LANES = 1;
inline bool is_copying_lane() { return threadIdx.x % 32 == 0; }
inline void barrier_init(u64* barrier, int count) { *(Barrier*)barrier = {0, u16(count), 0}; }
inline void barrier_arrive(u64* barrier) {
    Barrier& b = *(Barrier*)barrier;
    if (++b.arrived == b.count) b.arrived = 0, ++b.round;
}
inline bool barrier_passed(u64* barrier, int parity) { return ((Barrier*)barrier)->round % 2 != parity; }
inline void barrier_wait(u64* barrier, int parity) {
    for (Barrier& b = *(Barrier*)barrier; b.round % 2 == parity; yield()) fiber->waits_on = &b.round, fiber->seen = b.round;
}
#if TIER >= 80
template <class Copies> void copy_together(int, u64* barrier, Copies copies) { copies(), barrier_arrive(barrier); }
template <bool> void start_copy(u8* target, const u8* source, int bytes, u64*) { memcpy(target, source, bytes); }
constexpr bool HAS_TWINS = false;  // blocks run one after another, so each copies for itself
inline void sync_twins() { __syncthreads(); }
inline void barrier_arrive_at_twin(u64*) {}
inline void start_copy_to_twins(u8*, const u8*, int, u64*) {}
inline void copy_word(u32* target, const u32* source) { *target = *source; }
inline void finish_copies() {}
inline void store_async(u8* target, const u8* source, int bytes) { memcpy(target, source, bytes); }
inline void finish_stores() {}
template <bool = true> void prefetch(const void*, int) {}
#endif

inline void (*launched)();

// Makes a fiber, which runs its thread of one launch after another. Making one takes system calls, so they are kept.
[[gnu::noipa]] inline void make_fiber(Fiber& made) {
    constexpr int STACK = 16384 + 64;  // Stacks that are a power of two apart would share the same few cache lines.
    fiber = &made;
    ucontext_t start;
    getcontext(&start);
    start.uc_stack = {malloc(STACK), 0, STACK};
    makecontext(&start, [] { for (;; fiber->done = true) yield(), launched(); }, 0);
    if (!__builtin_setjmp(scheduler)) setcontext(&start);
}

// Runs blocks first..last-1 together.
inline void run_blocks(u32 first, u32 last, u32 shared_bytes) {
    static std::vector<Fiber> fibers;
    std::vector<Block> blocks(last - first);
    const u32 count = blocks.size() * blockDim.x;
    while (fibers.size() < count) make_fiber(fibers.emplace_back());
    for (u32 i = 0; i < count; ++i) fibers[i].thread = i % blockDim.x, fibers[i].block = i / blockDim.x, fibers[i].done = false;
    for (Block& block : blocks) block.shared = (u8*)memset(aligned_alloc(128, (shared_bytes + 255) & ~127), 0xff, shared_bytes);
    for (u32 left = count, i = 0, idle = 0; left; i = i + 1 < count ? i + 1 : 0) {
        Fiber& next = fibers[i];
        if (++idle > 2 * count) __trap();  // a deadlock
        if (next.done || (next.waits_on && *next.waits_on == next.seen)) continue;
        idle = 0, next.waits_on = nullptr, fiber = &next;
        threadIdx.x = next.thread, blockIdx.x = first + next.block, this_block = &blocks[next.block];
        switch_context(scheduler, next.context);
        left -= next.done;
    }
    for (Block& block : blocks) free(block.shared);
}

template <class T> void launch(void (*kernel)(T), u32 blocks, u32 threads, u32 shared_bytes, const void* argument, bool together) {
    static void (*current)(T);
    static T value;
    current = kernel, value = *(const T*)argument, gridDim.x = blocks, blockDim.x = threads;
    launched = [] { current(value); };
    for (u32 first = 0, step = together ? blocks : 1; first < blocks; first += step) run_blocks(first, first + step, shared_bytes);
}
#define EXPORT(name) \
    extern "C" void launch_##name(u32 blocks, u32 threads, u32 shared, const void* argument, bool together) { launch(name, blocks, threads, shared, argument, together); }
