// How phases pass vectors without a grid barrier: each word or 16-byte packet carries a tag, and readers
// poll the data itself. One bit is enough for a buffer that every step rewrites, because every block
// works in every matmul and so can never be two writes ahead. Other buffers carry a whole serial number.
#pragma once
#include "common/table.cuh"

struct Header {
    Step step;
    Rows rows;
    Phase phases[4];  // A ring, since warps may be in two phases while a third is on its way.
    u64 full[MAX_SLOTS];
    u64 empty[MAX_SLOTS];
    u64 summed[MAX_PAIR_SLOTS];  // See columns.cuh.
    int4 readers[WARPS];
    u32 epoch;
    u32 barriers;
    int helper_phase;  // -1 ends the helper warp.
    float inverse_rms;
    u8* unstored_state;  // Where a head's state goes that waits in the ring from `unstored_slot` on, or null.
    int unstored_slot;
    int supplied_phase;  // The last matmul whose input has arrived.
};
static_assert(sizeof(Header) <= HEADER_BYTES, "the scratch area would overlap the header");

DEVICE Header& header() { return *(Header*)shared_memory(); }
DEVICE u8* scratch() { return shared_memory() + HEADER_BYTES; }

DEVICE bool is_matmul(OpKind kind) { return kind == PROJECT || kind == RESIDUAL || kind == SWIGLU || kind == LOGITS; }

DEVICE void request_phase(const Step& step, int index) {
    const u32 word = THREADS - 1 - threadIdx.x;  // The last warp has the least to do.
    const u32 source = min(index, step.last - 1) * (sizeof(Phase) / 4) + word;
    if (word < sizeof(Phase) / 4)
        copy_word((u32*)(header().phases + (index & 3)) + word, (const u32*)step.phases + source);
}

// Ends a phase. Afterwards the next one's descriptor is there, and it may use the scratch area. If the first
// `posting_warps` are still posting results, they have signalled SUMS_READ, and the other warps do not wait for them.
DEVICE void end_phase(int posting_warps = 0) {
    finish_copies();
    const bool posts = warp_id() < posting_warps;
    sync_threads(posts ? ROWS_POSTED : posting_warps ? SUMS_READ : CONSUMERS, posts ? 32 * posting_warps : THREADS);
}

// The halves of a grid barrier, for untagged data in a step of several rows. A block may signal and never wait.
DEVICE void signal_grid() {
    sync_consumers();
    if (threadIdx.x) return;
    count_arrival(header().step.arrivals);
    header().barriers += gridDim.x;
}
DEVICE void await_grid() {
    for (SpinLimit spins; !threadIdx.x && arrivals(header().step.arrivals) < header().barriers;)
        spins.count();
    sync_consumers();
}

// Fills the header at the start of a kernel. It may be read after the next barrier.
DEVICE void fill_header(const StepArgs& launch) {
    static_assert(sizeof(StepTable) / 4 <= THREADS, "a thread to a word");
    const Step& step = launch.step;
    const u32* table = (const u32*)(launch.brings_table ? &launch.table : step.table);
    request_phase(step, step.first);
    // The rows are the table's first member.
    if (threadIdx.x < sizeof(Rows) / 4) ((u32*)&header().rows)[threadIdx.x] = table[threadIdx.x];
    if (launch.brings_table && !blockIdx.x && threadIdx.x < sizeof(StepTable) / 4)
        ((u32*)step.table)[threadIdx.x] = table[threadIdx.x];
    if (threadIdx.x == THREADS / 2) header().step = step;
    if (threadIdx.x == 0) header().supplied_phase = -1;
    if (threadIdx.x == 1) header().unstored_state = nullptr;
    finish_copies();
}

// A row that continues a queued step finds its token in the sequence. The token also goes into the table, where a
// graph's later kernels find it.
DEVICE void resolve_tokens(const Step& step) {
    if (threadIdx.x >= step.tokens) return;
    Row& row = header().rows.all[threadIdx.x];
    if (row.token != NO_TOKEN) return;
    row.token = tokens_of(row)[row.position];
    if (!blockIdx.x) step.table->rows.all[threadIdx.x].token = row.token;
}

// A wide step's kernels keep its rows behind their scratch area.
DEVICE Row* wide_rows() { return (Row*)(scratch() + MIXER_BYTES); }

// Which phase an op runs, and for which of the step's rows.
template <bool ONE_ROW> struct OpIndex {
    int index;
    static constexpr int token = 0;
};
template <> struct OpIndex<false> {
    int index : 24;  // Both fields share a register.
    int token : 8;
};

// An op's view of the step. Ops that all kinds of step run take its type as a template parameter.
template <bool ONE_ROW, bool WIDE = false> struct StepOp : OpIndex<ONE_ROW> {
    static constexpr bool IS_ONE_ROW = ONE_ROW;
    static constexpr bool IS_WIDE = WIDE;
    using OpIndex<ONE_ROW>::index;
    using OpIndex<ONE_ROW>::token;

    DEVICE StepOp at(int other) const { return {{index, other}}; }  // The same phase, for another row.
    DEVICE int run_length() const { return ONE_ROW ? 1 : row().run_length; }
    DEVICE const Step& step() const { return header().step; }
    DEVICE const Phase& phase() const { return header().phases[index & 3]; }
    DEVICE const Row& row() const { return (WIDE ? wide_rows() : header().rows.all)[token]; }
    DEVICE int position() const { return row().position; }
    // Returns this token's copy of a hand-off buffer, given the first token's.
    template <class T> DEVICE T* token_copy(T* first) const { return (T*)((const u8*)first + token * step().stride); }
    DEVICE const u32* input() const { return token_copy((const u32*)phase().input); }
    DEVICE u32 tag(int both) const { return WIDE ? 0 : both >> (header().epoch & 1) & 1; }
    DEVICE u32 serial() const { return WIDE ? 0 : header().epoch << 10 | phase().serial; }
    DEVICE void mark(Mark mark) const {
#ifdef TIMELINE
        // The first warps may take no part in gathering a matmul's input.
        const bool is_gathering = ONE_ROW && mark < COMPUTED && is_matmul(phase().kind);
        if (threadIdx.x == (is_gathering ? THREADS - 32 : 0))
            step().timeline[(index * gridDim.x + blockIdx.x) * MARKS + mark] = nanoseconds();
#endif
    }
};
using OneRowOp = StepOp<true>;
using MultiRowOp = StepOp<false>;
using WideOp = StepOp<false, true>;  // Its input is there when its kernel starts, so every tag is 0.

DEVICE bool stale(u32 word, u32 tag) { return (word ^ tag) & 1; }
DEVICE float untagged(u32 word) { return __uint_as_float(word & ~1); }
DEVICE u32 tagged(float value, u32 tag) { return (__float_as_uint(value) & ~1) | tag; }
DEVICE void post_float(u32* word, float value, u32 tag) { post(word, tagged(value, tag)); }

// One poll of the words at `address(i)`, with all the loads in flight together.
template <int N> struct Poll {
    u32 words[N];

    template <class Address> DEVICE explicit Poll(Address address) {
#pragma unroll
        for (int i = 0; i < N; ++i)
            words[i] = peek(address(i));
    }
    // Returns whether all had arrived.
    DEVICE bool fill(float (&values)[N], u32 tag) const {
        u32 wrong = 0;
#pragma unroll
        for (int i = 0; i < N; ++i) {
            wrong |= words[i] ^ tag;
            values[i] = untagged(words[i]);
        }
        return !(wrong & 1);
    }
};

template <int N, class Address> DEVICE void await_floats(float (&values)[N], Address address, u32 tag) {
    for (SpinLimit spins; !Poll<N>(address).fill(values, tag);)
        spins.count();
}
DEVICE float await_float(const u32* word, u32 tag) {
    float value[1];
    await_floats(value, [&](int) { return word; }, tag);
    return value[0];
}

// Packets hold bf16, which no activation can overflow. The tag takes the first value's last bit.
DEVICE u32 packet_bits(float value, bool is_first) {
    const u32 unit = is_first ? 0x20000 : 0x10000;
    return (__float_as_uint(fminf(value, infinity())) + unit / 2) & -unit;  // Without fminf, NaN would round to zero.
}

// Returns a packet whose tag is 0.
DEVICE uint4 whole_packet(const float (&x)[8]) {
    auto pair = [&](int i) { return __byte_perm(packet_bits(x[i], !i), packet_bits(x[i + 1], false), 0x7632); };
    return {pair(0), pair(2), pair(4), pair(6)};
}

// Each group of 8 lanes posts its values as one packet. The whole warp must call.
DEVICE void post_packet(uint4* packets, int index, float value, u32 tag, bool live) {
    const bool leader = lane_id() % 8 == 0;
    const u32 bits = packet_bits(value, leader);
    const u32 pair = __byte_perm(bits, swap_lanes(bits, 1), 0x7632);
    const uint4 packet = {pair | tag, swap_lanes(pair, 2), swap_lanes(pair, 4), swap_lanes(pair, 6)};
    if (live && leader) post(packets + index / 8, packet);
}

DEVICE void unpack(uint4 packet, float (&values)[8]) {
    const u32 pairs[4] = {packet.x, packet.y, packet.z, packet.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        values[2 * i] = low_bf16(pairs[i]);
        values[2 * i + 1] = high_bf16(pairs[i]);
    }
}

// Returns where a sequence saves a position's hidden state. `offset` is the phase's `hidden_state`.
DEVICE float* saved_hidden_state(const Shape& shape, int offset, const Row& row, int position) {
    return (float*)(row.state + offset) + position % shape.hidden_state_positions * shape.hidden_state_stride;
}

// A channel's owner keeps it in fp32, and posts it already multiplied by the next norm's weight.
// The norm's other factor, 1 / rms, is applied after the matmul that reads it.
template <class Op> DEVICE void post_residual(const Op& op, int channel, float value, float gain, u32 tag, bool live) {
    const Step& step = op.step();
    post_packet(op.token_copy(step.scaled), channel, value * gain, tag, live);
    const float squares = lane_sum<8>(value * value);
    if (live && channel % 8 == 0) post_float(op.token_copy(step.squares) + channel / 8, squares, tag);
    if (live) op.token_copy(step.residual)[channel] = value;
    if (live && op.phase().hidden_state != NOT_SAVED)
        saved_hidden_state(step, op.phase().hidden_state, op.row(), op.position())[channel] = value;
}

// Waits for the residual's sums of squares, and returns its 1 / rms. One warp calls it. `load` gives four of the sums.
template <class Op, class Load> DEVICE float await_inverse_rms(const Op& op, Load load) {
    const Step& step = op.step();
    const u32 tag = op.tag(op.phase().scaled_tag);
    constexpr int N = MAX_HIDDEN / 8 / 4 / 32;
    const int count = step.hidden / 32 - lane_id();
    uint4 words[N];
    for (SpinLimit spins;; spins.count()) {
        u32 wrong = 0;
#pragma unroll
        for (int i = 0; i < N; ++i)
            words[i] = 32 * i < count ? load(32 * i + lane_id()) : uint4{tag, tag, tag, tag};
#pragma unroll
        for (int i = 0; i < N; ++i)
            wrong |= (words[i].x ^ tag) | (words[i].y ^ tag) | (words[i].z ^ tag) | (words[i].w ^ tag);
        if (!(wrong & 1)) break;
    }
    float sum = 0;
#pragma unroll
    for (int i = 0; i < N; ++i)
        sum += (untagged(words[i].x) + untagged(words[i].y)) + (untagged(words[i].z) + untagged(words[i].w));
    return inverse_rms(lane_sum(sum), step.hidden, step.eps);
}
template <class Op> DEVICE float await_inverse_rms(const Op& op) {
    return await_inverse_rms(
        op, [squares = (const uint4*)op.token_copy(op.step().squares)](int i) { return peek(squares + i); });
}
