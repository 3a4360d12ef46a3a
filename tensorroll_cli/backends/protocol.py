"""What every back end does."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from .. import _native
from ..formats.arrays import Floats
from ..formats.hessian import Factor, Importance
from ..formats.kernels import Blocks
from ..formats.protocol import Kernels, RowFormat
from ..runtime.sizes import TIME_LIMIT_SECONDS

SOURCES = Path(_native.__file__).with_name("kernel_sources")
"""The back ends' own source files, as installed."""
_LEAST_IMPORTANCE = 1e-6

Kind = Literal["rounding", "feedback", "samples", "decoding", "products"]
Work = Mapping[Kind, int]
"""How much of each kind: weights or, for products, multiplications. `samples` is feedback on few rows."""
SAMPLE_FORMATS = 8
"""About how many formats the planner measures a sample in."""


@dataclass(frozen=True)
class Settings:
    device: int | None = None
    simulator: str | None = None
    threads: int | None = None
    time_limit: float = TIME_LIMIT_SECONDS


class Backend(Kernels, Protocol):
    @property
    def name(self) -> str: ...

    @property
    def device(self) -> str: ...

    def multiply(self, activations: Floats, weights: Floats) -> Floats:
        """[m, k] times [k, n]."""

    def multiply_packed(self, activations: Floats, blocks: Blocks, format: RowFormat) -> Floats:
        """[m, k] times the transpose of n rows of k packed values. k is a multiple of the back end's `gemm_tile`."""


class KernelImportance(NamedTuple):
    """As `Job` in cpu/kernels.h has it. With an order, a lane owns a row."""

    by_column: Floats | None
    order: NDArray[np.int32] | None = None
    pivots: Floats | None = None
    panels: Floats | None = None
    vectors: Floats | None = None
    gains: Floats | None = None


def kernel_importance(importance: Importance, format: RowFormat, columns: int) -> tuple[KernelImportance, float]:
    """The weights scaled to about 1, as the kernels want them, and the power of two to multiply their losses by."""
    if isinstance(importance, Factor) and "feedback" in format.native:
        arrays = importance.order, importance.pivots, importance.panels, importance.vectors, importance.gains
        return KernelImportance(importance.pivots_by_column, *arrays), importance.scale
    by_column = importance.diagonal if isinstance(importance, Factor) else importance
    scale = 1.0
    if by_column is not None:
        scale = math.ldexp(1, math.frexp(by_column.max(initial=0))[1] - 1)
        by_column = np.maximum(by_column / np.float64(scale), _LEAST_IMPORTANCE).astype(np.float32)
    if not format.by_rows:
        return KernelImportance(by_column), scale
    by_column = np.ones(columns, np.float32) if by_column is None else by_column
    return KernelImportance(by_column, np.arange(columns, dtype=np.int32), by_column[:, None]), scale
