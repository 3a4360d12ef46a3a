// A trellis leaf laid out for integer products, and what one instruction set's build offers for it.
//
// A line of the leaf is cut into four strands, and each byte of a vector follows one strand: byte 16 q + 4 k + r has
// strand k of line 4 q + r. A band is the lines of one vector, and a block is eight steps along the strands. For each
// block and band there is a vector of branch bits, and one more vector for each bit of a digit.
//
// The levels are symmetric, so a level of an odd subset is stored as the opposite of one of an even subset.
#pragma once

#include "container.h"

namespace tensorroll {

// Activations that share a scale: so many lines, or a block of each strand.
constexpr int kGroup = 32;
// With more levels than these digits give, bytes are too coarse for them.
constexpr int kMostDigitBits = 5, kMostRadix = 1 << kMostDigitBits;
// Vectors that are multiplied at once: few enough for their activations to stay in the second cache.
constexpr int64_t kMostWidth = 64;
constexpr int kLargestByte = 127;

struct Planes {
    uint8_t* vectors;    // [blocks][bands][1 + digit_bits]
    uint8_t* histories;  // [bands]: the branch bits before each strand
    int digit_bits;
    int64_t lines, length, bands, blocks;
    int64_t used_length;
    float levels[2][kMostRadix];  // of the even subsets
    int8_t byte_levels[2][kMostRadix];
    float unit;  // of those bytes
};

// Activations are [features][width]. The width is 1, or a multiple of the lines of a band.
struct PlaneProduct {
    const float* in;
    float* out;
    int64_t width;
    bool transposed;  // if so, there is an input for each line; otherwise an output
    uint32_t* codes;  // [groups][8][width], and a vector to spare: the inputs as bytes
    float* scales;    // [groups][width]
};

struct PlaneKernels {
    int band_lines;
    // The runs hold the lines end to end.
    void (*transcode)(const Levels& levels, const uint8_t* runs, const Planes& planes);
    void (*round_inputs)(const Planes& planes, const PlaneProduct& product);
    // These two add to some groups of outputs. The second reads the inputs and the levels as they are.
    void (*add_rounded)(const Planes& planes, const PlaneProduct& product, int64_t first_group, int64_t end_group);
    void (*add_exact)(const Planes& planes, const PlaneProduct& product, int64_t first_group, int64_t end_group);
};

extern const PlaneKernels planes_plain, planes_avx2, planes_avx512, planes_neon;

}  // namespace tensorroll
