// Passes over matrices of floats, with each sum in one fixed order. Compiled once an instruction set.
#include "container.h"
#include "in_order.h"
#include "turning.h"

namespace {

using tensorroll::View;

int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

// A tile of sums fills the registers: AVX2 has half as many as the others.
constexpr int kTileRows = kLanes == 8 ? 4 : 8, kTileVectors = 3, kTileColumns = kTileVectors * kLanes;

// `right` is [depth][Vectors].
template <int Rows, int Vectors> LANE_FN void add_tile(const float* left, const View& strides, const Floats* right, int64_t depth, float* out, int64_t out_stride) {
    Floats sums[Rows][Vectors];
    LANE_UNROLL
    for (int i = 0; i < Rows * Vectors; ++i) memcpy(&sums[i / Vectors][i % Vectors], out + i / Vectors * out_stride + i % Vectors * kLanes, sizeof(Floats));
    for (int64_t k = 0; k < depth; ++k, left += strides.column_stride, right += Vectors) {
        // A line of a later tile, by turns from each of its rows.
        __builtin_prefetch(strides.column_stride == 1 ? left + (Rows + k % Rows) * strides.row_stride : left + 64, 0, 2);
        LANE_UNROLL
        for (int i = 0; i < Rows; ++i) {
            LANE_UNROLL
            for (int v = 0; v < Vectors; ++v) sums[i][v] = multiply_add(right[v], left[i * strides.row_stride], sums[i][v]);
        }
    }
    LANE_UNROLL
    for (int i = 0; i < Rows * Vectors; ++i) memcpy(out + i / Vectors * out_stride + i % Vectors * kLanes, &sums[i / Vectors][i % Vectors], sizeof(Floats));
}

// Where the last vector would run past the row, the sums go through a copy.
template <int Rows, int Vectors> LANE_FN void add_rows(const View& left, int64_t row, const Floats* right, int64_t width, float* out, int64_t out_stride) {
    const float* own = left.data + row * left.row_stride;
    out += row * out_stride;
    if (width == Vectors * kLanes) return add_tile<Rows, Vectors>(own, left, right, left.columns, out, out_stride);
    float copy[Rows][Vectors * kLanes] = {};
    for (int i = 0; i < Rows; ++i) memcpy(copy[i], out + i * out_stride, sizeof(float) * width);
    add_tile<Rows, Vectors>(own, left, right, left.columns, copy[0], Vectors * kLanes);
    for (int i = 0; i < Rows; ++i) memcpy(out + i * out_stride, copy[i], sizeof(float) * width);
}

template <int Vectors> void add_panel(const View left, const View right, Floats* packed, float* out, int64_t out_stride) {
    for (int64_t k = 0; k < right.rows; ++k) {
        packed[(k + 1) * Vectors - 1] = Floats{};
        if (right.columns == Vectors * kLanes) memcpy(packed + k * Vectors, right.data + k * right.row_stride, Vectors * sizeof(Floats));
        else memcpy(packed + k * Vectors, right.data + k * right.row_stride, sizeof(float) * right.columns);
    }
    int64_t row = 0;
    for (; row + kTileRows <= left.rows; row += kTileRows) add_rows<kTileRows, Vectors>(left, row, packed, right.columns, out, out_stride);
    for (; row < left.rows; ++row) add_rows<1, Vectors>(left, row, packed, right.columns, out, out_stride);
}

// Whichever way `left` lies in memory, it is read as a few long streams.
void add_product(const View& left, const View& right, float* out) {
    const int64_t band = left.column_stride == 1 ? 256 : 2048, depth = left.column_stride == 1 ? 1024 : 24;
    const Scratch<Floats> packed(least(depth, left.columns) * kTileVectors);
    for (int64_t i = 0; i < left.rows; i += band) {
        for (int64_t k = 0; k < left.columns; k += depth) {
            const float* corner = left.data + i * left.row_stride + k * left.column_stride;
            const View part{corner, least(band, left.rows - i), least(depth, left.columns - k), left.row_stride, left.column_stride};
            for (int64_t j = 0; j < right.columns; j += kTileColumns) {
                const View panel{right.data + k * right.row_stride + j, part.columns, least(kTileColumns, right.columns - j), right.row_stride, 1};
                const auto add = panel.columns > 2 * kLanes ? add_panel<3> : panel.columns > kLanes ? add_panel<2> : add_panel<1>;
                add(part, panel, packed.items, out + i * right.columns + j, right.columns);
            }
        }
    }
}

void transpose(const View& matrix, float* out, int64_t out_stride) {
    constexpr int kSide = 64;
    Floats tiles[kSide / kLanes][kSide];
    for (int64_t i = 0; i < matrix.rows; i += kSide) {
        for (int64_t j = 0; j < matrix.columns; j += kSide) {
            const int64_t height = least(kSide, matrix.rows - i), width = least(kSide, matrix.columns - j);
            for (int64_t r = 0; r < height; r += kLanes) {
                for (int line = 0; line < kLanes * kSide / 16; ++line) __builtin_prefetch(matrix.data + (i + r + line / 4) * matrix.row_stride + j + kSide + line % 4 * 16, 0, 2);
                to_lanes(matrix.data + (i + r) * matrix.row_stride + j, matrix.row_stride, height - r, width, tiles[r / kLanes]);
            }
            for (int64_t c = 0; c < width; ++c) {
                float* row = out + (j + c) * out_stride + i;
                for (int at = 0; at < kSide && j + kSide < matrix.columns; at += 16) __builtin_prefetch(row + kSide * out_stride + at, 0, 2);
                int64_t r = 0;
                for (; r + kLanes <= height; r += kLanes) memcpy(row + r, &tiles[r / kLanes][c], sizeof(Floats));
                if (r < height) memcpy(row + r, &tiles[r / kLanes][c], sizeof(float) * (height - r));
            }
        }
    }
}

// Single precision sums so many terms before double precision takes over.
constexpr int kTerms = 256;

template <class Weights> double weighted_squares(const float* x, Weights weights, int64_t count) {
    double sum = 0;
    int64_t at = 0;
    while (at + kPartials <= count) {
        float partials[kPartials] = {};
        for (const int64_t end = least(count, at + kTerms * kPartials); at + kPartials <= end; at += kPartials) {
            __builtin_prefetch(x + at + 1024, 0, 2), __builtin_prefetch(x + at + 1040, 0, 2);
            for (int i = 0; i < kPartials; ++i) partials[i] += x[at + i] * x[at + i] * weights[at + i];
        }
        for (int i = 0; i < kPartials / 2; ++i) partials[i] += partials[i + kPartials / 2];
        for (int i = 0; i < kPartials / 2; i += 4) sum += (partials[i] + partials[i + 1]) + (partials[i + 2] + partials[i + 3]);
    }
    for (; at < count; ++at) sum += x[at] * x[at] * weights[at];
    return sum;
}

void row_squares(const View& matrix, const float* weights, double* sums) {
    for (int64_t i = 0; i < matrix.rows; ++i) {
        const float* row = matrix.data + i * matrix.row_stride;
        sums[i] = weights ? weighted_squares(row, weights, matrix.columns) : weighted_squares(row, Unweighted{}, matrix.columns);
    }
}

void column_squares(const View& matrix, const float* weights, double* sums) {
    const Scratch<float> partials(matrix.columns);
    for (int64_t j = 0; j < matrix.columns; ++j) sums[j] = 0;
    for (int64_t first = 0; first < matrix.rows; first += kTerms) {
        for (int64_t j = 0; j < matrix.columns; ++j) partials.items[j] = 0;
        for (int64_t i = first; i < least(matrix.rows, first + kTerms); ++i) {
            const float *row = matrix.data + i * matrix.row_stride, weight = weights ? weights[i] : 1;
            for (int64_t j = 0; j < matrix.columns; ++j) partials.items[j] += row[j] * row[j] * weight;
        }
        for (int64_t j = 0; j < matrix.columns; ++j) sums[j] += partials.items[j];
    }
}

template <class Format> void narrow_to(const float* values, int64_t count, float largest, uint16_t* out) {
    for (int64_t i = 0; i < count; ++i) out[i] = uint16_t(Format::narrow(lesser(largest, greater(-largest, values[i]))));
}

void narrow(const float* values, int64_t count, tensorroll::Dtype dtype, uint16_t* out) {
    if (dtype == Dtype::F16) narrow_to<F16>(values, count, F16::largest, out);
    else narrow_to<BF16>(values, count, BF16::widen(BF16::infinity - 1u), out);
}

}  // namespace

const tensorroll::DenseKernels tensorroll::OF_THIS_SET(dense_){add_product, transpose, row_squares, column_squares, narrow};
