// The levels of the group formats, whose number of bits is known only at run time, and the scales that are tried on them.
#pragma once

#include "fit_group.h"

namespace {

// The integers `lowest` ... `highest`, stored after taking `lowest` off.
struct Counting {
    float lowest, highest;

    template <class Lane> LANE_FN Rounded<Lane> round(Lane x) const {
        const Lane shifted = clamp(x, lowest, highest) + kRounder;
        return {shifted - kRounder, bits_of(shifted) - bits_of(lowest + kRounder)};
    }
};

// The finite values of float8_e4m3fn.
struct E4M3 {
    static constexpr float lowest = -448, highest = 448;

    // Adding 2^20 times the leading bit drops all but four bits.
    template <class Lane> static LANE_FN Rounded<Lane> round(Lane x) {
        const Lane size = lesser(magnitude(x), splat<Lane>(highest));
        const Lane shifter = greater(from_bits(bits_of(size) & 0x7f800000u), splat<Lane>(0x1p-6f)) * 0x1p20f;
        const Lane level = (size + shifter) - shifter;
        const Word<Lane> code = level < 0x1p-6f ? low_bits(level * 512.0f) & 7u : (bits_of(level) >> 20) - (120u << 3);
        const Word<Lane> sign = bits_of(x) & 0x80000000u;
        return {from_bits(bits_of(level) | sign), code | sign >> 24};
    }
};

// A trial puts the group's extreme at `least` ... `most` times the end of the grid. Longer groups gain by clipping more.
// These spans, and those of Affine, were fitted to Student's t with 6 degrees of freedom.
struct Reach {
    float least, most, most_of_long;
};

// value = scale * level
struct Symmetric {
    static constexpr int least_bits = 2, trials = 32;
    static constexpr bool affine = false, signed_scale = true;
    static LANE_FN Counting grid(int bits) { return {-float(1 << (bits - 1)), float(1 << (bits - 1)) - 1}; }
    static LANE_FN Reach reach(int bits) {
        switch (bits) {
            case 2: return {0.8f, 2.4f, 4.4f};
            case 3: return {0.85f, 1.7f, 3.0f};
            case 4: return {0.9f, 1.4f, 2.2f};
            case 5: return {0.92f, 1.18f, 1.6f};
            case 6: return {0.93f, 1.07f, 1.3f};
            case 7: return {0.94f, 1.03f, 1.15f};
            default: return {0.94f, 1.01f, 1.08f};
        }
    }
};

struct Fp8 {
    static constexpr int least_bits = 8, trials = 8;
    static constexpr bool affine = false, signed_scale = false;
    static LANE_FN E4M3 grid(int) { return {}; }
    static LANE_FN Reach reach(int) { return {0.5f, 1.0f, 1.0f}; }
};

// value = scale * level + offset
struct Affine {
    static constexpr int least_bits = 2, trials = 32;
    static constexpr bool affine = true;
    static LANE_FN Counting grid(int bits) { return {0, float((1 << bits) - 1)}; }

    // A trial puts each end of the group's range so many steps beyond its end of the grid.
    static LANE_FN Range<float> overhang(int bits, int count) {
        const float least = bits < 4 ? 0.5f - 0.2f * float(bits) : 1.2f - 0.42f * float(bits);
        return {least, (0.3f + 3.6f / float(bits)) * (count > 64 ? 1.4f : count < 64 ? 0.7f : 1.0f)};
    }
};

}  // namespace
