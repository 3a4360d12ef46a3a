// out[m][n] = x[m][k] times weights[k][n], in F32 and of any shape. It is plain, and no rival to cuBLAS.
#include "memory.cuh"

// A thread a column; blockIdx.y is four rows of x.
KERNEL multiply_dense(const float* __restrict__ x, const float* __restrict__ weights, float* out, int64_t m, int64_t n, int64_t k) {
    const int64_t first = int64_t(blockIdx.y) * 4, j = thread_index();
    if (j >= n) return;
    float sums[4] = {};
    for (int64_t shared = 0; shared < k; ++shared) {
        const float weight = weights[shared * n + j];
        LANE_UNROLL
        for (int i = 0; i < 4; ++i) sums[i] = fmaf(x[(first + i < m ? first + i : m - 1) * k + shared], weight, sums[i]);
    }
    LANE_UNROLL
    for (int i = 0; i < 4; ++i) {
        if (first + i < m) out[(first + i) * n + j] = sums[i];
    }
}
