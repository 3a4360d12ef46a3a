"""The arithmetic that formats need of a back end."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

import numpy as np
from numpy.typing import NDArray

from ..sources.tensor import Values
from .hessian import PANEL, Floats, Importance

if TYPE_CHECKING:
    from .codebook import CodebookFormat
    from .protocol import RowFormat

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


class Kernels(Protocol):
    @property
    def batch_values(self) -> int:
        """How many values it had best be given at once."""

    def encode(self, values: Values, format: "RowFormat", importance: Importance = None) -> Encoded:
        """`values` is a matrix with any strides. A factor turns on error feedback, in the formats with blocks."""

    def losses(
        self, values: Values, formats: Sequence["RowFormat"], importance: Importance = None
    ) -> NDArray[np.float64]:
        """Those of `encode` in each of these, without the blocks."""

    def decode(self, blocks: Blocks, format: "RowFormat") -> Floats: ...

    def encode_runs(self, runs: Floats, levels: Floats, format: "CodebookFormat") -> Blocks:
        """Rows of 256 scaled values. `levels` ascend."""

    def decode_runs(self, stored: Blocks, levels: Floats, format: "CodebookFormat") -> Floats: ...

    def feed_back_runs(
        self, columns: Floats, scales: Floats, panels: Floats, levels: Floats, format: "CodebookFormat"
    ) -> Blocks:
        """Takes a row for each column, and a scale for each value. Each strip gets the errors of those before it."""

    def piece_errors(self, pieces: Floats, scales: Floats, levels: Floats) -> Floats:
        """The squared error of each row of 32 values, rounded to the levels times its scale. A NaN costs nothing."""

    def apply_gates(self, blocks: Floats, gates: Gates) -> Floats:
        """A row for each state, times its norm."""

    def sample_gates(self, blocks: Floats, gates: Gates, shots: int, seed: int) -> Floats:
        """The same, with each magnitude estimated from so many measurements of its state."""
