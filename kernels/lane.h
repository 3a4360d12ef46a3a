// What the kernels may ask of a lane type, given here for `float`: one lane a thread.
// A vector back end declares the same primitives for its own type before it includes this file.
// Every operation is exactly rounded and only `multiply_add` is fused, so all lane types give the same bits.
#pragma once

#include <math.h>
#include <stdint.h>
#include <string.h>

#ifdef __CUDACC__
#define LANE_FN __host__ __device__ __forceinline__
#define LANE_APART __host__ __device__ __noinline__  // for what is long, and called from several places
#define LANE_UNROLL _Pragma("unroll")
#define LANE_ROLLED _Pragma("unroll 1")  // where unrolling would run a GPU thread out of registers
#else
#define LANE_FN inline __attribute__((always_inline))
#define LANE_APART __attribute__((noinline))
#define LANE_UNROLL _Pragma("GCC unroll 32")
#define LANE_ROLLED
#endif

// Unnamed, because these headers are compiled once an instruction set and the copies must not merge.
namespace {

LANE_FN uint32_t bits_of(float x) {
    uint32_t bits;
    memcpy(&bits, &x, sizeof bits);
    return bits;
}

LANE_FN float from_bits(uint32_t bits) {
    float x;
    memcpy(&x, &bits, sizeof x);
    return x;
}

LANE_FN float to_float(uint32_t small) { return float(int32_t(small)); }
LANE_FN float lesser(float a, float b) { return a < b ? a : b; }
LANE_FN float greater(float a, float b) { return a > b ? a : b; }
LANE_FN float multiply_add(float a, float b, float c) { return fmaf(a, b, c); }

LANE_FN float lookup(const float* table, uint32_t index) { return table[index]; }

// Byte `index & 15` of a table of sixteen, given as two little-endian halves.
LANE_FN uint32_t table_byte(uint64_t low, uint64_t high, uint32_t index) {
    return uint32_t(((index & 8) ? high : low) >> (8 * (index & 7))) & 0xff;
}

// The 32-bit unsigned integer that goes with a lane type.
template <class Lane> using Word = decltype(bits_of(Lane{}));

template <class Lane> LANE_FN Lane splat(float x) { return x - Lane{}; }
template <class Lane> LANE_FN Lane magnitude(Lane x) { return from_bits(bits_of(x) & 0x7fffffffu); }

template <class Lane> LANE_FN Lane clamp(Lane x, float lowest, float highest) {
    return lesser(greater(x, splat<Lane>(lowest)), splat<Lane>(highest));
}

// Adding 1.5 * 2^23 rounds to nearest even and leaves the integer in the low bits of the sum.
constexpr float kRounder = 12582912.0f;
template <class Lane> LANE_FN Lane round_nearest(Lane x) { return (x + kRounder) - kRounder; }
template <class Lane> LANE_FN Word<Lane> low_bits(Lane x) { return bits_of(x + kRounder); }

// 1 / x, or 0 for an x far below anything a stored scale can express.
template <class Lane> LANE_FN Lane inverse_or_zero(Lane x) {
    const auto usable = magnitude(x) > 1e-20f;
    return usable ? 1.0f / (usable ? x : splat<Lane>(1.0f)) : Lane{};
}

}  // namespace
