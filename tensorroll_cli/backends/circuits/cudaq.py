"""The cudaq back end: the kernels of cudaq/circuit.py, on one of CUDA-Q's local simulators."""

import re
import sys
from importlib import import_module

from ...errors import UnavailableError
from ...formats.kernels import Gates
from ..protocol import Settings
from .backend import SimulatorBackend
from .toolchain import SOURCES, Counts, Toolchain, checked
from .trace import Doubles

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
        found: Doubles = self._circuit.amplitudes_after(checked(state, gates), *gates.arguments)
        return found

    def counts(self, state: Doubles, gates: Gates, shots: int, seed: int) -> Counts:
        found: Counts = self._circuit.counts_after(checked(state, gates), *gates.arguments, shots, seed)
        return found

    def qir(self, gates: Gates) -> str:
        text = self._cudaq.translate(self._circuit.from_zeros, gates.qubits, *gates.arguments, format="qir")
        return re.sub(r"\.\.0x[0-9a-f]+", "", text)  # The kernel's name ends in its address, which differs by run.


TOOLCHAIN = CudaQ


def open_backend(settings: Settings) -> SimulatorBackend:
    return SimulatorBackend(CudaQ, settings)
