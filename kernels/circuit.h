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

template <int Qubit> LANE_FN void turn_qubit(const Circuit& circuit, float* __restrict__ x) {
    constexpr int apart = 1 << Qubit;
    if (Qubit >= circuit.qubits) return;
    // Only sums: GCC fuses a neighbouring sum and difference of products even with contraction off.
    const float* turn = circuit.turns + 4 * Qubit;
    const float a = turn[0], b = turn[circuit.inverse ? 2 : 1], c = turn[circuit.inverse ? 1 : 2], d = turn[3];
    for (int pair = 0; pair < 1 << (circuit.qubits - 1 - Qubit); ++pair, x += 2 * apart) {
        for (int i = 0; i < apart; ++i) {
            const float zero = x[i], one = x[i + apart];
            x[i] = a * zero + b * one, x[i + apart] = c * zero + d * one;
        }
    }
    if constexpr (Qubit + 1 < kMostQubits) turn_qubit<Qubit + 1>(circuit, x - (1 << circuit.qubits));
}

// The whole chain of CNOTs is one permutation: this is the index whose amplitude it moves to `index`.
LANE_FN int entangled_from(const Circuit& circuit, int index) { return (index ^ index << 1) & ((1 << circuit.qubits) - 1); }

// `in` is overwritten.
LANE_FN void run_circuit(const Circuit& circuit, float* __restrict__ in, float* __restrict__ out) {
    const int size = 1 << circuit.qubits;
    if (circuit.turns && !circuit.inverse) turn_qubit<0>(circuit, in);
    if (!circuit.entangled) {
        for (int i = 0; i < size; ++i) out[i] = in[i];
    } else if (circuit.inverse) {
        for (int i = 0; i < size; ++i) out[entangled_from(circuit, i)] = in[i];
    } else {
        for (int i = 0; i < size; ++i) out[i] = in[entangled_from(circuit, i)];
    }
    if (circuit.turns && circuit.inverse) turn_qubit<0>(circuit, out);
}

}  // namespace
