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

// Returns whether the two groups of each pair of a matrix's inputs share a scale. Rotated inputs have no outliers, so
// they lose little by that.
DEVICE bool has_paired_inputs(const Matrix& matrix) {
    const bool is_ternary = (matrix.layout == Ternary::ID) | (matrix.layout == Compact::ID);  // `||` would branch.
    return PAIRS_GROUPS & (matrix.rotation != 0) & is_ternary;
}

// Calls `use` with the layout that multiplies a matrix by STEP_ROWS tokens most quickly. A second form of the compact
// layout would make tier 80 spill.
template <class Use> DEVICE void with_layout_for_many(const Matrix& matrix, Use use) {
    const int id = matrix.layout;
    if (PAIRS_GROUPS && matrix.rotation && id == Ternary::ID) return use(PairedTernary{});
    if (TIER >= 90 && matrix.rotation && id == Compact::ID) return use(PairedCompact{});
    with_layout(id, use);
}

// Does the same as `with_layout`, and also knows the layout that only drafters have.
template <class Use> DEVICE void with_drafters_layout(int id, Use use) {
    id == FourBit::ID ? use(FourBit{}) : with_layout(id, use);
}
