// Prefill's kernels for a matrix that has a LoRA adapter. They are built apart, as adapted_decode.cu is.
#define ADAPTERS
#include "prompt/dense.cuh"
#include "prompt/matmul_kernels.cuh"

KERNEL(THREADS, 1) shrink_input(PARAMETER ShrinkArgs args) {
    await_last_kernel();
    prefill_shrink(args);
}
