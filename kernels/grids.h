// Round one value: the levels that a format's codes stand for, before scaling.
#pragma once

#include "lane.h"

namespace {

template <class Lane> struct Rounded {
    Lane level;
    Word<Lane> code;
};

// The integers Lowest ... Highest, stored in Bits bits after adding Bias.
template <int Lowest, int Highest, int Bits, int Bias = -Lowest> struct Integers {
    static constexpr float lowest = Lowest, highest = Highest;
    static constexpr bool even = true;
    static constexpr uint32_t mask = (1u << Bits) - 1;

    template <class Lane> static LANE_FN Rounded<Lane> round(Lane x) {
        const Lane shifted = clamp(x, lowest, highest) + kRounder;
        return {shifted - kRounder, (bits_of(shifted) + uint32_t(Bias)) & mask};
    }

    // Two's complement has a code below a symmetric Lowest, which other encoders may use.
    static constexpr int bottom = Bias == 0 && Lowest < 0 ? -(1 << (Bits - 1)) : Lowest;
    // A level is (code ^ flip) + bottom.
    static constexpr uint32_t flip = uint32_t(Bias + bottom) & mask;

    // Setting the code into 2^23 converts it, which a GPU does four times as fast as a conversion.
    template <class Codes> static LANE_FN auto level(Codes code) {
        return from_bits(code ^ (flip | 0x4b000000u)) - (0x1p23f - float(bottom));
    }
};

constexpr uint64_t level_bytes(int a, int b, int c, int d, int e, int f, int g, int h) {
    const int levels[] = {a, b, c, d, e, f, g, h};
    uint64_t bytes = 0;
    for (int i = 0; i < 8; ++i) bytes |= uint64_t(levels[i] + 128) << (8 * i);
    return bytes;
}

// The sixteen unevenly spaced levels of IQ4_NL and IQ4_XS.
struct NonLinear {
    static constexpr float lowest = -127, highest = 113;
    static constexpr bool even = false;
    static constexpr uint64_t low = level_bytes(-127, -104, -83, -65, -49, -35, -22, -10);
    static constexpr uint64_t high = level_bytes(1, 13, 25, 38, 53, 69, 89, 113);

    // A straight line passes within 0.36 of each boundary's index, so it names the one boundary to test.
    template <class Lane> static LANE_FN Rounded<Lane> round(Lane x) {
        const Word<Lane> boundary = low_bits(clamp(x * 0.072f + 7.38f, 0, 14));
        const Lane below = to_float(table_byte(low, high, boundary));
        const Lane above = to_float(table_byte(low >> 8 | high << 56, high >> 8, boundary));
        const auto up = (x + x) + 256.0f > below + above;
        return {(up ? above : below) - 128.0f, (up ? boundary + 1u : boundary) & 15u};
    }

    template <class Codes> static LANE_FN auto level(Codes code) {
        return to_float(table_byte(low, high, code)) - 128.0f;
    }
};

}  // namespace
