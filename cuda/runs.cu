// The roll container's kernels, a thread for each run, piece or block. The bytes are the cpu's with --fmad=false.
#include "memory.cuh"

#include "../kernels/circuit.h"
#include "../kernels/feedback.h"
#include "../kernels/trellis.h"

struct Code {
    const float* levels;
    int64_t count, run_bytes, trellis;

    DEVICE_FN Codebook book() const { return {levels, int(count), int(run_bytes)}; }
};

// As Columns in cpu/container.h. Until a value is rounded, its error is the value plus the errors carried to it.
struct Columns {
    const float *values, *scales, *panels;
    float* errors;
    int64_t count, length;
};

namespace {

DEVICE_FN void encode_run(const Code& code, const float* values, uint32_t* stored) {
    const Codebook book = code.book();
    uint32_t codes[kRunValues], run[kMostRunWords + 2];
    if (code.trellis) {
        uint32_t fours[2 * kFields];
        trellis_path(book, values, codes);
        gather_path(book, codes, run, fours);
        pack_fractions(book, fours, run);
    } else {
        nearest_levels(book, values, kRunValues, codes);
        pack_levels(book, codes, run);
    }
    for (int word = 0; word < book.run_bytes / 4; ++word) stored[word] = run[word];
}

DEVICE_FN void decode_run(const Code& code, const uint32_t* stored, float* values) {
    if (code.trellis) decode_path(code.book(), stored, values);
    else decode_levels(code.book(), stored, values);
}

}  // namespace

KERNEL encode(const float* values, int64_t runs, const Code* code, uint32_t* stored) {
    const int64_t run = thread_index();
    if (run < runs) encode_run(*code, values + run * kRunValues, stored + run * (code->run_bytes / 4));
}

KERNEL decode(const uint32_t* stored, int64_t runs, const Code* code, float* values) {
    const int64_t run = thread_index();
    if (run < runs) decode_run(*code, stored + run * (code->run_bytes / 4), values + run * kRunValues);
}

// Each row is a piece's values, then its scale.
KERNEL piece_errors(const float* rows, int64_t pieces, const Code* code, float* errors) {
    const float* own = rows + thread_index() * (kPieceValues + 1);
    if (thread_index() < pieces) errors[thread_index()] = piece_error(code->book(), own, own[kPieceValues]);
}

// A thread for each run of the strip that starts at column `at`.
KERNEL round_strip(const Columns* all, const Code* code, int64_t at, uint32_t* stored) {
    const int64_t first = at * all->length + thread_index() * kRunValues;
    if (thread_index() * kRunValues >= kPanel * all->length) return;
    float x[kRunValues];
    for (int i = 0; i < kRunValues; ++i) x[i] = all->errors[first + i] / all->scales[first + i];
    uint32_t* own = stored + first / kRunValues * (code->run_bytes / 4);
    encode_run(*code, x, own);
    decode_run(*code, own, x);
    for (int i = 0; i < kRunValues; ++i) all->errors[first + i] = all->values[first + i] - x[i] * all->scales[first + i];
}

// Carries that strip's errors to all later ones: a thread for each of those in each row.
KERNEL carry_strip(const Columns* all, int64_t at) {
    const int64_t length = all->length, row = thread_index() % length, to = at + kPanel * (1 + thread_index() / length);
    if (to >= all->count) return;
    const DenseFactor factor{all->panels + at * kPanel, all->count};
    carry_to<float>(Strided<float>{all->errors + to * length + row, length}, factor, {all->errors + at * length + row, length}, kPanel, int(to));
}

KERNEL apply_gates(float* values, int64_t blocks, const float* turns, int64_t qubits, int64_t entangled, int64_t inverse, float* out) {
    const int64_t first = thread_index() << qubits;
    if (thread_index() < blocks) run_circuit(Circuit{turns, int(qubits), entangled != 0, inverse != 0}, values + first, out + first);
}
