// The feedback loop with a step that rounds WIDTH values at once, over the dense factor and over a low-rank one.
// Input: an Input. Output: for each factor and each row, the errors by position and then the loss.
#include <math.h>
#include <stdio.h>

#include "../../../kernels/feedback.h"

namespace {

constexpr int kRows = 6, kColumns = 96, kRank = 3;

// Whole numbers with an even sum: of the corners around the targets, the one that D finds nearest.
struct Checkerboard {
    static constexpr int size = 32, group = 32, width = WIDTH;

    void operator()(const float* x, const float* pivots, Rounded<float>* rounded) const {
        float least = INFINITY;
        for (uint32_t corner = 0; corner < 1 << width; ++corner) {
            float levels[width], sum = 0, loss = 0;
            for (int i = 0; i < width; ++i) sum += levels[i] = floorf(x[i]) + (corner >> i & 1);
            for (int i = 0; i < width; ++i) {
                for (int j = 0; j < width; ++j) loss += (x[i] - levels[i]) * (x[j] - levels[j]) * pivots[i * width + j];
            }
            if (int(sum) % 2 || loss >= least) continue;
            least = loss;
            for (int i = 0; i < width; ++i) rounded[i] = {levels[i], corner};
        }
    }
};

void fit_block(const Row<Checkerboard, float>&, int) {}

template <class Factor> float round_group(const Row<Checkerboard, float>& row, Factor factor, int start) {
    const auto keep = [&](int i, Rounded<float> found) { return row.values[row.order[start + i]] - found.level; };
    return walk<float>(factor, row.pivots + start * WIDTH, 32, Checkerboard{}, row.errors + start, row.errors + start, keep);
}

// For H = diagonal + V V', U[i][j] is V[i] . gains[j], so a row carries kRank numbers and reads each error once.
struct LowRankFactor {
    const float (*v)[kRank], (*gains)[kRank];
    float sums[kRank] = {};
    int summed = 0;

    LowRankFactor from(int start) const { return {v + start, gains + start}; }
    void carry(const float* errors, int to, int at, float* targets) {
        for (; summed < to; ++summed) {
            for (int r = 0; r < kRank; ++r) sums[r] += errors[summed] * v[summed][r];
        }
        for (int j = 0; j < kPanel; ++j) {
            for (int r = 0; r < kRank; ++r) targets[j] += sums[r] * gains[at + j][r];
        }
    }
    void pass(float error, int at, int i, int j, float& target) const {
        for (int r = 0; r < kRank; ++r) target += error * v[at + i][r] * gains[at + j][r];
    }
};

struct Input {
    int32_t order[kColumns];
    float pivots[kColumns * WIDTH], panels[kColumns * kColumns], v[kColumns][kRank], gains[kColumns][kRank];
    float values[kRows][kColumns];
} input;

template <class Factor> void round_rows(Factor factor) {
    for (float* values : input.values) {
        float out[kColumns + 1] = {};
        const Row<Checkerboard, float> row{32, input.order, input.pivots, nullptr, values, out, nullptr, nullptr, nullptr, nullptr};
        for (int b = 0; b < kColumns / 32; ++b) row.begin_block(b);
        row.round(factor, 0, kColumns, out[kColumns]);
        fwrite(out, sizeof out, 1, stdout);
    }
}

}  // namespace

int main() {
    if (fread(&input, sizeof input, 1, stdin) != 1) return 1;
    round_rows(DenseFactor{input.panels, kColumns});
    round_rows(LowRankFactor{input.v, input.gains});
}
