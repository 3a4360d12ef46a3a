// A thread's reads and writes of device memory, as wide as their alignment allows.
// Every array starts on a multiple of 16 bytes, and every kernel argument is 8 bytes wide.
#pragma once

// Each source is compiled for one format at a time, which leaves the others declared but never referenced.
#pragma nv_diag_suppress 177
#ifndef FORMAT
#define FORMAT Q4_K
#endif

#include "../kernels/octets.h"

#define KERNEL extern "C" __global__ __launch_bounds__(128, 2) void
#define DEVICE_FN __device__ __forceinline__

namespace {

struct alignas(16) Quad {
    uint32_t words[4];
};

DEVICE_FN int64_t thread_index() { return int64_t(blockIdx.x) * blockDim.x + threadIdx.x; }

template <class Format> constexpr bool kIsFloat = false;
template <> constexpr bool kIsFloat<F32> = true;
template <> constexpr bool kIsFloat<F16> = true;
template <> constexpr bool kIsFloat<BF16> = true;

template <int Count> struct Registers {
    float values[Count];
    LANE_FN float operator[](int i) const { return values[i]; }
};

template <class Item> struct Strided {
    Item* first;
    int64_t stride;
    LANE_FN Item& operator[](int i) const { return first[i * stride]; }
    LANE_FN Strided operator+(int i) const { return {first + i * stride, stride}; }
};

// Contiguous along one axis or the other. Strides are in values.
struct Matrix {
    enum : int64_t { f32, f16, bf16 };
    const void* data;
    int64_t dtype, rows, columns, row_stride, column_stride;

    LANE_FN float widen_half(uint32_t bits) const { return dtype == f16 ? F16::widen(bits) : BF16::widen(bits); }

    LANE_FN float at(int64_t row, int64_t column) const {
        const int64_t index = row * row_stride + column * column_stride;
        return dtype == f32 ? static_cast<const float*>(data)[index] : widen_half(static_cast<const uint16_t*>(data)[index]);
    }

    // `column` and the length of a row are multiples of Count.
    template <int Count> LANE_FN Registers<Count> run(int64_t row, int64_t column) const {
        Registers<Count> x;
        const Quad* quads = static_cast<const Quad*>(data) + (row * row_stride + column) / (dtype == f32 ? 4 : 8);
        if (column_stride != 1) {
            LANE_UNROLL
            for (int i = 0; i < Count; ++i) x.values[i] = at(row, column + i);
        } else if (dtype == f32) {
            LANE_UNROLL
            for (int i = 0; i < Count; i += 4) {
                const Quad quad = quads[i / 4];
                LANE_UNROLL
                for (int j = 0; j < 4; ++j) x.values[i + j] = from_bits(quad.words[j]);
            }
        } else {
            LANE_UNROLL
            for (int i = 0; i < Count; i += 8) {
                const Quad quad = quads[i / 8];
                LANE_UNROLL
                for (int j = 0; j < 8; ++j) x.values[i + j] = widen_half(quad.words[j / 2] >> (j % 2 * 16));
            }
        }
        return x;
    }
};

// Writes nothing where `block` is null, for when only the loss is wanted.
template <class Format> struct BlockSink {
    uint8_t* block;

    LANE_FN void put8(int at, uint32_t word) {
        if (block) block[at] = uint8_t(word);
    }
    LANE_FN void put16(int at, uint32_t word) {
        if (Format::bytes % 2) put8(at, word), put8(at + 1, word >> 8);
        else if (block) *reinterpret_cast<uint16_t*>(block + at) = uint16_t(word);
    }
    LANE_FN void put32(int at, uint32_t word) {
        if (Format::bytes % 4 || at % 4) put16(at, word), put16(at + 2, word >> 16);
        else if (block) *reinterpret_cast<uint32_t*>(block + at) = word;
    }
    LANE_FN void put128(int at, const uint32_t* words) {
        if (Format::bytes % 16 || at % 16) {
            LANE_UNROLL
            for (int i = 0; i < 4; ++i) put32(at + 4 * i, words[i]);
        } else if (block) {
            *reinterpret_cast<Quad*>(block + at) = Quad{{words[0], words[1], words[2], words[3]}};
        }
    }
};

}  // namespace
