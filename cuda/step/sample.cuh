// Draws the next token from the logits: mask, penalties, top-k, top-p, min-p, temperature, with a block for each row.
// Each filter becomes a threshold on the logits, so nothing is sorted, and the draw is the best logit
// after Gumbel noise keyed by seed, position and token. `cpu/sampler.py` does the same in NumPy.
#pragma once
#include "common/table.cuh"

constexpr int FEW_KEYS = 64;  // Up to this many keys are quicker to compare in pairs than to bisect.

struct SampleScratch {
    uint4 keys[FEW_KEYS / 4];
    u32 kth_key;
    u64 sums[32];
    Best bests[32];
    int2 slices[SAMPLE_THREADS];  // The first token of each slice, and its end.
    int longest;  // The length of the longest slice, which is the first.
    int slice_count;
    int count;
};

static_assert(sizeof(SampleScratch) <= SAMPLE_SHARED_BYTES && SAMPLE_THREADS == 32 * 32, "gpu/abi.py disagrees");

constexpr float MASKED = -3e38f;  // It is below any logit, yet finite.
constexpr int MASS_BITS = 40;  // Probabilities are integers, in which the best token's is 2^40.

DEVICE u32 order_key(float x) {  // Keys sort as the floats do.
    const u32 bits = __float_as_uint(x);
    return bits >> 31 ? ~bits : bits | 1u << 31;
}

DEVICE float from_key(u32 key) { return __uint_as_float(key >> 31 ? key ^ 1u << 31 : ~key); }

DEVICE int lowest_bit(u32 bits) { return __popc(~bits & (bits - 1)); }

DEVICE float gumbel(u64 seed, int position, int token) {
    u64 x = seed * 0x9E3779B97F4A7C15ull + (u64(position) << 32 | token);
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9ull;
    x = (x ^ x >> 27) * 0x94D049BB133111EBull;
    return -logf(-logf((u32((x ^ x >> 31) >> 41) + .5f) * (1.f / (1 << 23))));
}

// Returns the highest key of that many bits that `enough` accepts. It must accept every lower one too.
template <int BITS = 32, class Test> DEVICE u32 highest_key(Test enough) {
    u32 key = 0;
#pragma unroll 1
    for (int bit = 31; bit >= 32 - BITS; --bit)
        if (enough(key | 1u << bit)) key |= 1u << bit;
    return key;
}

// Returns the k-th highest of the threads' values, or a little less.
template <int BITS> DEVICE u32 kth_key(float value, int k) {
    return highest_key<BITS>([&](u32 key) { return __syncthreads_count(order_key(value) >= key) >= k; });
}

// Returns the best of all threads' values. `bests` has a place for each warp, and `threads` is a power of two.
DEVICE Best best_of_block(Best best, Best* bests, int threads) {
    best.across_warp();
    __syncthreads();
    if (!lane_id()) bests[warp_id()] = best;
    __syncthreads();
    best = bests[lane_id() & (threads / 32 - 1)];
    best.across_warp();
    return best;
}

struct Sampler {
    const SampleArgs& args;
    SampleScratch& shared = *(SampleScratch*)shared_memory();
    int threads = blockDim.x;  // It is a power of two.
    TokenWriter writer = {args.table[blockIdx.x / STEP_ROWS], int(blockIdx.x % STEP_ROWS), args.ahead};
    const RowParams& params = writer.table.params[writer.index];
    int position = writer.row.position + args.ahead + 1;  // The position of the token to draw.
    float* logits = (float*)((u8*)args.logits + u64(blockIdx.x) * args.stride);
    int* list = args.lists + 2 * blockIdx.x * args.vocabulary;
    float* unpenalised = params.penalty_window ? (float*)list + args.vocabulary : logits;

    // Returns the k-th highest of a short list.
    DEVICE u32 kth_of_few(float value, int k) {
        const u32 key = order_key(value);
        if (threadIdx.x < FEW_KEYS) ((u32*)shared.keys)[threadIdx.x] = key;
        if (!threadIdx.x) shared.kth_key = ~0u;
        __syncthreads();
        if (threadIdx.x < shared.count) {
            int higher = 0;
            for (int i = 0; 4 * i < shared.count; ++i) {
                const uint4 keys = shared.keys[i];
                higher += (keys.x > key) + (keys.y > key) + (keys.z > key) + (keys.w > key);
            }
            if (higher < k) atomicMin(&shared.kth_key, key);
        }
        __syncthreads();
        return shared.kth_key;
    }

    DEVICE Best best_of_all(Best best) { return best_of_block(best, shared.bests, threads); }

    DEVICE u64 sum_of_all(u64 sum) {
        sum = lane_sum(sum);
        __syncthreads();
        if (!lane_id()) shared.sums[warp_id()] = sum;
        __syncthreads();
        return lane_sum(lane_id() < threads / 32 ? shared.sums[lane_id()] : 0);
    }

    static DEVICE u64 mass_of(float logit, float top) { return u64(fast_exp2(LOG2_E * (logit - top) + MASS_BITS)); }

    DEVICE bool is_masked() const { return writer.table.masked >> writer.index & 1; }

    // The mask lies in the host's memory, so each word is read once.
    DEVICE void apply_mask() {
        const int words = (args.vocabulary + 31) / 32;
        for (int first = warp_id() * 32; first < words; first += threads) {
            const u32 word = writer.table.masks[writer.index * words + min(first + lane_id(), words - 1)];
#pragma unroll 8
            for (int i = 0; i < 32; ++i) {
                const int token = (first + i) * 32 + lane_id();
                if (!(from_lane(word, i) >> lane_id() & 1) && token < args.vocabulary) logits[token] = MASKED;
            }
        }
        __syncthreads();
    }

    // Applies the penalties. It uses `list` to count the recent tokens.
    DEVICE void penalise() {
        auto for_each_recent = [&](auto take) {
            for (int i = threadIdx.x; i < min(position, params.penalty_window); i += threads)
                take(tokens_of(writer.row)[position - 1 - i]);
            __syncthreads();
        };
        for_each_recent([&](int token) { list[token] = 0; });
        for_each_recent([&](int token) { atomicAdd(list + token, 1); });
        for_each_recent([&](int token) {
            const int count = atomicExch(list + token, 0);
            const float logit = count ? logits[token] : MASKED;
            if (logit != MASKED)
                logits[token] = (logit > 0 ? logit / params.repeat_penalty : logit * params.repeat_penalty) -
                                (count * params.frequency_penalty + params.presence_penalty);
        });
    }

    DEVICE void keep_unpenalised() {
        const float* __restrict__ source = logits;
        float* __restrict__ destination = unpenalised;
#pragma unroll 16
        for (int i = threadIdx.x; i < args.vocabulary; i += threads)
            destination[i] = source[i];
    }

    // Returns an entry's rank in the list, from 1. Counting stops once that is past `most`.
    DEVICE int rank_of(Best entry, int most) {
        int rank = 1;
        for (int i = 0; i < shared.count && rank <= most; ++i)
            rank += Best{logits[list[i]], list[i]}.beats(entry);
        return rank;
    }

    // Reports the likeliest tokens, and returns the logarithm of the softmax's divisor.
    DEVICE float report_likeliest(LogprobReport& report) {
        const float top = shortlist(max(params.logprobs, 1), !is_masked());
        u64 mass = 0;
#pragma unroll 16
        for (int i = threadIdx.x; i < args.vocabulary; i += threads)
            mass += mass_of(logits[i], top);
        if (params.penalty_window) keep_unpenalised();
        const float divisor = top + logf(float(sum_of_all(mass)) / (1ull << MASS_BITS));
        for (int i = threadIdx.x; i < max(shared.count, params.logprobs); i += threads) {
            const Best entry = i < shared.count ? Best{logits[list[i]], list[i]} : Best{-infinity(), NO_TOKEN};
            const int rank = i < shared.count ? rank_of(entry, params.logprobs) : i + 1;
            if (rank > params.logprobs) continue;
            report.tokens[rank] = entry.index;
            report.values[rank] = entry.value - divisor;
        }
        __syncthreads();  // What follows changes the list.
        return divisor;
    }

    DEVICE bool is_unchanged() const { return !is_masked() && !params.penalty_window; }
    DEVICE uint4 candidate(int block) const { return args.candidates[blockIdx.x * args.blocks + block]; }

    // Returns the best logit of this thread's slice. That is one block's part of the head, or else every n-th float4.
    DEVICE Best best_of_slice(bool by_blocks) const {
        Best best = {-infinity(), 0};
        if (by_blocks) {
            if (threadIdx.x >= args.blocks) return best;
            const uint4 packet = candidate(threadIdx.x);
            return {__uint_as_float(packet.x), int(packet.y)};
        }
#pragma unroll 4
        for (int first = 4 * threadIdx.x; first < args.vocabulary; first += 4 * threads) {
            const float4 four = *(const float4*)(logits + first);  // The logits are padded.
#pragma unroll
            for (int i = 0; i < 4; ++i) {
                const float logit = fabsf((&four.x)[i]) < infinity() ? (&four.x)[i] : infinity();
                if (logit > best.value && first + i < args.vocabulary) best = {logit, first + i};
            }
        }
        return best;
    }

    DEVICE Best greediest() { return best_of_all(best_of_slice(args.blocks && is_unchanged())); }

    // Warps take turns at the slices. Few float4s reach the floor, so they are only marked while the loads are in
    // flight.
    DEVICE void list_from(u32 floor, int stride) {
        constexpr int AT_ONCE = 10;
        const float least = from_key(floor);
        const int turns = (shared.longest + AT_ONCE * 32 * stride - 1) / (AT_ONCE * 32 * stride);
        for (int turn = warp_id(); turn < shared.slice_count * turns; turn += threads / 32) {
            const int2 slice = shared.slices[turn / turns];
            const int first = slice.x + (turn % turns * AT_ONCE * 32 + lane_id()) * stride;
            u32 marked = 0;
#pragma unroll
            for (int i = 0; i < AT_ONCE; ++i) {
                const float4 four = *(const float4*)(logits + min(first + 32 * i * stride, (slice.y - 1) & ~3));
                marked |= u32(fmaxf(fmaxf(four.x, four.y), fmaxf(four.z, four.w)) >= least) << i;
            }
            for (; marked; marked &= marked - 1) {
                const int start = first + 32 * lowest_bit(marked) * stride;
                const float4 four = *(const float4*)(logits + min(start, (slice.y - 1) & ~3));
                u32 hits = 0;
#pragma unroll
                for (int i = 0; i < 4; ++i)
                    hits |= u32((&four.x)[i] >= least && start + i < slice.y) << i;
                for (; hits; hits &= hits - 1)
                    list[atomicAdd(&shared.count, 1)] = start + lowest_bit(hits);
            }
        }
    }

    // Lists a superset of the top k and returns the best logit. The k-th best of the slices' maxima
    // is a floor, and only the slices that reach it are read again.
    DEVICE float shortlist(int top_k, bool is_fresh) {
        const bool by_blocks = is_fresh && 2 * top_k <= args.blocks;
        const float top = best_of_slice(by_blocks).value;
        int2 slice = {4 * int(threadIdx.x), args.vocabulary};
        if (by_blocks && threadIdx.x < args.blocks)
            slice = {int(candidate(threadIdx.x).z),
                     threadIdx.x + 1 < args.blocks ? int(candidate(threadIdx.x + 1).z) : args.vocabulary};
        if (!threadIdx.x) {
            shared.slice_count = shared.count = 0;
            shared.longest = slice.y;
        }
        const u32 floor = max(order_key(MASKED) + 1, kth_key<16>(top, top_k));
        if (order_key(top) >= floor) shared.slices[atomicAdd(&shared.slice_count, 1)] = slice;
        const float highest = best_of_all({top, 0}).value;
        list_from(floor, by_blocks ? 4 : 4 * threads);
        __syncthreads();
        return highest;
    }

    // Calls `take(token, logit)` for those that reach the floor. Without top-k there is no list.
    template <class Take> DEVICE void for_each_from(u32 floor, Take take) const {
        constexpr int AT_ONCE = 4;
        const bool is_listed = params.top_k < args.vocabulary;
        const int count = is_listed ? shared.count : args.vocabulary;
#pragma unroll 1
        for (int first = threadIdx.x; first < count; first += AT_ONCE * threads) {
            Best entries[AT_ONCE];
#pragma unroll
            for (int i = 0; i < AT_ONCE; ++i) {
                const int at = min(first + i * threads, count - 1);
                entries[i].index = is_listed ? list[at] : at;
                entries[i].value = logits[entries[i].index];
            }
#pragma unroll
            for (int i = 0; i < AT_ONCE; ++i)
                if (first + i * threads < count && order_key(entries[i].value) >= floor)
                    take(entries[i].index, entries[i].value);
        }
    }

    // Sums are integers, so the list's order does not matter.
    template <class Measure> DEVICE u64 total_from(u32 floor, Measure measure) {
        u64 sum = 0;
        for_each_from(floor, [&](int, float logit) { sum += measure(logit); });
        return sum_of_all(sum);
    }

    DEVICE u32 top_k_floor() {
        if (params.top_k >= args.vocabulary || shared.count <= params.top_k) return order_key(MASKED) + 1;
        if (shared.count > threads)
            return highest_key([&](u32 key) { return total_from(key, [](float) { return 1; }) >= params.top_k; });
        const float logit = threadIdx.x < shared.count ? logits[list[threadIdx.x]] : -infinity();
        return shared.count <= FEW_KEYS ? kth_of_few(logit, params.top_k) : kth_key<32>(logit, params.top_k);
    }

    // Picks the best of logit + bonus(token) among those that the filters leave. Top-p needs no search: a winner
    // that falls outside it takes all below it along, and the rest compete again.
    template <class Bonus> DEVICE Best filtered_best(Bonus bonus) {
        const float top = params.top_k < args.vocabulary ? shortlist(params.top_k, is_unchanged()) : greediest().value;
        if (top == infinity()) return {top, 0};
        auto mass = [&](float logit) { return mass_of(logit, top); };
        u32 floor = top_k_floor();
        const u64 needed = params.top_p < 1 ? u64(float(total_from(floor, mass)) * params.top_p) + 1 : 0;
        floor = min(max(floor, order_key(top + logf(params.min_p))), order_key(top));
        for (;;) {
            Best best = {-infinity(), 0};
            for_each_from(floor, [&](int token, float logit) { best.take({logit - top + bonus(token), token}); });
            best = best_of_all(best);
            floor = order_key(logits[best.index]) + 1;
            if (!needed || best.value == -infinity() || total_from(floor, mass) < needed) return {top, best.index};
        }
    }

    // Returns the best token's part in the softmax over the top k, which `filtered_best` has listed.
    DEVICE float probability_of_best() {
        const u32 floor = top_k_floor();
        Best best = {-infinity(), 0};
        for_each_from(floor, [&](int token, float logit) { best.take({logit, token}); });
        const float top = best_of_all(best).value;
        u64 mass = 0;
        for_each_from(floor, [&](int, float logit) { mass += mass_of(logit, top); });
        return (1ull << MASS_BITS) / float(sum_of_all(mass));
    }

    // `as_token` turns the best place in the logits into what is sent.
    template <class Bonus, class AsToken> DEVICE void run(Bonus bonus, AsToken as_token) {
        if (tokens_of(writer.row)[writer.row.position] == NO_TOKEN) {
            if (!warp_id()) writer.send({}, true);
            return;
        }
        if (is_masked()) apply_mask();
        LogprobReport* report = writer.table.logprobs + writer.index;
        const float divisor = params.has_logprobs ? report_likeliest(*report) : 0;
        if (params.penalty_window) penalise();
        const Best best = params.top_k == 1 ? greediest() : filtered_best(bonus);
        if (params.has_logprobs && !threadIdx.x) {
            report->tokens[0] = best.index;
            report->values[0] = unpenalised[best.index] - divisor;
        }
        if (!warp_id()) writer.send(as_token(best), false);
    }
};

DEVICE void sample_token(const SampleArgs& args) {
    Sampler sampler{args};
    sampler.run(
        [&](int token) { return sampler.params.temperature * gumbel(sampler.params.seed, sampler.position, token); },
        [](Best best) { return best; });
}
