// Codes that index a table of levels: integers, FP8 and fitted codebooks. Values come scaled, and a lane owns a run of 256.
#pragma once

#include "lane.h"

namespace {

constexpr int kRunValues = 256, kMostRunWords = kRunValues / 4;
constexpr int kPieceValues = 32;

// A back end may derive a book with a faster `level`.
struct Codebook {
    const float* levels;  // ascending, for encoding
    int count;
    int run_bytes;

    template <class Words> LANE_FN auto level(Words index) const { return lookup(levels, index); }
};

// For each value, the last level that is not above it, or the first. Eight searches go together, so that they overlap.
template <class Book, class Lane> LANE_FN void levels_below(const Book& book, const Lane* x, int count, Word<Lane>* codes) {
    LANE_ROLLED
    for (int first = 0; first < count; first += 8) {
        Word<Lane> bases[8] = {};
        for (int left = book.count; left > 1; left -= left / 2) {
            LANE_UNROLL
            for (int i = 0; i < 8; ++i) {
                const Word<Lane> middle = bases[i] + uint32_t(left / 2);
                bases[i] = book.level(middle) <= x[first + i] ? middle : bases[i];
            }
        }
        LANE_UNROLL
        for (int i = 0; i < 8; ++i) codes[first + i] = bases[i];
    }
}

template <class Book, class Lane> LANE_FN void nearest_levels(const Book& book, const Lane* x, int count, Word<Lane>* codes) {
    levels_below(book, x, count, codes);
    for (int i = 0; i < count; ++i) {
        const Word<Lane> below = codes[i], above = below < uint32_t(book.count - 1) ? below + 1u : below;
        codes[i] = book.level(above) - x[i] < x[i] - book.level(below) ? above : below;
    }
}

// One trial of the search for scales: the squared error of a piece of a block. A NaN pads a piece, and costs nothing.
template <class Book, class Lane> LANE_FN Lane piece_error(const Book& book, const Lane* values, Lane scale) {
    Lane x[kPieceValues], error{};
    Word<Lane> codes[kPieceValues];
    for (int i = 0; i < kPieceValues; ++i) x[i] = values[i] / scale;
    nearest_levels(book, x, kPieceValues, codes);
    for (int i = 0; i < kPieceValues; ++i) {
        const Lane miss = values[i] - book.level(codes[i]) * scale;
        error += miss == miss ? miss * miss : Lane{};
    }
    return error;
}

// A run is stored as words, in which fields of under 32 bits lie lowest bit first.
template <class Words> LANE_FN Words field_at(const Words* words, int at, int bits) {
    const int shift = at & 31;
    Words field = words[at >> 5] >> shift;
    if (shift + bits > 32) field |= words[(at >> 5) + 1] << (32 - shift);
    return field & ((1u << bits) - 1);
}

// Fields are put in order, with no gaps.
template <class Words> LANE_FN void put_field(Words* words, int at, int bits, Words field) {
    const int shift = at & 31;
    words[at >> 5] = shift ? words[at >> 5] | field << shift : field;
    if (shift + bits > 32) words[(at >> 5) + 1] = field >> (32 - shift);
}

template <class Words> LANE_FN void pack_levels(const Codebook& book, const Words* codes, Words* run) {
    const int bits = book.run_bytes / 32;
    for (int i = 0; i < kRunValues; i += 2) put_field(run, i * bits, 2 * bits, codes[i] | codes[i + 1] << bits);
}

template <class Book, class Lane> LANE_FN void decode_levels(const Book& book, const Word<Lane>* run, Lane* values) {
    const int bits = book.run_bytes / 32;
    for (int i = 0; i < kRunValues; i += 2) {
        const Word<Lane> two = field_at(run, i * bits, 2 * bits);
        values[i] = book.level(two & ((1u << bits) - 1)), values[i + 1] = book.level(two >> bits);
    }
}

}  // namespace
