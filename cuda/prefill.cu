// The entry points that read a prompt, up to PREFILL_TOKENS at a time.
#include "prompt/flash.cuh"
#include "prompt/prepare.cuh"
#include "prompt/recurrence.cuh"
#include "step/embed.cuh"

KERNEL(THREADS, 1) embed_tokens(PARAMETER Prefill job) {
    await_last_kernel();
    float* residual = job.residuals + blockIdx.x * job.step.hidden;
    const Row& own = job.step.table->rows.all[0];
    const int token = tokens_of(own)[own.position + job.offset + blockIdx.x];
    embedding_row(job.phase, token, 0, job.step.hidden, (float*)shared_memory(), [&](int row, float value, bool live) {
        if (live) residual[row] = value;
    });
}

KERNEL(PREPARE_THREADS, 4) prepare(PARAMETER Prefill job) {
    await_last_kernel();
    prepare_token(job);
}

// A kernel for each layout, so that none takes registers from another.
#define MATMUL(name, ...)                                                                                              \
    KERNEL(MATMUL_THREADS, 1) name(PARAMETER Prefill job) {                                                            \
        await_last_kernel();                                                                                           \
        __VA_ARGS__(job);                                                                                              \
    }
#define MATMULS(Layout)                                                                                                \
    MATMUL(matmul_many_##Layout, matmul<MATMUL_TOKENS, Layout>)                                                        \
    MATMUL(matmul_few_##Layout, matmul<FEW_TOKENS, Layout>)
FOR_EACH_LAYOUT(MATMULS)
#if TIER >= 90
#define FOLDED_MATMULS(Layout)                                                                                         \
    MATMUL(matmul_many_folded_##Layout, matmul<MATMUL_TOKENS, Layout, true>)                                           \
    MATMUL(matmul_few_folded_##Layout, matmul<FEW_TOKENS, Layout, true>)                                               \
    KERNEL(32 * SMALL_WARPS, 1) measure_rows_##Layout(PARAMETER Prefill job) { measure_rows<Layout>(job); }
FOR_EACH_FOLDING_LAYOUT(FOLDED_MATMULS)
#endif

KERNEL(THREADS, 1) dense_gates(PARAMETER Prefill job) {
    await_last_kernel();
    prefill_gates(job);
}
KERNEL(32 * SPAN_WARPS, 3) spans(PARAMETER Prefill job) {
    await_last_kernel();
    prepare_span(job);
}
KERNEL(RECUR_THREADS, 1) recur(PARAMETER Prefill job) {
    await_last_kernel();
    prefill_recur(job);
}
KERNEL(32 * SMALL_WARPS, 1) append(PARAMETER Prefill job) {
    await_last_kernel();
    job.step.head_size == 256 ? append_heads<256>(job) : append_heads<128>(job);
}
KERNEL(FLASH_THREADS, 1) flash_128(PARAMETER Prefill job) {
    await_last_kernel();
    flash<128>(job);
}
KERNEL(FLASH_THREADS, 1) flash_256(PARAMETER Prefill job) {
    await_last_kernel();
    flash<256>(job);
}
