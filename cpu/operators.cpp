// The kinds of operator, and how a product is shared among threads. The heavy loops are in packed.cpp.
#include "operators.h"

#include <string.h>

#include <algorithm>
#include <numeric>

#include "aligned.h"

namespace tensorroll {
namespace {

constexpr int64_t kRun = 256;
constexpr int64_t kLeastShare = 1 << 16;  // multiply-adds that are worth waking a thread for
constexpr int64_t kLeastWidth = 3;        // fewer vectors are faster one by one

void add_values(const float* __restrict__ in, int64_t count, float* __restrict__ out) {
    for (int64_t i = 0; i < count; ++i) out[i] += in[i];
}

void add_scaled(const float* __restrict__ in, float scale, int64_t count, float* __restrict__ out) {
    for (int64_t i = 0; i < count; ++i) out[i] += scale * in[i];
}

Tiles shape_of_tiles(int lanes, const Levels& levels, int64_t rows, int64_t stride) {
    const int64_t group_rows = kRun / std::gcd(stride, kRun);
    return {nullptr, levels, stride, group_rows, group_rows * stride / kRun, divided_up(rows, group_rows * lanes)};
}

class Tiled : public Operator {
public:
    Tiled(int lanes, const Tiles& shape, const uint8_t* runs, int64_t run_count, int64_t rows, int64_t columns)
        : Operator(rows, columns, shape.group_runs * shape.bands * lanes * shape.levels.run_bytes),
          tiles_(shape),
          padded_rows_(shape.bands * lanes * shape.group_rows),
          levels_(shape.levels.levels, shape.levels.levels + shape.levels.count),
          words_(bytes / 4) {
        tiles_.words = words_.data();
        tiles_.levels.levels = levels_.data();
        const int64_t run_words = shape.levels.run_bytes / 4;
        for (int64_t run = 0; run < std::min(run_count, bytes / shape.levels.run_bytes); ++run) {
            const int64_t group = run / shape.group_runs, place = run % shape.group_runs;
            uint32_t* lane = words_.data() + (place * shape.bands + group / lanes) * run_words * lanes + group % lanes;
            for (int64_t word = 0; word < run_words; ++word) memcpy(lane + word * lanes, runs + 4 * (run * run_words + word), 4);
        }
    }

    void add(const Pass& pass, bool transposed, const float* in, float* out) const override {
        const int64_t inputs = (transposed ? rows : columns) * pass.width, outputs = (transposed ? columns : rows) * pass.width;
        const int64_t padded_inputs = (transposed ? padded_rows_ : tiles_.columns) * pass.width;
        const int64_t padded_outputs = (transposed ? tiles_.columns : padded_rows_) * pass.width;
        const int threads = threads_for(pass);
        // Transposed, any tile may add to any output, so each thread has sums to itself.
        const int copies = transposed ? threads : 1;
        Aligned<float> padded(padded_inputs), sums(copies * padded_outputs);
        std::copy_n(in, inputs, padded.data());
        share_work(pass, threads, [&](int thread, Share share) {
            float* to = sums.data() + thread % copies * padded_outputs;
            add_share(pass, share, {padded.data(), to, pass.width, transposed});
        });
        for (int copy = 0; copy < copies; ++copy) add_values(sums.data() + copy * padded_outputs, outputs, out);
    }

private:
    // A share is some bands at every place; or, transposed, a range of all the tiles in their order.
    void add_share(const Pass& pass, Share share, const TileProduct& product) const {
        const int64_t bands = tiles_.bands, count = product.transposed ? bands * tiles_.group_runs : bands;
        for (int64_t place = 0; place < tiles_.group_runs; ++place) {
            const int64_t before = product.transposed ? place * bands : 0;
            const int64_t first = std::max<int64_t>(share.first_of(count) - before, 0);
            const int64_t end = std::min(share.end_of(count) - before, bands);
            if (first < end) pass.kernels.packed.add_tiles(tiles_, place, first, end, product);
        }
    }

    Tiles tiles_;
    const int64_t padded_rows_;
    const std::vector<float> levels_;
    Aligned<uint32_t> words_;
};

struct Diagonal : Operator {
    const std::vector<float> scales;

    explicit Diagonal(std::vector<float> scales) : Operator(scales.size(), scales.size(), 4 * scales.size()), scales(std::move(scales)) {}

    void add(const Pass& pass, bool, const float* in, float* out) const override {
        const int64_t width = pass.width, first = pass.share.first_of(rows), end = pass.share.end_of(rows);
        if (width == 1) {
            for (int64_t i = first; i < end; ++i) out[i] += scales[i] * in[i];
        } else {
            for (int64_t i = first; i < end; ++i) add_scaled(in + i * width, scales[i], width, out + i * width);
        }
    }
};

struct Placing : Operator {
    const std::vector<int32_t> places;

    Placing(int64_t rows, std::vector<int32_t> places) : Operator(rows, places.size(), 4 * places.size()), places(std::move(places)) {}

    void add(const Pass& pass, bool transposed, const float* in, float* out) const override {
        const int64_t width = pass.width, end = pass.share.end_of(columns);
        for (int64_t column = pass.share.first_of(columns); column < end; ++column) {
            const int64_t from = transposed ? places[column] : column, to = transposed ? column : places[column];
            if (width == 1) out[to] += in[from];
            else add_values(in + from * width, width, out + to * width);
        }
    }
};

struct Sparse : Operator {
    const std::vector<int32_t> at_rows, at_columns;
    const std::vector<float> values;

    Sparse(int64_t rows, int64_t columns, std::vector<int32_t> at_rows, std::vector<int32_t> at_columns, std::vector<float> values)
        : Operator(rows, columns, 12 * values.size()), at_rows(std::move(at_rows)), at_columns(std::move(at_columns)), values(std::move(values)) {}

    void add(const Pass& pass, bool transposed, const float* in, float* out) const override {
        const std::vector<int32_t>&from = transposed ? at_rows : at_columns, &to = transposed ? at_columns : at_rows;
        const int64_t end = pass.share.end_of(values.size());
        for (int64_t i = pass.share.first_of(values.size()); i < end; ++i) add_scaled(in + from[i] * pass.width, values[i], pass.width, out + to[i] * pass.width);
    }
};

struct Circuits : Operator {
    const int qubits;
    const std::vector<float> turns;
    const bool entangled;

    Circuits(int64_t size, int qubits, std::vector<float> turns, bool entangled)
        : Operator(size, size, 4 * turns.size()), qubits(qubits), turns(std::move(turns)), entangled(entangled) {}

    void add(const Pass& pass, bool transposed, const float* in, float* out) const override {
        if (pass.share.index) return;  // too little work to share
        const Gates gates{turns.empty() ? nullptr : turns.data(), qubits, entangled, transposed};
        if (pass.width > 1) return pass.kernels.packed.add_gates(gates, in, rows, pass.width, out);
        Aligned<float> turned(rows);
        pass.kernels.runs.apply_gates(gates, in, rows >> qubits, turned.data());
        add_values(turned.data(), rows, out);
    }
};

struct Repeated : Operator {
    const Shared block;

    Repeated(Shared block, int64_t count) : Operator(block->rows * count, block->rows * count, block->bytes), block(block) {}

    void add(const Pass& pass, bool transposed, const float* in, float* out) const override {
        for (int64_t at = 0; at < rows * pass.width; at += block->rows * pass.width) block->add(pass, transposed, in + at, out + at);
    }
};

struct Transpose : Operator {
    const Shared matrix;

    explicit Transpose(Shared matrix) : Operator(matrix->columns, matrix->rows, matrix->bytes), matrix(matrix) {}

    void add(const Pass& pass, bool transposed, const float* in, float* out) const override { matrix->add(pass, !transposed, in, out); }
};

struct Chain : Operator {
    const Shared left, right;

    Chain(Shared left, Shared right) : Operator(left->rows, right->columns, left->bytes + right->bytes), left(left), right(right) {}

    void add(const Pass& pass, bool transposed, const float* in, float* out) const override {
        Aligned<float> between(left->columns * pass.width);
        const Operator &first = transposed ? *left : *right, &second = transposed ? *right : *left;
        // Only one factor can be shared. Every share does all of the smaller one.
        const Pass whole{pass.kernels, pass.width, pass.threads, pass.exact};
        const bool first_is_larger = first.bytes > second.bytes;
        first.add(first_is_larger ? pass : whole, transposed, in, between.data());
        second.add(first_is_larger ? whole : pass, transposed, between.data(), out);
    }
};

struct Sum : Operator {
    const Shared first, second;

    Sum(Shared first, Shared second) : Operator(first->rows, first->columns, first->bytes + second->bytes), first(first), second(second) {}

    void add(const Pass& pass, bool transposed, const float* in, float* out) const override {
        first->add(pass, transposed, in, out);
        second->add(pass, transposed, in, out);
    }
};

// Whole passes go to the threads while there is one for each. The rest take turns, with all threads on each leaf.
template <class Work> void share_passes(int64_t passes, int threads, Work work) {
    const int64_t whole = passes - passes % threads;
    share_out(int(whole), threads, [&](int pass) { work(pass, 1); });
    for (int64_t pass = whole; pass < passes; ++pass) work(pass, threads);
}

// Threads are forked once for the whole tree, as one vector is too little work to fork them for each leaf.
void add_for_vector(const Pass& pass, const Operator& matrix, const float* in, float* out) {
    const int threads = matrix.threads_for(pass);
    Aligned<float> sums((threads - 1) * matrix.rows);
    share_out(threads, pass.threads, [&](int thread) {
        float* to = thread ? sums.data() + (thread - 1) * matrix.rows : out;
        matrix.add({pass.kernels, 1, 1, pass.exact, {thread, threads}}, false, in, to);
    });
    for (int other = 0; other < threads - 1; ++other) add_values(sums.data() + other * matrix.rows, matrix.rows, out);
}

void multiply_few(const OperatorKernels& kernels, const Operator& matrix, const float* in, int64_t count, float* out, int threads, bool exact) {
    std::fill_n(out, count * matrix.rows, 0.0f);
    share_passes(count, threads, [&](int64_t vector, int team) {
        add_for_vector({kernels, 1, team, exact}, matrix, in + vector * matrix.columns, out + vector * matrix.rows);
    });
}

}  // namespace

int Operator::threads_for(const Pass& pass) const { return int(std::clamp<int64_t>(rows * columns * pass.width / kLeastShare, 1, pass.threads)); }

Shared tiled(int lanes, const Levels& levels, const uint8_t* runs, int64_t bytes, int64_t rows, int64_t columns, int64_t stride) {
    return std::make_shared<Tiled>(lanes, shape_of_tiles(lanes, levels, rows, stride), runs, bytes / levels.run_bytes, rows, columns);
}

Shared diagonal(std::vector<float> scales) { return std::make_shared<Diagonal>(std::move(scales)); }
Shared placing(int64_t rows, std::vector<int32_t> places) { return std::make_shared<Placing>(rows, std::move(places)); }

Shared sparse(int64_t rows, int64_t columns, std::vector<int32_t> at_rows, std::vector<int32_t> at_columns, std::vector<float> values) {
    return std::make_shared<Sparse>(rows, columns, std::move(at_rows), std::move(at_columns), std::move(values));
}

Shared circuits(int64_t size, int qubits, std::vector<float> turns, bool entangled) {
    return std::make_shared<Circuits>(size, qubits, std::move(turns), entangled);
}

Shared repeated(Shared block, int64_t count) { return std::make_shared<Repeated>(block, count); }
Shared transpose_of(Shared matrix) { return std::make_shared<Transpose>(matrix); }
Shared product_of(Shared left, Shared right) { return std::make_shared<Chain>(left, right); }
Shared sum_of(Shared first, Shared second) { return std::make_shared<Sum>(first, second); }

void multiply_vectors(const OperatorKernels& kernels, const Operator& matrix, const float* in, int64_t count, float* out, int threads, bool exact) {
    if (count < kLeastWidth) return multiply_few(kernels, matrix, in, count, out, threads, exact);
    const int64_t rows = matrix.rows, columns = matrix.columns, lanes = std::max(kernels.packed.lanes, kernels.planes.band_lines);
    share_passes(divided_up(count, kMostWidth), threads, [&](int64_t pass, int team) {
        const int64_t first = pass * kMostWidth, used = std::min(count - first, kMostWidth), width = divided_up(used, lanes) * lanes;
        Aligned<float> inputs(columns * width), outputs(rows * width);
        kernels.dense.transpose({in + first * columns, used, columns, columns, 1}, inputs.data(), width);
        matrix.add({kernels, width, team, exact}, false, inputs.data(), outputs.data());
        kernels.dense.transpose({outputs.data(), rows, used, width, 1}, out + first * rows, rows);
    });
}

void look_up_rows(const OperatorKernels& kernels, const Operator& matrix, const int64_t* rows, int64_t count, float* out, int threads) {
    std::fill_n(out, count * matrix.columns, 0.0f);
    share_out(int(count), threads, [&](int index) {
        Aligned<float> chosen(matrix.rows);
        chosen.data()[rows[index]] = 1;
        matrix.add({kernels, 1, 1, true}, true, chosen.data(), out + index * matrix.columns);
    });
}

}  // namespace tensorroll
