// The loops around the block arithmetic. Compiled once an instruction set, named by TENSORROLL_SET.
#include "in_order.h"

#include "../kernels/block_feedback.h"
#include "../kernels/octets.h"

namespace {

using tensorroll::FormatKernels;
using tensorroll::Scan;

constexpr int kTileColumns = 256;

template <class Format, class Weights> void encode_rows(const Job& job, Weights importance) {
    const Matrix& matrix = job.values;
    const int64_t row_bytes = matrix.columns / Format::size * Format::bytes;
    Floats tile[kTileColumns];
    for (int64_t row = 0; row < matrix.rows; row += kLanes) {
        const Band<const uint8_t> source(matrix.data, matrix.row_stride, row, matrix.rows);
        const Band<uint8_t> target(job.blocks, row_bytes, row, matrix.rows);
        BandSink sink{target, 0};
        Floats loss{};
        for (int64_t first = 0; first < matrix.columns; first += kTileColumns) {
            const int64_t count = matrix.columns - first < kTileColumns ? matrix.columns - first : kTileColumns;
            load_tile(matrix, source, first, count, tile);
            for (int c = 0; c < count; c += Format::size, sink.block_at += Format::bytes) {
                loss += encode_block<Floats>(Format{}, as_lattice(job.lattice), BlockAt<const Floats*>{tile + c}, importance + (first + c), sink);
            }
        }
        memcpy(job.losses + row, &loss, sizeof(float) * source.count);
    }
}

template <class Format> void encode_blocks(const Job& job) {
    if (job.order) encode_in_order<Format>(job);
    else if (job.importance) encode_rows<Format>(job, job.importance);
    else encode_rows<Format>(job, Unweighted{});
}

template <class Format> void decode_blocks(const void* lattice, const uint8_t* blocks, int64_t count, float* values) {
    for (int64_t b = 0; b < count; ++b, blocks += Format::bytes) {
        for (int first = 0; first < Format::size; first += 16, values += 16) {
            decode_sixteen(Format{}, as_lattice(lattice), blocks, first, values);
        }
    }
}

template <class Format, class Source, class Weights>
LANE_FN float cast_row(const uint8_t* __restrict__ row, int64_t stride, int64_t count, Weights w, uint8_t* __restrict__ out) {
    float partials[kPartials] = {};
    for (int64_t first = 0; first < count; first += kPartials) {
        const int run = int(count - first < kPartials ? count - first : kPartials);
        for (int i = 0; i < run; ++i) {
            const float x = Source::widen(stored_at<Source>(row + (first + i) * stride));
            const auto stored = cast_value<Format>(x, w[first + i], partials[i]);
            memcpy(out + (first + i) * sizeof stored, &stored, sizeof stored);
        }
    }
    float loss = 0;
    for (float partial : partials) loss += partial;
    return loss;
}

template <class Format> void encode_floats(const Job& job) {
    const Matrix& matrix = job.values;
    with_dtype(matrix.dtype, [&](auto source) {
        using Source = decltype(source);
        constexpr int64_t width = sizeof(typename Source::Stored);
        const int64_t count = matrix.columns, stride = matrix.column_stride;
        for (int64_t r = 0; r < matrix.rows; ++r) {
            const uint8_t* row = matrix.data + r * matrix.row_stride;
            uint8_t* out = job.blocks + r * count * sizeof(typename Format::Stored);
            job.losses[r] = job.importance    ? cast_row<Format, Source>(row, stride, count, job.importance, out)
                            : stride == width ? cast_row<Format, Source>(row, width, count, Unweighted{}, out)
                                              : cast_row<Format, Source>(row, stride, count, Unweighted{}, out);
        }
    });
}

template <class Format> void decode_floats(const void*, const uint8_t* __restrict__ stored, int64_t count, float* __restrict__ values) {
    constexpr int64_t width = sizeof(typename Format::Stored);
    for (int64_t i = 0; i < count; ++i) values[i] = Format::widen(stored_at<Format>(stored + i * width));
}

// Magnitudes order as their bits do, so the scan never converts. Runs are short enough to count in 16 bits.
template <class Source> Scan scan_values(const uint8_t* data, int64_t count) {
    using Stored = typename Source::Stored;
    constexpr int64_t kRun = 1 << 15;
    constexpr Stored size_mask = Stored(~Stored(0)) >> 1;
    constexpr Stored infinity = Source::infinity;
    Stored largest = 0;
    Scan scan{};
    for (int64_t first = 0; first < count; first += kRun) {
        const int64_t end = count - first < kRun ? count : first + kRun;
        Stored non_finite = 0, zeros = 0;
        for (int64_t i = first; i < end; ++i) {
            const Stored size = Stored(stored_at<Source>(data + i * sizeof(Stored))) & size_mask;
            const Stored finite = size & Stored(-Stored(size < infinity));
            largest = finite > largest ? finite : largest;
            non_finite += size >= infinity, zeros += size == 0;
        }
        scan.non_finite += non_finite, scan.zeros += zeros;
    }
    scan.largest = Source::widen(uint32_t(largest));
    return scan;
}

Scan scan(const uint8_t* data, Dtype dtype, int64_t count) {
    return with_dtype(dtype, [&](auto source) { return scan_values<decltype(source)>(data, count); });
}

#define BLOCK(Format) {#Format, Format::size, Format::bytes, 0, 0, encode_blocks<Format>, decode_blocks<Format>},
#define OCTET(Format) \
    {#Format, Format::size, Format::bytes, 0, Format::Grid::width > 1 ? sizeof(Lattice) : 0, encode_blocks<Format>, decode_blocks<Format>},
#define FLOAT(Format) {#Format, 1, sizeof(Format::Stored), 0, 0, encode_floats<Format>, decode_floats<Format>},
const FormatKernels formats[] = {TENSORROLL_BLOCK_FORMATS(BLOCK) TENSORROLL_OCTET_FORMATS(OCTET) TENSORROLL_FLOAT_FORMATS(FLOAT)};

}  // namespace

#define QUOTE(name) #name
#define NAME_OF(name) QUOTE(name)
const tensorroll::Kernels tensorroll::TENSORROLL_SET{NAME_OF(TENSORROLL_SET), {formats, sizeof formats / sizeof *formats}, scan};
