// What NVRTC gives a source, for g++. threads.cpp runs the grid.
#include <math.h>
#include <stdint.h>
#include <string.h>

#define __global__ __attribute__((visibility("default")))
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static

#pragma GCC visibility push(default)
extern "C" {
extern struct {
    unsigned x, y;
} blockIdx, blockDim, threadIdx;
void __syncthreads();
void __syncwarp(unsigned mask);
uint32_t stand_in_shuffle(unsigned mask, uint32_t own, unsigned lane);
}
#pragma GCC visibility pop

template <class Value> static Value shuffled(unsigned mask, Value value, unsigned lane) {
    static_assert(sizeof value == 4);
    uint32_t bits;
    memcpy(&bits, &value, 4), bits = stand_in_shuffle(mask, bits, lane), memcpy(&value, &bits, 4);
    return value;
}

template <class Value> static Value __shfl_down_sync(unsigned mask, Value value, unsigned apart, unsigned width) {
    return shuffled(mask, value, threadIdx.x % 32 + (threadIdx.x % width + apart < width ? apart : 0));
}

template <class Value> static Value __shfl_xor_sync(unsigned mask, Value value, unsigned flipped) {
    return shuffled(mask, value, threadIdx.x % 32 ^ flipped);
}
