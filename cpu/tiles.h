// Moving between rows in memory and lanes: lane r holds row r of a band of kLanes rows.
// A band that runs past the last row repeats it, so the spare lanes write the same bytes again.
#pragma once

#include "vector_lane.h"

#include "../kernels/floats.h"
#include "kernels.h"

namespace {

using tensorroll::Dtype;
using tensorroll::Matrix;

template <class Byte> struct Band {
    Byte* rows[kLanes];
    int count;

    Band(Byte* data, int64_t row_stride, int64_t first, int64_t total)
        : count(int(total - first < kLanes ? total - first : kLanes)) {
        for (int r = 0; r < kLanes; ++r) rows[r] = data + (first + (r < count ? r : count - 1)) * row_stride;
    }
};

template <class Source> LANE_FN uint32_t stored_at(const uint8_t* at) {
    typename Source::Stored bits;
    memcpy(&bits, at, sizeof bits);
    return bits;
}

template <class Call> LANE_FN auto with_dtype(Dtype dtype, Call call) {
    return dtype == Dtype::F32 ? call(F32{}) : dtype == Dtype::F16 ? call(F16{}) : call(BF16{});
}

// `count` is a multiple of 8.
template <class Source>
void load_columns(const Matrix& matrix, const Band<const uint8_t>& band, int64_t first, int64_t count, Floats* tile) {
    const int64_t stride = matrix.column_stride;
#if TENSORROLL_LANES > 1
    using Stored = typename Source::Stored;
    constexpr int width = sizeof(Stored), per_word = 4 / width;
    if (stride == width) {
        for (int64_t c = 0; c < count; c += 4 * per_word) {
            Words quads[4], words[4];
            for (int r = 0; r < 4; ++r) quads[r] = load_quads(band.rows + r, (first + c) * width);
            transpose_quads(quads, words);
            for (int i = 0; i < 4; ++i) {
                tile[c + i * per_word] = Source::widen(words[i]);
                if (per_word == 2) tile[c + 2 * i + 1] = Source::widen(words[i] >> 16);
            }
        }
        return;
    }
    if (matrix.row_stride == width && band.count == kLanes) {
        typedef Stored Column __attribute__((vector_size(width * kLanes)));
        for (int64_t c = 0; c < count; ++c) {
            Column column;
            memcpy(&column, band.rows[0] + (first + c) * stride, sizeof column);
            tile[c] = Source::widen(__builtin_convertvector(column, Words));
        }
        return;
    }
#endif
    for (int64_t c = 0; c < count; ++c) {
        uint32_t column[kLanes];
        for (int r = 0; r < kLanes; ++r) column[r] = stored_at<Source>(band.rows[r] + (first + c) * stride);
        Words words;
        memcpy(&words, column, sizeof words);
        tile[c] = Source::widen(words);
    }
}

inline void load_tile(const Matrix& matrix, const Band<const uint8_t>& band, int64_t first, int64_t count, Floats* tile) {
    with_dtype(matrix.dtype, [&](auto source) { load_columns<decltype(source)>(matrix, band, first, count, tile); });
}

// Writes each lane's words into its own row, `block_at` bytes along.
struct BandSink {
    const Band<uint8_t>& band;
    int64_t block_at;

    template <int Bytes> LANE_FN void put(int at, Words word) {
        uint32_t words[kLanes];
        memcpy(words, &word, sizeof word);
        for (int r = 0; r < kLanes; ++r) memcpy(band.rows[r] + block_at + at, words + r, Bytes);
    }
    LANE_FN void put8(int at, Words word) { put<1>(at, word); }
    LANE_FN void put16(int at, Words word) { put<2>(at, word); }
    LANE_FN void put32(int at, Words word) { put<4>(at, word); }
    LANE_FN void put128(int at, const Words* words) {
#if TENSORROLL_LANES > 1
        Words quads[4];
        transpose_quads(words, quads);
        for (int r = 0; r < kLanes; ++r) {
            memcpy(band.rows[r] + block_at + at, (const uint8_t*)&quads[r % 4] + 16 * (r / 4), 16);
        }
#else
        memcpy(band.rows[0] + block_at + at, words, 16);
#endif
    }
};

}  // namespace
