"""From a Hessian to the factor that error feedback runs on; kernels/feedback.h has the arithmetic."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]

_PANEL = 8
_FLOOR = 0.05
_RETRIES = (1, 10, 100, 1e4)


@dataclass(frozen=True)
class Factor:
    """H = scale * U D U', with the columns taken in `order`."""

    order: NDArray[np.int32]
    panels: Floats
    """U, as [columns / 8, columns, 8]."""
    pivots: Floats
    """D, by position."""
    scale: float
    diagonal: Floats
    """Of H, by column."""
    extra_damping: float
    """How many times the damping asked for it took to make H positive definite."""

    @property
    def pivots_by_column(self) -> Floats:
        return self.pivots[np.argsort(self.order)]


Guide = Floats | Factor | None
"""What tells an encoder which errors matter: nothing, an importance for each column, or a whole Hessian."""


def rounding_order(importance: NDArray[np.float64]) -> NDArray[np.int32]:
    """The most important first, as they have the most columns left to make up for them.

    Runs of 32 stay together, and their halves too, so that one order suits every format's groups.
    """
    runs = np.arange(len(importance), dtype=np.int32).reshape(-1, 2, 16)
    runs = np.take_along_axis(runs, np.argsort(-importance[runs], axis=2, kind="stable"), 2)
    runs = np.take_along_axis(runs, np.argsort(-importance[runs].sum(2), axis=1, kind="stable")[..., None], 1)
    return runs[np.argsort(-importance[runs].sum((1, 2)), kind="stable")].reshape(-1)


def added_damping(diagonal: NDArray[np.float64], damping: float, floor: float = _FLOOR) -> NDArray[np.float64]:
    """`damping` of each entry, and `floor` of their median."""
    return damping * diagonal + floor * float(np.median(diagonal[diagonal > 0]))


def factorize(hessian: Floats, damping: float, floor: float = _FLOOR) -> Factor | None:
    """None if damping cannot mend H."""
    columns, diagonal = len(hessian), hessian.diagonal().astype(np.float64)
    order = rounding_order(diagonal)
    # Cholesky gives a lower factor; of the reversed matrix, that is the upper one reversed.
    backwards = order[::-1]
    matrix = hessian.take(backwards, 0).take(backwards, 1).astype(np.float64)
    for extra in _RETRIES:
        damped = diagonal + extra * added_damping(diagonal, damping, floor)
        np.fill_diagonal(matrix, damped[backwards])
        try:
            lower = np.linalg.cholesky(matrix)
        except np.linalg.LinAlgError:
            continue
        roots = lower.diagonal().copy()
        lower /= roots
        panels = lower[::-1, ::-1].reshape(columns, -1, _PANEL).swapaxes(0, 1).astype(np.float32, order="C")
        scale = math.ldexp(1, math.frexp(roots.max() ** 2)[1])
        pivots = np.maximum(roots[::-1] ** 2 / scale, 1e-9).astype(np.float32)
        return Factor(order, panels, pivots, scale, damped.astype(np.float32), extra)
    return None
