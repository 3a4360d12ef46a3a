// The trellis code. The levels are dealt into four subsets, and each value stores a branch bit and a digit.
// The last six branch bits name a subset, by Ungerboeck's 32-state code; the digit picks a level within it.
#pragma once

#include "codebook.h"

namespace {

constexpr int kStates = 32, kBranchBytes = kRunValues / 8;

// Bit 0 of `window` is the newest branch.
LANE_FN constexpr int subset_of(int window) { return ((window ^ window >> 2 ^ window >> 5) & 1) << 1 | (window >> 3 & 1); }

// Of the four levels from `first` on, the one in this subset.
template <class Words, class Subset> LANE_FN Words member(Words first, Subset subset) { return first + ((subset - first) & 3u); }

// Viterbi, one run a lane. A code is twice the index of its level, plus its branch bit.
template <class Lane> LANE_FN void trellis_path(const Codebook& book, const Lane* x, Word<Lane>* codes) {
    using Words = Word<Lane>;
    const Words none{}, last_four = none + uint32_t(book.count - 4);
    Words dropped[kRunValues];  // for each state, the oldest bit of the window that reached it best
    Lane costs[kStates];
    LANE_UNROLL
    for (int state = 0; state < kStates; ++state) costs[state] = splat<Lane>(state ? 1e30f : 0.0f);

    // Apart from the pass below, so that the searches overlap.
    for (int i = 0; i < kRunValues; ++i) {
        const Words below = level_below(book, x[i]), first = below > 0u ? below - 1u : none;
        codes[i] = first < last_four ? first : last_four;
    }
    for (int i = 0; i < kRunValues; ++i) {
        Lane misses[4], next[kStates];
        LANE_UNROLL
        for (int subset = 0; subset < 4; ++subset) {
            const Lane miss = x[i] - lookup(book.levels, member(codes[i], uint32_t(subset)));
            misses[subset] = miss * miss;
        }
        Words choices{};
        LANE_UNROLL
        for (int state = 0; state < kStates; ++state) {
            const Lane zero = costs[state / 2] + misses[subset_of(state)];
            const Lane one = costs[state / 2 + kStates / 2] + misses[subset_of(state + kStates)];
            next[state] = lesser(one, zero);
            choices = one < zero ? choices | 1u << state : choices;
        }
        LANE_UNROLL
        for (int state = 0; state < kStates; ++state) costs[state] = next[state];
        dropped[i] = choices;
    }

    Words state{};
    Lane least = costs[0];
    LANE_UNROLL
    for (int other = 1; other < kStates; ++other) {
        state = costs[other] < least ? none + uint32_t(other) : state;
        least = lesser(costs[other], least);
    }
    for (int i = kRunValues - 1; i >= 0; --i) {
        const Words window = state | (dropped[i] >> state & 1u) << 5;
        const Words subset = ((window ^ window >> 2 ^ window >> 5) & 1u) << 1 | (window >> 3 & 1u);
        codes[i] = member(codes[i], subset) << 1 | (state & 1u);
        state = window >> 1;
    }
}

// A subset's size need not be a power of two, which gives rates between whole bits: eight digits are stored
// as one binary fraction, rounded up, and multiplying by the size brings them out again.
LANE_FN int fraction_bits(const Codebook& book) { return (book.run_bytes - kBranchBytes) / 4; }

LANE_FN void pack_path(const Codebook& book, const uint32_t* codes, int stride, uint8_t* run) {
    const uint64_t radix = uint64_t(book.count / 4);
    BitStream<uint8_t> fractions{run + kBranchBytes};
    for (int eight = 0; eight < kBranchBytes; ++eight) {
        uint64_t fraction = 0;
        uint32_t branches = 0;
        LANE_UNROLL
        for (int i = 7; i >= 0; --i) {
            const uint32_t code = codes[(8 * eight + i) * stride];
            fraction = ((uint64_t(code >> 3) << fraction_bits(book)) + fraction + radix - 1) / radix;
            branches |= (code & 1u) << i;
        }
        run[eight] = uint8_t(branches);
        fractions.put(fraction, fraction_bits(book));
    }
}

LANE_FN void decode_path(const Codebook& book, const uint8_t* run, float* values) {
    const int bits = fraction_bits(book);
    const uint64_t radix = uint64_t(book.count / 4), mask = (uint64_t(1) << bits) - 1;
    BitStream<const uint8_t> fractions{run + kBranchBytes};
    uint32_t history = 0;  // five earlier branches, then these eight
    for (int eight = 0; eight < kBranchBytes; ++eight) {
        history = history >> 8 | uint32_t(run[eight]) << 5;
        const uint32_t high = (history >> 5 ^ history >> 3 ^ history) << 1, low = history >> 2;
        uint64_t fraction = fractions.take(bits);
        LANE_UNROLL
        for (int i = 0; i < 8; ++i) {
            fraction = (fraction & mask) * radix;
            values[8 * eight + i] = book.levels[4 * (fraction >> bits) + ((high >> i & 2u) | (low >> i & 1u))];
        }
    }
}

}  // namespace
