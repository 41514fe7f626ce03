// All inline assembly, named, but for that of tensor cores in `ptx_mma.cuh`.
// TIER is 90 (wgmma), 80 (mma, asynchronous copies), 75 (Turing's smaller mma) or 70 (Volta's).
#pragma once
#include "abi.cuh"

#define BULK_COPIES (__CUDA_ARCH__ >= 900)  // Blackwell has them too, though it is on tier 80

#define DEVICE __device__ __forceinline__
// Inlined ops have their index arithmetic hoisted out of the phase loop, and spilled.
#define OP __device__ __noinline__
#define KERNEL(...) extern "C" __global__ __launch_bounds__(__VA_ARGS__) void  // threads, and blocks to an SM
#define PARAMETER const __grid_constant__
#if TIER >= 90
#define IN_TWINS __cluster_dims__(2)
#else
#define IN_TWINS
#endif

// This turns an endless wait into a launch error within about a second. Windows resets a GPU after two.
constexpr u32 MAX_TRIES = 1 << 22;

constexpr int COPY_LANES = BULK_COPIES ? 1 : 32;  // One lane drives bulk copies, but a whole warp drives cp.async.

// Hopper derives the start of shared memory from a special register at every use; a constant spares that, but is
// wrong for a second twin.
extern __shared__ __align__(128) u8 dynamic_shared[];
template <bool TWINS = false> DEVICE u8* shared_memory() {
    return TIER >= 90 && !TWINS ? (u8*)__cvta_shared_to_generic(1024) : dynamic_shared;
}
DEVICE u32 shared_address(const void* p) { return __cvta_generic_to_shared(p); }
DEVICE void check_shared_memory() {
    if (shared_address(shared_memory()) != shared_address(dynamic_shared)) __trap();
}
// Named barriers. A thread that signals counts as having arrived, but does not wait.
DEVICE void sync_threads(int id, int count) { asm volatile("bar.sync %0,%1;" ::"r"(id), "r"(count) : "memory"); }
DEVICE void signal_threads(int id, int count) { asm volatile("bar.arrive %0,%1;" ::"r"(id), "r"(count) : "memory"); }

DEVICE u64 nanoseconds() {
    u64 now;
    asm volatile("mov.u64 %0,%%globaltimer;" : "=l"(now));
    return now;
}

// Keeps a value in a register. The compiler would work it out again in a loop, from a slow special register.
DEVICE int kept(int value) {
    asm volatile("shfl.sync.bfly.b32 %0,%0,0,31,-1;" : "+r"(value));
    return value;
}

DEVICE float from_half(u16 bits) {
    float value;
    asm("cvt.f32.f16 %0,%1;" : "=f"(value) : "h"(bits));
    return value;
}
DEVICE u16 to_half(float value) {
    u16 bits;
    asm("cvt.rn.f16.f32 %0,%1;" : "=h"(bits) : "f"(value));
    return bits;
}
DEVICE u32 scale_halves(u32 pair, u32 offset, u32 scale) {  // (pair - offset) * scale
    asm("sub.f16x2 %0,%0,%1; mul.f16x2 %0,%0,%2;" : "+r"(pair) : "r"(offset), "r"(scale));
    return pair;
}
DEVICE float fast_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0,%0;" : "+f"(x));
    return x;
}
DEVICE u32 permute(u32 low, u32 high, u32 selector) {  // __byte_perm without its masking of the selector
    asm("prmt.b32 %0,%0,%1,%2;" : "+r"(low) : "r"(high), "r"(selector));
    return low;
}
DEVICE int dp4a_u8_s8(u32 a, u32 b, int sum) {
    asm("dp4a.u32.s32 %0,%1,%2,%0;" : "+r"(sum) : "r"(a), "r"(b));
    return sum;
}

DEVICE int dp4a_s8_s8(u32 a, u32 b, int sum) {
    asm("dp4a.s32.s32 %0,%1,%2,%0;" : "+r"(sum) : "r"(a), "r"(b));
    return sum;
}

// All other arithmetic flushes subnormals to zero.
DEVICE float fma_subnormal(float a, float b, float sum) {
    asm("fma.rn.f32 %0,%1,%2,%0;" : "+f"(sum) : "f"(a), "f"(b));
    return sum;
}

// Loads and stores that other blocks see while the kernel runs. Each is one indivisible access.
DEVICE u32 peek(const u32* p) {
    u32 v;
    asm volatile("ld.relaxed.gpu.global.u32 %0,[%1];" : "=r"(v) : "l"(p));
    return v;
}
DEVICE uint4 peek(const uint4* p) {
    uint4 v;
    asm volatile("{.reg .b128 t; .reg .b64 a,b; ld.relaxed.gpu.global.b128 t,[%4]; mov.b128 {a,b},t;"
                 "mov.b64 {%0,%1},a; mov.b64 {%2,%3},b;}"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "l"(p));
    return v;
}
DEVICE void post(u32* p, u32 v) { asm volatile("st.relaxed.gpu.global.u32 [%0],%1;" ::"l"(p), "r"(v)); }
DEVICE void post(uint4* p, uint4 v) {
    asm volatile("{.reg .b128 t; .reg .b64 a,b; mov.b64 a,{%1,%2}; mov.b64 b,{%3,%4}; mov.b128 t,{a,b};"
                 "st.relaxed.gpu.global.b128 [%0],t;}" ::"l"(p),
                 "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w));
}

// Adds in L2, without waiting for the old value.
DEVICE void add_later(float* p, float v) { asm volatile("red.global.add.f32 [%0],%1;" ::"l"(p), "f"(v)); }

// The two halves of a grid barrier. They order the block's other accesses too, given a block barrier beside them.
DEVICE void count_arrival(u32* counter) {
    asm volatile("red.release.gpu.global.add.u32 [%0],1;" ::"l"(counter) : "memory");
}
DEVICE u32 arrivals(const u32* counter) {
    u32 v;
    asm volatile("ld.acquire.gpu.global.u32 %0,[%1];" : "=r"(v) : "l"(counter) : "memory");
    return v;
}

// Loads that stay where they are written, so that they are in flight during the wait that follows.
DEVICE u32 fetch(const u32* p) {
    u32 v;
    asm volatile("ld.global.u32 %0,[%1];" : "=r"(v) : "l"(p));
    return v;
}
DEVICE u32 fetch(const u16* p) {
    u32 v;
    asm volatile("ld.global.u16 %0,[%1];" : "=r"(v) : "l"(p));
    return v;
}
DEVICE uint2 fetch(const uint2* p) {
    uint2 v;
    asm volatile("ld.global.v2.u32 {%0,%1},[%2];" : "=r"(v.x), "=r"(v.y) : "l"(p));
    return v;
}
DEVICE uint4 fetch(const uint4* p) {  // This data is read once in a step, so it stays out of L1.
    uint4 v;
    asm volatile("ld.global.L1::no_allocate.v4.u32 {%0,%1,%2,%3},[%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "l"(p));
    return v;
}
DEVICE void prefetch_line(const void* p) { asm volatile("prefetch.global.L2 [%0];" ::"l"(p)); }

#if TIER >= 80
DEVICE float max_or_nan(float a, float b) {
    asm("max.ftz.NaN.f32 %0,%0,%1;" : "+f"(a) : "f"(b));
    return a;
}
DEVICE u32 to_bf16_pair(float low, float high) {
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0,%1,%2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

DEVICE u32 to_half_pair(float low, float high) {
    u32 pair;
    asm("cvt.rn.f16x2.f32 %0,%1,%2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

// Bulk copies and wgmma are not ordered after ordinary stores without this.
DEVICE void fence_copies() {
#if BULK_COPIES
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}
DEVICE void barrier_init(u64* barrier, int count) {
    asm volatile("mbarrier.init.shared.b64 [%0],%1;" ::"r"(shared_address(barrier)), "r"(count) : "memory");
    fence_copies();
}
DEVICE void barrier_arrive(u64* barrier) {
    asm volatile("{.reg .b64 t; mbarrier.arrive.shared.b64 t,[%0];}" ::"r"(shared_address(barrier)) : "memory");
}
#if BULK_COPIES
#define BARRIER_TRY "mbarrier.try_wait.parity.shared.b64 p,[%0],%1; @p bra DONE;"
#else
#define BARRIER_TRY "mbarrier.test_wait.parity.shared.b64 p,[%0],%1; @p bra DONE; nanosleep.u32 32;"
#endif
DEVICE void barrier_wait(u64* barrier, int parity) {
    asm volatile("{.reg .pred p; .reg .u32 tries;" BARRIER_TRY "mov.u32 tries,0;"
                 "AGAIN:" BARRIER_TRY "add.u32 tries,tries,1; setp.eq.u32 p,tries,%2; @p trap; bra AGAIN; DONE:}" ::"r"(
                     shared_address(barrier)),
                 "r"(parity), "n"(MAX_TRIES)
                 : "memory");
}

DEVICE bool barrier_passed(u64* barrier, int parity) {
    u32 passed;
    asm volatile("{.reg .pred p; mbarrier.test_wait.parity.shared.b64 p,[%1],%2; selp.u32 %0,1,0,p;}"
                 : "=r"(passed)
                 : "r"(shared_address(barrier)), "r"(parity)
                 : "memory");
    return passed;
}

DEVICE bool is_copying_lane() {
    u32 elected = 1;
#if BULK_COPIES
    asm volatile("{.reg .pred p; elect.sync _|p,0xffffffff; selp.u32 %0,1,0,p;}" : "=r"(elected));
#endif
    return elected;
}

template <bool READ_ONCE> DEVICE u64 cache_policy() {
    u64 policy;
    if (READ_ONCE)
        asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    else
        asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
    return policy;
}

// The copying lanes arrive at `barrier`, which passes once the bytes that `copies` asks for are there too.
template <class Copies> DEVICE void copy_together(int bytes, u64* barrier, Copies copies) {
    const u32 done = shared_address(barrier);
#if BULK_COPIES
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _,[%0],%1;" ::"r"(done), "r"(bytes) : "memory");
    copies();
#else
    copies();
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(done) : "memory");
#endif
}
template <bool READ_ONCE> DEVICE void start_copy(u8* destination, const u8* source, int bytes, u64* barrier) {
    const u32 to = shared_address(destination);
#if BULK_COPIES
    // With a cluster's space as the destination, sm_120 would make a system call.
    asm volatile(
        "cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0],[%1],%2,[%3],%4;" ::"r"(to),
        "l"(source), "r"(bytes), "r"(shared_address(barrier)), "l"(cache_policy<READ_ONCE>())
        : "memory");
#else
    // No cache hint: some assemblers turn that into an illegal instruction.
    constexpr int AT_ONCE = 6;  // These copies share their address arithmetic, or a lone warp would fall behind.
    const int first = threadIdx.x % 32 * 16;
    source += first;
#pragma unroll 1
    for (int at = first; at < bytes; at += AT_ONCE * 512, source += AT_ONCE * 512)
#pragma unroll
        for (int i = 0; i < AT_ONCE * 512; i += 512)
            if (i < bytes - at)
                asm volatile("cp.async.cg.shared.global [%0],[%1],16;" ::"r"(to + at + i), "l"(source + i) : "memory");
#endif
}
#if TIER >= 90
// Blocks 2i and 2i + 1 of a kernel `IN_TWINS` run side by side, and reach each other's shared memory.
constexpr bool HAS_TWINS = true;
DEVICE void sync_twins() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }
DEVICE void barrier_arrive_at_twin(u64* barrier) {
    asm volatile("{.reg .u32 a; mapa.shared::cluster.u32 a,%0,%1; mbarrier.arrive.shared::cluster.b64 _,[a];}" ::"r"(
                     shared_address(barrier)),
                 "r"(~blockIdx.x & 1)
                 : "memory");
}
DEVICE void start_copy_to_twins(u8* destination, const u8* source, int bytes, u64* barrier) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
                 "[%0],[%1],%2,[%3],%4;" ::"r"(shared_address(destination)),
                 "l"(source), "r"(bytes), "r"(shared_address(barrier)), "h"(u16(3))
                 : "memory");
}
#endif
#if BULK_COPIES
DEVICE void store_async(u8* destination, const u8* source, int bytes) {
    asm volatile("cp.async.bulk.global.shared::cta.bulk_group.L2::cache_hint [%0],[%1],%2,%3;" ::"l"(destination),
                 "r"(shared_address(source)), "r"(bytes), "l"(cache_policy<true>())
                 : "memory");
}
// After it, their sources may be overwritten.
DEVICE void finish_stores() {
    asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::: "memory");
}
#endif
DEVICE void copy_word(u32* destination, const u32* source) {  // The word is there after `finish_copies`.
    asm volatile("cp.async.ca.shared.global [%0],[%1],4;" ::"r"(shared_address(destination)), "l"(source) : "memory");
}
DEVICE void finish_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// The copying lanes ask for a range in L2.
template <bool READ_ONCE = true> DEVICE void prefetch(const void* source, int bytes) {
#if BULK_COPIES
    asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0],%1,%2;" ::"l"(source), "r"(bytes),
                 "l"(cache_policy<READ_ONCE>()));
#else
    for (int at = threadIdx.x % 32 * 128; at < bytes; at += 32 * 128)
        prefetch_line((const u8*)source + at);
#endif
}
#else
// Without mbarrier, a word counts arrivals and the next one holds how many make a round.
DEVICE void barrier_init(u64* barrier, int count) { *barrier = u64(count) << 32; }
DEVICE void barrier_arrive(u64* barrier) {
    __threadfence_block();
    atomicAdd((u32*)barrier, 1);
}
DEVICE void barrier_wait(u64* barrier, int parity) {
    const volatile u32* words = (const u32*)barrier;
    for (u32 tries = 0; words[0] / words[1] % 2 == parity; __nanosleep(32))
        if (++tries == MAX_TRIES) __trap();
    __threadfence_block();
}
#endif

// On Hopper, four warps together give up registers, or take those that others gave up.
template <int COUNT, bool IS_MORE> DEVICE void set_registers() {
#if TIER >= 90
    if (IS_MORE) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
    if (!IS_MORE) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
#endif
}

// From Hopper on, the next kernel may start early. It must then wait before it touches what the last one does.
DEVICE void release_next_kernel() {
#if BULK_COPIES
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}
DEVICE void await_last_kernel() {
#if BULK_COPIES
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

#include "common/ptx_mma.cuh"
