// The circuit as a butterfly over one block: an RY on each qubit, then CNOT q -> q + 1. Qubit q is bit q of the index.
#pragma once

#include "lane.h"

namespace {

constexpr int kMostQubits = 8;

struct Circuit {
    const float* turns;  // for each qubit, its RY as a 2 x 2 matrix; null for no RY
    int qubits;
    bool entangled, inverse;
};

struct Turn {
    float a, b, c, d;

    LANE_FN Turn(const Circuit& circuit, int qubit) {
        const float* turn = circuit.turns + 4 * qubit;
        a = turn[0], b = turn[circuit.inverse ? 2 : 1], c = turn[circuit.inverse ? 1 : 2], d = turn[3];
    }

    // Only sums: GCC fuses a neighbouring sum and difference of products even with contraction off.
    template <class Lane> LANE_FN void operator()(Lane& zero, Lane& one) const {
        const Lane first = a * zero + b * one;
        one = c * zero + d * one, zero = first;
    }
};

// Two qubits a pass, which halves the trips to memory.
template <class Lane> LANE_FN void turn_qubits(const Circuit& circuit, Lane* x) {
    const int size = 1 << circuit.qubits;
    for (int qubit = 0; qubit + 1 < circuit.qubits; qubit += 2) {
        const Turn lower(circuit, qubit), upper(circuit, qubit + 1);
        const int apart = 1 << qubit;
        for (int i = 0; i < size; i = (i + 1 + 3 * apart) & ~(3 * apart)) {
            Lane p = x[i], q = x[i + apart], r = x[i + 2 * apart], s = x[i + 3 * apart];
            lower(p, q), lower(r, s), upper(p, r), upper(q, s);
            x[i] = p, x[i + apart] = q, x[i + 2 * apart] = r, x[i + 3 * apart] = s;
        }
    }
    if (circuit.qubits % 2) {
        const Turn last(circuit, circuit.qubits - 1);
        for (int i = 0; i < size / 2; ++i) last(x[i], x[i + size / 2]);
    }
}

// The whole chain of CNOTs is one permutation: this is the index whose amplitude it moves to `index`.
LANE_FN int entangled_from(const Circuit& circuit, int index) {
    return circuit.entangled ? (index ^ index << 1) & ((1 << circuit.qubits) - 1) : index;
}

// A lane owns a block. `in` is overwritten.
template <class Lane> LANE_FN void run_circuit(const Circuit& circuit, Lane* __restrict__ in, Lane* __restrict__ out) {
    const int size = 1 << circuit.qubits;
    if (circuit.inverse) {
        for (int i = 0; i < size; ++i) out[entangled_from(circuit, i)] = in[i];
        if (circuit.turns) turn_qubits(circuit, out);
    } else {
        if (circuit.turns) turn_qubits(circuit, in);
        for (int i = 0; i < size; ++i) out[i] = in[entangled_from(circuit, i)];
    }
}

}  // namespace
