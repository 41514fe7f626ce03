// A step of more than STEP_ROWS rows, as a graph of kernels. Each row's logits are bit for bit those of decode.cu.
//
// Most kernels run decode.cu's ops on a copy of the hand-off buffers for each token.
// A graph serves a fixed count of tokens, and the rows that a step leaves unused have no sequence.
// Each kernel may start early, and until the last one has ended touches only what no kernel of this step has written.
#include "step/attention.cuh"
#include "step/embed.cuh"
#include "wide/adapter.cuh"
#include "wide/attention.cuh"
#include "wide/delta.cuh"
#include "wide/gates.cuh"
#include "wide/inputs.cuh"
#include "wide/matmul.cuh"
#include "wide/merge.cuh"
#include "wide/sharing.cuh"

constexpr WideOp THIS_PHASE = {{0, 0}};
constexpr WideOp PHASE_BEFORE = {{1, 0}};

template <class T> DEVICE void copy_words(T& destination, const T& source) {
    static_assert(sizeof(T) / 4 <= MERGE_THREADS, "a thread to a word");
    if (threadIdx.x < sizeof(T) / 4) ((u32*)&destination)[threadIdx.x] = ((const u32*)&source)[threadIdx.x];
}

static_assert(HEADER_BYTES + MIXER_BYTES + WIDE_ROWS * (sizeof(Row) + sizeof(int)) <= WIDE_OP_BYTES,
              "gpu/abi.py disagrees");

// Fills in what a WideOp reads.
DEVICE void open_step(const WideArgs& args) {
    release_next_kernel();
    check_shared_memory();
    if (threadIdx.x < args.step.tokens) wide_rows()[threadIdx.x] = row_of(args.step.table, threadIdx.x);
    copy_words(header().step, args.step);
    copy_words(header().phases[0], args.phase);
    copy_words(header().phases[1], args.before);
    __syncthreads();
}

DEVICE bool is_used(const WideOp& op) { return op.row().kv; }

#define WIDE_MATMUL(N, Layout)                                                                                         \
    KERNEL(WIDE_MATMUL_THREADS, 1) matmul_##N##_##Layout(PARAMETER WideMatmulArgs args) {                              \
        release_next_kernel();                                                                                         \
        wide_matmul<N, Layout>(args);                                                                                  \
    }
#define WIDE_MATMULS(Layout) WIDE_MATMUL(16, Layout) WIDE_MATMUL(32, Layout)
FOR_EACH_LAYOUT(WIDE_MATMULS)
#if TIER >= 80
static_assert(PAIRING_TIER == 80, "gpu/abi.py disagrees");
WIDE_MATMULS(PairedTernary)
WIDE_MATMULS(PairedCompact)
#endif

KERNEL(THREADS, 2) embed_part(PARAMETER WideArgs args) {
    open_step(args);
    const WideOp op = THIS_PHASE.at(blockIdx.x % args.step.tokens);
    const int first = blockIdx.x / args.step.tokens * THREADS;
    if (!is_used(op)) return;
    const int token = op.row().token == NO_TOKEN ? tokens_of(op.row())[op.position()] : op.row().token;
    sync_consumers();
    wide_rows()[op.token].token = token;
    embed_rows(op, first, min(args.step.hidden, first + THREADS));
}

// A block adds any pending split-K slices to one token's residual, and makes the next matmul's input from it.
KERNEL(THREADS, 1) normalise(PARAMETER WideArgs args) {
    open_step(args);
    await_last_kernel();
    const WideOp op = THIS_PHASE.at(blockIdx.x);
    if (!is_used(op)) return;
    Packets packets;
    const bool has_slices = args.before.kind == RESIDUAL;
    if (has_slices)
        add_k_slices(PHASE_BEFORE.at(op.token), args.phase.gates || args.phase.adapter.rank, packets);
    else
        await_packets(op, part_of_input(op, 0), packets);
    sync_consumers();
    auto squares = [&](int i) {
        return (const uint4&)(has_slices ? shared_squares() : op.token_copy(args.step.squares))[4 * i];
    };
    if (!warp_id()) args.step.inverse_rms[op.token] = await_inverse_rms(op, squares);
    quantise_part(op, 0, packets);
}

KERNEL(THREADS, 2) quantise_input(PARAMETER WideArgs args) {
    open_step(args);
    await_last_kernel();
    const WideOp op = THIS_PHASE.at(blockIdx.x % args.step.tokens);
    const int part = blockIdx.x / args.step.tokens;
    if (!is_used(op)) return;
    Packets packets;
    await_packets(op, part_of_input(op, part), packets);
    quantise_part(op, part, packets);
}

KERNEL(THREADS, 1) dense_gates(PARAMETER WideArgs args) {
    open_step(args);
    post_wide_gates(THIS_PHASE);
}

KERNEL(THREADS, 2) shrink_input(PARAMETER WideArgs args) {
    open_step(args);
    if (!warp_id()) prefetch_factors(args.phase);
    await_last_kernel();
    const int parts = args.step.tokens / SHRINK_TOKENS;
    const WideOp first = THIS_PHASE.at(blockIdx.x % parts * SHRINK_TOKENS);
    if (is_used(first)) shrink_rows(first, blockIdx.x / parts * SHRINK_ROWS);
}

KERNEL(EXPAND_THREADS, 6) expand_and_finish(PARAMETER WideArgs args) {
    release_next_kernel();
    const int parts = args.step.tokens / EXPAND_TOKENS;
    const int token = blockIdx.x % parts * EXPAND_TOKENS;
    const int index = blockIdx.x / parts * EXPAND_THREADS + threadIdx.x;  // Four threads share a pair of tiles.
    const int tile = index / 4 * 2;
    await_last_kernel();
    if (tile < args.phase.matrix.tiles) Expansion{args.step, args.phase, token, tile, index % 4 * 2}.run();
}

// Walks over this block's items, from all runs of rows. `count(op)` gives the items of the run that starts at `op`.
struct Items {
    int token = 0;
    int index = blockIdx.x;  // Within the run.

    static DEVICE int* counts() { return (int*)(wide_rows() + WIDE_ROWS); }
    template <class Count> DEVICE explicit Items(Count count) {
        if (const WideOp op = THIS_PHASE.at(threadIdx.x); threadIdx.x < op.step().tokens)
            counts()[threadIdx.x] = op.run_length() ? count(op) : 0;
        sync_consumers();
        skip_finished_runs();
    }
    DEVICE bool exists() const { return token < header().step.tokens; }
    DEVICE WideOp op() const { return THIS_PHASE.at(token); }
    DEVICE void skip_finished_runs() {
        for (; exists() && index >= counts()[token]; ++token)
            index -= counts()[token];
    }

    // While it works on an item, the first warp asks for the next one's data in L2.
    template <class Prefetch, class Work> DEVICE void for_each(Prefetch prefetch, Work work) {
        if (exists() && !warp_id()) prefetch(op(), index);
        await_last_kernel();
        while (exists()) {
            const Items current = *this;
            index += gridDim.x;
            skip_finished_runs();
            if (exists() && !warp_id()) prefetch(op(), index);
            work(current.op(), current.index);
        }
    }
};

KERNEL(DELTA_SIZE, 4) delta(PARAMETER WideArgs args) {
    release_next_kernel();
    const int token = blockIdx.x / args.step.value_heads;
    const Row row = row_of(args.step.table, token);
    if (row.run_length != 1) return await_last_kernel();
    DeferringHead{args.step, args.phase, args.reader, token, row, int(blockIdx.x % args.step.value_heads)}.run();
}

// Runs the delta net for the runs with drafts, which `delta` skips.
KERNEL(THREADS, 1) delta_of_drafts(PARAMETER WideArgs args) {
    open_step(args);
    Items([&](WideOp op) { return op.run_length() > 1 ? args.step.value_heads : 0; })
        .for_each(
            [&](WideOp op, int head) {
                prefetch_range(op.row().state + args.phase.delta.state + head * HEAD_STATE_BYTES, HEAD_STATE_BYTES);
            },
            [](WideOp op, int head) { delta_head<STEP_ROWS>(op, head); });
}

KERNEL(THREADS, 2) append(PARAMETER WideArgs args) {
    open_step(args);
    await_last_kernel();
    const WideOp op = THIS_PHASE.at(blockIdx.x % args.step.tokens);
    const int kv_head = blockIdx.x / args.step.tokens;
    if (!blockIdx.x) *args.step.arrivals = 0;  // See `attend_in_duos`.
    if (is_used(op)) args.step.head_size == 256 ? attend_token<256>(op, kv_head) : attend_token<128>(op, kv_head);
}

KERNEL(64 * DUOS, 1) attend_splits(PARAMETER WideArgs args) {
    open_step(args);
    attend_in_duos();
}

KERNEL(THREADS, 1) attend_shared(PARAMETER WideArgs args) {
    open_step(args);
    args.step.head_size == 256 ? attend_teams<256>() : attend_teams<128>();
}

KERNEL(MERGE_THREADS, 3) merge_splits(PARAMETER WideArgs args) {
    open_step(args);
    await_last_kernel();
    const WideOp op = THIS_PHASE.at(blockIdx.x % args.step.tokens);
    const int output = (blockIdx.x / args.step.tokens * MERGE_THREADS + threadIdx.x) * 8;
    if (is_used(op) && output < args.step.heads * args.step.head_size) merge_packet(op, output);
}
