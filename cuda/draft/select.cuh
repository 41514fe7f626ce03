// Chooses drafts from a drafter's logits.
//
// DFlash2 chooses each draft among its best logits, after adding a bonus that depends on the draft before it. So the
// candidates of all drafts are listed at once, and only the short chain of choices is made in turn.
#pragma once
#include "step/sample.cuh"
#include "weights/layouts.cuh"

// Returns the token at a place in the logits. A broken drafter should only draft badly, so this is always a token.
DEVICE int token_at(const SelectArgs& args, u32 place) {
    if (args.listed_tiles) place = args.listed_tiles[place / TILE_ROWS] * TILE_ROWS + place % TILE_ROWS;
    return min(int(place), args.last_token);
}

DEVICE void select_best(const SelectArgs& args) {
    Sampler sampler{args.sample};
    sampler.run([](int) { return 0.f; }, [&](Best best) { return Best{0, token_at(args, best.index)}; });
    if (args.probability) *args.probability = sampler.params.top_k > 1 ? sampler.probability_of_best() : 1;
}

// A token's row in one of DFlash2's tables.
struct TableRow {
    const u8* tile;
    int row;

    DEVICE TableRow(const Matrix& table, u32 token)
        : tile(table.weights + u64(token / TILE_ROWS) * table.columns * EightBit::CHUNK_BYTES), row(token % TILE_ROWS) {
    }
    DEVICE float at(u32 k) const {
        return EightBit::weight_at(tile + k / CHUNK_WIDTH * EightBit::CHUNK_BYTES, row, k % CHUNK_WIDTH);
    }
};

// A block lists the candidates of one draft, and asks L2 for their rows.
DEVICE void list_best(const ChainArgs& args) {
    Sampler sampler{args.sample};
    Candidate* candidates = args.candidates + (args.sample.ahead + blockIdx.x) * args.top_k;
    for (int i = threadIdx.x; i < args.top_k; i += blockDim.x)
        candidates[i] = {MASKED, 0};  // Logits that are not finite may leave gaps.
    sampler.shortlist(args.top_k, true);
    for (int i = threadIdx.x; i < sampler.shared.count; i += blockDim.x) {
        const Best entry = {sampler.logits[sampler.list[i]], sampler.list[i]};
        const int rank = sampler.rank_of(entry, args.top_k);
        if (rank <= args.top_k) candidates[rank - 1] = {entry.value, token_at(args, entry.index)};
    }
    __syncthreads();
    const int tile_bytes = args.successors.columns * EightBit::CHUNK_BYTES;
    for (int i = warp_id(); i < args.top_k; i += blockDim.x / 32) {
        prefetch_range(TableRow(args.predecessors, candidates[i].token).tile, tile_bytes);
        prefetch_range(TableRow(args.successors, candidates[i].token).tile, tile_bytes);
    }
}

// A whole warp finds the bonus of a token for one draft.
DEVICE float bonus_of(const ChainArgs& args, int draft, int previous, int token) {
    const TableRow predecessor(args.predecessors, previous);
    const TableRow successor(args.successors, token);
    const float* selector = args.selectors + draft * args.successors.width;
    float bonus = 0;
#pragma unroll 8
    for (int k = lane_id(); k < args.successors.width; k += 32)
        bonus += predecessor.at(k) * selector[k] * successor.at(k);
    return lane_sum(bonus);
}

// One block chooses all the drafts. Its warps take turns at a draft's candidates.
DEVICE void choose_in_turn(const ChainArgs& args) {
    TokenWriter writer = {*args.sample.table, 0};
    int* const mailbox = writer.mailbox;
    int previous = tokens_of(writer.row)[writer.row.position];
    for (int draft = 0; draft < args.drafts; ++draft) {
        const Candidate* candidates = args.candidates + draft * args.top_k;
        float* scores = (float*)shared_memory() + draft * args.top_k;
        for (int i = warp_id(); i < args.top_k; i += WARPS)
            scores[i] = candidates[i].logit + bonus_of(args, draft, previous, candidates[i].token);
        __syncthreads();
        Best best = {-infinity(), 0};
        for (int i = lane_id(); i < args.top_k; i += 32)
            best.take({scores[i], i});
        best.across_warp();
        previous = candidates[best.index].token;
        if (warp_id()) continue;
        writer.ahead = draft;
        writer.mailbox = mailbox + draft;
        writer.send({0, previous}, false);
        if (!args.probability) continue;
        float mass = 0;
        for (int i = lane_id(); i < args.top_k; i += 32)
            mass += fast_exp2(LOG2_E * (scores[i] - best.value));
        args.probability[draft] = 1 / lane_sum(mass);
    }
}
