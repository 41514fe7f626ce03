// Does all the work between one matmul and the next, with a block for each token: the residual's sum or a mixer's gate,
// then gain and rotation, and then the form that the matmul reads. A norm's 1 / rms is applied after the matmul.
#pragma once
#include "common/hadamard.cuh"
#include "common/kv.cuh"
#include "prompt/prefill_chunk.cuh"
#include "step/deltanet.cuh"
#if TIER >= 90
#include "prompt/matmul_warpgroup.cuh"
#else
#include "prompt/matmul_grouped.cuh"
#endif

DEVICE float sum_of_squares(const float (&x)[8]) {
    float sum = 0;
#pragma unroll
    for (float value : x)
        sum += value * value;
    return sum;
}

// Adds the last matmul's split-K slices to channels at..at+7 of the token's residual.
DEVICE void update_residual(const PrepareArgs& args, int token, int at, float* saved, float (&x)[8]) {
    constexpr int AT_ONCE = 3;
    const int width = args.shape.hidden;
    float old[8];
    load_eight(args.residuals + token * width + at, old);
    const int slices = token < args.whole_tokens ? 0 : args.k_slices;
    for (int first = 0; first < slices; first += AT_ONCE) {
        float parts[AT_ONCE][8] = {};
#pragma unroll
        for (int i = 0; i < AT_ONCE; ++i)
            if (first + i < slices)
                load_eight(args.parts + ((first + i) * (args.tokens - args.whole_tokens) + token) * width + at,
                           parts[i]);
#pragma unroll
        for (int i = 0; i < 8 * AT_ONCE; ++i)
            x[i % 8] += parts[i / 8][i % 8];
    }
#pragma unroll
    for (int i = 0; i < 8; ++i)
        x[i] += old[i];
    if (slices) store_eight(args.residuals + token * width + at, x);
    if (args.chosen) store_eight(args.chosen + blockIdx.x * width + at, x);
    if (saved) store_eight(saved + at, x);
}

DEVICE float* hidden_state_of_token(const PrepareArgs& args, int token) {
    if (args.hidden_state == NOT_SAVED) return nullptr;
    if (args.hidden_states) return args.hidden_states + token * args.shape.hidden_state_stride;
    const PrefillChunk chunk = prefill_chunk_of_token(args.chunks, token);
    return chunk.row ? saved_hidden_state(args.shape, args.hidden_state, *chunk.row, chunk.row->position + chunk.item)
                     : nullptr;
}

// Loads channels at..at+7 of a mixer's output, after its gate. Whole warps call it; `at` is within the width.
DEVICE void load_mixed(const PrepareArgs& args, int token, int at, float (&x)[8]) {
    const Shape& shape = args.shape;
    const float* activations = args.activations + u64(token) * args.stride;
    if (args.source == FROM_ATTENTION) {
        load_eight(args.parts + token * args.matrix.width + at, x);
        if (shape.value_type != F16) rotate_lanes<VALUE_ROTATION>(x);
        if (!shape.gated_queries) return;
        float gates[8];
        load_eight(activations + gate_of(shape, at), gates);
#pragma unroll
        for (int i = 0; i < 8; ++i)
            x[i] *= sigmoid(gates[i]);
        return;
    }
    const int place = at / DELTA_SIZE;
    const int repeats = shape.value_heads / shape.key_heads;
    const int channel = at % DELTA_SIZE;
    const int head = args.regroup ? place % repeats * shape.key_heads + place / repeats : place;
    float z[8];
    load_eight(args.parts + token * args.matrix.width + head * DELTA_SIZE + channel, x);
    load_eight(activations + delta_source(shape, head, 3) + channel, z);
    const float scale = inverse_rms(lane_sum<16>(sum_of_squares(x)), DELTA_SIZE, shape.eps);
#pragma unroll
    for (int i = 0; i < 8; ++i)
        x[i] = x[i] * scale * silu(z[i]);
}

DEVICE uint4 to_packet(const float (&x)[8]) {
    return {to_bf16_pair(x[0], x[1]), to_bf16_pair(x[2], x[3]), to_bf16_pair(x[4], x[5]), to_bf16_pair(x[6], x[7])};
}

// Fills the packets from `load` and the gain, with AT_ONCE loads in flight.
template <int BLOCK, int AT_ONCE, class Load>
DEVICE void stage_inputs(const PrepareArgs& args, uint4* packets, Load load) {
    const int padded = args.matrix.columns * CHUNK_WIDTH;
    for (int first = threadIdx.x * 8; first < padded; first += AT_ONCE * BLOCK * 8) {
        float x[AT_ONCE][8] = {};
        float gains[AT_ONCE][8];
#pragma unroll
        for (int i = 0; i < AT_ONCE; ++i) {
            const int at = first + i * BLOCK * 8;
            if (at < args.matrix.width && args.gain) load_eight(args.gain + at, gains[i]);
            load(at, x[i]);
        }
#pragma unroll
        for (int i = 0; i < AT_ONCE; ++i) {
            const int at = first + i * BLOCK * 8;
#pragma unroll
            for (int j = 0; j < 8; ++j)
                x[i][j] *= args.gain ? gains[i][j] : 1;
            if (at < padded) packets[at / 8] = at < args.matrix.width ? to_packet(x[i]) : uint4{};
        }
    }
}

// Fills the packets from a gated input. That is bf16 already, and its gain is only signs, which come as a word for each
// packet: see `sign_words` in gpu/layers.py.
template <int BLOCK> DEVICE void stage_gated(const PrepareArgs& args, int token, uint4* packets) {
    constexpr int AT_ONCE = 5;
    const uint4* input = (const uint4*)((const u16*)args.activations + u64(token) * args.stride);
    const int padded = args.matrix.columns * CHUNK_WIDTH / 8;
    for (int first = threadIdx.x; first < padded; first += AT_ONCE * BLOCK) {
        uint4 loaded[AT_ONCE] = {};
        u32 signs[AT_ONCE] = {};
#pragma unroll
        for (int i = 0; i < AT_ONCE; ++i) {
            const int at = first + i * BLOCK;
            if (at < args.matrix.width / 8) loaded[i] = input[at];
            if (at < args.matrix.width / 8 && args.gain) signs[i] = ((const u32*)args.gain)[at];
        }
#pragma unroll
        for (int i = 0; i < AT_ONCE; ++i) {
            auto pair = [&](int j) { return word_of(loaded[i], j) ^ (signs[i] << j & 0x80008000); };
            if (first + i * BLOCK < padded) packets[first + i * BLOCK] = {pair(0), pair(1), pair(2), pair(3)};
        }
    }
}

// Fills the packets with a token's input, and returns the norm's 1 / rms.
template <int BLOCK> DEVICE float stage_source(const PrepareArgs& args, int token, PrepareScratch& shared) {
    const int width = args.matrix.width;
    float squares = 0;
    // Two sources come in several rounds of loads. This lets the later rounds find them in L2.
    auto ask_for = [&](const float* row) {
        if (32 * threadIdx.x < width) prefetch_line(row + 32 * threadIdx.x);
    };
    if (args.source == FROM_RESIDUAL) ask_for(args.residuals + token * width);
    if (args.source == FROM_DELTA) {
        ask_for(args.parts + token * width);
        ask_for(args.activations + u64(token) * args.stride + delta_source(args.shape, 0, 3));
    }
    if (args.source == FROM_RESIDUAL)
        stage_inputs<BLOCK, 1>(args, shared.packets,
                               [&, saved = hidden_state_of_token(args, token)](int at, float (&x)[8]) {
                                   if (at < width) update_residual(args, token, at, saved, x);
                                   squares += sum_of_squares(x);
                               });
    else if (args.source == FROM_ACTIVATIONS)
        stage_inputs<BLOCK, 3>(args, shared.packets, [&](int at, float (&x)[8]) {
            if (at < width) load_eight(args.activations + u64(token) * args.stride + at, x);
        });
    else if (args.source == FROM_GATED)
        stage_gated<BLOCK>(args, token, shared.packets);
    else
        stage_inputs<BLOCK, 1>(args, shared.packets,
                               [&](int at, float (&x)[8]) { load_mixed(args, token, at < width ? at : at % 128, x); });
    const bool is_norm = args.source == FROM_RESIDUAL;
    if (is_norm) shared.sums[warp_id()] = lane_sum(squares);
    __syncthreads();
    if (!is_norm) return 1;
    squares = lane_sum<BLOCK / 32>(shared.sums[lane_id() % (BLOCK / 32)]);
    return inverse_rms(squares, width, args.shape.eps);
}

// Copies the token's whole input for dense rows. `to_pair` gives it their type.
template <int BLOCK, class ToPair>
DEVICE void copy_input(u16* copies, int width, const uint4* packets, float scale, ToPair to_pair) {
    for (int i = threadIdx.x; i < width / 8; i += BLOCK) {
        auto pair = [&](int j) {
            const u32 word = word_of(packets[i], j);
            return to_pair(low_bf16(word) * scale, high_bf16(word) * scale);
        };
        ((uint4*)copies)[blockIdx.x * (width / 8) + i] = {pair(0), pair(1), pair(2), pair(3)};
    }
}

// Rotates the packets in place, without normalising them. SLICE_WIDTH inputs hold the widest Hadamard block.
template <int BLOCK> DEVICE void rotate_packets(const PrepareArgs& args, uint4* packets) {
    constexpr int AT_ONCE = (SLICE_WIDTH / 8 + BLOCK - 1) / BLOCK;
    const int count = args.matrix.width / 8;
    for (int first = 0; first < count; first += AT_ONCE * BLOCK) {
        float x[AT_ONCE][1][8];
        auto packet = [&](int i) { return first + i * BLOCK + int(threadIdx.x); };
#pragma unroll
        for (int i = 0; i < AT_ONCE; ++i)
            if (packet(i) < count) hadamard(packets + packet(i), 1, packet(i) / 32, args.matrix.rotation, x[i]);
        __syncthreads();
#pragma unroll
        for (int i = 0; i < AT_ONCE; ++i)
            if (packet(i) < count) packets[packet(i)] = to_packet(x[i][0]);
    }
    __syncthreads();
}

// `store` gives the inputs their form, as `store_inputs` does.
template <int BLOCK, class Store> DEVICE void prepare_token(const PrepareArgs& args, Store store) {
    PrepareScratch shared(args.matrix);
    int token = args.first + blockIdx.x;
    if (args.first == LAST_TOKENS) token = last_token(args.chunks, blockIdx.x);
    if (args.first == LISTED_TOKENS) token = args.listed[blockIdx.x];
    float scale = stage_source<BLOCK>(args, token, shared);
    if (args.normed)
        copy_input<BLOCK>(args.normed, args.matrix.width, shared.packets, scale,
                          [](float low, float high) { return to_half_pair(low, high); });
    if (args.adapter_inputs)
        copy_input<BLOCK>(args.adapter_inputs, args.matrix.width, shared.packets, scale,
                          [](float low, float high) { return to_bf16_pair(low, high); });
    if (args.matrix.rotation) {
        rotate_packets<BLOCK>(args, shared.packets);
        scale *= rsqrtf(args.matrix.rotation);
    }
    scale *= store(args, blockIdx.x, shared);
    if (!threadIdx.x) args.token_scales[blockIdx.x] = scale;
}
