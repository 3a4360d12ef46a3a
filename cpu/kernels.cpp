// The loops around the block arithmetic. Compiled once an instruction set, named by TENSORROLL_SET.
#include "tiles.h"

#include "../kernels/scaled.h"

namespace {

using tensorroll::Codec;
using tensorroll::Feedback;
using tensorroll::Scan;
using tensorroll::Scheme;

constexpr int kTileColumns = 256;

template <class Format, class Weights>
void encode_rows(const Matrix& matrix, Weights importance, uint8_t* blocks, float* losses) {
    const int64_t row_bytes = matrix.columns / Format::size * Format::bytes;
    Floats tile[kTileColumns];
    for (int64_t row = 0; row < matrix.rows; row += kLanes) {
        const Band<const uint8_t> source(matrix.data, matrix.row_stride, row, matrix.rows);
        const Band<uint8_t> target(blocks, row_bytes, row, matrix.rows);
        BandSink sink{target, 0};
        Floats loss{};
        for (int64_t first = 0; first < matrix.columns; first += kTileColumns) {
            const int64_t count = matrix.columns - first < kTileColumns ? matrix.columns - first : kTileColumns;
            load_tile(matrix, source, first, count, tile);
            for (int c = 0; c < count; c += Format::size, sink.block_at += Format::bytes) {
                loss += encode_block<Format, Floats>(BlockAt<const Floats*>{tile + c}, importance + (first + c), sink);
            }
        }
        memcpy(losses + row, &loss, sizeof(float) * source.count);
    }
}

template <class Format> void encode_blocks(const Matrix& matrix, const float* importance, uint8_t* blocks, float* losses) {
    if (importance) encode_rows<Format>(matrix, importance, blocks, losses);
    else encode_rows<Format>(matrix, Unweighted{}, blocks, losses);
}

template <class Item> struct Scratch {
    Item* items;
    explicit Scratch(int64_t count) : items(new Item[count]) {}
    Scratch(const Scratch&) = delete;
    ~Scratch() { delete[] items; }
};

template <class Format>
void encode_with_feedback(const Matrix& matrix, const Feedback& feedback, uint8_t* blocks, float* losses) {
    const int columns = int(matrix.columns), row_blocks = columns / Format::size;
    const Factor factor{columns, feedback.order, feedback.panels, feedback.pivots, feedback.importance};
    const Scratch<Floats> values(columns), errors(columns);
    const Scratch<Words> codes(columns);
    const Scratch<Scales<Format, Floats>> scales(row_blocks);
    const RowState<Format, Floats> state{values.items, errors.items, codes.items, scales.items};
    for (int64_t row = 0; row < matrix.rows; row += kLanes) {
        const Band<const uint8_t> source(matrix.data, matrix.row_stride, row, matrix.rows);
        const Band<uint8_t> target(blocks, int64_t(row_blocks) * Format::bytes, row, matrix.rows);
        load_tile(matrix, source, 0, columns, values.items);
        Floats loss{};
        for (int b = 0; b < row_blocks; ++b) begin_block(state, factor, b);
        round_positions(state, factor, columns, loss);
        for (int b = 0; b < row_blocks; ++b) {
            BandSink sink{target, int64_t(b) * Format::bytes};
            pack_block(state, b, sink);
        }
        memcpy(losses + row, &loss, sizeof(float) * source.count);
    }
}

void encode_scaled_rows(const Matrix& matrix, const Scheme& scheme, const Feedback& feedback, uint8_t* blocks, float* losses) {
    const int columns = int(matrix.columns);
    const Factor factor{columns, feedback.order, feedback.panels, feedback.pivots, nullptr};
    const Scratch<Floats> values(columns), carried(columns), errors(columns);
    const Scratch<Words> codes(columns);
    const ScaledRow<Floats> state{values.items, carried.items, errors.items, codes.items};
    for (int64_t row = 0; row < matrix.rows; row += kLanes) {
        const Band<const uint8_t> source(matrix.data, matrix.row_stride, row, matrix.rows);
        const Band<uint8_t> target(blocks, scheme.row_bytes, row, matrix.rows);
        BandSink sink{target, 0};
        load_tile(matrix, source, 0, columns, values.items);
        const Floats loss = encode_scaled<Floats>(scheme.levels, state, factor, scheme.group, scheme.half, sink);
        memcpy(losses + row, &loss, sizeof(float) * source.count);
    }
}

template <class Format> void decode_blocks(const uint8_t* blocks, int64_t count, float* values) {
    for (int64_t b = 0; b < count; ++b, blocks += Format::bytes) {
        for (int first = 0; first < Format::size; first += 16, values += 16) decode_sixteen<Format>(blocks, first, values);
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

template <class Format> void encode_floats(const Matrix& matrix, const float* importance, uint8_t* out, float* losses) {
    with_dtype(matrix.dtype, [&](auto source) {
        using Source = decltype(source);
        constexpr int64_t width = sizeof(typename Source::Stored);
        const int64_t count = matrix.columns, stride = matrix.column_stride;
        for (int64_t r = 0; r < matrix.rows; ++r, out += count * sizeof(typename Format::Stored)) {
            const uint8_t* row = matrix.data + r * matrix.row_stride;
            losses[r] = importance        ? cast_row<Format, Source>(row, stride, count, importance, out)
                        : stride == width ? cast_row<Format, Source>(row, width, count, Unweighted{}, out)
                                          : cast_row<Format, Source>(row, stride, count, Unweighted{}, out);
        }
    });
}

template <class Format> void decode_floats(const uint8_t* __restrict__ stored, int64_t count, float* __restrict__ values) {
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

#define BLOCK_CODEC(Format) \
    {#Format, Format::size, Format::bytes, encode_blocks<Format>, encode_with_feedback<Format>, decode_blocks<Format>},
#define FLOAT_CODEC(Format) {#Format, 1, sizeof(Format::Stored), encode_floats<Format>, nullptr, decode_floats<Format>},
const Codec codecs[] = {TENSORROLL_BLOCK_FORMATS(BLOCK_CODEC) TENSORROLL_FLOAT_FORMATS(FLOAT_CODEC)};

}  // namespace

#define QUOTE(name) #name
#define NAME_OF(name) QUOTE(name)
const tensorroll::Kernels tensorroll::TENSORROLL_SET{NAME_OF(TENSORROLL_SET), codecs, sizeof codecs / sizeof *codecs, scan,
                                                     encode_scaled_rows};
