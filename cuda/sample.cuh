// Draws the next token from the logits: mask, penalties, top-k, top-p, min-p, temperature, a block to a row.
// Each filter becomes a threshold on the logits, so nothing is sorted, and the draw is the best logit
// after Gumbel noise keyed by seed, position and token. `sampling.py` states the same in NumPy.
#pragma once
#include "table.cuh"

struct SampleScratch {
    u64 sums[32];
    Best bests[32];
    int slices[SAMPLE_THREADS];
    int slice_count;
    int count;
    u32 floor;
};

static_assert(sizeof(SampleScratch) <= SAMPLE_SHARED_BYTES && SAMPLE_THREADS == 32 * 32, "gpu_abi.py disagrees");

constexpr int SHORT_LIST = 128;  // that one warp filters alone
constexpr float MASKED = -3e38f;  // below any logit, yet finite
constexpr int MASS_BITS = 40;  // of the best token's probability, as an integer

DEVICE u32 order_key(float x) {  // sorts as the floats do
    const u32 bits = __float_as_uint(x);
    return bits >> 31 ? ~bits : bits | 1u << 31;
}

DEVICE float gumbel(u64 seed, int position, int token) {
    u64 x = seed * 0x9E3779B97F4A7C15ull + (u64(position) << 32 | token);
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9ull;
    x = (x ^ x >> 27) * 0x94D049BB133111EBull;
    return -logf(-logf((u32((x ^ x >> 31) >> 41) + .5f) * (1.f / (1 << 23))));
}

// The highest key that `enough` accepts; it must accept every lower one too.
template <class Test> DEVICE u32 highest_key(Test enough) {
    u32 key = 0;
    for (u32 bit = 1u << 31; bit; bit /= 2)
        if (enough(key | bit)) key |= bit;
    return key;
}

struct Sampler {
    const Sample& job;
    SampleScratch& shared = *(SampleScratch*)shared_memory();
    Outbox outbox = {*job.table, int(blockIdx.x), job.ahead};
    const Draw& s = job.table->draws[blockIdx.x];
    int position = outbox.row.position + job.ahead + 1;  // of the token to draw
    float* logits = (float*)((u8*)job.logits + u64(blockIdx.x) * job.stride);
    int* list = job.lists + 2 * blockIdx.x * job.vocabulary;
    float* unpenalised = s.penalty_window ? (float*)list + job.vocabulary : logits;

    DEVICE Best best_of_all(Best best) {
        best.across_warp();
        __syncthreads();
        if (!lane_id()) shared.bests[warp_id()] = best;
        __syncthreads();
        best = shared.bests[lane_id()];
        best.across_warp();
        return best;
    }

    DEVICE u64 sum_of_all(u64 sum) {
        sum = lane_sum(sum);
        __syncthreads();
        if (!lane_id()) shared.sums[warp_id()] = sum;
        __syncthreads();
        return lane_sum(shared.sums[lane_id()]);
    }

    static DEVICE u64 mass_of(float logit, float top) { return u64(fast_exp2(LOG2_E * (logit - top) + MASS_BITS)); }

    DEVICE bool is_masked() const { return job.table->masked >> blockIdx.x & 1; }

    // The mask lies in the host's memory, so each word is read once.
    DEVICE void apply_mask() {
        const int words = (job.vocabulary + 31) / 32;
        for (int first = warp_id() * 32; first < words; first += SAMPLE_THREADS) {
            const u32 own = job.table->masks[blockIdx.x * words + min(first + lane_id(), words - 1)];
#pragma unroll 8
            for (int i = 0; i < 32; ++i) {
                const int token = (first + i) * 32 + lane_id();
                if (!(from_lane(own, i) >> lane_id() & 1) && token < job.vocabulary) logits[token] = MASKED;
            }
        }
        __syncthreads();
    }

    // `list` counts the tokens meanwhile.
    DEVICE void penalise() {
        auto for_each_recent = [&](auto take) {
            for (int i = threadIdx.x; i < min(position, s.penalty_window); i += SAMPLE_THREADS)
                take(tokens_of(outbox.row)[position - 1 - i]);
            __syncthreads();
        };
        for_each_recent([&](int token) { list[token] = 0; });
        for_each_recent([&](int token) { atomicAdd(list + token, 1); });
        for_each_recent([&](int token) {
            const int count = atomicExch(list + token, 0);
            const float logit = count ? logits[token] : MASKED;
            if (logit != MASKED)
                logits[token] = (logit > 0 ? logit / s.repeat_penalty : logit * s.repeat_penalty) -
                                (count * s.frequency_penalty + s.presence_penalty);
        });
    }

    DEVICE void keep_unpenalised() {
        const float* __restrict__ source = logits;
        float* __restrict__ target = unpenalised;
#pragma unroll 16
        for (int i = threadIdx.x; i < job.vocabulary; i += SAMPLE_THREADS)
            target[i] = source[i];
    }

    // Its place in the list, from 1. Counting stops once that is past `most`.
    DEVICE int rank_of(Best own, int most) {
        int rank = 1;
        for (int i = 0; i < shared.count && rank <= most; ++i)
            rank += Best{logits[list[i]], list[i]}.beats(own);
        return rank;
    }

    // Reports the likeliest tokens, and returns the logarithm of the softmax's divisor.
    DEVICE float report_likeliest(Logprobs& report) {
        const float top = shortlist(max(s.logprobs, 1));
        u64 mass = 0;
#pragma unroll 16
        for (int i = threadIdx.x; i < job.vocabulary; i += SAMPLE_THREADS)
            mass += mass_of(logits[i], top);
        if (s.penalty_window) keep_unpenalised();
        const float divisor = top + logf(float(sum_of_all(mass)) / (1ull << MASS_BITS));
        for (int i = threadIdx.x; i < max(shared.count, s.logprobs); i += SAMPLE_THREADS) {
            const Best own = i < shared.count ? Best{logits[list[i]], list[i]} : Best{-infinity(), NO_TOKEN};
            const int rank = i < shared.count ? rank_of(own, s.logprobs) : i + 1;
            if (rank > s.logprobs) continue;
            report.tokens[rank] = own.index;
            report.values[rank] = own.value - divisor;
        }
        __syncthreads();  // what follows changes the list
        return divisor;
    }

    DEVICE Best greediest() {
        Best best = {-infinity(), 0};
        if (job.blocks && !is_masked() && !s.penalty_window) {
            if (threadIdx.x < job.blocks) best = ((const Best*)job.candidates)[blockIdx.x * job.blocks + threadIdx.x];
            return best_of_all(best);
        }
#pragma unroll 16
        for (int i = threadIdx.x; i < job.vocabulary; i += SAMPLE_THREADS)
            best.take({fabsf(logits[i]) < infinity() ? logits[i] : infinity(), i});
        return best_of_all(best);
    }

    // Lists a superset of the top k and returns the best logit. The k-th best of the threads' own maxima
    // is a floor, and only the slices that reach it are read again.
    DEVICE float shortlist(int top_k) {
        if (!threadIdx.x) shared.slice_count = shared.count = 0;
        float top = -infinity();
#pragma unroll 16
        for (int i = threadIdx.x; i < job.vocabulary; i += SAMPLE_THREADS)
            top = fmaxf(top, fabsf(logits[i]) < infinity() ? logits[i] : infinity());
        const u32 floor =
            max(order_key(MASKED) + 1,
                highest_key([&](u32 key) { return __syncthreads_count(order_key(top) >= key) >= top_k; }));
        if (order_key(top) >= floor) shared.slices[atomicAdd(&shared.slice_count, 1)] = threadIdx.x;
        top = best_of_all({top, 0}).value;
        const int length = (job.vocabulary + SAMPLE_THREADS - 1) / SAMPLE_THREADS;
#pragma unroll 4
        for (int i = threadIdx.x; i < shared.slice_count * length; i += SAMPLE_THREADS) {
            const int token = shared.slices[i / length] + i % length * SAMPLE_THREADS;
            if (token < job.vocabulary && order_key(logits[token]) >= floor) list[atomicAdd(&shared.count, 1)] = token;
        }
        __syncthreads();
        return top;
    }

    // Sums are integers, so the list's order does not matter. A short list stays within each warp.
    template <class Measure> DEVICE u64 total_from(u32 key, Measure measure) {
        const bool is_short = shared.count <= SHORT_LIST;
        u64 sum = 0;
        for (int i = is_short ? lane_id() : threadIdx.x; i < shared.count; i += is_short ? 32 : SAMPLE_THREADS) {
            const float logit = logits[list[i]];
            if (order_key(logit) >= key) sum += measure(logit);
        }
        return is_short ? lane_sum(sum) : sum_of_all(sum);
    }

    // Picks the best of logit + bonus(token) among those that the filters leave.
    template <class Bonus> DEVICE Best filtered_best(Bonus bonus) {
        const float top = shortlist(s.top_k);
        u32 floor = 0;
        if (shared.count > SHORT_LIST || !warp_id()) {
            if (shared.count > s.top_k)
                floor = highest_key([&](u32 key) { return total_from(key, [](float) { return 1; }) >= s.top_k; });
            auto mass = [&](float logit) { return mass_of(logit, top); };
            if (s.top_p < 1) {
                const u64 needed = u64(float(total_from(floor, mass)) * s.top_p) + 1;
                floor = max(floor, highest_key([&](u32 key) { return total_from(key, mass) >= needed; }));
            }
            floor = min(max(floor, order_key(top + logf(s.min_p))), order_key(top));
        }
        if (!threadIdx.x) shared.floor = floor;
        __syncthreads();
        Best best = {-infinity(), 0};
        for (int i = threadIdx.x; i < shared.count; i += SAMPLE_THREADS) {
            const int token = list[i];
            const float logit = logits[token];
            if (order_key(logit) >= shared.floor) best.take({logit - top + bonus(token), token});
        }
        return {top, best_of_all(best).index};
    }

    template <class Bonus> DEVICE void run(Bonus bonus) {
        if (tokens_of(outbox.row)[outbox.row.position] == NO_TOKEN) {
            if (!warp_id()) outbox.send({}, true);
            return;
        }
        if (is_masked()) apply_mask();
        Logprobs* report = job.table->logprobs + blockIdx.x;
        const float divisor = s.has_logprobs ? report_likeliest(*report) : 0;
        if (s.penalty_window) penalise();
        const Best best = s.top_k == 1 ? greediest() : filtered_best(bonus);
        if (s.has_logprobs && !threadIdx.x) {
            report->tokens[0] = best.index;
            report->values[0] = unpenalised[best.index] - divisor;
        }
        if (!warp_id()) outbox.send(best, false);
    }
};

DEVICE void draw(const Sample& job) {
    Sampler sampler{job};
    sampler.run([&](int token) { return sampler.s.temperature * gumbel(sampler.s.seed, sampler.position, token); });
}
