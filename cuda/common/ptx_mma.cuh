// The inline assembly of tensor cores. `ptx.cuh` includes it.
#pragma once

// c += a b for a 16-row a and an 8-column b, in PTX's fragment order.
#if TIER >= 80
#define MMA(name, type, constraint, shape)                                                                             \
    DEVICE void name(type(&c)[4], uint4 a, u32 b0, u32 b1) {                                                           \
        asm("mma.sync.aligned." shape " {%0,%1,%2,%3},{%4,%5,%6,%7},{%8,%9},{%0,%1,%2,%3};"                            \
            : constraint(c[0]), constraint(c[1]), constraint(c[2]), constraint(c[3])                                   \
            : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));                                               \
    }
MMA(mma_u8_s8, int, "+r", "m16n8k32.row.col.s32.u8.s8.s32")
MMA(mma_s8_s8, int, "+r", "m16n8k32.row.col.s32.s8.s8.s32")
MMA(mma_f16, float, "+f", "m16n8k16.row.col.f32.f16.f16.f32")
MMA(mma_bf16, float, "+f", "m16n8k16.row.col.f32.bf16.bf16.f32")
#elif TIER >= 75
#define MMA(name, types)                                                                                               \
    DEVICE void name(int (&c)[4], uint4 a, u32 b0, u32 b1) {                                                           \
        auto quarter = [](int& first, int& second, u32 rows, u32 columns) {                                            \
            asm("mma.sync.aligned.m8n8k16.row.col." types " {%0,%1},{%2},{%3},{%0,%1};"                                \
                : "+r"(first), "+r"(second)                                                                            \
                : "r"(rows), "r"(columns));                                                                            \
        };                                                                                                             \
        quarter(c[0], c[1], a.x, b0);                                                                                  \
        quarter(c[2], c[3], a.y, b0);                                                                                  \
        quarter(c[0], c[1], a.z, b1);                                                                                  \
        quarter(c[2], c[3], a.w, b1);                                                                                  \
    }
MMA(mma_u8_s8, "s32.u8.s8.s32")
MMA(mma_s8_s8, "s32.s8.s8.s32")
DEVICE void mma_f16(float (&c)[4], uint4 a, u32 b0, u32 b1) {
    auto half = [&](u32 upper, u32 lower, u32 columns) {
        asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3},{%4,%5},{%6},{%0,%1,%2,%3};"
            : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
            : "r"(upper), "r"(lower), "r"(columns));
    };
    half(a.x, a.y, b0);
    half(a.z, a.w, b1);
}
#endif

#define FOUR(kind, c) kind((c)[0]), kind((c)[1]), kind((c)[2]), kind((c)[3])
#define EIGHT(kind, c) FOUR(kind, (c)[0]), FOUR(kind, (c)[1])

#if TIER >= 75
// Four matrices of 8 rows by 16 bytes in shared memory, as fragments: lane 4r + q gets word q of each one's row r.
// Lane 8m + r names row r of matrix m.
template <bool TRANSPOSED> DEVICE uint4 load_matrices(const u8* row) {
    uint4 v;
#define LOAD(how)                                                                                                      \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" how ".shared.b16 {%0,%1,%2,%3},[%4];"                                 \
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)                                                          \
                 : "r"(shared_address(row))                                                                            \
                 : "memory")
    if (TRANSPOSED)
        LOAD(".trans");
    else
        LOAD("");
#undef LOAD
    return v;
}
#else
// Volta's: lanes 4p..4p+3 and 4p+16..4p+19 multiply 8 x 4 by 4 x 8 halves. A lane brings a row of a, and a column
// of b or half of one of its rows.
template <bool B_BY_ROWS> DEVICE void mma_quad_pairs(float (&c)[2][4], uint2 a, uint2 b) {
#define MMA(order)                                                                                                     \
    asm("mma.sync.aligned.m8n8k4.row." order ".f32.f16.f16.f32 {%0,%1,%2,%3,%4,%5,%6,%7},{%8,%9},{%10,%11},"           \
        "{%0,%1,%2,%3,%4,%5,%6,%7};"                                                                                   \
        : EIGHT("+f", c)                                                                                               \
        : "r"(a.x), "r"(a.y), "r"(b.x), "r"(b.y))
    if (B_BY_ROWS)
        MMA("row");
    else
        MMA("col");
}
#endif

#if TIER >= 90
// Four warps multiply 64 rows by columns in shared memory, in the background. Operands there have rows of 128 bytes
// whose 16-byte pieces are swizzled. An instruction takes 32 bytes of inputs, and adds to c unless told otherwise.
// Adding 1 to a description moves it on by a piece.
DEVICE u32 described(const u8* operand) { return shared_address(operand) / 16; }
DEVICE u64 descriptor(u32 described) {
    constexpr u32 SWIZZLED = 1 << 30;
    constexpr u32 EIGHT_ROWS = 1024 / 16;  // Both of the descriptor's strides are this.
    return u64(SWIZZLED | EIGHT_ROWS) << 32 | (described + (EIGHT_ROWS << 16));
}
DEVICE void warpgroup_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void warpgroup_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
// Keeps the compiler from moving work on these registers past this point.
DEVICE void pin(float (&c)[4]) { asm volatile("" : FOUR("+f", c)::"memory"); }
DEVICE void pin(int (&c)[4]) { asm volatile("" : FOUR("+r", c)::"memory"); }
DEVICE void pin(uint4& a) { asm volatile("" : "+r"(a.x), "+r"(a.y), "+r"(a.z), "+r"(a.w)::"memory"); }
template <class T, int N> DEVICE void pin(T (&c)[N]) {
#pragma unroll
    for (T& part : c)
        pin(part);
}
// With `later`, which must fold to a constant, the group that was committed last may still be under way.
template <class Sums> DEVICE void warpgroup_await(Sums& c, bool later = false) {
    if (!later) asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
    if (later) asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
    pin(c);
}

#define SUMS_16 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define SUMS_32 SUMS_16 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define SUMS_48 SUMS_32 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47"
#define SUMS_64 SUMS_48 ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define SIXTEEN(kind, c) EIGHT(kind, c), EIGHT(kind, c + 2)
#define OPERANDS(a, b) "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(descriptor(b))
#define WGMMA(type, kind, shape, options)                                                                              \
    DEVICE void warpgroup_mma(type(&c)[4][4], uint4 a, u32 b) {                                                        \
        asm volatile("wgmma.mma_async.sync.aligned.m64n32" shape " {" SUMS_16 "},{%16,%17,%18,%19},%20," options ";"   \
                     : SIXTEEN(kind, c)                                                                                \
                     : OPERANDS(a, b));                                                                                \
    }                                                                                                                  \
    DEVICE void warpgroup_mma(type(&c)[16][4], uint4 a, u32 b) {                                                       \
        asm volatile("wgmma.mma_async.sync.aligned.m64n128" shape " {" SUMS_64 "},{%64,%65,%66,%67},%68," options ";"  \
                     : SIXTEEN(kind, c), SIXTEEN(kind, c + 4), SIXTEEN(kind, c + 8), SIXTEEN(kind, c + 12)             \
                     : OPERANDS(a, b));                                                                                \
    }
WGMMA(float, "+f", "k16.f32.bf16.bf16", "1,1,1,0")
WGMMA(int, "+r", "k32.s32.s8.s8", "1")

// Two instructions' worth of int8 inputs. `b` is a whole descriptor.
#define GROUP_OPERANDS(a, b) FOUR("r", (&a[0].x)), "l"(b), FOUR("r", (&a[1].x)), "l"(b + 2)
#define GROUP_MMA(n, sums, operands, adds)                                                                             \
    "wgmma.mma_async.sync.aligned.m64n" #n "k32.s32.s8.s8 {" sums "}," operands "," #adds ";"
#define SUMS_8 "%0,%1,%2,%3,%4,%5,%6,%7"
#define WARPGROUP_GROUP(name, kind, adds)                                                                              \
    DEVICE void name(int (&c)[2][4], const uint4(&a)[2], u64 b) {                                                      \
        asm volatile(GROUP_MMA(16, SUMS_8, "{%8,%9,%10,%11},%12", adds)                                                \
                         GROUP_MMA(16, SUMS_8, "{%13,%14,%15,%16},%17", 1)                                             \
                     : EIGHT(kind, c)                                                                                  \
                     : GROUP_OPERANDS(a, b));                                                                          \
    }                                                                                                                  \
    DEVICE void name(int (&c)[4][4], const uint4(&a)[2], u64 b) {                                                      \
        asm volatile(GROUP_MMA(32, SUMS_16, "{%16,%17,%18,%19},%20", adds)                                             \
                         GROUP_MMA(32, SUMS_16, "{%21,%22,%23,%24},%25", 1)                                            \
                     : SIXTEEN(kind, c)                                                                                \
                     : GROUP_OPERANDS(a, b));                                                                          \
    }
WARPGROUP_GROUP(warpgroup_group, "=&r", 0)  // Its sums take the place of what c held.
WARPGROUP_GROUP(warpgroup_add_group, "+r", 1)

// These two are in fp16, for four tiles of 16 columns. The first takes a from shared memory too.
#define HALVES "wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 {" SUMS_32 "},"
#define FOUR_TILES(c) EIGHT("+f", c[0]), EIGHT("+f", c[1]), EIGHT("+f", c[2]), EIGHT("+f", c[3])
DEVICE void warpgroup_dots(float (*c)[2][4], u32 a, u32 b) {
    asm volatile(HALVES "%32,%33,1,1,1,0,0;" : FOUR_TILES(c) : "l"(descriptor(a)), "l"(descriptor(b)));
}
DEVICE void warpgroup_mix(float (*c)[2][4], uint4 a, u32 b) {  // b has a row for each input
    asm volatile(HALVES "{%32,%33,%34,%35},%36,1,1,1,1;" : FOUR_TILES(c) : OPERANDS(a, b));
}
#endif
