// The nearest of an IQ format's codewords, under a weight for each value. The search is exhaustive, and so exact.
//
// A codeword is 4 or 8 digits, each of which names a level. Its error is that of its first half plus that of its
// second, and a half has at most 81 values. Each second half needs only the least error among the first halves that go
// with it, and many share most of those. So the search is a short list of minimums over a table of errors.
#pragma once

#include "lane.h"

namespace {

constexpr int kHalves = 81, kMostMerges = 96;

// formats/lattice.py fills it in. A half, like a codeword, has a place: its digits read as one number, the first lowest.
// A slot is eight times a place in a table, which suits how a processor forms addresses.
struct Lattice {
    float numbers[kHalves * kHalves];  // of the codewords, by place
    uint32_t codewords[2048];          // by number, with a digit in each four bits
    uint32_t merge_count, bundle_count;
    uint16_t merges[kMostMerges][4];   // a further slot among the first halves, and three whose least it holds
    uint16_t bundles[320][4];          // a second half's slot, and three of first halves that go with it
};

template <class Lane> struct Nearest {
    Lane loss;
    Word<Lane> digits;  // four bits each
};

// `Grid` has the `width` of a codeword, and the `digits` lowest entries of its table are the levels.
template <class Grid, class Lane> LANE_APART Nearest<Lane> nearest_codeword(const Lattice& lattice, const Lane* x, const float* w) {
    constexpr int digits = Grid::digits;
    constexpr bool pairs = Grid::width == 8;
    constexpr int choices = pairs ? digits * digits : digits;
    const auto nibble = [](int choice) { return pairs ? choice % digits + 4 * (choice / digits) : choice; };
    const auto cost = [&](int i, int digit) {
        const Lane miss = x[i] - Grid::level(uint32_t(digit));
        return miss * miss * w[i];
    };

    // Each half has its own digits in the low byte of its error, so that a minimum also says which one it was.
    const auto fill = [&](Lane* halves, int quarter) {
        Lane quarters[2][choices];
        LANE_UNROLL
        for (int i = 0; i < 2 * choices; ++i) {
            const int q = quarter + i / choices, c = i % choices;
            quarters[i / choices][c] = pairs ? cost(2 * q, c % digits) + cost(2 * q + 1, c / digits) : cost(q, c);
        }
        LANE_UNROLL
        for (int high = 0; high < choices; ++high) {
            LANE_UNROLL
            for (int low = 0; low < choices; ++low) {
                const uint32_t own = nibble(low) | nibble(high) << 4;
                halves[high * choices + low] = from_bits((bits_of(quarters[0][low] + quarters[1][high]) & ~0xffu) | own);
            }
        }
    };
    Lane firsts[kHalves + kMostMerges], seconds[kHalves];
    fill(firsts, 0), fill(seconds, 2);

    const auto at = [](Lane* table, size_t slot) -> Lane& { return *reinterpret_cast<Lane*>(reinterpret_cast<char*>(table) + slot * sizeof(Lane) / 8); };
    const auto least = [&](const uint16_t* of) { return lesser(lesser(at(firsts, of[1]), at(firsts, of[2])), at(firsts, of[3])); };
    for (uint32_t i = 0; i < lattice.merge_count; ++i) at(firsts, lattice.merges[i][0]) = least(lattice.merges[i]);
    Lane best = splat<Lane>(3e38f), best_first{}, best_second{};
    for (uint32_t i = 0; i < lattice.bundle_count; ++i) {
        const Lane first = least(lattice.bundles[i]), second = at(seconds, lattice.bundles[i][0]);
        const auto better = first + second < best;
        best_first = better ? first : best_first, best_second = better ? second : best_second;
        best = lesser(first + second, best);
    }

    Word<Lane> both = (bits_of(best_first) & 0xffu) | (bits_of(best_second) & 0xffu) << 8;
    if constexpr (pairs) {
        both = (both | both << 8) & 0x00ff00ffu;
        both = (both | both << 4) & 0x0f0f0f0fu;
        both = (both | both << 2) & 0x33333333u;
    }
    return {best, both};
}

// The top bit of each four is ignored.
template <class Grid, class Bits> LANE_FN Bits codeword_number(const Lattice& lattice, Bits digits) {
    Bits place{};
    LANE_UNROLL
    for (int i = Grid::width - 1; i >= 0; --i) place = place * uint32_t(Grid::digits) + (digits >> (4 * i) & 7u);
    return low_bits(lookup(lattice.numbers, place)) & 0x7ffu;
}

}  // namespace
