// Exits with 0 if a tree of operators gives the same products, up to rounding, with the plain kernels and those of OTHER.
#include <cmath>
#include <random>

#include "../../../cpu/operators.h"

using namespace tensorroll;

namespace {

constexpr int64_t kRows = 75, kColumns = 96;

struct Trellis {
    int levels, run_bytes;
    bool in_bytes;
};

std::vector<float> product(const OperatorKernels& kernels, Trellis trellis, bool transposed, int64_t count) {
    std::mt19937 random(1);
    const auto floats = [&](int64_t size) {
        std::vector<float> values(size);
        for (float& value : values) value = float(random() % 2001) / 1000 - 1;
        return values;
    };
    std::vector<float> levels(trellis.levels);
    for (int code = 0; code < trellis.levels; ++code) levels[code] = float(2 * code + 1 - trellis.levels) / trellis.levels;
    std::vector<uint8_t> runs((kRows * kColumns + 255) / 256 * trellis.run_bytes);
    for (uint8_t& byte : runs) byte = uint8_t(random());
    const Levels book{levels.data(), trellis.levels, trellis.run_bytes, true};
    // Bytes get no circuit, whose last bit could send an activation to another byte.
    Shared matrix = trellis.in_bytes ? in_planes(kernels.planes, book, runs.data(), kRows, kColumns, kColumns)
                                     : product_of(tiled(kernels.packed.lanes, book, runs.data(), runs.size(), kRows, kColumns, kColumns),
                                                  circuits(kColumns, 5, floats(20), true));
    if (transposed) matrix = transpose_of(matrix);
    const std::vector<float> in = floats(count * matrix->columns);
    std::vector<float> out(count * matrix->rows);
    multiply_vectors(kernels, *matrix, in.data(), count, out.data(), 2, false);
    return out;
}

}  // namespace

int main() {
    const OperatorKernels plain{packed_plain, planes_plain, runs_plain, dense_plain};
    const OperatorKernels other{JOIN(packed_, OTHER), JOIN(planes_, OTHER), JOIN(runs_, OTHER), JOIN(dense_, OTHER)};
    const Trellis trellises[] = {{32, 128, false}, {64, 160, false}, {512, 256, false}, {8, 64, true},
                                 {16, 96, true},   {32, 128, true},  {44, 144, true},   {128, 192, true}};
    for (const Trellis trellis : trellises) {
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
