"""What goes into a back end's kernels, and what comes out. `protocol.Kernels` lists the kernels themselves."""

import math
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from .arrays import Floats
from .hessian import PANEL

RUN = 256
"""kRunValues in kernels/codebook.h."""
PIECE = 32
"""kPieceValues there."""
STRIP = PANEL
"""Stored by columns, this many of them make whole runs."""

Blocks = NDArray[np.uint8]
"""[rows, bytes a row]"""


@dataclass(frozen=True)
class Encoded:
    blocks: Blocks
    losses: NDArray[np.float64]
    """Each row's squared error, weighted by its importance."""


@dataclass(frozen=True)
class Gates:
    """An RY on each qubit, then CNOT q -> q + 1; or the inverse of both."""

    qubits: int
    angles: tuple[float, ...]
    """Empty for no RY."""
    entangled: bool
    inverse: bool = False

    @property
    def arguments(self) -> tuple[list[float], bool, bool]:
        """As the kernels in cudaq/ and qsharp/ take them."""
        return list(self.angles), self.entangled, self.inverse

    def turns(self) -> Floats:
        halves = [(math.cos(angle / 2), math.sin(angle / 2)) for angle in self.angles]
        return np.array([(cos, -sin, sin, cos) for cos, sin in halves], np.float32).reshape(-1, 4)


class RunCode(Protocol):
    """What the kernels for runs need to know of a codebook format."""

    @property
    def trellis(self) -> bool: ...

    @property
    def run_bytes(self) -> int: ...
