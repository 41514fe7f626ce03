// Reads the host's table of rows, and writes sampled tokens to the places that it names.
#pragma once
#include "common/warp.cuh"

// A tail starts with its tokens, and those of the prefix lie in front of it.
DEVICE int* tokens_of(const Row& row) { return (int*)row.kv - row.prefix_length; }

// More than STEP_ROWS rows take several tables, end to end.
DEVICE const Row& row_of(const StepTable* tables, u32 index) {
    return tables[index / STEP_ROWS].rows.all[index % STEP_ROWS];
}

// Writes a row's sampled token to the table, the sequence and the host. A drafter's token lies `ahead` positions
// further on. A whole warp makes and uses a writer.
struct TokenWriter {
    static_assert(MAX_STOP_TOKENS <= 32, "each lane checks one stop token");
    StepTable& table;
    int index;
    int ahead = 0;
    Row row = table.rows.all[index];
    int stop_token = table.params[index].stop_tokens[lane_id() % MAX_STOP_TOKENS];
    int* mailbox = table.mailbox + index + ahead;

    // A logit that is not finite travels as +infinity.
    DEVICE void send(Best best, bool is_void) const {
        const bool stops = __ballot_sync(ALL_LANES, best.index == stop_token) || is_void;
        if (lane_id()) return;
        table.sampled[index] = stops ? NO_TOKEN : best.index;
        // In a longer run, the next position already holds a draft.
        if (row.run_length == 1) tokens_of(row)[row.position + ahead + 1] = table.sampled[index];
        *mailbox = best.value < infinity() ? best.index : NO_TOKEN;
    }
};
