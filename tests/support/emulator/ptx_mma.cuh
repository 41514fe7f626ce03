// Stands in for cuda/ptx_mma.cuh, from the fragment layouts in NVIDIA's PTX manual.
#pragma once

// All that one instruction takes of a row or a column. The host's compiler vectorises the products of bytes.
struct Line { u32 words[8]; };
struct Bf16 { u16 bits; operator float() const { return cast<float>(u32(bits) << 16); } };
using s8 = signed char;

template <class A, class B, class T> void add_products(T (&c)[4], int j, const Line (&rows)[2], const Line& column) {
    for (int r = 0; r < 2; ++r) {
        T sum = 0;
        for (u32 i = 0; i < sizeof(Line) / sizeof(A); ++i) sum += T(((const A*)&rows[r])[i]) * T(((const B*)&column)[i]);
        c[2 * r + j] += sum;
    }
}
inline void rows_of_lane(Line (&rows)[2], const uint4 (&lanes)[32][2]) {
    for (int k = 0; k < 4; ++k) {
        const uint4 a = lanes[threadIdx.x % 32 / 4 * 4 + k][0];
        rows[0].words[k] = a.x, rows[1].words[k] = a.y, rows[0].words[4 + k] = a.z, rows[1].words[4 + k] = a.w;
    }
}

#if TIER >= 75
template <class A, class B = A, class T> void mma(T (&c)[4], uint4 a, u32 b0, u32 b1) {
    auto& lanes = exchange(a, {b0, b1, 0, 0});
    Line rows[2], column;
    rows_of_lane(rows, lanes);
    for (int j = 0; j < 2; ++j) {
        for (int k = 0; k < 4; ++k) {
            const uint4 b = lanes[(threadIdx.x % 4 * 2 + j) * 4 + k][1];
            column.words[k] = b.x, column.words[4 + k] = b.y;
        }
        add_products<A, B>(c, j, rows, column);
    }
}
inline void mma_u8_s8(int (&c)[4], uint4 a, u32 b0, u32 b1) { mma<u8, s8>(c, a, b0, b1); }
inline void mma_s8_s8(int (&c)[4], uint4 a, u32 b0, u32 b1) { mma<s8>(c, a, b0, b1); }
inline void mma_f16(float (&c)[4], uint4 a, u32 b0, u32 b1) { mma<_Float16>(c, a, b0, b1); }

template <bool TRANSPOSED> uint4 load_matrices(const u8* row) {
    auto& lanes = exchange(*(const uint4*)row);
    const u32 r = threadIdx.x % 32 / 4, q = threadIdx.x % 4;
    auto at = [&](int matrix, int i, int j) { return u32(((const u16*)lanes[8 * matrix + (TRANSPOSED ? j : i)])[TRANSPOSED ? i : j]); };
    auto word = [&](int matrix) { return at(matrix, r, 2 * q) | at(matrix, r, 2 * q + 1) << 16; };
    return {word(0), word(1), word(2), word(3)};
}
#else
template <bool B_BY_ROWS> void mma_quad_pairs(float (&c)[2][4], uint2 a, uint2 b) {
    auto& lanes = exchange({a.x, a.y, b.x, b.y});
    const u32 lane = threadIdx.x % 32;
    auto half = [&](int member, int i) { return from_half(((const u16*)lanes[(lane & 12) + member % 4 + member / 4 * 16])[i]); };
    for (int i = 0; i < 8; ++i) {
        const int row = (lane & 1) + (i & 2) + lane / 16 * 4, column = (i & 5) + (lane & 2);
        for (int k = 0; k < 4; ++k)
            c[i / 4][i % 4] += half(row, k) * (B_BY_ROWS ? half(k + column / 4 * 4, 4 + column % 4) : half(column, 4 + k));
    }
}
#endif

#if TIER >= 80
inline void mma_bf16(float (&c)[4], uint4 a, u32 b0, u32 b1) { mma<Bf16>(c, a, b0, b1); }
#endif

#if TIER >= 90
inline u32 described(const u8* operand) { return (operand - shared_memory()) / 16; }
inline u64 descriptor(u32 described) { return described; }
inline void warpgroup_begin() {}
inline void warpgroup_commit() {}
template <class T> void pin(T&) {}
template <class T> void warpgroup_await(T&, int = 0) { __syncwarp(); }
template <class T> T swizzled(u32 operand, u32 row, u32 index) {
    const u32 address = 16 * operand + 128 * row + sizeof(T) * index;
    return *(const T*)(shared_memory() + (address ^ (address >> 3 & 0x70)));
}
template <class A, class T, class B> void warp_product(T (*c)[4], int columns, uint4 a, B word_of_column) {
    Line rows[2], column;
    rows_of_lane(rows, exchange(a));
    for (int i = 0; i < columns / 4; ++i) {
        for (int k = 0; k < 8; ++k) column.words[k] = word_of_column(i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2, k);
        add_products<A, A>(c[i / 2], i % 2, rows, column);
    }
}
inline auto by_columns(u32 b) { return [=](int column, int k) { return swizzled<u32>(b, column, k); }; }
template <int N> void warpgroup_mma(float (&c)[N][4], uint4 a, u32 b) { warp_product<Bf16>(c, 8 * N, a, by_columns(b)); }
template <int N> void warpgroup_mma(int (&c)[N][4], uint4 a, u32 b) { warp_product<s8>(c, 8 * N, a, by_columns(b)); }
template <int N> void warpgroup_add_group(int (&c)[N][4], const uint4 (&a)[2], u32 b) {
    warpgroup_mma(c, a[0], b), warpgroup_mma(c, a[1], b + 2);
}
template <int N> void warpgroup_group(int (&c)[N][4], const uint4 (&a)[2], u32 b) {
    memset(c, 0, sizeof c), warpgroup_add_group(c, a, b);
}
inline void warpgroup_dots(float (*c)[2][4], u32 a, u32 b) {
    auto word = [&](int i) { return swizzled<u32>(a, threadIdx.x / 32 % 4 * 16 + i % 2 * 8 + threadIdx.x % 32 / 4, i / 2 * 4 + threadIdx.x % 4); };
    warp_product<_Float16>(c[0], 64, {word(0), word(1), word(2), word(3)}, by_columns(b));
}
inline void warpgroup_mix(float (*c)[2][4], uint4 a, u32 b) {
    warp_product<_Float16>(c[0], 64, a, [&](int column, int k) { return swizzled<u16>(b, 2 * k, column) | u32(swizzled<u16>(b, 2 * k + 1, column)) << 16; });
}
#endif
