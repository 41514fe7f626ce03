// The delta net over a prompt, in spans of 16 tokens on tensor cores.
//
// With S the state before a span, and d(t, s) the product of the decays after token s up to token t:
//   changes  U = (V - S K' diag d(t, -1)) T',  where T solves for what the span's own earlier tokens have stored
//   outputs  O = S Q' diag d(t, -1) + U M',    where M(t, s) = d(t, s) q(t) . k(s)
//   state    S = S d(15, -1) + U diag d(15, s) K
// T and M do not depend on S, so all spans get them at once. Operands are fp16; sums and the state are fp32.
#pragma once
#include "prompt/halves.cuh"
#include "prompt/prefill_chunk.cuh"
#include "step/deltanet.cuh"

static_assert(DELTA_SPAN == TILE_SIZE, "a span's tokens are one tile");
constexpr int HEAD_TILES = DELTA_SIZE / TILE_SIZE;
constexpr int SLAB_BYTES = DELTA_SPAN * Halves::ROW_BYTES;
constexpr int HEAD_BYTES = DELTA_SPAN * DELTA_SIZE * sizeof(u16);

// One slab: T, M, then each token's d(t, -1) and d(15, t).
struct Factors : Halves {
    static constexpr int SOLVER = 0;
    static constexpr int MIXER = 1;
    DEVICE float2& decays(int token) const { return *(float2*)piece(token, 4); }
};

// What `mixer` holds for a span: each head of q, k and v with a row for each token, then each value head's factors.
struct Span {
    u8* heads;
    u8* factors;

    DEVICE Span(const DeltaArgs& args, int index) {
        const int head_bytes = conv_width(args.shape) / DELTA_SIZE * HEAD_BYTES;
        heads = args.spans + index * (head_bytes + args.shape.value_heads * SLAB_BYTES);
        factors = heads + head_bytes;
    }
    DEVICE u8* head_at(int channel) const { return heads + channel / DELTA_SIZE * HEAD_BYTES; }
};

DEVICE int spans_in(int tokens) { return (tokens + DELTA_SPAN - 1) / DELTA_SPAN; }

DEVICE u8* initial_state_of(const PrefillChunks& chunks, const Row* row) {
    const StepTable& table = chunks.tables[u32((const u8*)row - (const u8*)chunks.tables) / sizeof(StepTable)];
    u8* snapshot = table.initial_states[row - table.rows.all];
    return snapshot ? snapshot : row->state;
}

// The arguments as they would be if the pass had only this prefill chunk. Spans are counted from the chunk's start.
struct ChunkDeltaArgs : DeltaArgs {
    u8* initial_state;
    u8* state;
    int position;

    DEVICE ChunkDeltaArgs(const DeltaArgs& args, const PrefillChunk& chunk)
        : DeltaArgs(args), initial_state(initial_state_of(args.chunks, chunk.row)), state(chunk.row->state),
          position(chunk.row->position) {
        tokens = chunk.tokens;
        activations += u64(chunk.first) * stride;
        output += chunk.first * shape.value_heads * DELTA_SIZE;
        spans = Span(args, chunk.before).heads;
    }
};

// A warp takes a span of one head of q, k or v, four channels to a lane. `take` gets each token's as halves.
template <class Take> DEVICE void convolve(const ChunkDeltaArgs& args, int first, int head, int part, Take take) {
    constexpr int PAST = CONV_KERNEL - 1;
    const Shape& shape = args.shape;
    const int channel = delta_source(shape, head, part) + 4 * lane_id();
    const History history(args.initial_state, args.layer, head, part * DELTA_SIZE + 4 * lane_id());
    float raw[DELTA_SPAN + PAST][4];
#pragma unroll
    for (int i = 0; i < DELTA_SPAN + PAST; ++i) {
        if (first == 0 && i < PAST)
            *(float4*)raw[i] = *(const float4*)history.at(args.position + i - PAST);
        else
            *(float4*)raw[i] = *(const float4*)(args.activations +
                                                u64(min(first + i - PAST, args.tokens - 1)) * args.stride + channel);
    }
    float4 kernel[4];
#pragma unroll
    for (int c = 0; c < 4; ++c)
        kernel[c] = ((const float4*)args.layer.constants)[channel + c];
#pragma unroll
    for (int t = 0; t < DELTA_SPAN; ++t) {
        auto conv = [&](int c) {
            return silu(dot(kernel[c], {raw[t][c], raw[t + 1][c], raw[t + 2][c], raw[t + 3][c]}));
        };
        const float4 y = {conv(0), conv(1), conv(2), conv(3)};
        const float norm = rsqrtf(lane_sum(dot(y, y)) + shape.eps);
        const float scale = part == 2 ? 1 : norm;
        take(t, uint2{to_half_pair(y.x * scale, y.y * scale), to_half_pair(y.z * scale, y.w * scale)});
    }
}

struct SpanScratch {
    u8 heads[2][HEAD_BYTES];
    float overlaps[2][DELTA_SPAN][DELTA_SPAN];  // The dot products of q with k, and of k with k.
};
static_assert(sizeof(SpanScratch) == SPAN_SHARED_BYTES, "gpu/abi.py disagrees");

// Lane s works out column s of T and M. Decays are only ever multiplied, so those near 0 do no harm.
DEVICE void find_factors(const ChunkDeltaArgs& args, int first, int head, const SpanScratch& shared, Factors factors) {
    const Shape& shape = args.shape;
    const int s = lane_id() % DELTA_SPAN;
    const float* activations = args.activations + u64(min(first + s, args.tokens - 1)) * args.stride;
    const float* rates = args.layer.constants + CONV_KERNEL * conv_width(shape);
    const float alpha = activations[gate_index(shape, head, 0)] + rates[shape.value_heads + head];
    const bool is_padding = first + s >= args.tokens;  // Padding must change nothing.
    const float lane_decay = is_padding ? 1 : decay_of(alpha, rates[head]);
    const float lane_beta = is_padding ? 0 : sigmoid(activations[gate_index(shape, head, 1)]);
    float solved[DELTA_SPAN];  // These are as if nothing decayed.
    float until = 1;
    float since = 1;
#pragma unroll
    for (int t = 0; t < DELTA_SPAN; ++t) {
        (t <= s ? until : since) *= from_lane(lane_decay, t);
        float rest = t == s;
#pragma unroll
        for (int r = 0; r < t; ++r)
            rest = fmaf(-shared.overlaps[1][t][r], solved[r], rest);
        solved[t] = from_lane(lane_beta, t) * rest;
        const float value = lane_id() / DELTA_SPAN == Factors::SOLVER ? solved[t] : shared.overlaps[0][t][s];
        factors.at(t, lane_id()) = to_half(t < s ? 0 : value * since);
    }
    factors.decays(s) = {until, since};
}

// A block takes a span of a key head, and of the value heads that share it.
DEVICE void prepare_span(const DeltaArgs& pass) {
    SpanScratch& shared = *(SpanScratch*)shared_memory();
    const Shape& shape = pass.shape;
    const PrefillChunk chunk = prefill_chunk_of(pass.chunks, blockIdx.x / shape.key_heads, spans_in);
    if (!chunk.row) return;
    const ChunkDeltaArgs args(pass, chunk);
    const int key_head = blockIdx.x % shape.key_heads;
    const int first = chunk.item * DELTA_SPAN;
    const int repeats = shape.value_heads / shape.key_heads;
    const int warps = blockDim.x / 32;
    const Span span(args, first / DELTA_SPAN);
    for (int slot = warp_id(); slot < 2 + repeats; slot += warps) {
        const int part = min(slot, 2);
        const int head = key_head + (slot - part) * shape.key_heads;
        const Halves destination = {span.head_at(delta_source(shape, head, part)), DELTA_SPAN};
        convolve(args, first, head, part, [&](int t, uint2 halves) {
            (uint2&)destination.at(t, 4 * lane_id()) = halves;
            if (part < 2) (uint2&)Halves{shared.heads[part], DELTA_SPAN}.at(t, 4 * lane_id()) = halves;
        });
    }
    __syncthreads();
    if (warp_id() < 2) {
        Tile overlaps = {};
#pragma unroll
        for (int i = 0; i < HEAD_TILES; ++i)
            Left::of({shared.heads[warp_id()], DELTA_SPAN}, i).add_dots(overlaps, {shared.heads[1], DELTA_SPAN}, i);
        for_each_value(overlaps, [&](float value, int half, int column) {
            shared.overlaps[warp_id()][8 * half + tile_row()][column] = value;
        });
    }
    __syncthreads();
    for (int head = key_head + warp_id() * shape.key_heads; head < shape.value_heads; head += warps * shape.key_heads)
        find_factors(args, first, head, shared, {{span.factors + head * SLAB_BYTES, DELTA_SPAN}});
}

constexpr int RECUR_THREADS = RECUR_ROWS / TILE_SIZE * 32;
static_assert(RECUR_ROWS * sizeof(u16) == Halves::ROW_BYTES && RECUR_THREADS * 16 == SLAB_BYTES, "a slab at a time");

struct RecurStage {
    u8 queries[HEAD_BYTES];
    u8 keys[HEAD_BYTES];
    u8 values[SLAB_BYTES];
    u8 factors[SLAB_BYTES];
};
static_assert(2 * sizeof(RecurStage) == RECUR_SHARED_BYTES, "gpu/abi.py disagrees");

// Takes a warp's 16 rows of the state through a span, and leaves their outputs for each token.
DEVICE void advance_span(Tile (&state)[HEAD_TILES], RecurStage& stage, Tile& outputs) {
    const Halves keys = {stage.keys, DELTA_SPAN};
    const Halves values = {stage.values, DELTA_SPAN};
    const Factors factors = {{stage.factors, DELTA_SPAN}};
    Tile recalled = {};
#pragma unroll
    for (int i = 0; i < HEAD_TILES; ++i) {
        const Left left = Left::of(state[i]);
        left.add_dots(recalled, keys, i);
        left.add_dots(outputs, {stage.queries, DELTA_SPAN}, i);
    }
    for_each_value(recalled, [&](float& value, int half, int t) {
        const float wanted = from_half(values.at(t, warp_id() * TILE_SIZE + 8 * half + tile_row()));
        value = fmaf(-factors.decays(t).x, value, wanted);
    });
    Tile changes = {};
    Left::of(recalled).add_dots(changes, factors, Factors::SOLVER);
    for_each_value(outputs, [&](float& value, int, int t) { value *= factors.decays(t).x; });
    Left::of(changes).add_dots(outputs, factors, Factors::MIXER);
    for_each_value(changes, [&](float& value, int, int t) { value *= factors.decays(t).y; });
    const Left left = Left::of(changes);
    const float decay = factors.decays(DELTA_SPAN - 1).x;
#pragma unroll
    for (int i = 0; i < HEAD_TILES; ++i) {
        for_each_value(state[i], [&](float& value, int, int) { value *= decay; });
        left.add_mix(state[i], keys, i);
    }
}

// Writes the conv's new history. The `spans` kernel has read the old one by now.
DEVICE void keep_history(const ChunkDeltaArgs& args, int head, int first_channel) {
    for (int i = threadIdx.x; i < 3 * RECUR_ROWS; i += RECUR_THREADS) {
        const int part = i / RECUR_ROWS;
        const int channel = first_channel + i % RECUR_ROWS;
        const History history(args.state, args.layer, head, part * DELTA_SIZE + channel);
        const float* inputs = args.activations + delta_source(args.shape, head, part) + channel;
        float last[CONV_KERNEL];
#pragma unroll
        for (int back = 0; back < CONV_KERNEL; ++back)
            last[back] = inputs[u64(max(0, args.tokens - 1 - back)) * args.stride];
#pragma unroll
        for (int back = 0; back < CONV_KERNEL; ++back)
            if (back < args.tokens) *history.at(args.position + args.tokens - 1 - back) = last[back];
    }
}

// Rows of the state do not mix, so a block keeps RECUR_ROWS of them in registers for all the spans.
DEVICE void prefill_recur(const DeltaArgs& pass) {
    RecurStage* stages = (RecurStage*)shared_memory();
    const Shape& shape = pass.shape;
    const int heads_before = blockIdx.x / (DELTA_SIZE / RECUR_ROWS);
    const PrefillChunk chunk = prefill_chunk_at(pass.chunks, heads_before / shape.value_heads, spans_in);
    if (!chunk.tokens) return;
    const ChunkDeltaArgs args(pass, chunk);
    const int head = heads_before % shape.value_heads;
    const int slab = blockIdx.x % (DELTA_SIZE / RECUR_ROWS);
    const int row = head * DELTA_SIZE + slab * RECUR_ROWS + warp_id() * TILE_SIZE + tile_row();
    Staged<sizeof(RecurStage) / 16, RECUR_THREADS> staged;
    auto source_of = [&](int first, int piece) {
        const Span span(args, first / DELTA_SPAN);
        const int part = piece * 16 / HEAD_BYTES;
        const int at = piece * 16 % HEAD_BYTES;
        if (part == 2 && at) return span.factors + head * SLAB_BYTES;
        return span.head_at(delta_source(shape, head, part)) + (part == 2 ? slab * SLAB_BYTES : at);
    };
    auto request = [&](int first) { staged.request([&](int piece) { return source_of(first, piece); }); };
    request(0);
    Tile state[HEAD_TILES];
    auto for_each_pair = [&](u8* whole_state, auto take) {
        float* stored = (float*)(whole_state + args.layer.state) + row * DELTA_SIZE + tile_column();
#pragma unroll
        for (int i = 0; i < 4 * HEAD_TILES; ++i)
            take(state[i / 4][i / 2 % 2] + i % 2 * 2, *(float2*)(stored + i % 2 * 8 * DELTA_SIZE + i / 2 * 8));
    };
    for_each_pair(args.initial_state, [](float* pair, float2 stored) {
        pair[0] = stored.x;
        pair[1] = stored.y;
    });
    keep_history(args, head, slab * RECUR_ROWS);
#pragma unroll 1
    for (int first = 0; first < args.tokens; first += DELTA_SPAN) {
        RecurStage& stage = stages[first / DELTA_SPAN % 2];
        staged.store(&stage);
        __syncthreads();
        if (first + DELTA_SPAN < args.tokens) request(first + DELTA_SPAN);
        Tile outputs = {};
        advance_span(state, stage, outputs);
        for_each_value(outputs, [&](float value, int half, int t) {
            if (first + t < args.tokens)
                args.output[(first + t) * shape.value_heads * DELTA_SIZE + row + 8 * half] = value * rsqrtf(DELTA_SIZE);
        });
    }
    for_each_pair(args.state, [](const float* pair, float2& stored) { stored = {pair[0], pair[1]}; });
}
