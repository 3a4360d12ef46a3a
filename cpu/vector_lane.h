// The lane type of the instruction set that this file is compiled for, and its primitives.
// A "quad" is 128 bits: four words that belong to one row in memory and to one column in a lane.
#pragma once

#include <stdint.h>
#include <string.h>

#define VECTOR_FN inline __attribute__((always_inline))

#if defined(TENSORROLL_PLAIN)
#define TENSORROLL_LANES 1
#elif defined(__AVX512BW__)
#include <immintrin.h>
#define TENSORROLL_LANES 16
#elif defined(__AVX2__)
#include <immintrin.h>
#define TENSORROLL_LANES 8
#elif defined(__aarch64__)
#include <arm_neon.h>
#define TENSORROLL_LANES 4
#else
#error "compile for AVX-512, AVX2 or NEON, or define TENSORROLL_PLAIN"
#endif

namespace {

constexpr int kLanes = TENSORROLL_LANES;

#if TENSORROLL_LANES == 1

using Floats = float;
using Words = uint32_t;

#else

typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Words __attribute__((vector_size(4 * kLanes)));
typedef int32_t SignedWords __attribute__((vector_size(4 * kLanes)));

VECTOR_FN Words bits_of(Floats x) { return (Words)x; }
VECTOR_FN Floats from_bits(Words bits) { return (Floats)bits; }
VECTOR_FN Floats to_float(Words small) { return __builtin_convertvector((SignedWords)small, Floats); }

VECTOR_FN Floats lookup(const float* table, Words index) {
    Floats found{};
    _Pragma("GCC unroll 16") for (int lane = 0; lane < kLanes; ++lane) found[lane] = table[index[lane]];
    return found;
}

// In a byte shuffle, an index with its top bit set gives zero.
VECTOR_FN Words byte_indices(Words index) { return (index & 15u) | 0x80808000u; }

#if TENSORROLL_LANES == 4

VECTOR_FN Floats lesser(Floats a, Floats b) { return vminq_f32(a, b); }
VECTOR_FN Floats greater(Floats a, Floats b) { return vmaxq_f32(a, b); }
VECTOR_FN Floats multiply_add(Floats a, float b, Floats c) { return vfmaq_n_f32(c, a, b); }
VECTOR_FN Words zip_low(Words a, Words b) { return vzip1q_u32(a, b); }
VECTOR_FN Words zip_high(Words a, Words b) { return vzip2q_u32(a, b); }
VECTOR_FN Words table_byte(uint64_t low, uint64_t high, Words index) {
    return (Words)vqtbl1q_u8(vcombine_u8(vcreate_u8(low), vcreate_u8(high)), (uint8x16_t)byte_indices(index));
}
VECTOR_FN Words load_quads(const uint8_t* const* rows, int64_t at) { return (Words)vld1q_u8(rows[0] + at); }

#else

VECTOR_FN __m256i load_two_quads(const uint8_t* const* rows, int64_t at) {
    const __m128i first = _mm_loadu_si128((const __m128i*)(rows[0] + at));
    return _mm256_inserti128_si256(_mm256_castsi128_si256(first), _mm_loadu_si128((const __m128i*)(rows[4] + at)), 1);
}

#if TENSORROLL_LANES == 8

#define X86(name) _mm256_##name
using X86Words = __m256i;
VECTOR_FN X86Words repeat_quad(__m128i quad) { return _mm256_broadcastsi128_si256(quad); }
VECTOR_FN Words load_quads(const uint8_t* const* rows, int64_t at) { return (Words)load_two_quads(rows, at); }

#else

#define X86(name) _mm512_##name
using X86Words = __m512i;
VECTOR_FN X86Words repeat_quad(__m128i quad) { return _mm512_broadcast_i32x4(quad); }
VECTOR_FN Words load_quads(const uint8_t* const* rows, int64_t at) {
    return (Words)_mm512_inserti64x4(_mm512_castsi256_si512(load_two_quads(rows, at)), load_two_quads(rows + 8, at), 1);
}

#endif

VECTOR_FN Floats lesser(Floats a, Floats b) { return X86(min_ps)(a, b); }
VECTOR_FN Floats greater(Floats a, Floats b) { return X86(max_ps)(a, b); }
VECTOR_FN Floats multiply_add(Floats a, float b, Floats c) { return X86(fmadd_ps)(a, X86(set1_ps)(b), c); }
VECTOR_FN Words zip_low(Words a, Words b) { return (Words)X86(unpacklo_epi32)((X86Words)a, (X86Words)b); }
VECTOR_FN Words zip_high(Words a, Words b) { return (Words)X86(unpackhi_epi32)((X86Words)a, (X86Words)b); }
VECTOR_FN Words table_byte(uint64_t low, uint64_t high, Words index) {
    const X86Words table = repeat_quad(_mm_set_epi64x(int64_t(high), int64_t(low)));
    return (Words)X86(shuffle_epi8)(table, (X86Words)byte_indices(index));
}

#endif

// Transposes the 4 x 4 words that lie in the same quad of four vectors.
VECTOR_FN void transpose_quads(const Words* in, Words* out) {
    const Words a = zip_low(in[0], in[2]), b = zip_high(in[0], in[2]);
    const Words c = zip_low(in[1], in[3]), d = zip_high(in[1], in[3]);
    out[0] = zip_low(a, c), out[1] = zip_high(a, c), out[2] = zip_low(b, d), out[3] = zip_high(b, d);
}

#endif

}  // namespace
