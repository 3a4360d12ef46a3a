// Vectors of bytes for the instruction set that this file is compiled for, and their integer dot products.
#pragma once

#include "vector_lane.h"

namespace {

// A quad is 16 bytes, and the plain build works on one.
constexpr int kQuads = kLanes > 4 ? kLanes / 4 : 1, kSums = 4 * kQuads;

typedef uint8_t Bytes __attribute__((vector_size(4 * kSums)));
typedef uint16_t Pairs __attribute__((vector_size(4 * kSums)));
typedef uint32_t Fours __attribute__((vector_size(4 * kSums)));
typedef int32_t Sums __attribute__((vector_size(4 * kSums)));
typedef float Reals __attribute__((vector_size(4 * kSums)));

template <class Vector> VECTOR_FN Vector loaded(const void* from) {
    Vector vector;
    memcpy(&vector, from, sizeof vector);
    return vector;
}

VECTOR_FN Reals to_reals(Sums sums) { return __builtin_convertvector(sums, Reals); }

// These shifts let in bits of the next byte, which saves a mask where those bits are not read.
VECTOR_FN Bytes loosely_up(Bytes bytes, int bits) { return (Bytes)((Pairs)bytes << bits); }
VECTOR_FN Bytes loosely_down(Bytes bytes, int bits) { return (Bytes)((Pairs)bytes >> bits); }

// Each set has these:
//   in_every_quad(from)               16 bytes, repeated
//   shuffled(table, index)            within each quad, for indices under 16
//   chosen(flags, bit, clear, set)    by that bit of each byte of the flags
//   negated(flags, bit, bytes)        where that bit is set
//   Factor(bytes).dot(sums, weights)  adds four products of signed bytes to each sum; no byte may be -128

#if TENSORROLL_LANES >= 8

VECTOR_FN Bytes in_every_quad(const void* from) { return (Bytes)repeat_quad(_mm_loadu_si128((const __m128i*)from)); }
VECTOR_FN Bytes shuffled(Bytes table, Bytes index) { return (Bytes)X86(shuffle_epi8)((X86Words)table, (X86Words)index); }

#if TENSORROLL_LANES == 16

VECTOR_FN __mmask64 with_bit(Bytes flags, int bit) { return _mm512_test_epi8_mask((X86Words)flags, _mm512_set1_epi8(char(1 << bit))); }
VECTOR_FN Bytes chosen(Bytes flags, int bit, Bytes clear, Bytes set) {
    return (Bytes)_mm512_mask_mov_epi8((X86Words)clear, with_bit(flags, bit), (X86Words)set);
}
VECTOR_FN Bytes negated(Bytes flags, int bit, Bytes bytes) {
    return (Bytes)_mm512_mask_sub_epi8((X86Words)bytes, with_bit(flags, bit), X86Words{}, (X86Words)bytes);
}
VECTOR_FN Bytes with_signs(Bytes bytes, Bytes signs) { return negated(signs, 7, bytes); }

#else

VECTOR_FN Bytes chosen(Bytes flags, int bit, Bytes clear, Bytes set) {
    return (Bytes)_mm256_blendv_epi8((X86Words)clear, (X86Words)set, (X86Words)loosely_up(flags, 7 - bit));
}
// A sign of zero gives zero.
VECTOR_FN Bytes with_signs(Bytes bytes, Bytes signs) { return (Bytes)_mm256_sign_epi8((X86Words)bytes, (X86Words)signs); }
VECTOR_FN Bytes negated(Bytes flags, int bit, Bytes bytes) {
    return with_signs(bytes, bit ? loosely_up(flags | 1, 7 - bit) : loosely_up(flags, 7) | 1);
}

#endif

// x86 multiplies unsigned bytes by signed ones, so the factor hands its signs to the weights.
struct Factor {
    Bytes signs, sizes;

    Factor() = default;
    VECTOR_FN explicit Factor(Bytes bytes) : signs(bytes), sizes((Bytes)X86(abs_epi8)((X86Words)bytes)) {}

    VECTOR_FN Sums dot(Sums sums, Bytes weights) const {
        const X86Words signed_weights = (X86Words)with_signs(weights, signs);
#if TENSORROLL_LANES == 16
        return (Sums)_mm512_dpbusd_epi32((X86Words)sums, (X86Words)sizes, signed_weights);
#else
        return sums + (Sums)_mm256_madd_epi16(_mm256_maddubs_epi16((X86Words)sizes, signed_weights), _mm256_set1_epi16(1));
#endif
    }
};

#else

VECTOR_FN Bytes in_every_quad(const void* from) { return loaded<Bytes>(from); }
VECTOR_FN Bytes chosen(Bytes flags, int bit, Bytes clear, Bytes set) { return (flags & uint8_t(1 << bit)) != 0 ? set : clear; }
VECTOR_FN Bytes negated(Bytes flags, int bit, Bytes bytes) { return chosen(flags, bit, bytes, -bytes); }

#if TENSORROLL_LANES == 4

VECTOR_FN Bytes shuffled(Bytes table, Bytes index) { return vqtbl1q_u8(table, index); }

VECTOR_FN Sums dot_of(Sums sums, Bytes first, Bytes second) {
    const int8x16_t a = (int8x16_t)first, b = (int8x16_t)second;
    return vpadalq_s16(sums, vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b)));
}

#else

// Eight entries are gathered in a register, since a load must wait for narrow stores.
inline Bytes shuffled(Bytes table, Bytes index) {
    typedef uint64_t Eights __attribute__((vector_size(16)));
    uint8_t entries[16], indices[16];
    memcpy(entries, &table, sizeof table);
    memcpy(indices, &index, sizeof index);
    uint64_t halves[2] = {};
    for (int i = 0; i < 16; ++i) halves[i / 8] |= uint64_t(entries[indices[i]]) << 8 * (i % 8);
    return (Bytes)Eights{halves[0], halves[1]};
}

VECTOR_FN Sums dot_of(Sums sums, Bytes first, Bytes second) {
    typedef int16_t Shorts __attribute__((vector_size(16)));
    const auto high = [](Bytes bytes) { return (Shorts)bytes >> 8; };
    const Shorts pairs = high(first) * high(second) + high(loosely_up(first, 8)) * high(loosely_up(second, 8));
    return sums + ((Sums)pairs >> 16) + ((Sums)((Fours)pairs << 16) >> 16);
}

#endif

struct Factor {
    Bytes bytes;

    Factor() = default;
    explicit Factor(Bytes bytes) : bytes(bytes) {}

    VECTOR_FN Sums dot(Sums sums, Bytes weights) const { return dot_of(sums, bytes, weights); }
};

#endif

// Turns the 4 x 4 bytes of each quad.
VECTOR_FN Bytes turned(Bytes bytes) {
    static constexpr uint8_t kOrder[16] = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
    return shuffled(bytes, in_every_quad(kOrder));
}

// Each quad repeats one of the first words. A whole vector of them is read.
VECTOR_FN Bytes word_for_each_quad(const uint32_t* words) {
#if TENSORROLL_LANES >= 8
    static constexpr uint32_t kQuadOfWord[16] = {0, 0, 0, 0, 1, 1, 1, 1, 2, 2, 2, 2, 3, 3, 3, 3};
#if TENSORROLL_LANES == 16
    return (Bytes)_mm512_maskz_permutexvar_epi32(0xFFFF, loaded<X86Words>(kQuadOfWord), loaded<X86Words>(words));
#else
    return (Bytes)_mm256_permutevar8x32_epi32(loaded<X86Words>(words), loaded<X86Words>(kQuadOfWord));
#endif
#else
    return (Bytes)(Fours{} + words[0]);
#endif
}

}  // namespace
