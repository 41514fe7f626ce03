// Attention for a wide step whose rows share many keys, because they have one prefix or are one sequence's drafts.
// An item takes one split of one KV head for a team of neighbouring rows. It reads each prefix's tiles once for all of
// them, and then each sequence's tail. Every query thus meets its tiles in the order of `step/attention.cuh`, and gets
// the same bits.
//
// The teams of one split run side by side, so VRAM gives a tile once, and L2 gives it to the other teams.
#pragma once
#include "step/tiles.cuh"

static_assert(TEAM_QUERIES <= 32, "each lane finds the segments of one query");
constexpr int MAX_SOURCES = 2 * MAX_TEAM_ROWS;

template <int D> struct TeamScratch {
    TileScratch<D, TEAM_QUERIES> tiles;
    KvSource sources[2][MAX_SOURCES];  // [values, keys][source]
    int firsts[MAX_SOURCES];  // The position of the split's first tile in each source.
    int ends[MAX_SOURCES][32];  // Where each query's keys end in each source, or 0 if it has none there.
    int source_count;

    static DEVICE TeamScratch& shared() { return *(TeamScratch*)(shared_memory() + WIDE_OP_BYTES); }
};
static_assert(sizeof(TeamScratch<128>) <= TEAM_SCRATCH_BYTES && sizeof(TeamScratch<256>) <= TEAM_SCRATCH_BYTES,
              "gpu/abi.py disagrees");

struct TeamItem {  // It fits one register.
    u32 kv_head : 8;
    u32 split : 8;
    u32 first_row : 8;
    u32 rows : 8;
};

template <int D> struct TeamSplit {
    using Tiles = TileAttention<D, TEAM_QUERIES>;
    static constexpr int TILE = Tiles::TILE;

    TeamItem item;
    TeamScratch<D>& shared = TeamScratch<D>::shared();
    Tiles tiles = {shared.tiles};
    const Step& step = header().step;
    int source = 0;  // This and the next say which tile comes next.
    int first = 0;

    DEVICE Query<WideOp> query_at(int index) const {
        const int group = step.query_group;
        const bool exists = index < group * int(item.rows);
        const WideOp op = {{0, int(item.first_row) + (exists ? small_quotient(index, group) : 0)}};
        return {op, int(item.kv_head) * group + small_remainder(index, group), exists};
    }

    // Returns the position of the split's first tile from `start` on.
    DEVICE int first_tile_from(int start) const {
        const int stride = step.max_splits * TILE;
        const int offset = (item.split - 1) * TILE;
        return offset + (start - offset + stride - 1) / stride * stride;
    }

    // Lists each distinct segment that has a tile for a lane's query, and returns the new count of sources.
    DEVICE int add_sources(int count, bool keys, const KvSegment& segment, int end) {
        const bool has_tile = first_tile_from(segment.start) < end;
        for (u32 left = __ballot_sync(ALL_LANES, has_tile); left; ++count) {
            const int leader = __ffs(left) - 1;
            const KvSegment chosen = {(u8*)from_lane(u64(segment.kv), leader), from_lane(segment.capacity, leader),
                                      from_lane(segment.start, leader)};
            const bool is_reader = has_tile && segment.kv == chosen.kv;
            const int length = lane_max(is_reader ? end : 0);
            const int position = first_tile_from(chosen.start);
            const KvCache cache(step, header().phases[0].attention, chosen, keys, item.kv_head);
            shared.sources[keys][count] = {cache, length, step.max_splits * TILE};
            if (keys) shared.ends[count][lane_id()] = is_reader ? end : 0;
            if (keys) shared.firsts[count] = position;
            if (count) cache.prefetch(step, position, min(TILE, length - position));
            left &= ~__ballot_sync(ALL_LANES, is_reader);
        }
        return count;
    }

    // One warp lists the sources of keys or of values. A row with no prefix may own the prefix of others.
    DEVICE void list_sources(bool keys) {
        const Query<WideOp> query = query_at(lane_id());
        const Row& row = query.op.row();
        const int end = query.exists ? row.position : 0;
        const int prefix_end = row.prefix_length ? min(end, row.prefix_length) : end;
        int count = add_sources(0, keys, segment_at(row, 0), prefix_end);
        count = add_sources(count, keys, tail_of(row), row.prefix_length ? end : 0);
        if (keys) shared.source_count = count;
    }

    // A whole warp loads a query that `append` has prepared.
    DEVICE void load_query(int index) {
        const Query<WideOp> query = query_at(index);
        const uint4* prepared = query.op.token_copy((const uint4*)query.op.phase().output) + query.head * Tiles::ROW;
        if (lane_id() < Tiles::ROW)
            ((uint4*)shared.tiles.queries[index])[lane_id()] = query.exists ? prepared[lane_id()] : uint4{};
    }

    // Returns whether the item has any tile.
    DEVICE bool start(bool keys) {
        if (!tiles.warp) list_sources(keys);
        for (int index = warp_id(); index < TEAM_QUERIES; index += WARPS)
            load_query(index);
        tiles.clear_tops();
        sync_consumers();
        if (!shared.source_count) return false;
        first = shared.firsts[0];
        tiles.request(first, keys, shared.sources[keys][0]);
        return true;
    }

    DEVICE bool has_tile() const { return source < shared.source_count; }

    DEVICE void request_next(bool keys) {
        first += shared.sources[keys][source].stride;
        if (first >= shared.sources[keys][source].length) {
            if (++source == shared.source_count) return;
            first = shared.firsts[source];
        }
        tiles.request(first, keys, shared.sources[keys][source]);
    }

    DEVICE void score_keys() {
        while (has_tile()) {
            int ends[Tiles::OCTETS];
#pragma unroll
            for (int octet = 0; octet < Tiles::OCTETS; ++octet)
                ends[octet] = shared.ends[source][8 * octet + tiles.g];
            const int position = first;
            typename Tiles::Scores scores = {};
            tiles.multiply_keys(shared.sources[true][0].cache, scores);
            request_next(true);
            tiles.find_maxima(scores, position, ends);
            tiles.weigh(scores);
        }
        tiles.clear_sums();
    }

    // A weight of zero would not shield a query from another sequence's infinities. So a tile that has any is dropped,
    // and only its own readers get the NaN that they would get alone.
    DEVICE void contain_overflow() {
        auto overflows = [](u32 pair) { return (pair & 0x7c007c00) + 0x04000400; };  // It sets the sign bits.
        u32 seen = 0;
#pragma unroll
        for (const uint4& piece : tiles.data)
            seen |= overflows(piece.x) | overflows(piece.y) | overflows(piece.z) | overflows(piece.w);
        if (!__ballot_sync(ALL_LANES, seen & 0x80008000)) return;
#pragma unroll
        for (uint4& piece : tiles.data)
            piece = {};
#pragma unroll
        for (int i = 0; i < 2 * Tiles::OCTETS; ++i)
            if (first < shared.ends[source][i / 2 * 8 + 2 * tiles.q + i % 2])
                tiles.totals[i / 2][i % 2] = 0 * infinity();
    }

    DEVICE void sum_values() {
        tiles.clear_sums();
        while (has_tile()) {
            tiles.open_values(shared.sources[false][0].cache);
            contain_overflow();
            tiles.add_values();
            request_next(false);
        }
    }
};

// A query that has no key in the split posts NaN, in a place that is never merged.
template <int D, bool SCORES_KEYS> OP void attend_team_as(TeamItem item) {
    TeamSplit<D> split = {item};
    if (!split.start(SCORES_KEYS)) return;
    SCORES_KEYS ? split.score_keys() : split.sum_values();
    split.tiles.finish(!SCORES_KEYS, item.split, [&](int index) { return split.query_at(index); });
}

template <int D> DEVICE void attend_teams() {
    const Step& step = header().step;
    int rows = 0;
    int splits = 0;
    for (; rows < step.tokens && wide_rows()[rows].kv; ++rows)
        splits = max(splits, active_splits(step, wide_rows()[rows].position) - 1);
    const int team_rows = min(MAX_TEAM_ROWS, TEAM_QUERIES / step.query_group);
    const int teams = (rows + team_rows - 1) / team_rows;
    await_last_kernel();
    for (int index = blockIdx.x; index < teams * step.kv_heads * splits; index += gridDim.x) {
        const u32 first_row = index % teams * team_rows;
        const TeamItem item = {u32(index / teams % step.kv_heads), u32(1 + index / teams / step.kv_heads), first_row,
                               u32(min(team_rows, rows - int(first_row)))};
        warp_id() >= 8 ? attend_team_as<D, true>(item) : attend_team_as<D, false>(item);
        sync_consumers();
    }
}
