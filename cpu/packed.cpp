// Products with tiles that are decoded one at a time, into the first cache. Compiled once an instruction set.
#include "packed.h"

#include "books.h"

#include "../kernels/circuit.h"
#include "../kernels/trellis.h"

namespace {

using namespace tensorroll;

// Beyond this, the shuffles of AVX2 cost more than a load for each lane.
constexpr int kTableVectors = kLanes == 16 ? 16 : 8;

LANE_FN Floats load(const float* from) {
    Floats lanes;
    memcpy(&lanes, from, sizeof lanes);
    return lanes;
}

LANE_FN void add_to(float* to, Floats lanes) {
    lanes += load(to);
    memcpy(to, &lanes, sizeof lanes);
}

LANE_FN float sum_of(Floats lanes) {
#if TENSORROLL_LANES == 1
    return lanes;
#else
    typedef float Quad __attribute__((vector_size(16)));
    Quad quads[kLanes / 4];
    memcpy(quads, &lanes, sizeof lanes);
    for (int i = 1; i < kLanes / 4; ++i) quads[0] += quads[i];
    return (quads[0][0] + quads[0][2]) + (quads[0][1] + quads[0][3]);
#endif
}

LANE_FN bool all_zero(const float* values, int64_t count) {
    for (int64_t i = 0; i < count; ++i) {
        if (values[i] != 0) return false;
    }
    return true;
}

// The values of a run that lie in one row of its group.
struct Stretch {
    int start, count;
    int64_t row, column;
};

// The tiles at one place, which all cross from row to row at the same values.
class Place {
public:
    Stretch stretches[kRunValues];
    int count = 0;
    const int64_t group_rows;

    Place(const Tiles& tiles, int64_t place) : group_rows(tiles.group_rows), levels_(tiles.levels), run_words_(levels_.run_bytes / 4) {
        words_ = reinterpret_cast<const Words*>(tiles.words) + place * tiles.bands * run_words_;
        int64_t row = place * kRunValues / tiles.columns, column = place * kRunValues % tiles.columns;
        for (int start = 0; start < kRunValues; ++row, column = 0) {
            const int64_t in_row = tiles.columns - column, in_run = kRunValues - start;
            const int length = int(in_row < in_run ? in_row : in_run);
            stretches[count++] = {start, length, row, column};
            start += length;
        }
    }

    const Stretch* begin() const { return stretches; }
    const Stretch* end() const { return stretches + count; }

    // That of the first lane. Each further lane is a group later.
    int64_t row_of(int64_t band, const Stretch& stretch) const { return band * kLanes * group_rows + stretch.row; }

    LANE_APART const Floats* values_of(int64_t band) {
        const Words* run = words_ + band * run_words_;
        if (!levels_.count) return reinterpret_cast<const Floats*>(run);
        with_book<kTableVectors>(levels_, [&](const auto book) { decode_path(book, run, decoded_); });
        return decoded_;
    }

private:
    const Levels levels_;
    const int run_words_;
    const Words* words_;
    Floats decoded_[kRunValues];
};

LANE_FN Floats dot(const Floats* weights, const float* in, int count) {
    constexpr int kChains = 8;  // enough to hide the latency of a multiply-add
    Floats sums[kChains] = {};
    int at = 0;
    for (; at + kChains <= count; at += kChains) {
        LANE_UNROLL
        for (int i = 0; i < kChains; ++i) sums[i] += weights[at + i] * in[at + i];
    }
    Floats total{};
    for (; at < count; ++at) total += weights[at] * in[at];
    LANE_UNROLL
    for (int i = 0; i < kChains; ++i) total += sums[i];
    return total;
}

// For one vector, tiles that meet only zeros are not decoded. So a product also serves to look up a row.
void add_for_vector(Place& place, int64_t first_band, int64_t end_band, const float* in, float* out) {
    bool idle = true;
    for (const Stretch& stretch : place) idle = idle && all_zero(in + stretch.column, stretch.count);
    if (idle) return;
    for (int64_t band = first_band; band < end_band; ++band) {
        const Floats* weights = place.values_of(band);
        for (const Stretch& stretch : place) {
            float sums[kLanes];
            const Floats lanes = dot(weights + stretch.start, in + stretch.column, stretch.count);
            memcpy(sums, &lanes, sizeof lanes);
            float* rows = out + place.row_of(band, stretch);
            for (int lane = 0; lane < kLanes; ++lane) rows[lane * place.group_rows] += sums[lane];
        }
    }
}

void add_transposed_for_vector(Place& place, int64_t first_band, int64_t end_band, const float* in, float* out) {
    Floats sums[kRunValues] = {};
    for (int64_t band = first_band; band < end_band; ++band) {
        const Floats* weights = nullptr;
        for (const Stretch& stretch : place) {
            float factors[kLanes];
            const float* rows = in + place.row_of(band, stretch);
            for (int lane = 0; lane < kLanes; ++lane) factors[lane] = rows[lane * place.group_rows];
            if (all_zero(factors, kLanes)) continue;
            if (!weights) weights = place.values_of(band);
            const Floats lanes = load(factors);
            const int end = stretch.start + stretch.count;
            _Pragma("GCC unroll 4") for (int at = stretch.start; at < end; ++at) sums[at] += weights[at] * lanes;
        }
    }
    for (const Stretch& stretch : place) {
        for (int i = 0; i < stretch.count; ++i) out[stretch.column + i] += sum_of(sums[stretch.start + i]);
    }
}

// Part of a decoded tile, between rows of activations. Steps are in floats.
struct Patch {
    const float *weights, *in;
    float* out;
    int64_t terms, weight_step_in, weight_step_out, in_step, out_step;
};

// The sums stay in registers: so many outputs, for so many vectors of lanes.
template <int Outputs, int Vectors> LANE_FN void add_block(const Patch& patch, int64_t output, int64_t at) {
    Floats sums[Outputs][Vectors] = {};
    const float *weights = patch.weights + output * patch.weight_step_out, *in = patch.in + at;
    for (int64_t term = 0; term < patch.terms; ++term, weights += patch.weight_step_in, in += patch.in_step) {
        LANE_UNROLL
        for (int o = 0; o < Outputs; ++o) {
            LANE_UNROLL
            for (int v = 0; v < Vectors; ++v) sums[o][v] += load(in + v * kLanes) * weights[o * patch.weight_step_out];
        }
    }
    LANE_UNROLL
    for (int o = 0; o < Outputs; ++o) {
        LANE_UNROLL
        for (int v = 0; v < Vectors; ++v) add_to(patch.out + (output + o) * patch.out_step + at + v * kLanes, sums[o][v]);
    }
}

template <int Outputs, int Vectors> LANE_FN void add_blocks(const Patch& patch, int64_t outputs, int64_t at) {
    int64_t output = 0;
    for (; output + Outputs <= outputs; output += Outputs) add_block<Outputs, Vectors>(patch, output, at);
    for (; output < outputs; ++output) add_block<1, Vectors>(patch, output, at);
}

LANE_FN void add_patch(const Patch& patch, int64_t outputs, int64_t width) {
    constexpr int kOutputs = kLanes == 16 ? 8 : 4;  // AVX-512 has twice the registers of AVX2
    int64_t at = 0;
    for (; at + 2 * kLanes <= width; at += 2 * kLanes) add_blocks<kOutputs, 2>(patch, outputs, at);
    if (at < width) add_blocks<kOutputs, 1>(patch, outputs, at);
}

// For many vectors the lanes lie across them, and each weight is broadcast. Then the two directions differ only in steps.
void add_for_many(Place& place, int64_t first_band, int64_t end_band, const TileProduct& product) {
    const int64_t width = product.width, lane_step = place.group_rows * width;
    for (int64_t band = first_band; band < end_band; ++band) {
        const Floats* tile = place.values_of(band);
        for (const Stretch& stretch : place) {
            const float* weights = reinterpret_cast<const float*>(tile + stretch.start);
            const int64_t row = place.row_of(band, stretch) * width, column = stretch.column * width;
            if (product.transposed) {
                add_patch({weights, product.in + row, product.out + column, kLanes, 1, kLanes, lane_step, width}, stretch.count, width);
            } else {
                add_patch({weights, product.in + column, product.out + row, stretch.count, kLanes, 1, width, lane_step}, kLanes, width);
            }
        }
    }
}

void add_tiles(const Tiles& tiles, int64_t at, int64_t first_band, int64_t end_band, const TileProduct& product) {
    Place place(tiles, at);
    if (product.width > 1) add_for_many(place, first_band, end_band, product);
    else if (product.transposed) add_transposed_for_vector(place, first_band, end_band, product.in, product.out);
    else add_for_vector(place, first_band, end_band, product.in, product.out);
}

void add_gates(const Gates& gates, const float* in, int64_t features, int64_t width, float* out) {
    const Circuit circuit{gates.turns, gates.qubits, gates.entangled, gates.inverse};
    const int size = 1 << gates.qubits;
    Floats block[1 << kMostQubits], result[1 << kMostQubits];
    for (int64_t first = 0; first < features; first += size) {
        for (int64_t at = 0; at < width; at += kLanes) {
            for (int i = 0; i < size; ++i) block[i] = load(in + (first + i) * width + at);
            run_circuit(circuit, block, result);
            for (int i = 0; i < size; ++i) add_to(out + (first + i) * width + at, result[i]);
        }
    }
}

}  // namespace

const PackedKernels tensorroll::OF_THIS_SET(packed_){kLanes, add_tiles, add_gates};
