"""Runs each circuit of trace.json on a sample block, and checks circuit.py's kernels against the trace's gates.

    python main.py [qpp-cpu | nvidia]

It needs only cudaq and NumPy.
"""

import hashlib
import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
from circuit import amplitudes_after, counts_after, prepare
from numpy.typing import NDArray

import cudaq


def read_circuits() -> list[dict[str, Any]]:
    trace = json.loads(Path(__file__).with_name("trace.json").read_bytes())
    text = json.dumps(trace["circuits"], sort_keys=True, separators=(",", ":"))
    if trace["trace_version"] != 1 or hashlib.sha256(text.encode()).hexdigest() != trace["sha256"]:
        sys.exit("trace.json is of another version, or does not match its checksum; run `tensorroll lower` again")
    return trace["circuits"]


def as_traced(amplitudes: NDArray[np.float64], gates: list[dict[str, Any]]) -> NDArray[np.float64]:
    kernel, state = cudaq.make_kernel(cudaq.State)
    register = kernel.qalloc(state)
    for gate in gates:
        qubits = [register[q] for q in gate["qubits"]]
        if gate["gate"] == "RY":
            kernel.ry(gate["angle"], *qubits)
        else:
            kernel.cx(*qubits)
    return np.array(cudaq.get_state(kernel, prepare(amplitudes))).real


def main(simulator: str = "qpp-cpu") -> None:
    if simulator not in ("qpp-cpu", "nvidia"):
        sys.exit(__doc__)
    cudaq.set_target(simulator)
    for circuit in read_circuits():
        block = np.sin(np.arange(1, 1 + 2 ** circuit["n_qubits"]) ** 2)
        arguments = block / np.linalg.norm(block), circuit["angles"], circuit["entangled"], circuit["inverse"]
        exact = amplitudes_after(*arguments)
        if not (difference := np.abs(exact - as_traced(arguments[0], circuit["gates"])).max()) < 1e-5:
            sys.exit(f"the kernels differ from the trace's gates by {difference:.2g}")
        line = f"{circuit['n_qubits']} qubits on the {simulator} simulator: the kernels equal the trace"
        if shots := circuit.get("shots"):
            error = np.linalg.norm(np.sqrt(counts_after(*arguments, shots, 1) / shots) - np.abs(exact))
            line += f"; {shots} shots give a relative error of {error:.3f}"
        print(line)


if __name__ == "__main__":
    main(*sys.argv[1:2])
