// Exits with 0 if a tree of operators gives the same products, up to rounding, with the plain kernels and those of OTHER.
#include <cmath>
#include <random>

#include "../../../cpu/operators.h"

using namespace tensorroll;

namespace {

constexpr int64_t kRows = 75, kColumns = 96;

struct Trellis {
    int levels, run_bytes;
};

std::vector<float> product(const OperatorKernels& kernels, Trellis trellis, bool transposed, int64_t count) {
    std::mt19937 random(1);
    const auto floats = [&](int64_t size) {
        std::vector<float> values(size);
        for (float& value : values) value = float(random() % 2001) / 1000 - 1;
        return values;
    };
    const std::vector<float> levels = floats(trellis.levels);
    std::vector<uint8_t> runs((kRows * kColumns + 255) / 256 * trellis.run_bytes);
    for (uint8_t& byte : runs) byte = uint8_t(random());
    const Levels book{levels.data(), trellis.levels, trellis.run_bytes, true};
    Shared matrix = tiled(kernels.packed.lanes, book, runs.data(), runs.size(), kRows, kColumns, kColumns);
    matrix = product_of(matrix, circuits(kColumns, 5, floats(20), true));
    if (transposed) matrix = transpose_of(matrix);
    const std::vector<float> in = floats(count * matrix->columns);
    std::vector<float> out(count * matrix->rows);
    multiply_vectors(kernels, *matrix, in.data(), count, out.data(), 2);
    return out;
}

}  // namespace

int main() {
    const OperatorKernels plain{packed_plain, runs_plain, dense_plain};
    const OperatorKernels other{JOIN(packed_, OTHER), JOIN(runs_, OTHER), JOIN(dense_, OTHER)};
    for (const Trellis trellis : {Trellis{32, 128}, Trellis{64, 160}, Trellis{512, 256}}) {
        for (const bool transposed : {false, true}) {
            for (const int64_t count : {1, 3, 141}) {
                const std::vector<float> wanted = product(plain, trellis, transposed, count);
                const std::vector<float> given = product(other, trellis, transposed, count);
                for (size_t i = 0; i < wanted.size(); ++i) {
                    if (!(std::fabs(given[i] - wanted[i]) < 1e-3f)) return 1;
                }
            }
        }
    }
}
