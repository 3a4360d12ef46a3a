// What one instruction set's build offers for products with weights that stay packed. Sets agree only up to rounding.
#pragma once

#include "container.h"

namespace tensorroll {

// A matrix whose rows lie end to end in runs of 256 values. A group is the fewest rows that make whole runs, a band is
// a group for each lane, and a tile is the runs at one place in a band's groups, with their words interleaved by lane.
struct Tiles {
    const uint32_t* words;  // [group_runs][bands][words of a run][lanes]
    Levels levels;          // with no levels, a run is 256 floats
    int64_t columns, group_rows, group_runs, bands;
};

// Activations are [features][width], and the width is 1 or a multiple of the lanes.
struct TileProduct {
    const float* in;
    float* out;
    int64_t width;
    bool transposed;
};

struct PackedKernels {
    int lanes;
    // Adds the terms of some bands' tiles at one place. The activations cover the rows that pad the last band too.
    void (*add_tiles)(const Tiles& tiles, int64_t place, int64_t first_band, int64_t end_band, const TileProduct& product);
    // Adds the circuit's result for each block of features. The width is a multiple of the lanes.
    void (*add_gates)(const Gates& gates, const float* in, int64_t features, int64_t width, float* out);
};

extern const PackedKernels packed_plain, packed_avx2, packed_avx512, packed_neon;

}  // namespace tensorroll
