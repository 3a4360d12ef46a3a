"""The cudaq back end: the kernels of cudaq/circuit.py, on one of CUDA-Q's local simulators."""

import sys
from importlib import import_module

from ...formats.arrays import Doubles
from ...formats.kernels import Gates
from ...runtime.errors import UnavailableError
from ..protocol import SOURCES, Settings
from .backend import SimulatorBackend
from .toolchain import Counts, Toolchain, checked
from .trace import spelt_out

_SINGLE_PRECISION = 1e-5


class CudaQ(Toolchain):
    name = package = "cudaq"
    files = ("circuit.py", "main.py")

    def __init__(self, simulator: str) -> None:
        self._cudaq = cudaq = import_module("cudaq")
        if self.on_gpu(simulator) and not cudaq.num_available_gpus():
            raise UnavailableError(
                f"CUDA-Q finds no GPU for its {simulator} simulator; check nvidia-smi, or use --simulator qpp-cpu",
                "no-device",
            )
        if simulator == "nvidia-fp64":
            cudaq.set_target("nvidia", option="fp64")
        else:
            cudaq.set_target(simulator)
        single = cudaq.complex()().itemsize == 8
        self.tolerance = _SINGLE_PRECISION if single else self.tolerance
        self.device = f"CUDA-Q's {simulator} simulator ({'single' if single else 'double'} precision)"
        sys.path.insert(0, str(SOURCES / self.name))
        self._circuit = import_module("circuit")

    @staticmethod
    def on_gpu(simulator: str) -> bool:
        return simulator.startswith("nvidia")

    def amplitudes(self, state: Doubles, gates: Gates) -> Doubles:
        amplitudes: Doubles = self._circuit.amplitudes_after(checked(state, gates), *gates.arguments)
        return amplitudes

    def counts(self, state: Doubles, gates: Gates, shots: int, seed: int) -> Counts:
        counts: Counts = self._circuit.counts_after(checked(state, gates), *gates.arguments, shots, seed)
        return counts

    def qir(self, gates: Gates) -> str:
        """The base profile takes no arguments, so the kernel is built from the trace's gates."""
        kernel = self._cudaq.make_kernel()
        register = kernel.qalloc(gates.qubits)
        for gate in spelt_out(gates):
            qubits = [register[q] for q in gate.qubits]
            if gate.angle is None:
                kernel.cx(*qubits)
            else:
                kernel.ry(gate.angle, *qubits)
        kernel.mz(register)
        return str(self._cudaq.translate(kernel, format="qir-base")).replace(kernel.name, "circuit")


TOOLCHAIN = CudaQ


def open_backend(settings: Settings) -> SimulatorBackend:
    return SimulatorBackend(CudaQ, settings)
