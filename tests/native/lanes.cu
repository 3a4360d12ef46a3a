// Instantiates the block arithmetic with one `float` a thread, as a GPU back end does.
#include "../../kernels/block.h"

struct Row {
    const float* values;
    template <int> __device__ const float* group(int first) const { return values + first; }
};

struct Bytes {
    uint8_t* block;
    __device__ void put16(int at, uint32_t word) { memcpy(block + at, &word, 2); }
    __device__ void put32(int at, uint32_t word) { memcpy(block + at, &word, 4); }
    __device__ void put128(int at, const uint32_t* words) { memcpy(block + at, words, 16); }
};

#define ROUND_TRIP(Format)                                                                                  \
    extern "C" __global__ void round_trip_##Format(float* values, const float* weights, uint8_t* blocks) {  \
        float* own = values + threadIdx.x * Format::size;                                                   \
        Bytes sink{blocks + threadIdx.x * Format::bytes};                                                   \
        encode_block<Format, float>(Row{own}, weights, sink);                                               \
        for (int first = 0; first < Format::size; first += 16) decode_sixteen<Format>(sink.block, first, own + first); \
    }
TENSORROLL_BLOCK_FORMATS(ROUND_TRIP)
