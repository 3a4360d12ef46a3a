// Runs the container's kernels of the plain build and of the set OTHER on the same ragged input. Exits 0 if they agree.
#include <math.h>

#include <vector>

#include "../../../cpu/container.h"

using namespace tensorroll;

std::vector<float> results(const RunKernels& runs, const DenseKernels& dense) {
    constexpr int kRuns = 7, kRows = 32, kColumns = kRuns * 256 / kRows;
    std::vector<float> x(4096), scales(4096, 0.75f), levels(32), all;
    for (size_t i = 0; i < x.size(); ++i) x[i] = sinf(float(i * i % 9973));
    for (int i = 0; i < 32; ++i) levels[i] = (i - 15.5f) / 14;
    const auto room = [&](size_t count) { return all.resize(all.size() + count), &all[all.size() - count]; };
    for (const Levels book : {Levels{levels.data(), 32, 128, true}, Levels{levels.data(), 32, 160, false}}) {
        std::vector<uint8_t> stored(kRuns * book.run_bytes);
        runs.encode(book, x.data(), kRuns, stored.data());
        runs.decode(book, stored.data(), kRuns, room(kRuns * 256));
        runs.feed_back(book, {x.data(), scales.data(), x.data(), kColumns, kRows}, stored.data());
        runs.decode(book, stored.data(), kRuns, room(kRuns * 256));
        runs.piece_errors(book, x.data(), scales.data(), 13, room(13));
    }
    for (int qubits : {1, 5, 8}) runs.apply_gates({x.data(), qubits, true, qubits == 5}, x.data(), kRuns, room(kRuns << qubits));
    const View matrix{x.data(), 19, 70, 70, 1};
    dense.add_product(matrix, {x.data(), 70, 21, 21, 1}, room(19 * 21));
    dense.transpose(matrix, room(70 * 19), 19);
    double sums[70];
    dense.row_squares(matrix, scales.data(), sums);
    all.insert(all.end(), sums, sums + 19);
    return all;
}

int main() { return results(runs_plain, dense_plain) != results(JOIN(runs_, OTHER), JOIN(dense_, OTHER)); }
