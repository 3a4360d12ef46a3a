// The octet formats, as data. In each, value = step * level, and a group's step is one of a short list.
// Places in a block are in bits. A layout with codewords gives each one's number and each octet's signs a place;
// any other gives each value's code one.
#pragma once

#include "formats.h"
#include "octet_grids.h"

namespace {

// The steps tried for a group, without feedback and with it, lie around a guess. That balances an error of
// `grain` steps squared in every value against the error of clipping values at `reach` steps.
// A block's unit puts its widest guess at the last step of the list, over `room`.
// They were fitted to Student's t with 6 degrees of freedom, and checked with feedback on matrices of distilgpt2.
// Twice as many trials with feedback lower the loss by 1% or less.
struct StepSearch {
    int trials, fed_trials;
    float reach, grain, room;
};

struct LongLayout {
    static constexpr int size = 256, group = 32;
    // Of each four bits of the half-precision unit, the lowest first.
    static LANE_FN int unit_at(int n) { return 4 * n; }
};

struct Iq1S : LongLayout {
    static constexpr int bytes = 50;
    using Grid = Shifted<32>;
    using Steps = OddSteps<3, 1>;
    static LANE_FN Field number_field(int c) { return {16 + 8 * c, 8, 272 + 16 * (c / 4) + 3 * (c % 4), 3}; }
    static LANE_FN int signs_at(int o) { return 287 + 16 * (o / 4); }
    static LANE_FN int count_at(int g) { return 284 + 16 * g; }
    static LANE_FN constexpr StepSearch search() { return {1, 3, 8, 4.4f, 1.3f}; }
};

struct Iq1M : LongLayout {
    static constexpr int bytes = 56, group = 16;
    using Grid = Shifted<8>;
    using Steps = OddSteps<3, 1>;
    static LANE_FN Field number_field(int c) { return {8 * c, 8, 256 + 4 * c, 3}; }
    static LANE_FN int signs_at(int o) { return 259 + 4 * o; }
    static LANE_FN int count_at(int g) { return 384 + 16 * (g / 4) + 3 * (g % 4); }
    static LANE_FN int unit_at(int n) { return 396 + 16 * n; }
    static LANE_FN constexpr StepSearch search() { return {2, 3, 8, 3.3f, 1.12f}; }
};

using Iq2Levels = SignedLevels<8, 25, 43>;

struct Iq2Xxs : LongLayout {
    static constexpr int bytes = 66;
    using Grid = Magnitudes<Iq2Levels, 8, 7>;
    using Steps = OddSteps<4, 1>;
    static LANE_FN Field number_field(int c) { return {16 + 64 * (c / 4) + 8 * (c % 4), 8, 0, 0}; }
    static LANE_FN int signs_at(int o) { return 48 + 64 * (o / 4) + 7 * (o % 4); }
    static LANE_FN int count_at(int g) { return 76 + 64 * g; }
    static LANE_FN constexpr StepSearch search() { return {4, 6, 43, 18, 1.1f}; }
};

struct Iq2Xs : LongLayout {
    static constexpr int bytes = 74, group = 16;
    using Grid = Magnitudes<Iq2Levels, 8, 7>;
    using Steps = OddSteps<4, 1>;
    static LANE_FN Field number_field(int c) { return {16 + 16 * c, 9, 0, 0}; }
    static LANE_FN int signs_at(int o) { return 25 + 16 * o; }
    static LANE_FN int count_at(int g) { return 528 + 4 * g; }
    static LANE_FN constexpr StepSearch search() { return {5, 6, 37, 24, 1}; }
};

struct Iq2S : LongLayout {
    static constexpr int bytes = 82, group = 16;
    using Grid = Magnitudes<Iq2Levels, 8, 8>;
    using Steps = OddSteps<4, 1>;
    static LANE_FN Field number_field(int c) { return {16 + 8 * c, 8, 528 + 2 * c, 2}; }
    static LANE_FN int signs_at(int o) { return 272 + 8 * o; }
    static LANE_FN int count_at(int g) { return 592 + 4 * g; }
    static LANE_FN constexpr StepSearch search() { return {3, 6, 43, 14, 1}; }
};

struct Iq3Xxs : LongLayout {
    static constexpr int bytes = 98;
    using Grid = Magnitudes<SignedLevels<4, 12, 20, 28, 36, 44, 52, 62>, 4, 7>;
    using Steps = OddSteps<4, 2>;
    static LANE_FN Field number_field(int c) { return {16 + 8 * c, 8, 0, 0}; }
    static LANE_FN int signs_at(int o) { return 528 + 32 * (o / 4) + 7 * (o % 4); }
    static LANE_FN int count_at(int g) { return 556 + 32 * g; }
    static LANE_FN constexpr StepSearch search() { return {4, 6, 50, 15, 1.1f}; }
};

struct Iq3S : LongLayout {
    static constexpr int bytes = 110;
    using Grid = Magnitudes<SignedLevels<1, 3, 5, 7, 9, 11, 13, 15>, 4, 8>;
    using Steps = OddSteps<4, 8>;
    static LANE_FN Field number_field(int c) { return {16 + 8 * c, 8, 528 + c, 1}; }
    static LANE_FN int signs_at(int o) { return 592 + 8 * o; }
    static LANE_FN int count_at(int g) { return 848 + 4 * g; }
    static LANE_FN constexpr StepSearch search() { return {4, 6, 12, 0.7f, 1.05f}; }
};

struct Mxfp4 {
    static constexpr int size = 32, group = 32, bytes = 17, code_bits = 4;
    using Grid = OneByOne<E2M1>;
    using Steps = PowerSteps;
    static LANE_FN int code_at(int i) { return 8 + 8 * (i % 16) + 4 * (i / 16); }
    static LANE_FN int count_at(int) { return 0; }
    static LANE_FN constexpr StepSearch search() { return {3, 3, 12, 0, 1}; }
};

struct Nvfp4 {
    static constexpr int size = 64, group = 16, bytes = 36, code_bits = 4;
    using Grid = OneByOne<E2M1>;
    using Steps = ByteFloatSteps;
    static LANE_FN int code_at(int i) { return 32 + 64 * (i / 16) + 8 * (i % 8) + 4 * (i / 8 % 2); }
    static LANE_FN int count_at(int g) { return 8 * g; }
    static LANE_FN constexpr StepSearch search() { return {10, 10, 10, 0, 1}; }
};

// The unit comes last, and is every group's step.
template <int Bytes> struct TernaryLayout : LongLayout {
    static constexpr int bytes = Bytes;
    using Grid = OneByOne<Trits>;
    using Steps = OddSteps<0, 8>;
    static LANE_FN int count_at(int) { return 0; }
    static LANE_FN int unit_at(int n) { return 8 * (Bytes - 2) + 4 * n; }
    static LANE_FN constexpr StepSearch search() { return {1, 1, 1, 0, 1}; }
};

struct Tq2 : TernaryLayout<66> {
    static constexpr int code_bits = 2;
    static LANE_FN int code_at(int i) { return 8 * (i / 128 * 32 + i % 32) + 2 * (i / 32 % 4); }
};

// A byte is a fraction of 256, rounded up, whose digits in base 3 are up to five codes.
struct Tq1 : TernaryLayout<54> {
    static LANE_FN int byte_of(int i) { return i < 160 ? i % 32 : i < 240 ? 32 + i % 16 : 48 + i % 4; }
    // What brings the code's digit to the front.
    static LANE_FN uint32_t power_of(int i) {
        return table_byte(0x511b090301, 0, uint32_t(i < 160 ? i / 32 : i < 240 ? (i - 160) / 16 : (i - 240) / 4));
    }
};

template <class Layout> struct Octets : Layout {};

using IQ1_S = Octets<Iq1S>;
using IQ1_M = Octets<Iq1M>;
using IQ2_XXS = Octets<Iq2Xxs>;
using IQ2_XS = Octets<Iq2Xs>;
using IQ2_S = Octets<Iq2S>;
using IQ3_XXS = Octets<Iq3Xxs>;
using IQ3_S = Octets<Iq3S>;
using MXFP4 = Octets<Mxfp4>;
using NVFP4 = Octets<Nvfp4>;
using TQ1_0 = Octets<Tq1>;
using TQ2_0 = Octets<Tq2>;

}  // namespace

#define TENSORROLL_OCTET_FORMATS(X) \
    X(IQ1_S) X(IQ1_M) X(IQ2_XXS) X(IQ2_XS) X(IQ2_S) X(IQ3_XXS) X(IQ3_S) X(MXFP4) X(NVFP4) X(TQ1_0) X(TQ2_0)
