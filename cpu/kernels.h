// What one instruction set's build of the kernels offers.
#pragma once

#include <stdint.h>

#define JOINED(a, b) a##b
#define JOIN(a, b) JOINED(a, b)
#define OF_THIS_SET(prefix) JOIN(prefix, TENSORROLL_SET)

namespace tensorroll {

enum class Dtype { F32, F16, BF16 };

// Strides are in bytes and may be anything: a transposed view needs no copy.
struct Matrix {
    const uint8_t* data;
    Dtype dtype;
    int64_t rows, columns, row_stride, column_stride;
};

// `importance` is null or one positive number a column; `losses` gets each row's weighted squared error.
// With an order, a lane owns a row and the loss is e H e': see Row and DenseFactor in kernels/feedback.h.
struct Job {
    Matrix values;
    int block_size, block_bytes;
    const float* importance;
    const int32_t* order;
    const float *pivots, *panels, *vectors, *gains;
    int strip, rank;
    uint8_t* blocks;
    float* losses;
    const void* lattice;
};

struct Scan {
    float largest;  // among the finite values, in magnitude
    int64_t non_finite, zeros;
};

// A group format has no block size of its own and no `decode`, and codes of `least_bits` to 8 bits come on top of its
// `block_bytes`.
struct FormatKernels {
    const char* name;
    int block_size, block_bytes, least_bits, lattice_bytes;
    void (*encode)(const Job& job);
    void (*decode)(const void* lattice, const uint8_t* blocks, int64_t block_count, float* values);
};

struct FormatTable {
    const FormatKernels* first;
    int count;
    const FormatKernels* begin() const { return first; }
    const FormatKernels* end() const { return first + count; }
};

struct Kernels {
    const char* instruction_set;
    FormatTable formats;
    Scan (*scan)(const uint8_t* data, Dtype dtype, int64_t count);
};

extern const Kernels plain, avx2, avx512, neon;
extern const FormatTable groups_plain, groups_avx2, groups_avx512, groups_neon;

// out[m][n] = activations[m][k] times the transpose of blocks[n][k].
struct Product {
    const float* activations;
    const uint8_t* blocks;
    float* out;
    int64_t m, n, k;
};

// False for a format without a packed GEMM.
using Multiply = bool(const char* format, const Product& product);
Multiply multiply_plain, multiply_avx2, multiply_avx512, multiply_neon;

}  // namespace tensorroll
