// The roll container's kernels, a thread for each run or block. The bytes are the cpu's with --fmad=false.
#include "memory.cuh"

#include "../kernels/circuit.h"
#include "../kernels/trellis.h"

KERNEL encode(const float* values, int64_t runs, const float* levels, int64_t count, int64_t run_bytes, int64_t trellis, uint8_t* stored) {
    const int64_t run = thread_index();
    if (run >= runs) return;
    const Codebook book{levels, int(count), int(run_bytes)};
    uint32_t codes[kRunValues];
    if (trellis) {
        trellis_path(book, values + run * kRunValues, codes);
        pack_path(book, codes, 1, stored + run * run_bytes);
    } else {
        nearest_levels(book, values + run * kRunValues, codes);
        pack_levels(book, codes, 1, stored + run * run_bytes);
    }
}

KERNEL decode(const uint8_t* stored, int64_t runs, const float* levels, int64_t count, int64_t run_bytes, int64_t trellis, float* values) {
    const int64_t run = thread_index();
    if (run >= runs) return;
    const Codebook book{levels, int(count), int(run_bytes)};
    if (trellis) decode_path(book, stored + run * run_bytes, values + run * kRunValues);
    else decode_levels(book, stored + run * run_bytes, values + run * kRunValues);
}

KERNEL apply_gates(float* values, int64_t blocks, const float* turns, int64_t qubits, int64_t entangled, int64_t inverse, float* out) {
    const int64_t first = thread_index() << qubits;
    if (thread_index() < blocks) run_circuit(Circuit{turns, int(qubits), entangled != 0, inverse != 0}, values + first, out + first);
}
