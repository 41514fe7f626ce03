// One step over an anchor and up to 7 drafts, with each row's logits bit for bit those of plain decoding.
//
// Every token has its own copy of the hand-off buffers. They start each step as zeros, as in decoding's
// first step. Quantised inputs and the KV cache have no room for tags, so a grid barrier follows them.
// Apart from the products and the delta rule, a job is one of decoding's ops, pointed at one token.
#include "attention.cuh"
#include "columns.cuh"
#include "deltanet.cuh"
#include "embed.cuh"

// The header's phase, step and position as one token sees them, for as long as this lives.
struct TokenView {
    Phase& phase;
    int token;

    DEVICE TokenView(Now now, int token) : phase((Phase&)now.phase()), token(token) { move(token); }
    DEVICE ~TokenView() { move(-token); }
    DEVICE void move(int tokens) const {
        sync_consumers();
        if (!threadIdx.x) {
            Step& step = header().step;
            const int bytes = tokens * step.stride;
            phase.input = shifted(phase.input, bytes);
            phase.output = shifted(phase.output, bytes);
            step.residual = shifted(step.residual, bytes);
            step.stream = shifted(step.stream, bytes);
            step.squares = shifted(step.squares, bytes);
            step.splits = shifted(step.splits, bytes);
            header().position += tokens;
        }
        sync_consumers();
    }
};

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

// A job quantises 4096 inputs of one token, or finds its 1 / rms.
OP void quantise_inputs(Now now) {
    constexpr int SLICE = THREADS * 8;
    constexpr int SLICE_COLUMNS = SLICE / CHUNK_WIDTH;
    const Phase& phase = now.phase();
    Phase& slice = header().slice;
    const int slices = (phase.width + SLICE - 1) / SLICE;
    for (int index = first_job(); index < now.step().verified * (slices + (phase.kind != RESIDUAL));
         index += gridDim.x) {
        const int token = index % now.step().verified;
        const int part = index / now.step().verified;
        if (part == slices) {
            if (!warp_id())
                QuantisedInput::of(now).inverse_rms[token] = await_inverse_rms(
                    now.step(), shifted(now.step().squares, token * now.step().stride), now.tag(phase.stream_tag));
            continue;
        }
        sync_consumers();
        if (!threadIdx.x) {
            slice.input = shifted(phase.input, token * now.step().stride + part * SLICE * 2);
            slice.input_tag = phase.input_tag;
            slice.rotation = phase.rotation;
            slice.width = min(SLICE, phase.width - part * SLICE);
            slice.columns = min(SLICE_COLUMNS, phase.columns - part * SLICE_COLUMNS);
        }
        sync_consumers();
        phase.rotation ? gather_packets<1, true>(now, slice) : gather_packets<1, false>(now, slice);
        sync_consumers();
        if (const int column = threadIdx.x / 64, place = threadIdx.x % 64;
            column < slice.columns && place * 16 < ACTIVATION_BYTES)
            QuantisedInput::of(now).store(part * SLICE_COLUMNS + column, token, place,
                                          activations() + column * ACTIVATION_BYTES);
    }
}

// Runs `op(part)` for each part of each token.
template <class Op> DEVICE void for_each_job(Now now, int parts, Op op) {
    for (int index = blockIdx.x; index < now.step().verified * parts; index += gridDim.x) {
        const TokenView view(now, index % now.step().verified);
        op(index / now.step().verified);
    }
}

template <int D> OP void attend_tokens(Now now) {
    const int kv_heads = now.step().kv_heads;
    for_each_job(now, kv_heads, [&](int kv_head) { attend_token<D>(now, kv_head); });
    sync_grid();
    const int most_splits = active_splits(now.step(), now.position() + now.step().verified - 1);
    for_each_job(now, kv_heads * (most_splits - 1), [&](int part) {
        if (1 + part / kv_heads < active_splits(now.step(), now.position()))
            attend_cache<D>(now, part % kv_heads, 1 + part / kv_heads);
    });
}

OP void run_per_token(Now now) {
    const int kind = now.phase().kind;
    const int outputs = now.step().heads * now.step().head_size;
    if (kind == GATES) {
        for_each_job(now, now.step().value_heads, [&](int head) { gates(now, head, false); });
    } else if (kind == MERGE) {
        for_each_job(now, (outputs + THREADS - 1) / THREADS, [&](int part) {
            if (part * THREADS + threadIdx.x < outputs) merge_output(now, part * THREADS + threadIdx.x);
        });
    } else if (const float* rows = (const float*)now.phase().input) {  // a drafter's, on their way to the head
        const int width = now.step().hidden;
        for (int token = blockIdx.x; token < now.step().verified; token += gridDim.x)
            for (int row = threadIdx.x; row < width; row += THREADS)
                post_residual(now, row, rows[token * width + row], now.phase().gain[row],
                              now.tag(now.phase().output_tag), true, token, now.step().stride);
    } else {
        for_each_job(now, 1, [&](int) { embed_rows(now, 0, now.step().hidden); });
    }
}

KERNEL(THREADS + 32, 1) verify(PARAMETER Step step) {
    check_shared_memory();
    open_ring(step, VERIFY_WARPS);
    request_phase(step, 0);
    if (threadIdx.x == 32) {
        header().step = step;
        header().position = step.control->position;
        header().epoch = header().barriers = 0;
    }
    finish_copies();
    __syncthreads();
    if (warp_id() == WARPS) return stream_weights<Windows>();

    Reader::saved() = {{0, 0}, 0, step.slots};
    for (Now now = {0}; now.index < step.last; ++now.index) {
        request_phase(step, now.index + 1);
        now.mark(0);
        const int kind = now.phase().kind;
        if (kind <= LOGITS) {
            quantise_inputs(now);
            sync_grid();
            now.mark(2);
            multiply_tokens(now);
            now.mark(3);
        } else if (kind == DELTA) {
            for (int head = first_job(); head < step.value_heads; head += gridDim.x)
                delta_head<VERIFY_TOKENS>(now, head, now.step().verified, now.step().stride);
        } else if (kind == ATTEND) {
            step.head_size == 256 ? attend_tokens<256>(now) : attend_tokens<128>(now);
        } else {
            run_per_token(now);
        }
        finish_copies();
        sync_consumers();
        now.mark(4);
    }
}

KERNEL(THREADS, 2) keep_tokens(PARAMETER Replay job) {
    replay(job.phases[blockIdx.x / job.heads], blockIdx.x % job.heads, job.tokens);
}
