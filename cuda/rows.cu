// A step of several rows, of one sequence or of many. Each row's logits are bit for bit those of decode.cu.
//
// Every token has its own copy of the hand-off buffers. They start each step as zeros, as in decode.cu's
// first step. The first residuals and the KV cache have no tags, so a grid barrier follows them.
// Apart from the products, a job is one of decode.cu's ops, pointed at one token or one run of them.
#define SEVERAL_ROWS
#include "step/attention.cuh"
#include "step/columns.cuh"
#include "step/embed.cuh"
#include "step/gates.cuh"
#include "step/pick.cuh"

DEVICE void sync_grid() {
    sync_consumers();
    if (!threadIdx.x) {
        count_arrival(header().step.arrivals);
        const u32 wanted = header().barriers += gridDim.x;
        for (Patience patience; arrivals(header().step.arrivals) < wanted;)
            patience.spend();
    }
    sync_consumers();
}

// Shares out `op(token's now, part)` over the blocks, for each part of each token.
template <class Op> DEVICE void for_each_job(Now now, int parts, Op op) {
    for (int index = first_job(); index < now.step().tokens * parts; index += gridDim.x) {
        op(now.at(small_remainder(index, now.step().tokens)), small_quotient(index, now.step().tokens));
        sync_consumers();
    }
}

// A job quantises a slice of one token's input, or finds its 1 / rms.
OP void quantise_inputs(Now step_now) {
    constexpr int SLICE_COLUMNS = SLICE_WIDTH / CHUNK_WIDTH;
    const Phase& phase = step_now.phase();
    const int slices = (phase.width + SLICE_WIDTH - 1) / SLICE_WIDTH;
    for_each_job(step_now, slices + (phase.kind != RESIDUAL), [&](Now now, int part) {
        if (part == slices) {
            if (warp_id()) return;
            const u32 factor = __float_as_uint(await_inverse_rms(now));
            if (!lane_id())
                post(QuantisedInput::of(now).inverse_rms + now.token, {factor, 0, 0, QuantisedInput::tag(now)});
            return;
        }
        const int width = min(SLICE_WIDTH, phase.width - part * SLICE_WIDTH);
        const int columns = min(SLICE_COLUMNS, phase.columns - part * SLICE_COLUMNS);
        const Slice slice = {(const uint4*)now.input() + part * THREADS, width, columns};
        phase.rotation ? gather_packets<1, true>(now, slice) : gather_packets<1, false>(now, slice);
        sync_consumers();
        const int column = threadIdx.x / 64;
        const int place = threadIdx.x % 64;
        if (column < columns && place < 4 * COLUMN_PACKETS)
            QuantisedInput::of(now).post_part(now, part * SLICE_COLUMNS + column, place,
                                              (const u32*)(activations() + column * ACTIVATION_BYTES));
    });
}

OP void post_gates_of_rows(Now step_now) {
    const Step& step = step_now.step();
    GateSums* sums = (GateSums*)scratch();
    for (int row = blockIdx.x; row < gate_rows(step_now); row += gridDim.x) {
        const GateRow weights(step_now, row);
        sync_consumers();  // by now this block has seen all of the input arrive
#pragma unroll 4
        for (int token = 0; token < STEP_ROWS; ++token) {
            const uint4* input = (const uint4*)step_now.at(min(token, step.tokens - 1)).input() + gatherer();
            uint4 packets[GATE_PACKETS] = {};
#pragma unroll
            for (int i = 0; i < GATE_PACKETS; ++i) {
                if (gatherer() + i * THREADS < step.hidden / 8) packets[i] = __ldcg(input + i * THREADS);
                packets[i].x &= ~1;
            }
            weights.multiply(packets, sums[token]);
        }
        sync_consumers();
        if (const Now now = step_now.at(warp_id()); warp_id() < step.tokens)
            post_gate(now, row, sums[now.token], QuantisedInput::of(now).await_inverse_rms(now, now.token));
    }
}

struct CacheJob {
    Now now;  // of a run's first row
    SplitJob part;  // its split is 0 past the last job
};

// The jobs that share a split's tiles run side by side, so VRAM is read once for all of a run.
OP CacheJob cache_job(Now step_now, int job) {
    const Step& step = step_now.step();
#pragma unroll 1
    for (int sequence = 0; sequence < header().rows.sequences; ++sequence) {
        const Now now = step_now.at(header().rows.firsts[sequence]);
        const int parts = (now.row().run * step.query_group + QUERY_SLOTS - 1) / QUERY_SLOTS;
        const int jobs = parts * step.kv_heads * (active_splits(step, now.position() + now.row().run - 1) - 1);
        if (job < jobs)
            return {now, {job / parts % step.kv_heads, 1 + job / parts / step.kv_heads, job % parts * QUERY_SLOTS}};
        job -= jobs;
    }
    return {};
}

template <int D> DEVICE void attend_rows(Now step_now) {
    const Step& step = step_now.step();
    for_each_job(step_now, step.kv_heads, [&](Now now, int kv_head) { attend_token<D>(now, kv_head); });
    if (header().rows.sequences < step.tokens) sync_grid();  // drafts read each other's keys
    for (int index = blockIdx.x;; index += gridDim.x) {
        const CacheJob job = cache_job(step_now, index);
        if (!job.part.split) return;
        attend_cache<D>(job.now, job.part);
        sync_consumers();
    }
}

OP void run_per_token(Now step_now) {
    const Step& step = step_now.step();
    const Phase& phase = step_now.phase();
    if (phase.kind == MERGE) {
        const int outputs = step.heads * step.head_size;
        const int warps = outputs / MERGE_WIDTH;
        for (int job = first_job() * WARPS + warp_id(); job < step.tokens * warps; job += gridDim.x * WARPS)
            merge_outputs(step_now.at(small_quotient(job, warps)), small_remainder(job, warps) * MERGE_WIDTH);
    } else if (phase.input) {  // a drafter's residuals, on their way to the head
        for_each_job(step_now, 1, [&](Now now, int) {
            const float* residual = (const float*)phase.input + now.token * step.hidden;
            for (int channel = threadIdx.x; channel < step.hidden; channel += THREADS)
                post_residual(now, channel, residual[channel], phase.gain[channel], now.tag(phase.output_tag), true);
        });
    } else {
        for_each_job(step_now, (step.hidden + THREADS - 1) / THREADS, [&](Now now, int part) {
            embed_rows(now, part * THREADS, min(step.hidden, (part + 1) * THREADS));
        });
    }
}

KERNEL(THREADS + 32, 1) run_rows(PARAMETER StepLaunch launch) {
    const Step& step = launch.step;
    check_shared_memory();
    open_columns(step);
    if (!threadIdx.x) header().epoch = header().barriers = 0;
    fill_header(launch);
    __syncthreads();
    if (warp_id() == WARPS) return feed_ring<Windows>();

    resolve_tokens(step);
    sync_consumers();
    for (int index = 0; index < step.last; ++index) {
        const Now now = {index, 0};
        request_phase(step, index + 1);
        now.mark(0);
        const int kind = now.phase().kind;
        if (kind <= LOGITS) {
            quantise_inputs(now);
            multiply_tokens(now);
            now.mark(3);
            if (kind == LOGITS) post_candidates(now);
            if (now.phase().constants) post_gates_of_rows(now);
        } else if (kind == DELTA) {
            for_each_head([&](int first, int head) {
                const Now own = now.at(first);
                own.row().run == 1 ? delta_head<1>(own, head) : delta_head<STEP_ROWS>(own, head);
            });
        } else if (kind == ATTEND) {
            step.head_size == 256 ? attend_rows<256>(now) : attend_rows<128>(now);
        } else {
            run_per_token(now);
            if (kind == EMBED) sync_grid();
        }
        finish_copies();
        sync_consumers();
        now.mark(4);
    }
}

// After the picks: a block takes one head of one layer past each run's anchor and the drafts that were picked.
KERNEL(THREADS, 2) keep_drafts(PARAMETER Replay job) {
    const Rows& rows = job.table->rows;
    const Phase& phase = job.phases[blockIdx.x / job.heads];
    const int head = blockIdx.x % job.heads;
    for (int sequence = 0; sequence < rows.sequences; ++sequence) {
        const int first = rows.firsts[sequence];
        const Row& row = rows.all[first];
        if (row.run == 1) continue;
        const int next = min(first + lane_id() + 1, STEP_ROWS - 1);
        const bool agrees = lane_id() + 1 < row.run && job.table->picks[next - 1] == rows.all[next].token;
        const u32 ends = __ballot_sync(ALL_LANES, !agrees);
        const int count = __popc(ends ^ (ends - 1));
        replay(row, phase, head, (const DeltaLog*)phase.log + head * STEP_ROWS + first, count);
    }
}
