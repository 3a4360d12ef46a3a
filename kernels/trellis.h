// The trellis code. The levels are dealt into four subsets, and each value stores a branch bit and a digit.
// The last six branch bits name a subset, by Ungerboeck's 32-state code; the digit picks a level within it.
#pragma once

#include "codebook.h"

namespace {

constexpr int kStates = 32, kBranchWords = kRunValues / 32, kFields = kRunValues / 8;

// Bit 0 of `window` is the newest branch.
LANE_FN constexpr int subset_of(int window) { return ((window ^ window >> 2 ^ window >> 5) & 1) << 1 | (window >> 3 & 1); }

// Of the four levels from `first` on, the one in this subset.
template <class Words, class Subset> LANE_FN Words member(Words first, Subset subset) { return first + ((subset - first) & 3u); }

// Viterbi, one run a lane. A code is twice the index of its level, plus its branch bit.
template <class Book, class Lane> LANE_FN void trellis_path(const Book& book, const Lane* x, Word<Lane>* codes) {
    using Words = Word<Lane>;
    const Words none{}, last_four = none + uint32_t(book.count - 4);
    Words dropped[kRunValues];  // for each state, the oldest bit of the window that reached it best
    Lane costs[kStates];
    LANE_UNROLL
    for (int state = 0; state < kStates; ++state) costs[state] = splat<Lane>(state ? 1e30f : 0.0f);

    levels_below(book, x, kRunValues, codes);
    for (int i = 0; i < kRunValues; ++i) {
        const Words first = codes[i] > 0u ? codes[i] - 1u : none;
        codes[i] = first < last_four ? first : last_four;
        Lane misses[4], next[kStates];
        LANE_UNROLL
        for (int subset = 0; subset < 4; ++subset) {
            const Lane miss = x[i] - book.level(member(codes[i], uint32_t(subset)));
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
LANE_FN int fraction_bits(const Codebook& book) { return book.run_bytes / 4 - kBranchWords; }

// The run's first words, which are its branch bits; and the number that each four digits make.
template <class Words> LANE_FN void gather_path(const Codebook& book, const Words* codes, Words* run, Words* fours) {
    const uint32_t radix = uint32_t(book.count / 4);
    for (int word = 0; word < kBranchWords; ++word) {
        Words branches{};
        LANE_UNROLL
        for (int i = 0; i < 32; ++i) branches |= (codes[32 * word + i] & 1u) << i;
        run[word] = branches;
    }
    for (int i = 0; i < kRunValues; i += 4) {
        fours[i / 4] = (((codes[i] >> 3) * radix + (codes[i + 1] >> 3)) * radix + (codes[i + 2] >> 3)) * radix + (codes[i + 3] >> 3);
    }
}

// The rest of one run, which needs two spare words after it. These divisions are too wide for lanes.
LANE_FN void pack_fractions(const Codebook& book, const uint32_t* fours, uint32_t* run) {
    const int bits = fraction_bits(book);
    const uint64_t radix = uint64_t(book.count / 4), divisor = radix * radix * radix * radix;
    const uint64_t whole = (uint64_t(1) << bits) / divisor, left = (uint64_t(1) << bits) % divisor;
    uint64_t unfinished = 0;  // what the last byte holds so far
    for (int field = 0, at = 32 * kBranchWords; field < kFields; ++field, at += bits) {
        uint64_t fraction = 0;
        LANE_UNROLL
        for (int i = 1; i >= 0; --i) {
            const uint64_t four = fours[2 * field + i];
            fraction = four * whole + (four * left + fraction + divisor - 1) / divisor;
        }
        unfinished |= fraction << (at & 7);
        memcpy(reinterpret_cast<uint8_t*>(run) + (at >> 3), &unfinished, sizeof unfinished);
        unfinished >>= ((at & 7) + bits) & ~7;
    }
}

// A fraction is held in limbs, the highest first, which leave room in a word for multiplying by a subset's size.
// One that fits a lone limb has subsets of under 16 levels, so that limb may be wider.
constexpr int kLimbBits = 25, kLoneLimbBits = 28;

template <int Limbs, class Book, class Lane> LANE_FN void decode_in_limbs(const Book& book, const Word<Lane>* run, Lane* values) {
    using Words = Word<Lane>;
    constexpr int kBits = Limbs == 1 ? kLoneLimbBits : kLimbBits;
    constexpr uint32_t kEven = 0x55555555u;
    const int bits = fraction_bits(book), last_bits = bits - (Limbs - 1) * kBits;
    const uint32_t radix = uint32_t(book.count / 4);
    Words even{}, odd{};  // two bits for the subset of each even value, and of each odd one
    LANE_ROLLED
    for (int field = 0; field < kFields; ++field, even >>= 8, odd >>= 8) {
        if (field % 4 == 0) {
            const Words now = run[field / 4], before = field ? run[field / 4 - 1] : Words{};
            const Words high = now ^ (now << 2 | before >> 30) ^ (now << 5 | before >> 27), low = now << 3 | before >> 29;
            even = (high << 1 & ~kEven) | (low & kEven);
            odd = (high & ~kEven) | (low >> 1 & kEven);
        }
        Words limbs[Limbs];
        LANE_UNROLL
        for (int l = 0; l + 1 < Limbs; ++l) limbs[l] = field_at(run + kBranchWords, (field + 1) * bits - (l + 1) * kBits, kBits);
        limbs[Limbs - 1] = field_at(run + kBranchWords, field * bits, last_bits) << (kBits - last_bits);
        LANE_UNROLL
        for (int i = 0; i < 8; ++i) {
            Words product{};
            LANE_UNROLL
            for (int l = Limbs - 1; l >= 0; --l) {
                product = limbs[l] * radix + (product >> kBits);
                limbs[l] = product & ((1u << kBits) - 1);
            }
            // The digit lies above the limb. The subset takes the place of the two bits below it.
            const Words digit = product >> (kBits - 2), subset = (i % 2 ? odd : even) >> (i & ~1);
            values[8 * field + i] = book.level(digit ^ ((digit ^ subset) & 3u));
        }
    }
}

template <class Book, class Lane> LANE_FN void decode_path(const Book& book, const Word<Lane>* run, Lane* values) {
    if (fraction_bits(book) <= kLoneLimbBits) decode_in_limbs<1>(book, run, values);
    else if (fraction_bits(book) <= 2 * kLimbBits) decode_in_limbs<2>(book, run, values);
    else decode_in_limbs<3>(book, run, values);
}

}  // namespace
