// Matrices that are known by their products. A storage form becomes a tree of them, which one call walks.
#pragma once

#include <memory>
#include <vector>

#include "packed.h"
#include "planes.h"
#include "team.h"

namespace tensorroll {

struct OperatorKernels {
    const PackedKernels& packed;
    const PlaneKernels& planes;
    const RunKernels& runs;
    const DenseKernels& dense;
};

struct Share {
    int index = 0, count = 1;

    int64_t first_of(int64_t items) const { return items * index / count; }
    int64_t end_of(int64_t items) const { return items * (index + 1) / count; }
};

// One walk of a tree. See TileProduct for the activations.
// Either its leaves fork threads, or it is itself one thread's share: then the walks of all shares add up to the product.
struct Pass {
    const OperatorKernels& kernels;
    int64_t width;
    int threads;
    bool exact;  // if so, nothing is rounded to bytes
    Share share = {};
};

struct Operator {
    const int64_t rows, columns;
    const int64_t bytes;

    Operator(int64_t rows, int64_t columns, int64_t bytes) : rows(rows), columns(columns), bytes(bytes) {}
    virtual ~Operator() = default;

    // Adds the matrix, or its transpose, times `in` to `out`.
    virtual void add(const Pass& pass, bool transposed, const float* in, float* out) const = 0;

    // How many threads its product is worth.
    int threads_for(const Pass& pass) const;

    // Calls `work(thread, share)` for the share that the pass has, or on so many threads for all of them.
    template <class Work> static void share_work(const Pass& pass, int threads, Work work) {
        if (threads == 1) return work(0, pass.share);
        share_out(threads, pass.threads, [&](int thread) { work(thread, Share{thread, threads}); });
    }
};

using Shared = std::shared_ptr<const Operator>;

// The runs hold the rows end to end, `stride` values apart.
Shared tiled(int lanes, const Levels& levels, const uint8_t* runs, int64_t bytes, int64_t rows, int64_t columns, int64_t stride);
// The same, for products in bytes. Only a trellis that suits planes may be given.
Shared in_planes(const PlaneKernels& kernels, const Levels& levels, const uint8_t* runs, int64_t rows, int64_t columns, int64_t stride);
bool suits_planes(const Levels& levels, int64_t stride);
Shared diagonal(std::vector<float> scales);
// Column j has a one in row `places[j]`.
Shared placing(int64_t rows, std::vector<int32_t> places);
Shared sparse(int64_t rows, int64_t columns, std::vector<int32_t> at_rows, std::vector<int32_t> at_columns, std::vector<float> values);
// These two have one block again and again on their diagonal.
Shared circuits(int64_t size, int qubits, std::vector<float> turns, bool entangled);
Shared repeated(Shared block, int64_t count);
Shared transpose_of(Shared matrix);
Shared product_of(Shared left, Shared right);
Shared sum_of(Shared first, Shared second);

// out[count][rows] = in[count][columns] times the transpose of the matrix.
void multiply_vectors(const OperatorKernels& kernels, const Operator& matrix, const float* in, int64_t count, float* out, int threads, bool exact);
void look_up_rows(const OperatorKernels& kernels, const Operator& matrix, const int64_t* rows, int64_t count, float* out, int threads);

}  // namespace tensorroll
