// A step of one row, and the small kernels that every run needs.
#include "step/attention.cuh"
#include "step/deltanet.cuh"
#include "step/embed.cuh"
#include "step/matvec.cuh"
#include "step/score.cuh"
#include "weights/repack.cuh"

// Runs phases first..last-1 of a step: all of them for the megakernel, one at a time for the graph.
KERNEL(BLOCK_THREADS, 1) run_phases(PARAMETER StepArgs launch) {
    const Step& step = launch.step;
    release_next_kernel();
    check_shared_memory();
    open_ring(step);
    // The epoch changes only as a step ends, so a graph's kernel need not wait for the last one to read it.
    const u32 epoch = threadIdx.x == THREADS / 4 ? peek(step.epoch) : 0;
    fill_header(launch);
    if (threadIdx.x == THREADS / 4) header().epoch = epoch;
    __syncthreads();
    if (warp_id() == WARPS + 1) return help_with_norms();
    if (const int feeder = warp_id() - WARPS - (warp_id() > WARPS); feeder >= 0)
        return feeder < TileOrder::FEEDERS ? feed_ring<TileOrder>(TileOrder::FEEDERS > 1 ? feeder : 0) : void();

    RingReader::start(step);
    resolve_tokens(step);
    await_last_kernel();
    sync_consumers();
    for (OneRowOp op = {{step.first}}; op.index < step.last; ++op.index) {
        request_phase(step, op.index + 1);
        op.mark(STARTED);
        const OpKind kind = op.phase().kind;
        int posting_warps = 0;
        if (is_matmul(kind))
            posting_warps = matvec(op);
        else if (kind == DELTA)
            for_each_head<OneRowOp>([&](int, int head) { delta_head<1>(op, head); });
        else if (kind == ATTEND)
            step.head_size == 256 ? attend<256>(op) : attend<128>(op);
        else if (kind == MERGE)
            posting_warps = merge(op);
        else if (kind == EMBED)
            embed(op);
        else if (HAS_ADAPTERS && kind == SHRINK)
            shrink(op);
        else
            argmax(op);
        end_phase(posting_warps);
        op.mark(POSTED);
    }
    if (!threadIdx.x) header().helper_phase = -1;
    sync_with_helper(INPUT_READY);
}

KERNEL(THREADS, 1) set_table(PARAMETER SetTableArgs args) {
    static_assert(sizeof(StepTable) / 4 <= THREADS, "a thread to a word");
    if (threadIdx.x < sizeof(StepTable) / 4) ((u32*)args.table)[threadIdx.x] = ((const u32*)&args.value)[threadIdx.x];
}

KERNEL(SAMPLE_THREADS, 1) sample(PARAMETER SampleArgs args) {
    await_last_kernel();
    sample_token(args);
}

KERNEL(SAMPLE_THREADS, 1) score(PARAMETER ScoreArgs args) { score_row(args); }

KERNEL(32 * REPACK_WARPS, 1) repack(PARAMETER RepackArgs args) {
    repack_chunk(args, blockIdx.x * REPACK_WARPS + warp_id());
}

// Copies positions from one segment of a KV cache to another. Each block takes part of a strip: see `Strip` in Python.
KERNEL(THREADS, 2) copy_cache(PARAMETER CopyArgs args) {
    const int* strip = args.strips + 2 * (blockIdx.x / args.parts);
    auto start_in = [&](const KvSegment& segment) {
        return (uint4*)(segment.kv + u64(segment.capacity) * strip[0] + (args.first - segment.start) * strip[1]);
    };
    const uint4* source = start_in(args.source);
    uint4* destination = start_in(args.destination);
    const int pieces = (args.positions * strip[1] + 15) / 16;
#pragma unroll 4
    for (int i = blockIdx.x % args.parts * THREADS + threadIdx.x; i < pieces; i += args.parts * THREADS)
        destination[i] = __ldg(source + i);
}

// Reads a buffer once, for the bandwidth that `bench` compares against.
KERNEL(1024, 1) read_all(PARAMETER ReadArgs args) {
    u32 seen = 0;
#pragma unroll 8
    for (u64 i = blockIdx.x * 1024ull + threadIdx.x; i < args.count; i += gridDim.x * 1024ull) {
        const uint4 v = __ldcs(args.data + i);
        seen ^= v.x ^ v.y ^ v.z ^ v.w;
    }
    if (seen == 0x9e3779b9) *args.sink = seen;  // Otherwise the compiler would drop the loads.
}
