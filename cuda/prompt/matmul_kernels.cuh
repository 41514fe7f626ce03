// Prefill's matmuls. There is a kernel for each layout, so that none takes registers from another.
#pragma once
#include "prompt/prepare.cuh"

#define MATMUL(name, placing, ...)                                                                                     \
    KERNEL(MATMUL_THREADS, 1) placing name(PARAMETER MatmulArgs args) {                                                \
        await_last_kernel();                                                                                           \
        __VA_ARGS__(args);                                                                                             \
    }
#define MATMULS(Layout)                                                                                                \
    MATMUL(matmul_many_##Layout, IN_TWINS, matmul<MATMUL_TOKENS, Layout>)                                              \
    MATMUL(matmul_few_##Layout, , matmul<FEW_TOKENS, Layout>)
FOR_EACH_LAYOUT(MATMULS)
#if TIER >= 90
#define FOLDED_MATMULS(Layout)                                                                                         \
    MATMUL(matmul_many_folded_##Layout, , matmul<MATMUL_TOKENS, Layout, true>)                                         \
    MATMUL(matmul_few_folded_##Layout, , matmul<FEW_TOKENS, Layout, true>)
FOR_EACH_FOLDING_LAYOUT(FOLDED_MATMULS)
#endif
