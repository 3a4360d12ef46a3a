// The block formats, as data. In every one, value = step * level + offset, with one step and one
// offset a group. A block of one group stores them as halves; a block of 256 values stores two
// halves, the units, and for each group how many units its step and its (negated) offset are.
#pragma once

#include "grids.h"

namespace {

// Bits bits of each code, from byte At on. Run neighbouring codes take neighbouring bytes; the next
// Run codes take the next higher bits of the same bytes.
template <int At, int Bits, int Run> struct Plane {
    static constexpr int at = At, bits = Bits, run = Run;
    static LANE_FN int byte_of(int i) { return i / (Run * 8 / Bits) * Run + i % Run; }
    static LANE_FN int shift_of(int i) { return i / Run % (8 / Bits) * Bits; }
};
using NoPlane = Plane<0, 0, 0>;

// Where a group's count of units lies among the block's count bytes, in bits: a low and a high part.
struct Field {
    int low_at, low_bits, high_at, high_bits;
};

// How hard the scale search tries. A trial puts the group's extreme `least` ... `most` levels past the
// end of the grid; a mirrored one uses the grid's other end; a refit starts from the best so far.
struct Search {
    int trials, mirrored, refits;
    float least, most;
    int unit_trials;
};

struct SmallBlock {
    static constexpr int size = 32, group = 32, step_at = 0, offset_at = 2;
    static constexpr bool affine = false;
    using High = NoPlane;
};

struct Q8_0 : SmallBlock {
    static constexpr int bytes = 34;
    using Grid = Integers<-127, 127, 8, 0>;
    using Low = Plane<2, 8, 32>;
    static LANE_FN constexpr Search search() { return {3, 0, 0, -1.6f, 0.0f, 0}; }
};

struct Q5_1 : SmallBlock {
    static constexpr int bytes = 24;
    static constexpr bool affine = true;
    using Grid = Integers<0, 31, 5>;
    using High = Plane<4, 1, 1>;
    using Low = Plane<8, 4, 16>;
    static LANE_FN constexpr Search search() { return {12, 0, 1, -0.5f, 0.5f, 0}; }
};

struct Q5_0 : SmallBlock {
    static constexpr int bytes = 22;
    using Grid = Integers<-16, 15, 5>;
    using High = Plane<2, 1, 1>;
    using Low = Plane<6, 4, 16>;
    static LANE_FN constexpr Search search() { return {10, 0, 0, -1.6f, 0.8f, 0}; }
};

struct Q4_1 : SmallBlock {
    static constexpr int bytes = 20;
    static constexpr bool affine = true;
    using Grid = Integers<0, 15, 4>;
    using Low = Plane<4, 4, 16>;
    static LANE_FN constexpr Search search() { return {10, 0, 1, -0.4f, 0.6f, 0}; }
};

struct Q4_0 : SmallBlock {
    static constexpr int bytes = 18;
    using Grid = Integers<-8, 7, 4>;
    using Low = Plane<2, 4, 16>;
    static LANE_FN constexpr Search search() { return {10, 0, 0, -1.0f, 1.0f, 0}; }
};

struct IQ4_NL : SmallBlock {
    static constexpr int bytes = 18;
    using Grid = NonLinear;
    using Low = Plane<2, 4, 16>;
    static LANE_FN constexpr Search search() { return {8, 6, 1, -18.0f, 18.0f, 0}; }
};

struct LargeBlock {
    static constexpr int size = 256;
    static constexpr bool affine = false;
    using High = NoPlane;
};

struct IQ4_XS : LargeBlock {
    static constexpr int bytes = 136, group = 32, step_at = 0, counts_at = 2, count_bytes = 6;
    using Grid = NonLinear;
    using Counts = Integers<-32, 31, 6>;
    using Low = Plane<8, 4, 16>;
    static LANE_FN Field step_field(int g) { return {16 + 4 * g, 4, 2 * g, 2}; }
    static LANE_FN constexpr Search search() { return {8, 6, 1, -18.0f, 18.0f, 4}; }
};

struct Q6_K : LargeBlock {
    static constexpr int bytes = 210, group = 16, step_at = 208, counts_at = 192, count_bytes = 16;
    using Grid = Integers<-32, 31, 6>;
    using Counts = Integers<-128, 127, 8, 0>;
    using Low = Plane<0, 4, 64>;
    using High = Plane<128, 2, 32>;
    static LANE_FN Field step_field(int g) { return {8 * g, 8, 0, 0}; }
    static LANE_FN constexpr Search search() { return {6, 0, 0, -2.6f, 0.2f, 1}; }
};

// Q4_K and Q5_K keep eight 6-bit steps and eight 6-bit offsets in twelve bytes.
struct SixBitCounts : LargeBlock {
    static constexpr int group = 32, step_at = 0, offset_at = 2, counts_at = 4, count_bytes = 12;
    static constexpr bool affine = true;
    using Counts = Integers<0, 63, 6>;
    static LANE_FN Field step_field(int g) {
        return g < 4 ? Field{8 * g, 6, 0, 0} : Field{8 * (g + 4), 4, 8 * (g - 4) + 6, 2};
    }
    static LANE_FN Field offset_field(int g) {
        return g < 4 ? Field{8 * (g + 4), 6, 0, 0} : Field{8 * (g + 4) + 4, 4, 8 * g + 6, 2};
    }
};

struct Q5_K : SixBitCounts {
    static constexpr int bytes = 176;
    using Grid = Integers<0, 31, 5>;
    using High = Plane<16, 1, 32>;
    using Low = Plane<48, 4, 32>;
    static LANE_FN constexpr Search search() { return {10, 0, 1, -0.5f, 0.5f, 3}; }
};

struct Q4_K : SixBitCounts {
    static constexpr int bytes = 144;
    using Grid = Integers<0, 15, 4>;
    using Low = Plane<16, 4, 32>;
    static LANE_FN constexpr Search search() { return {12, 0, 1, -0.4f, 0.6f, 3}; }
};

struct Q3_K : LargeBlock {
    static constexpr int bytes = 110, group = 16, step_at = 108, counts_at = 96, count_bytes = 12;
    using Grid = Integers<-4, 3, 3>;
    using Counts = Integers<-32, 31, 6>;
    using High = Plane<0, 1, 32>;
    using Low = Plane<32, 2, 32>;
    static LANE_FN Field step_field(int g) {
        return {8 * (g % 8) + 4 * (g / 8), 4, 64 + 8 * (g % 4) + 2 * (g / 4), 2};
    }
    static LANE_FN constexpr Search search() { return {6, 0, 0, -0.7f, 0.8f, 2}; }
};

struct Q2_K : LargeBlock {
    static constexpr int bytes = 84, group = 16, step_at = 80, offset_at = 82, counts_at = 0, count_bytes = 16;
    static constexpr bool affine = true;
    using Grid = Integers<0, 3, 2>;
    using Counts = Integers<0, 15, 4>;
    using Low = Plane<16, 2, 32>;
    static LANE_FN Field step_field(int g) { return {8 * g, 4, 0, 0}; }
    static LANE_FN Field offset_field(int g) { return {8 * g + 4, 4, 0, 0}; }
    static LANE_FN constexpr Search search() { return {5, 0, 1, -0.1f, 0.6f, 2}; }
};

template <class Format> constexpr int kGroups = Format::size / Format::group;

}  // namespace

// A format goes in the first list if it has a packed GEMM, and otherwise in the second.
#define TENSORROLL_GEMM_FORMATS(X) \
    X(Q8_0) X(Q5_1) X(Q5_0) X(Q4_1) X(Q4_0) X(IQ4_NL) X(IQ4_XS) X(Q6_K) X(Q5_K) X(Q4_K) X(Q3_K) X(Q2_K)
#define TENSORROLL_BLOCK_FORMATS(X) TENSORROLL_GEMM_FORMATS(X)
#define TENSORROLL_FLOAT_FORMATS(X) X(F32) X(F16) X(BF16)
