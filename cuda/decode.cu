// A step of one row, and the small kernels that every run needs.
#include "step/attention.cuh"
#include "step/deltanet.cuh"
#include "step/embed.cuh"
#include "step/matvec.cuh"
#include "step/sample.cuh"
#include "weights/repack.cuh"

// Runs phases first..last-1 of a step: all of them for the megakernel, one at a time for the graph.
KERNEL(BLOCK_THREADS, 1) run_phases(PARAMETER StepLaunch launch) {
    const Step& step = launch.step;
    release_next_kernel();
    check_shared_memory();
    open_ring(step);
    fill_header(launch);
    __syncthreads();
    if (warp_id() == WARPS) return feed_ring<WholeRows>();
    if (warp_id() > WARPS) return help_with_norms();

    Reader::start(step);
    resolve_tokens(step);
    await_last_kernel();
    if (threadIdx.x == 32) header().epoch = peek(step.epoch);
    sync_consumers();
    for (Now now = {step.first}; now.index < step.last; ++now.index) {
        request_phase(step, now.index + 1);
        now.mark(0);
        const int kind = now.phase().kind;
        if (kind <= LOGITS)
            matvec(now);
        else if (kind == DELTA)
            for_each_head([&](int, int head) { delta_head<1>(now, head); });
        else if (kind == ATTEND)
            step.head_size == 256 ? attend<256>(now) : attend<128>(now);
        else if (kind == MERGE)
            merge(now);
        else if (kind == EMBED)
            embed(now);
        else
            pick(now);
        finish_copies();
        sync_consumers();
        now.mark(4);
    }
    if (!threadIdx.x) header().helper_phase = -1;
    sync_with_helper<INPUT_READY>();
}

KERNEL(THREADS, 1) set_table(PARAMETER SetTable job) {
    static_assert(sizeof(Table) / 4 <= THREADS, "a thread to a word");
    if (threadIdx.x < sizeof(Table) / 4) ((u32*)job.table)[threadIdx.x] = ((const u32*)&job.value)[threadIdx.x];
}

KERNEL(SAMPLE_THREADS, 1) sample(PARAMETER Sample s) {
    await_last_kernel();
    draw(s);
}

KERNEL(32 * REPACK_WARPS, 1) repack(PARAMETER Repack job) { repack_chunk(job, blockIdx.x * REPACK_WARPS + warp_id()); }

// Reads a buffer once, for the bandwidth that `bench` compares against.
KERNEL(1024, 1) read_all(PARAMETER Read job) {
    u32 seen = 0;
#pragma unroll 8
    for (u64 i = blockIdx.x * 1024ull + threadIdx.x; i < job.count; i += gridDim.x * 1024ull) {
        const uint4 v = __ldcs(job.data + i);
        seen ^= v.x ^ v.y ^ v.z ^ v.w;
    }
    if (seen == 0x9e3779b9) *job.sink = seen;  // keeps the loads alive
}
