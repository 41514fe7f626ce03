// The entry points that read a prompt, a batch of tokens at a time.
#include "embed.cuh"
#include "flash.cuh"
#include "prepare.cuh"
#include "recurrence.cuh"

KERNEL(THREADS, 1) embed_tokens(PARAMETER Batch job) {
    float* residual = job.residuals + blockIdx.x * job.step.hidden;
    const int token = job.step.tokens[job.step.control->position + job.offset + blockIdx.x];
    embedding_row(job.step.layout, job.phase, token, 0, job.step.hidden, (float*)shared_memory(),
                  [&](int row, float value, bool live) {
                      if (live) residual[row] = value;
                  });
}

KERNEL(THREADS, 2) prepare(PARAMETER Batch job) { prepare_token(job); }
KERNEL(MATMUL_WARPS * 32 + 32, 1) matmul_many(PARAMETER Batch job) { matmul<MATMUL_TOKENS>(job); }
KERNEL(MATMUL_WARPS * 32 + 32, 1) matmul_few(PARAMETER Batch job) { matmul<FEW_TOKENS>(job); }
KERNEL(128, 1) dense_gates(PARAMETER Batch job) { batch_gates(job); }
KERNEL(128, 1) conv(PARAMETER Batch job) { batch_conv(job); }
KERNEL(RECUR_THREADS, 1) recur(PARAMETER Batch job) { batch_recur(job); }
KERNEL(128, 1) append(PARAMETER Batch job) {
    job.step.head_size == 256 ? append_heads<256>(job) : append_heads<128>(job);
}
KERNEL(FLASH_ROWS * 2, 1) flash_128(PARAMETER Batch job) { flash<128>(job); }
KERNEL(FLASH_ROWS * 2, 1) flash_256(PARAMETER Batch job) { flash<256>(job); }
