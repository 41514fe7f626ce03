// The layouts of weights: one struct each, chosen for each matrix. `chunk.cuh` says what they offer.
#pragma once
#include "weights/layout_bytes.cuh"
#include "weights/layout_masked.cuh"
#include "weights/layout_nibbles.cuh"

// Calls `use` with the layout of that number.
template <class Use> DEVICE void with_layout(int id, Use use) {
#define USE_IF_CHOSEN(Layout)                                                                                          \
    if (id == Layout::ID) return use(Layout{});
    FOR_EACH_LAYOUT(USE_IF_CHOSEN)
#undef USE_IF_CHOSEN
    __trap();
}

// Does the same, and also knows the layout that only drafters have.
template <class Use> DEVICE void with_drafters_layout(int id, Use use) {
    id == FourBit::ID ? use(FourBit{}) : with_layout(id, use);
}
