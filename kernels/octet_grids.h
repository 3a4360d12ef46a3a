// Round eight values: the levels and the steps of the octet formats.
// An octet is a word with four bits for each of eight values, which index a table of sixteen levels.
// A grid's `round` takes `span` values, in units of their step. It writes their octets, and returns their error.
#pragma once

#include "grids.h"
#include "lattice.h"

namespace {

constexpr uint32_t kTopBits = 0x88888888u;

template <uint64_t Low, uint64_t High> struct LevelTable {
    static constexpr int span = 8, width = 1;
    // Reads the low four bits.
    template <class Bits> static LANE_FN auto level(Bits code) { return to_float(table_byte(Low, High, code)) - 128.0f; }
};

// The top bit of a code is its sign.
template <int A, int B, int C, int D = 0, int E = 0, int F = 0, int G = 0, int H = 0>
using SignedLevels = LevelTable<level_bytes(A, B, C, D, E, F, G, H), level_bytes(-A, -B, -C, -D, -E, -F, -G, -H)>;

// IQ2 and IQ3: codewords of magnitudes. Where seven signs are stored, an even number of the eight are negative.
template <class Levels, int Width, int SignBits> struct Magnitudes : Levels {
    static constexpr int width = Width, digits = Width == 8 ? 3 : 8, sign_bits = SignBits;

    template <class Lane> static LANE_FN Lane round(const Lattice* lattice, const Lane* x, const float* w, Word<Lane>* octet) {
        Word<Lane> signs{}, odd{}, cheapest{};
        Lane least = splat<Lane>(3e38f), sizes[8], loss{};
        LANE_UNROLL
        for (int i = 0; i < 8; ++i) {
            const Word<Lane> negative = bits_of(x[i]) >> 31;
            const Lane to_flip = magnitude(x[i]) * w[i];
            signs |= negative << (4 * i + 3), odd ^= negative;
            cheapest = to_flip < least ? Word<Lane>{} + (8u << (4 * i)) : cheapest;
            least = lesser(to_flip, least);
        }
        if (SignBits == 7) signs ^= cheapest & (0u - odd);
        LANE_UNROLL
        for (int i = 0; i < 8; ++i) sizes[i] = from_bits(bits_of(x[i]) ^ (signs >> (4 * i + 3) << 31));
        LANE_UNROLL
        for (int first = 0; first < 8; first += Width) {
            const Nearest<Lane> found = nearest_codeword<Magnitudes>(*lattice, sizes + first, w + first);
            loss += found.loss, signs |= found.digits << (4 * first);
        }
        *octet = signs;
        return loss;
    }
};

// IQ1: codewords of -1, 0 and 1, in eighths. Span values are all an eighth higher or, with their top bits set, lower.
template <int Span> struct Shifted : LevelTable<level_bytes(-7, 1, 9, 0, 0, 0, 0, 0), level_bytes(-9, -1, 7, 0, 0, 0, 0, 0)> {
    static constexpr int span = Span, width = 8, digits = 3, sign_bits = 1;

    template <class Lane> static LANE_FN Lane round(const Lattice* lattice, const Lane* x, const float* w, Word<Lane>* octets) {
        Lane higher{}, lower{}, raised[8];
        Word<Lane> others[Span / 8];
        LANE_ROLLED
        for (int o = 0; o < Span / 8; ++o) {
            for (int i = 0; i < 8; ++i) raised[i] = x[8 * o + i] + 2.0f;
            const Nearest<Lane> up = nearest_codeword<Shifted<8>>(*lattice, x + 8 * o, w + 8 * o);
            const Nearest<Lane> down = nearest_codeword<Shifted<8>>(*lattice, +raised, w + 8 * o);
            higher += up.loss, lower += down.loss;
            octets[o] = up.digits, others[o] = down.digits | kTopBits;
        }
        for (int o = 0; o < Span / 8; ++o) octets[o] = lower < higher ? others[o] : octets[o];
        return lesser(lower, higher);
    }
};

// Each value goes to its own nearest level.
template <class Levels> struct OneByOne : Levels {
    template <class Lane> static LANE_FN Lane round(const Lattice*, const Lane* x, const float* w, Word<Lane>* octet) {
        Word<Lane> codes{};
        Lane loss{};
        LANE_UNROLL
        for (int i = 0; i < 8; ++i) {
            const Rounded<Lane> rounded = Levels::nearest(x[i]);
            const Lane miss = rounded.level - x[i];
            codes |= rounded.code << (4 * i), loss += miss * miss * w[i];
        }
        *octet = codes;
        return loss;
    }
};

// The four-bit floats, doubled.
struct E2M1 : SignedLevels<0, 1, 2, 3, 4, 6, 8, 12> {
    // Adding 2^22 times the leading bit drops all but two bits.
    template <class Lane> static LANE_FN Rounded<Lane> nearest(Lane x) {
        const Lane size = lesser(magnitude(x), splat<Lane>(12));
        const Lane shifter = greater(from_bits(bits_of(size) & 0x7f800000u), splat<Lane>(2)) * 0x1p22f;
        const Lane level = (size + shifter) - shifter;
        const Word<Lane> code = level < 2.0f ? low_bits(level) & 1u : (bits_of(level) >> 22) - 254u;
        const Word<Lane> sign = bits_of(x) & 0x80000000u;
        return {from_bits(bits_of(level) | sign), code | sign >> 28};
    }
};

struct Trits : LevelTable<level_bytes(-1, 0, 1, 2, 0, 0, 0, 0), 0> {
    template <class Lane> static LANE_FN Rounded<Lane> nearest(Lane x) { return Integers<-1, 1, 2>::round(x); }
};

// A group's step is its block's unit times the `factor` of its count. `count_of` inverts that, without rounding.
// The counts from `least` to `most` are used. A block that stores no unit has one of 1.
template <int Bits, int Eighths> struct OddSteps {
    static constexpr int bits = Bits, least = 0, most = (1 << Bits) - 1;
    static constexpr bool has_unit = true;
    template <class Count> static LANE_FN auto factor(Count count) { return to_float(2u * count + 1u) * (Eighths / 8.0f); }
    template <class Lane> static LANE_FN Lane count_of(Lane factor) { return factor * (4.0f / Eighths) - 0.5f; }
};

// E8M0, halved.
struct PowerSteps {
    static constexpr int bits = 8, least = 64, most = 192;
    static constexpr bool has_unit = false;
    template <class Count> static LANE_FN auto factor(Count count) {
        return from_bits(count < 2u ? (count + 1u) << 21 : (count - 1u) << 23);
    }
    template <class Lane> static LANE_FN Lane count_of(Lane factor) { return to_float(bits_of(factor) >> 8) * 0x1p-15f + 1.0f; }
};

// E4M3 without a sign, halved.
struct ByteFloatSteps {
    static constexpr int bits = 8, least = 1, most = 126;
    static constexpr bool has_unit = false;
    template <class Count> static LANE_FN auto factor(Count count) {
        const Count size = count == 127u ? Count{} : count & 127u;
        return size < 8u ? to_float(size) * 0x1p-10f : from_bits((size + (119u << 3)) << 20);
    }
    template <class Lane> static LANE_FN Lane count_of(Lane factor) {
        return factor < 0x1p-7f ? factor * 0x1p10f : to_float(bits_of(factor) >> 8) * 0x1p-12f - float(119 << 3);
    }
};

}  // namespace
