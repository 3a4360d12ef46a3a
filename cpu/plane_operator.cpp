// The operator of a trellis leaf that is multiplied in bytes, and which leaves can be. The heavy loops are in planes.cpp.
#include <algorithm>
#include <cmath>
#include <limits>

#include "aligned.h"
#include "operators.h"

namespace tensorroll {
namespace {

constexpr double kMostGrowth = 1.15;  // of the bits for a weight, when its digit gets a field of whole bits

int digit_bits_of(const Levels& levels) {
    int bits = 1;
    while (4 << bits < levels.count) ++bits;
    return bits;
}

// Some units put the levels much nearer to whole numbers than others do. The outer levels are seldom used.
float best_unit(const Levels& levels) {
    constexpr int kTrials = 256;
    const auto smaller = [](float a, float b) { return std::fabs(a) < std::fabs(b); };
    const float peak = std::fabs(*std::max_element(levels.levels, levels.levels + levels.count, smaller));
    float best = 1, least_error = std::numeric_limits<float>::infinity();
    for (int trial = 0; trial < kTrials; ++trial) {
        const float unit = peak / kLargestByte * (1 + 0.25f * trial / kTrials);
        float error = 0;
        for (int i = 0; i < levels.count / 2; ++i) {
            const float miss = levels.levels[i] - unit * std::rint(levels.levels[i] / unit);
            error += (i + 1) * miss * miss;
        }
        if (error < least_error) best = unit, least_error = error;
    }
    return best;
}

Planes shape_of_planes(int band_lines, const Levels& levels, int64_t rows, int64_t columns, int64_t stride) {
    Planes planes{nullptr, nullptr, digit_bits_of(levels), rows, stride, divided_up(rows, band_lines), stride / kGroup, columns, {}, {}, best_unit(levels)};
    for (int code = 0; code < levels.count; code += 2) {
        planes.levels[code / 2 % 2][code / 4] = levels.levels[code];
        planes.byte_levels[code / 2 % 2][code / 4] = int8_t(std::rint(levels.levels[code] / planes.unit));
    }
    return planes;
}

class InPlanes : public Operator {
public:
    InPlanes(const PlaneKernels& kernels, const Planes& shape, const Levels& levels, const uint8_t* runs)
        : Operator(shape.lines, shape.used_length, (1 + shape.blocks * (1 + shape.digit_bits)) * shape.bands * 4 * kernels.band_lines),
          planes_(shape),
          storage_(bytes) {
        planes_.histories = storage_.data();
        planes_.vectors = storage_.data() + shape.bands * 4 * kernels.band_lines;
        kernels.transcode(levels, runs, planes_);
    }

    void add(const Pass& pass, bool transposed, const float* in, float* out) const override {
        const PlaneKernels& kernels = pass.kernels.planes;
        const int64_t line_groups = divided_up(rows, kGroup);
        const int64_t input_groups = transposed ? line_groups : planes_.blocks, output_groups = transposed ? planes_.blocks : line_groups;
        const int64_t scale_count = pass.exact ? 0 : input_groups * pass.width;
        Aligned<uint32_t> codes(scale_count * kGroup / 4 + kernels.band_lines);
        Aligned<float> scales(scale_count);
        const PlaneProduct product{in, out, pass.width, transposed, codes.data(), scales.data()};
        if (!pass.exact) kernels.round_inputs(planes_, product);
        const auto add_groups = pass.exact ? kernels.add_exact : kernels.add_rounded;
        share_work(pass, threads_for(pass), [&](int, Share share) {
            add_groups(planes_, product, share.first_of(output_groups), share.end_of(output_groups));
        });
    }

private:
    Planes planes_;
    Aligned<uint8_t> storage_;
};

}  // namespace

bool suits_planes(const Levels& levels, int64_t stride) {
    if (!levels.count || stride % kGroup) return false;
    for (int code = 0; code < levels.count; ++code) {
        const float level = levels.levels[code];
        if (!std::isnormal(level * level) || level != -levels.levels[levels.count - 1 - code]) return false;
    }
    const int digit_bits = digit_bits_of(levels);
    const double stored_bits = levels.run_bytes / 32.0;
    return digit_bits <= kMostDigitBits && stored_bits <= 1 + kMostDigitBits && 1 + digit_bits <= kMostGrowth * stored_bits;
}

Shared in_planes(const PlaneKernels& kernels, const Levels& levels, const uint8_t* runs, int64_t rows, int64_t columns, int64_t stride) {
    return std::make_shared<InPlanes>(kernels, shape_of_planes(kernels.band_lines, levels, rows, columns, stride), levels, runs);
}

}  // namespace tensorroll
