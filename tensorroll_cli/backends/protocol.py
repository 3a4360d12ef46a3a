"""What every back end does."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from .. import _native
from ..formats.hessian import Factor, Floats, Importance
from ..formats.kernels import Blocks, Encoded, Kernels
from ..formats.protocol import RowFormat
from ..runtime.sizes import TIME_LIMIT_SECONDS

__all__ = ["SOURCES", "Backend", "Blocks", "Encoded", "Settings", "column_weights", "group_importance"]

SOURCES = Path(_native.__file__).with_name("kernel_sources")
"""The back ends' own source files, as installed."""
_LEAST_IMPORTANCE = 1e-6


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


def column_weights(importance: Importance) -> tuple[Floats | None, float]:
    """The kernels want positive weights of about 1. Gives those, and the power of two that losses are then short by."""
    by_column = importance.diagonal if isinstance(importance, Factor) else importance
    if by_column is None:
        return None, 1.0
    scale = math.ldexp(1, math.frexp(by_column.max(initial=0))[1] - 1)
    return np.maximum(by_column / np.float64(scale), _LEAST_IMPORTANCE).astype(np.float32), scale


def group_importance(importance: Importance, columns: int) -> tuple[NDArray[np.int32], Floats, Floats | None, float]:
    """The order, pivots and panels that kernels/scaled.h takes, and what its losses are short by."""
    if isinstance(importance, Factor):
        return importance.order, importance.pivots, importance.panels, importance.scale
    by_column, scale = column_weights(importance)
    pivots = np.ones(columns, np.float32) if by_column is None else by_column
    return np.arange(columns, dtype=np.int32), pivots, None, scale
