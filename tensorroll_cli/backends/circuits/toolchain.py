"""What is particular to a quantum toolchain."""

from abc import ABC, abstractmethod
from importlib.util import find_spec
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from ...formats.arrays import Doubles
from ...formats.kernels import Gates
from ...runtime.errors import InputError
from ..protocol import SOURCES
from .trace import TOLERANCE, GateTrace

Counts = NDArray[np.int64]


def checked(state: Doubles, gates: Gates) -> Doubles:
    """CUDA-Q takes any norm and Q# silently makes it 1; and a gate that fails leaves CUDA-Q's simulator broken."""
    if state.shape != (1 << gates.qubits,) or len(gates.angles) not in (0, gates.qubits):
        raise InputError(f"{len(state)} amplitudes and {len(gates.angles)} angles do not suit {gates.qubits} qubits")
    if not (abs(state @ state - 1) < 1e-9 and np.isfinite(gates.angles).all()):
        raise InputError("a state's norm must be 1, and its angles finite")
    return state


class Toolchain(ABC):
    """Instances live only in worker processes: simulators keep global state, hold the GIL, and can crash."""

    name: ClassVar[str]
    """Of the back end, of its extra and of its folder of sources."""
    package: ClassVar[str]
    files: ClassVar[tuple[str, ...]]
    device: str
    tolerance: float = TOLERANCE

    @abstractmethod
    def __init__(self, simulator: str) -> None: ...

    @classmethod
    def installed(cls) -> bool:
        """A folder of the same name, like this project's own, imports as an empty namespace: one without an origin."""
        spec = find_spec(cls.package)
        return bool(spec and spec.origin)

    @classmethod
    def sources(cls, trace: GateTrace) -> dict[str, str]:
        """The files of a program that runs on its own, beside the trace. This needs no toolchain."""
        return {name: (SOURCES / cls.name / name).read_text() for name in cls.files}

    @staticmethod
    def on_gpu(simulator: str) -> bool:
        return False

    def describe(self) -> tuple[str, float]:
        return self.device, self.tolerance

    @abstractmethod
    def amplitudes(self, state: Doubles, gates: Gates) -> Doubles:
        """Of a unit state, after the gates."""

    @abstractmethod
    def counts(self, state: Doubles, gates: Gates, shots: int, seed: int) -> Counts:
        """How often each index was measured."""

    @abstractmethod
    def qir(self, gates: Gates) -> str:
        """The gates and a measurement, from the state of all zeros."""
