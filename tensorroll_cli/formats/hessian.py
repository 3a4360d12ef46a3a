"""From a Hessian to the factor that error feedback runs on; kernels/feedback.h has the arithmetic."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ..runtime.parallel import check_wanted

Floats = NDArray[np.float32]

_PANEL, _STRIP = 8, 512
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


Importance = Floats | Factor | None
"""What tells an encoder which errors matter: nothing, an importance for each column, or a whole Hessian."""


def rounding_order(importance: NDArray[np.float64], group: int | None = None) -> NDArray[np.int32]:
    """The most important first, as they have the most columns left to make up for them.

    Each `group` stays together. By default runs of 32 do, and their halves too, which suits all of GGUF's formats.
    """
    runs = np.arange(len(importance), dtype=np.int32).reshape((-1, 1, group) if group else (-1, 2, 16))
    runs = np.take_along_axis(runs, np.argsort(-importance[runs], axis=2, kind="stable"), 2)
    runs = np.take_along_axis(runs, np.argsort(-importance[runs].sum(2), axis=1, kind="stable")[..., None], 1)
    return runs[np.argsort(-importance[runs].sum((1, 2)), kind="stable")].reshape(-1)


def added_damping(diagonal: NDArray[np.float64], damping: float, floor: float = _FLOOR) -> NDArray[np.float64]:
    """`damping` of each entry, and `floor` of their median."""
    return damping * diagonal + floor * float(np.median(diagonal[diagonal > 0]))


def factorize(hessian: Floats, damping: float, floor: float = _FLOOR, group: int | None = None) -> Factor | None:
    """None if damping cannot mend H."""
    columns, diagonal = len(hessian), hessian.diagonal().astype(np.float64)
    order = rounding_order(diagonal, group)
    # Cholesky gives a lower factor; of the reversed matrix, that is the upper one reversed.
    backwards = order[::-1]
    for extra in _RETRIES:
        damped = diagonal + extra * added_damping(diagonal, damping, floor)
        try:
            lower, squares = _unit_lower(hessian, backwards, damped)
        except np.linalg.LinAlgError:
            continue
        panels = np.empty((columns // _PANEL, columns, _PANEL), np.float32)
        for index, first in enumerate(range(0, columns, _PANEL)):
            panels[index] = lower[::-1, ::-1][:, first : first + _PANEL]
        scale = math.ldexp(1, math.frexp(squares.max())[1])
        pivots = np.maximum(squares[::-1] / scale, 1e-9).astype(np.float32)
        return Factor(order, panels, pivots, scale, damped.astype(np.float32), extra)
    return None


def _unit_lower(
    hessian: Floats, order: NDArray[np.int32], diagonal: NDArray[np.float64]
) -> tuple[Floats, NDArray[np.float64]]:
    """L and D of L D L', a strip of columns at a time, so that only a strip is ever in double precision."""
    lower, squares = np.zeros(hessian.shape, np.float32), np.empty(len(hessian))
    for first in range(0, len(hessian), _STRIP):
        check_wanted()
        width = len(own := order[first : (end := first + _STRIP)])
        strip = hessian.take(own, 0).take(order[first:], 1).T.astype(np.float64)
        strip[range(width), range(width)] = diagonal[own]
        level = squares[:first].max(initial=1e-300)  # Taken out, as D may be beyond single precision.
        strip -= level * (lower[first:, :first] @ (lower[first:end, :first] * (squares[:first] / level).astype("f")).T)
        top = np.linalg.cholesky(strip[:width])
        squares[first:end] = (roots := top.diagonal()) ** 2
        lower[first:end, first:end] = top / roots
        if end < len(hessian):
            lower[end:, first:end] = strip[width:] @ (np.linalg.inv(top).T / roots)
    return lower, squares
