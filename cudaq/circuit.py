"""The circuit as CUDA-Q kernels. Qubit q is bit q of an amplitude's index, which is CUDA-Q's own order."""

import numpy as np
from numpy.typing import NDArray

import cudaq


@cudaq.kernel
def rotate(qubits: cudaq.qview, angles: list[float], sign: float):
    for q in range(len(angles)):
        ry(sign * angles[q], qubits[q])


@cudaq.kernel
def entangle(qubits: cudaq.qview):
    for q in range(qubits.size() - 1):
        x.ctrl(qubits[q], qubits[q + 1])


@cudaq.kernel
def disentangle(qubits: cudaq.qview):
    for step in range(qubits.size() - 1):
        q = qubits.size() - 2 - step
        x.ctrl(qubits[q], qubits[q + 1])


@cudaq.kernel
def gates(qubits: cudaq.qview, angles: list[float], entangled: bool, inverse: bool):
    if inverse:
        if entangled:
            disentangle(qubits)
        rotate(qubits, angles, -1.0)
    else:
        rotate(qubits, angles, 1.0)
        if entangled:
            entangle(qubits)


@cudaq.kernel
def evolve(state: cudaq.State, angles: list[float], entangled: bool, inverse: bool):
    qubits = cudaq.qvector(state)
    gates(qubits, angles, entangled, inverse)


@cudaq.kernel
def measure(state: cudaq.State, angles: list[float], entangled: bool, inverse: bool):
    qubits = cudaq.qvector(state)
    gates(qubits, angles, entangled, inverse)
    mz(qubits)


def prepare(amplitudes: NDArray[np.float64]) -> cudaq.State:
    """CUDA-Q does not check the norm, which must be 1."""
    return cudaq.State.from_data(np.asarray(amplitudes, cudaq.complex()))


def amplitudes_after(
    amplitudes: NDArray[np.float64], angles: list[float], entangled: bool, inverse: bool
) -> NDArray[np.float64]:
    return np.array(cudaq.get_state(evolve, prepare(amplitudes), angles, entangled, inverse)).real


def counts_after(
    amplitudes: NDArray[np.float64], angles: list[float], entangled: bool, inverse: bool, shots: int, seed: int
) -> NDArray[np.int64]:
    cudaq.set_random_seed(seed)
    counts = np.zeros(len(amplitudes), np.int64)
    for bits, count in cudaq.sample(
        measure, prepare(amplitudes), angles, entangled, inverse, shots_count=shots
    ).items():
        counts[int(bits[::-1], 2)] = count  # Its strings put qubit 0 first.
    return counts
