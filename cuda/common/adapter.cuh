// A LoRA adapter adds B (A x) to a matrix's product. To "shrink" is to find A x, and to "expand" is to add B times
// that.
//
// Both factors are bf16. A reads the matrix's input before its rotation, and lies as [row][input]. Each tensor of a
// fused matrix has a slot of `rank` of those rows. B lies as [tile][8 of the rank][row of the tile], in packets.
#pragma once
#include "common/warp.cuh"

#ifdef ADAPTERS
constexpr bool HAS_ADAPTERS = true;
#else
constexpr bool HAS_ADAPTERS = false;
#endif

static_assert(RANK_UNIT == TILE_ROWS, "each lane of a tile fetches one of a packet's shrunk inputs");

// Returns the first of the shrunk inputs that a tile's rows read.
DEVICE int first_shrunk(const Adapter& adapter, int tile) {
    int slot = tile & adapter.alternates;
#pragma unroll
    for (int start : adapter.slot_starts)
        slot += tile >= start;
    return slot * adapter.rank;
}

// Returns a tile's packets of B that multiply its shrunk inputs from `first` on.
DEVICE const uint4* packets_of_b(const Adapter& adapter, int tile, int first) {
    return adapter.b + tile * adapter.rank + first;
}
