// The loops around the roll container's kernels. Compiled once an instruction set, named by TENSORROLL_SET.
#include "kernels.h"
#include "vector_lane.h"

#include "../kernels/circuit.h"
#include "../kernels/trellis.h"

namespace {

using tensorroll::Gates;
using tensorroll::Levels;

void encode(const Levels& levels, const float* values, int64_t runs, uint8_t* stored) {
    const Codebook book{levels.levels, levels.count, levels.run_bytes};
    for (int64_t first = 0; first < runs; first += kLanes) {
        const int used = int(runs - first < kLanes ? runs - first : kLanes);
        Floats x[kRunValues] = {};
        Words codes[kRunValues];
        for (int lane = 0; lane < used; ++lane) {
            for (int i = 0; i < kRunValues; ++i, ++values) memcpy(reinterpret_cast<char*>(x + i) + 4 * lane, values, 4);
        }
        if (levels.trellis) trellis_path(book, x, codes);
        else nearest_levels(book, x, codes);
        uint32_t flat[kRunValues * kLanes];
        memcpy(flat, codes, sizeof flat);
        for (int lane = 0; lane < used; ++lane, stored += book.run_bytes) {
            if (levels.trellis) pack_path(book, flat + lane, kLanes, stored);
            else pack_levels(book, flat + lane, kLanes, stored);
        }
    }
}

void decode(const Levels& levels, const uint8_t* stored, int64_t runs, float* values) {
    const Codebook book{levels.levels, levels.count, levels.run_bytes};
    for (int64_t run = 0; run < runs; ++run, stored += book.run_bytes, values += kRunValues) {
        if (levels.trellis) decode_path(book, stored, values);
        else decode_levels(book, stored, values);
    }
}

void apply_gates(const Gates& gates, const float* values, int64_t blocks, float* out) {
    const Circuit circuit{gates.turns, gates.qubits, gates.entangled, gates.inverse};
    const int size = 1 << gates.qubits;
    alignas(64) float block[1 << kMostQubits], result[1 << kMostQubits];
    for (int64_t b = 0; b < blocks; ++b, values += size, out += size) {
        memcpy(block, values, sizeof(float) * size);
        run_circuit(circuit, block, result);
        memcpy(out, result, sizeof(float) * size);
    }
}

}  // namespace

const tensorroll::RunKernels tensorroll::OF_THIS_SET(runs_){encode, decode, apply_gates};
