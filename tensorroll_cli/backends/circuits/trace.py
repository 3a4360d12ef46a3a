"""The gate trace: every circuit of a program, gate by gate. The simulators and the butterfly answer to it."""

import hashlib
import json
import math
from collections.abc import Sequence
from typing import Literal, Self

import numpy as np
from pydantic import model_validator

from ...formats.arrays import Doubles, Floats
from ...formats.forms import Qubits, Shots
from ...formats.kernels import Gates
from ...runtime.documents import Document

TRACE = "trace.json"
TOLERANCE = 1e-6
"""On the amplitudes of a unit state. The butterfly works in single precision, and stays well within it."""


class Gate(Document):
    gate: Literal["RY", "CNOT"]
    qubits: tuple[int, ...]
    """Qubit q is bit q of an amplitude's index. A CNOT's control comes first."""
    angle: float | None = None


def spelt_out(gates: Gates) -> tuple[Gate, ...]:
    sign = -1 if gates.inverse else 1
    forward = [Gate(gate="RY", qubits=(q,), angle=sign * angle) for q, angle in enumerate(gates.angles)]
    forward += [Gate(gate="CNOT", qubits=(q, q + 1)) for q in range(gates.qubits - 1) if gates.entangled]
    return tuple(forward[::sign])


def replayed(blocks: Floats, gates: Sequence[Gate]) -> Doubles:
    """One gate at a time, in double precision."""
    states = blocks.astype(np.float64)
    index = np.arange(blocks.shape[1])
    for gate in gates:
        flipped = states[:, index ^ (1 << gate.qubits[-1])]
        is_one = index >> gate.qubits[0] & 1
        if gate.angle is None:
            states = np.where(is_one, flipped, states)
        else:
            states = math.cos(gate.angle / 2) * states + math.sin(gate.angle / 2) * (2 * is_one - 1) * flipped
    return states


def largest_difference(result: Floats | Doubles, expected: Floats | Doubles) -> float:
    """Between the amplitudes of any block, as a unit state. Infinite if one is not a number."""
    # Below this norm, single precision runs out of exponent and no longer rounds relatively.
    norms = np.maximum(np.linalg.norm(expected.astype(np.float64), axis=1, keepdims=True), 1e-35)
    largest = float((np.abs(result.astype(np.float64) - expected) / norms).max(initial=0))
    return math.inf if math.isnan(largest) else largest


def trial_block(qubits: int) -> Floats:
    """Unequal values of both signs, which no wrong order of bits leaves as they were."""
    return np.sin(np.arange(1, 1 + (1 << qubits)) ** 2).astype(np.float32)[None]


class TracedCircuit(Document):
    n_qubits: Qubits
    angles: tuple[float, ...]
    entangled: bool
    inverse: bool
    """These three are the arguments of the kernels that must equal `gates`."""
    gates: tuple[Gate, ...]
    shots: Shots | None = None
    """None for the exact readout."""
    blocks: int
    ops: tuple[int, ...]

    @classmethod
    def of(cls, gates: Gates, shots: int | None, blocks: int, ops: Sequence[int] = ()) -> Self:
        return cls(
            n_qubits=gates.qubits,
            angles=gates.angles,
            entangled=gates.entangled,
            inverse=gates.inverse,
            gates=spelt_out(gates),
            shots=shots,
            blocks=blocks,
            ops=tuple(ops),
        )

    @property
    def arguments(self) -> Gates:
        return Gates(self.n_qubits, self.angles, self.entangled, self.inverse)


def _checksum(circuits: Sequence[TracedCircuit]) -> str:
    text = json.dumps([circuit.as_json() for circuit in circuits], sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()


class GateTrace(Document):
    trace_version: Literal[1] = 1
    sha256: str
    circuits: tuple[TracedCircuit, ...]

    @classmethod
    def of(cls, circuits: Sequence[TracedCircuit]) -> Self:
        return cls(sha256=_checksum(circuits), circuits=tuple(circuits))

    @model_validator(mode="after")
    def _undamaged(self) -> Self:
        if self.sha256 != _checksum(self.circuits):
            raise ValueError("the circuits do not match their checksum; run `lower` again")
        return self
