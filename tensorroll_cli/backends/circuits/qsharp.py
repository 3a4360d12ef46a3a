"""The qsharp back end: the operations of qsharp/src/Circuit.qs, on the QDK's simulator."""

import os
from importlib import import_module

import numpy as np

from ...formats.arrays import Doubles
from ...formats.kernels import Gates
from ..protocol import SOURCES, Settings
from .backend import SimulatorBackend
from .toolchain import Counts, Toolchain, checked
from .trace import Gate, GateTrace

_SHOTS_AT_ONCE = 4096

_MAIN = """// Written by tensorroll from trace.json, whose checksum is {sha256}.
import Std.Diagnostics.CheckOperationsAreEqual;
import Std.Diagnostics.Fact;
{operations}
/// Proves that the kernels apply the trace's gates, then takes one shot of them on a sample block.
operation Run(
    count : Int,
    traced : Qubit[] => Unit is Adj,
    angles : Double[],
    entangled : Bool,
    inverse : Bool
) : Result[] {{
    let kernels = Circuit.Gates(angles, entangled, inverse, _);
    Fact(CheckOperationsAreEqual(count, kernels, traced), "the kernels do not apply the trace's gates");
    let block = Std.Arrays.MappedOverRange(i -> Std.Math.Sin(Std.Convert.IntAsDouble(i * i)), 1..2^count);
    let shot = Circuit.Shot(block, angles, entangled, inverse);
    Message($"{{count}} qubits: the kernels equal the trace; one shot gave {{shot}}");
    shot
}}

operation Main() : Result[][] {{
    [{calls}
    ]
}}
"""


def _arguments(gates: Gates) -> str:
    return f"{list(gates.angles)}, {gates.entangled}, {gates.inverse}".lower()


def _statement(gate: Gate) -> str:
    qubits = ", ".join(f"qubits[{q}]" for q in gate.qubits)
    return f"    CNOT({qubits});\n" if gate.angle is None else f"    Ry({gate.angle!r}, {qubits});\n"


class QSharp(Toolchain):
    name, package = "qsharp", "qdk"
    files = ("qsharp.json", "src/Circuit.qs", "main.py")
    device = "Q#'s sparse simulator (double precision)"

    def __init__(self, simulator: str) -> None:
        os.environ["QDK_PYTHON_TELEMETRY"] = "none"
        self._qsharp = import_module("qdk.qsharp")
        self._compile()

    def _compile(self, profile: str = "Unrestricted") -> None:
        target = getattr(self._qsharp.TargetProfile, profile)
        self._qsharp.init(project_root=str(SOURCES / self.name), target_profile=target)
        self._circuit = import_module("qdk").code.Circuit

    @classmethod
    def sources(cls, trace: GateTrace) -> dict[str, str]:
        operations = "".join(
            f"\noperation Traced{i}(qubits : Qubit[]) : Unit is Adj {{\n{''.join(map(_statement, circuit.gates))}}}\n"
            for i, circuit in enumerate(trace.circuits)
        )
        calls = ",".join(
            f"\n        Run({circuit.n_qubits}, Traced{i}, {_arguments(circuit.arguments)})"
            for i, circuit in enumerate(trace.circuits)
        )
        main = _MAIN.format(sha256=trace.sha256, operations=operations, calls=calls)
        return super().sources(trace) | {"src/Main.qs": main}

    def amplitudes(self, state: Doubles, gates: Gates) -> Doubles:
        arguments = checked(state, gates).tolist(), *gates.arguments
        (shot,) = self._qsharp.run(self._circuit.Evolve, 1, *arguments, save_events=True)
        return np.array(shot["dumps"][0].as_dense_state(), complex).real

    def counts(self, state: Doubles, gates: Gates, shots: int, seed: int) -> Counts:
        counts = np.zeros(len(state), np.int64)
        set_bit = self._qsharp.Result.One
        arguments = checked(state, gates).tolist(), *gates.arguments
        for first in range(0, shots, _SHOTS_AT_ONCE):  # Q# gives shot i the seed plus i.
            batch = min(shots - first, _SHOTS_AT_ONCE)
            for bits in self._qsharp.run(self._circuit.Shot, batch, *arguments, seed=seed + first):
                counts[sum(1 << q for q, bit in enumerate(bits) if bit == set_bit)] += 1
        return counts

    def qir(self, gates: Gates) -> str:
        self._compile("Base")
        try:
            return str(self._qsharp.compile(f"Circuit.FromZeros({gates.qubits}, {_arguments(gates)})"))
        finally:
            self._compile()


TOOLCHAIN = QSharp


def open_backend(settings: Settings) -> SimulatorBackend:
    return SimulatorBackend(QSharp, settings)
