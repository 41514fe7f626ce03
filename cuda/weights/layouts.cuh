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
    return (matrix.rotation != 0) &
           ((matrix.layout == Ternary::ID) | (matrix.layout == Compact::ID));  // `||` would branch.
}

// Calls `use` with the layout that multiplies a matrix by many tokens most quickly.
template <class Use> DEVICE void with_layout_for_many(const Matrix& matrix, Use use) {
    if (!has_paired_inputs(matrix)) return with_layout(matrix.layout, use);
    matrix.layout == Ternary::ID ? use(PairedTernary{}) : use(PairedCompact{});
}

// Does the same as `with_layout`, and also knows the layout that only drafters have.
template <class Use> DEVICE void with_drafters_layout(int id, Use use) {
    id == FourBit::ID ? use(FourBit{}) : with_layout(id, use);
}
