// What one instruction set's build offers to the roll container. Every set gives the same bits.
#pragma once

#include "kernels.h"

namespace tensorroll {

// See kernels/codebook.h.
struct Levels {
    const float* levels;
    int count, run_bytes;
    bool trellis;
};

// See kernels/circuit.h.
struct Gates {
    const float* turns;
    int qubits;
    bool entangled, inverse;
};

// A matrix for error feedback, with a row for each of its columns. Eight of those are a strip, and make whole runs.
struct Columns {
    const float *values, *scales;  // [count][length]
    const float* panels;           // as DenseFactor in kernels/feedback.h has them
    int64_t count, length;
};

struct RunKernels {
    void (*encode)(const Levels& levels, const float* values, int64_t runs, uint8_t* stored);
    void (*decode)(const Levels& levels, const uint8_t* stored, int64_t runs, float* values);
    void (*piece_errors)(const Levels& levels, const float* values, const float* scales, int64_t pieces, float* errors);
    void (*feed_back)(const Levels& levels, const Columns& columns, uint8_t* stored);
    void (*apply_gates)(const Gates& gates, const float* values, int64_t blocks, float* out);
};

// Strides are in values.
struct View {
    const float* data;
    int64_t rows, columns, row_stride, column_stride;
};

// Unless it says otherwise, a view's rows are contiguous.
struct DenseKernels {
    // Adds left times right to `out`, a term at a time with fused multiply-adds. `left` may have any strides.
    void (*add_product)(const View& left, const View& right, float* out);
    void (*transpose)(const View& matrix, float* out, int64_t out_stride);
    // Sums of squares, each square times the weight of its place along the sum. Null weights are ones.
    void (*row_squares)(const View& matrix, const float* weights, double* sums);
    void (*column_squares)(const View& matrix, const float* weights, double* sums);
    // To F16 or BF16, with saturation.
    void (*narrow)(const float* values, int64_t count, Dtype dtype, uint16_t* out);
};

extern const RunKernels runs_plain, runs_avx2, runs_avx512, runs_neon;
extern const DenseKernels dense_plain, dense_avx2, dense_avx512, dense_neon;

}  // namespace tensorroll
