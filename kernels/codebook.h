// Codes that index a table of levels: integers, FP8 and fitted codebooks. Values come scaled, in runs of 256.
#pragma once

#include "lane.h"

namespace {

constexpr int kRunValues = 256;

struct Codebook {
    const float* levels;  // ascending, for encoding
    int count;
    int run_bytes;
};

// The last level that is not above x, or the first.
template <class Lane> LANE_FN Word<Lane> level_below(const Codebook& book, Lane x) {
    Word<Lane> base{};
    for (int left = book.count; left > 1; left -= left / 2) {
        const Word<Lane> middle = base + uint32_t(left / 2);
        base = lookup(book.levels, middle) <= x ? middle : base;
    }
    return base;
}

template <class Lane> LANE_FN void nearest_levels(const Codebook& book, const Lane* x, Word<Lane>* codes) {
    for (int i = 0; i < kRunValues; ++i) {
        const Word<Lane> below = level_below(book, x[i]), above = below < uint32_t(book.count - 1) ? below + 1u : below;
        codes[i] = lookup(book.levels, above) - x[i] < x[i] - lookup(book.levels, below) ? above : below;
    }
}

// Fields of up to 56 bits, lowest bit first.
template <class Byte> struct BitStream {
    Byte* at;
    uint64_t held = 0;
    int count = 0;

    LANE_FN void put(uint64_t field, int bits) {
        for (held |= field << count, count += bits; count >= 8; count -= 8, held >>= 8) *at++ = uint8_t(held);
    }
    LANE_FN uint64_t take(int bits) {
        for (; count < bits; count += 8) held |= uint64_t(*at++) << count;
        const uint64_t field = held & ((uint64_t(1) << bits) - 1);
        held >>= bits, count -= bits;
        return field;
    }
};

// One lane's codes lie `stride` apart.
LANE_FN void pack_levels(const Codebook& book, const uint32_t* codes, int stride, uint8_t* run) {
    BitStream<uint8_t> stream{run};
    for (int i = 0; i < kRunValues; ++i) stream.put(codes[i * stride], book.run_bytes / 32);
}

LANE_FN void decode_levels(const Codebook& book, const uint8_t* run, float* values) {
    const int bits = book.run_bytes / 32;
    BitStream<const uint8_t> stream{run};
    for (int first = 0; first < kRunValues; first += 4) {
        const uint64_t four = stream.take(4 * bits);
        LANE_UNROLL
        for (int i = 0; i < 4; ++i) values[first + i] = book.levels[four >> (i * bits) & ((1u << bits) - 1)];
    }
}

}  // namespace
