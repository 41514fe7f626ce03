// A step of several rows, of one sequence or of many. Each row's logits are bit for bit those of decode.cu.
//
// Every token has its run copy of the hand-off buffers. They start each step as zeros, as in decode.cu's
// first step. The first residuals and the KV cache have no tags, so a grid barrier follows them.
// Apart from the matmuls, an item is one of decode.cu's ops, pointed at one token or one run of them.
#include "step/argmax.cuh"
#include "step/attention.cuh"
#include "step/columns.cuh"
#include "step/embed.cuh"
#include "step/gates.cuh"

// Calls `work(op, part)` for each part of each token. The blocks take these items in turn.
template <class Work> DEVICE void for_each_item(MultiRowOp op, int parts, Work work) {
    for (int index = first_item(); index < op.step().tokens * parts; index += gridDim.x) {
        work(op.at(small_remainder(index, op.step().tokens)), small_quotient(index, op.step().tokens));
        sync_consumers();
    }
}

// An item quantises a slice of one token's input, or finds its 1 / rms.
OP void quantise_inputs(MultiRowOp step_op) {
    constexpr int SLICE_COLUMNS = SLICE_WIDTH / CHUNK_WIDTH;
    const Phase& phase = step_op.phase();
    const int slices = (phase.matrix.width + SLICE_WIDTH - 1) / SLICE_WIDTH;
    for_each_item(step_op, slices + (phase.kind != RESIDUAL), [&](MultiRowOp op, int part) {
        if (part == slices) {
            if (warp_id()) return;
            const u32 factor = __float_as_uint(await_inverse_rms(op));
            if (!lane_id())
                post(QuantisedInput::of(op).inverse_rms + op.token, {factor, 0, 0, QuantisedInput::tag(op)});
            return;
        }
        const int width = min(SLICE_WIDTH, phase.matrix.width - part * SLICE_WIDTH);
        const int columns = min(SLICE_COLUMNS, phase.matrix.columns - part * SLICE_COLUMNS);
        const Slice slice = {(const uint4*)op.input() + part * THREADS, width, columns};
        phase.matrix.rotation ? gather_packets<1, true>(op, slice) : gather_packets<1, false>(op, slice);
        sync_consumers();
        const int column = threadIdx.x / 64;
        const int place = threadIdx.x % 64;
        if (column < columns && place < 4 * COLUMN_PACKETS)
            QuantisedInput::of(op).post_part(op, part * SLICE_COLUMNS + column, place,
                                             (const u32*)(activations() + column * ACTIVATION_BYTES));
    });
}

OP void post_gates_of_rows(MultiRowOp step_op) {
    for (int row = blockIdx.x; row < gate_rows(step_op); row += gridDim.x)
        post_gate_row(step_op.at(0), row,
                      [](MultiRowOp op) { return QuantisedInput::of(op).await_inverse_rms(op, op.token); });
}

struct CacheItem {
    MultiRowOp op;  // For a run's first row.
    SplitItem part;  // Past the last item, its split is 0.
};

// Returns whether two runs have as many items as each other, and begin in the same segment.
DEVICE bool are_alike(const MultiRowOp& first, const MultiRowOp& second) {
    return segment_at(first.row(), 0).kv == segment_at(second.row(), 0).kv &&
           first.run_length() == second.run_length() && RunItems(first).count == RunItems(second).count;
}

// Runs that are alike take turns item by item, so they ask for a shared tile together, and VRAM gives it once.
OP CacheItem cache_item(MultiRowOp step_op, int item) {
    auto run_of = [&](int sequence) { return step_op.at(header().rows.firsts[sequence]); };
#pragma unroll 1
    for (int sequence = 0, alike; sequence < header().rows.sequences; sequence += alike) {
#pragma unroll 1
        for (alike = 1; sequence + alike < header().rows.sequences; ++alike)
            if (!are_alike(run_of(sequence), run_of(sequence + alike))) break;
        const RunItems items(run_of(sequence));
        if (item < alike * items.count)
            return {run_of(sequence + small_remainder(item, alike)),
                    items.at(step_op.step(), small_quotient(item, alike))};
        item -= alike * items.count;
    }
    return {};
}

template <int D> OP void attend_rows(MultiRowOp step_op) {
    const Step& step = step_op.step();
    for_each_item(step_op, step.kv_heads, [&](MultiRowOp op, int kv_head) { attend_token<D>(op, kv_head); });
    if (header().rows.sequences < step.tokens) signal_grid();  // Drafts read each other's keys.
    for (int index = blockIdx.x;; index += gridDim.x) {
        const CacheItem item = cache_item(step_op, index);
        if (!item.part.split) return;
        attend_cache<D>(item.op, item.part);
        sync_consumers();
    }
}

OP void run_per_token(MultiRowOp step_op) {
    const Step& step = step_op.step();
    const Phase& phase = step_op.phase();
    if (phase.kind == MERGE) {
        const int outputs = step.heads * step.head_size;
        const int warps = outputs / MERGE_WIDTH;
        for (int item = first_item() * WARPS + warp_id(); item < step.tokens * warps; item += gridDim.x * WARPS)
            merge_outputs(step_op.at(small_quotient(item, warps)), small_remainder(item, warps) * MERGE_WIDTH);
    } else {
        for_each_item(step_op, (step.hidden + THREADS - 1) / THREADS, [&](MultiRowOp op, int part) {
            const int first = part * THREADS;
            if (!phase.input) return embed_rows(op, first, min(step.hidden, first + THREADS));
            // A drafter's residuals, on their way to the head.
            const float* residual = (const float*)phase.input + op.token * step.hidden;
            if (const int channel = first + threadIdx.x; channel < step.hidden)
                post_residual(op, channel, residual[channel], phase.gain[channel], op.tag(phase.output_tag), true);
        });
    }
}

KERNEL(THREADS + 32, 1) run_rows(PARAMETER StepArgs launch) {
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
        const MultiRowOp op = {{index, 0}};
        request_phase(step, index + 1);
        op.mark(STARTED);
        const OpKind kind = op.phase().kind;
        if (is_matmul(kind)) {
            quantise_inputs(op);
            multiply_tokens(op);
            op.mark(COMPUTED);
            if (kind == LOGITS) post_candidates(op);
            if (op.phase().gates) post_gates_of_rows(op);
        } else if (kind == DELTA) {
            for_each_head<MultiRowOp>([&](int first, int head) {
                const MultiRowOp run = op.at(first);
                if (run.row().run_length == 1)
                    delta_head<1>(run, head);
                else if (run.row().run_length <= STEP_ROWS / 2)
                    delta_head<STEP_ROWS / 2>(run, head);
                else
                    delta_head<STEP_ROWS>(run, head);
            });
        } else if (kind == ATTEND) {
            step.head_size == 256 ? attend_rows<256>(op) : attend_rows<128>(op);
        } else if (HAS_ADAPTERS && kind == SHRINK) {
            shrink(op);
        } else {
            run_per_token(op);
            if (kind == EMBED) {
                signal_grid();
                await_grid();
            }
        }
        end_phase();
        op.mark(POSTED);
    }
}

// Runs after the sampling of a step with drafts, wide or not. A block applies each run's anchor and accepted drafts to
// the recurrent state of one head of one layer.
KERNEL(THREADS, 2) keep_drafts(PARAMETER KeepArgs args) {
    const Phase& phase = args.phases[blockIdx.x / args.heads];
    const int head = blockIdx.x % args.heads;
    for (int first = 0; first < args.rows; ++first) {
        const Row& row = row_of(args.tables, first);
        if (row.run_length < 2) continue;
        auto sampled = [&](u32 index) { return args.tables[index / STEP_ROWS].sampled[index % STEP_ROWS]; };
        int count = 1;
        while (count < row.run_length && sampled(first + count - 1) == row_of(args.tables, first + count).token)
            ++count;
        const DeltaLog* log = (const DeltaLog*)phase.delta.log + head * args.rows + first;
        replay(row, phase, head, count, [&](int t) { return &log[t].update; });
        replay_history(row, phase, head, log, count);
    }
}

// Applies the updates that wide steps have deferred. The row's run length counts queued steps, which may prove void.
KERNEL(THREADS, 2) keep_deferred(PARAMETER DeferredArgs args) {
    const Phase& phase = args.phases[blockIdx.x / args.heads];
    const int head = blockIdx.x % args.heads;
    const Row& row = args.row;
    int count = row.deferred;
    for (int i = 0; i < row.run_length && tokens_of(row)[row.position + i] != NO_TOKEN; ++i)
        count = (count + 1) % (MAX_DEFERRED + 1);
    if (count) replay(row, phase, head, count, [&](int t) { return deferred_log(row, phase, head) + t; });
}
