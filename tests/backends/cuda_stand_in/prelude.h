// What nvcc gives a source, for g++: enough to run a grid one thread after another.
#include <math.h>
#include <stdint.h>

#define __global__ __attribute__((visibility("default")))
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)

static struct {
    unsigned x, y;
} blockIdx, blockDim, threadIdx;

// A block's threads run last to first, so the one to read from has already passed the same shuffle.
static float shuffled[128][64];
static int shuffles;

static inline float __shfl_down_sync(unsigned, float value, unsigned apart, unsigned width) {
    shuffled[threadIdx.x][shuffles] = value;
    return shuffled[threadIdx.x + (threadIdx.x % width + apart < width ? apart : 0)][shuffles++];
}

// Every argument is an integer or a pointer, and spare ones do no harm.
extern "C" __global__ void run_grid(void* kernel, unsigned width, unsigned height, unsigned threads, const uint64_t* a) {
    blockDim.x = threads;
    for (blockIdx.y = 0; blockIdx.y < height; ++blockIdx.y) {
        for (blockIdx.x = 0; blockIdx.x < width; ++blockIdx.x) {
            for (threadIdx.x = threads; shuffles = 0, threadIdx.x--;) {
                reinterpret_cast<void (*)(...)>(kernel)(a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7]);
            }
        }
    }
}
