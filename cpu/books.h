// The fastest way that this instruction set has to look up a codebook's levels.
#pragma once

#include "container.h"
#include "vector_lane.h"

#include "../kernels/codebook.h"

namespace {

#if TENSORROLL_LANES >= 8

// By one bit of the index, so that all choices at one depth of a table share their test.
template <int Bit> LANE_FN Floats either(Words index, Floats if_clear, Floats if_set) {
#if TENSORROLL_LANES == 16
    return (index & 1u << Bit) != 0u ? if_set : if_clear;
#else
    return _mm256_blendv_ps(if_clear, if_set, from_bits(index << (31 - Bit)));
#endif
}

// A short table is kept in vectors, and a level is a shuffle of those.
template <int Vectors> struct ShuffledBook : Codebook {
    Floats table[Vectors] = {};

    explicit ShuffledBook(const Codebook& book) : Codebook(book) { memcpy(table, levels, sizeof(float) * count); }

    template <int First = 0, int Count = Vectors> LANE_FN Floats level(Words index) const {
#if TENSORROLL_LANES == 16
        if constexpr (Count == 2) return _mm512_permutex2var_ps(table[First], (__m512i)index, table[First + 1]);
#else
        if constexpr (Count == 1) return _mm256_permutevar8x32_ps(table[First], (__m256i)index);
#endif
        else return either<__builtin_ctz(Count / 2 * kLanes)>(index, level<First, Count / 2>(index), level<First + Count / 2, Count / 2>(index));
    }
};

#endif

// `MostVectors` is the longest table that is worth shuffling.
template <int MostVectors = 16, class Call> void with_book(const tensorroll::Levels& levels, Call call) {
    const Codebook book{levels.levels, levels.count, levels.run_bytes};
#if TENSORROLL_LANES >= 8
    if (book.count <= 2 * kLanes) return call(ShuffledBook<2>(book));
    if (book.count <= 4 * kLanes) return call(ShuffledBook<4>(book));
    if (book.count <= 8 * kLanes) return call(ShuffledBook<8>(book));
    if constexpr (MostVectors >= 16) {
        if (book.count <= 16 * kLanes) return call(ShuffledBook<16>(book));
    }
#endif
    call(book);
}

}  // namespace
