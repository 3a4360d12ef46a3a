// F32, F16 and BF16: the formats without blocks, and the half precision that block scales use.
#pragma once

#include "lane.h"

namespace {

struct F32 {
    using Stored = uint32_t;
    static constexpr Stored infinity = 0x7f800000u;
    template <class Lane> static LANE_FN Word<Lane> narrow(Lane x) { return bits_of(x); }
    template <class Bits> static LANE_FN auto widen(Bits bits) { return from_bits(bits); }
};

struct BF16 {
    using Stored = uint16_t;
    static constexpr Stored infinity = 0x7f80u;
    template <class Lane> static LANE_FN Word<Lane> narrow(Lane x) {
        const Word<Lane> bits = bits_of(x);
        return (bits + 0x7fffu + ((bits >> 16) & 1u)) >> 16;
    }
    template <class Bits> static LANE_FN auto widen(Bits bits) { return from_bits(bits << 16); }
};

struct F16 {
    using Stored = uint16_t;
    static constexpr Stored infinity = 0x7c00u;
    static constexpr float largest = 65504.0f;
    static constexpr float least_normal = 0x1p-14f;
    static constexpr float least = 0x1p-24f;

    // The nearest finite half, as a float. Adding 2^13 times the leading bit drops all but 11 bits.
    template <class Lane> static LANE_FN Lane nearest(Lane x) {
        const Lane size = lesser(magnitude(x), splat<Lane>(largest));
        const Lane leading = from_bits(bits_of(size) & 0x7f800000u);
        const Lane shifter = greater(leading, splat<Lane>(least_normal)) * 8192.0f;
        return from_bits(bits_of((size + shifter) - shifter) | (bits_of(x) & 0x80000000u));
    }

    template <class Lane> static LANE_FN Word<Lane> narrow(Lane x) {
        const Lane size = magnitude(nearest(x));
        const Word<Lane> normal = (bits_of(size) >> 13) - (112u << 10);
        const Word<Lane> subnormal = bits_of(size + 0.5f) & 0x3ffu;
        return (size < least_normal ? subnormal : normal) | ((bits_of(x) >> 16) & 0x8000u);
    }

    // Reads the low 16 bits.
    template <class Bits> static LANE_FN auto widen(Bits bits) {
        const Bits size = bits & 0x7fffu;
        const Bits normal = (size << 13) + (112u << 23);
        const Bits subnormal = bits_of(to_float(size) * least);
        const Bits finite = size < 0x400u ? subnormal : normal;
        return from_bits((size >= uint32_t(infinity) ? normal | F32::infinity : finite) | ((bits & 0x8000u) << 16));
    }
};

// A row's errors are summed in this many interleaved runs, and then the runs in order, so that they can go in parallel.
constexpr int kPartials = 32;

template <class Format> LANE_FN typename Format::Stored cast_value(float x, float importance, float& loss) {
    const auto stored = typename Format::Stored(Format::narrow(x));
    const float miss = Format::widen(uint32_t(stored)) - x;
    loss += miss * miss * importance;
    return stored;
}

}  // namespace
