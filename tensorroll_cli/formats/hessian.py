"""From a Hessian to the factor that error feedback runs on; kernels/feedback.h has the arithmetic."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from ..runtime.lazy import lazy
from ..runtime.parallel import check_wanted
from ..runtime.sizes import rounded
from .arrays import Floats
from .low_rank import AnyHessian, LowRank

PANEL = 8
"""kPanel in kernels/feedback.h, and the widest rounding step."""
_SPAN, _SHORT_SPAN = 512, 64
"""Columns factored at a time, which decides the last bits. The shorter suits the container's many small factors."""
STRIP = 256
"""Of a low-rank factor. Feedback costs half of this a weight, and twice the rank. Shorter ones factor more slowly."""
_FLOOR, _LEAST_PIVOT = 0.05, 1e-9
_RETRIES = (1, 10, 100, 1e4)


@dataclass(frozen=True)
class Factor:
    """H = scale * U D U', with the columns taken in `order`. D has a block for each rounding step.

    U is kept whole within each strip of positions. Between strips, U[i][j] is vectors[i] . gains[j], so that a row
    carries one sum for each vector instead of all its errors. A whole Hessian makes one strip.
    """

    order: NDArray[np.int32]
    panels: Floats
    """U within the strips, as [columns / 8, a strip's length, 8]."""
    pivots: Floats
    """D, as [positions, a step's width]: what weighs that step's errors."""
    scale: float
    diagonal: Floats
    """Of H, by column."""
    extra_damping: float
    """How many times the damping asked for it took to make H positive definite."""
    vectors: Floats | None = None
    """[rank / 8, columns, 8]."""
    gains: Floats | None = None
    """[columns / 8, rank, 8]."""

    @cached_property
    def pivots_by_column(self) -> Floats:
        positions = np.argsort(self.order)
        return np.asarray(self.pivots[positions, positions % self.pivots.shape[1]])

    @cached_property
    def mean_pivot(self) -> float:
        """What a unit of rounding error costs, on average."""
        return self.scale * float(self.pivots_by_column.mean(dtype=np.float64))

    @cached_property
    def growth(self) -> float:
        """How much variance the values gain from each unit of rounding error."""
        return max(float(np.vdot(self.panels, self.panels)) / len(self.order) - 1, 0)


class Hessian:
    """A whole Hessian that is damped already. Its factors are made when they are first asked for."""

    def __init__(self, matrix: Floats) -> None:
        self.matrix = matrix
        self.level = float(matrix.diagonal().mean(dtype=np.float64))

    @lazy
    def factor(self) -> Factor | None:
        return factorize(self.matrix, 0, floor=0)

    @lazy
    def strip_factor(self) -> Factor | None:
        """For the codebook formats, which round a strip of columns at once, in the order in which they are stored."""
        return None if len(self.matrix) % PANEL else factorize(self.matrix, 0, floor=0, width=PANEL, reorder=False)


Importance = Floats | Factor | None
"""What tells an encoder which errors matter: nothing, an importance for each column, or a whole Hessian."""


def with_idle_columns(importance: Importance, count: int) -> Importance:
    """For so many more columns, whose inputs are always zero. They are rounded last, and their errors cost nothing."""
    if importance is None or not count:
        return importance
    if not isinstance(importance, Factor):
        return np.pad(importance, (0, count))
    factor = importance
    columns = len(importance.order) + count
    strip = importance.panels.shape[1]
    longer = (columns if factor.gains is None else min(STRIP, columns)) - strip
    return replace(
        factor,
        order=np.concatenate([factor.order, np.arange(len(factor.order), columns, dtype=np.int32)]),
        panels=np.pad(factor.panels, ((0, count // PANEL), (0, longer), (0, 0))),
        pivots=np.pad(factor.pivots, ((0, count), (0, 0)), constant_values=_LEAST_PIVOT),
        diagonal=np.pad(factor.diagonal, (0, count)),
        vectors=None if factor.vectors is None else np.pad(factor.vectors, ((0, 0), (0, count), (0, 0))),
        gains=None if factor.gains is None else np.pad(factor.gains, ((0, count // PANEL), (0, 0), (0, 0))),
    )


def rounding_order(importance: NDArray[np.float64], group: int | None, width: int) -> NDArray[np.int32]:
    """The most important steps first, as they have the most columns left to make up for them.

    Each `group` stays together, and so do its halves, down to runs of 32. By default runs of 32 and of 16 do, which
    suits all of GGUF's formats.
    """
    longest = math.gcd(group or 32, len(importance))
    shortest = min(32 if group else 16, longest)
    halvings = (longest // shortest).bit_length() - 1
    runs = np.arange(len(importance), dtype=np.int32).reshape(-1, *[2] * halvings, shortest // width, width)
    for axis in reversed(range(runs.ndim - 1)):
        totals = importance[runs].sum(tuple(range(axis + 1, runs.ndim)), keepdims=True)
        runs = np.take_along_axis(runs, np.argsort(-totals, axis, kind="stable"), axis)
    return runs.reshape(-1)


def added_damping(diagonal: NDArray[np.float64], damping: float, floor: float = _FLOOR) -> NDArray[np.float64]:
    """`damping` of each entry, and `floor` of their median."""
    return damping * diagonal + (floor and floor * float(np.median(diagonal[diagonal > 0])))


def factorize(
    hessian: AnyHessian,
    damping: float,
    floor: float = _FLOOR,
    group: int | None = None,
    width: int = 1,
    reorder: bool = True,
) -> Factor | None:
    """For a step that rounds `width` neighbouring columns at once: 1, 4 or 8. None if damping cannot mend H."""
    columns = len(hessian)
    diagonal = hessian.diagonal().astype(np.float64)
    order = rounding_order(diagonal, group, width) if reorder else np.arange(columns, dtype=np.int32)
    for extra in _RETRIES if damping or floor else _RETRIES[:1]:
        damped = diagonal + extra * added_damping(diagonal, damping, floor)
        try:
            if isinstance(hessian, LowRank):
                assert width == 1, "the gains would have to be widened too"
                panels, squares, *between = _in_strips(hessian.vectors, order, damped, min(STRIP, columns))
            else:
                panels, squares = _unit_upper(hessian, order, damped, _SPAN if width == 1 else _SHORT_SPAN)
                between = []
        except np.linalg.LinAlgError:
            continue
        scale = math.ldexp(1, math.frexp(squares.max())[1])
        pivots = (squares[:, None] / scale).astype(np.float32)
        if width > 1:
            panels, pivots = _widen_steps(panels, pivots, width)
        else:
            pivots = np.maximum(pivots, _LEAST_PIVOT)
        return Factor(order, panels, pivots, scale, damped.astype(np.float32), extra, *between)
    return None


def _widen_steps(panels: Floats, pivots: Floats, width: int) -> tuple[Floats, Floats]:
    """U / B and B D B', where B is the diagonal blocks of U."""
    each = np.arange(len(panels))
    step = np.arange(PANEL) // width
    same_step = step == step[:, None]
    blocks = panels.reshape(len(panels), -1, PANEL, PANEL)[each, each] * same_step
    wide = (blocks * pivots.reshape(-1, 1, PANEL)) @ blocks.swapaxes(1, 2)
    return panels @ np.linalg.inv(blocks), wide[:, same_step].reshape(-1, width)


def _in_strips(
    vectors: Floats, order: NDArray[np.int32], diagonal: NDArray[np.float64], strip: int
) -> tuple[Floats, NDArray[np.float64], Floats, Floats]:
    """U's panels, D, the vectors and the gains, from the last strip to the first, as a Kalman filter would find them.

    With the later strips eliminated, what is left of H is still a diagonal plus V C V'; only C changes.
    """
    columns = len(order)
    rank = rounded(vectors.shape[1], PANEL)
    level = float(diagonal.mean())
    v = np.zeros((columns, rank), np.float32)
    v[:, : vectors.shape[1]] = vectors[order] / np.float32(math.sqrt(level))
    rest = diagonal[order] / level - np.einsum("ij,ij->i", v, v)
    panels = np.zeros((columns // PANEL, strip, PANEL), np.float32)
    squares = np.empty(columns)
    gains = np.empty((columns // PANEL, rank, PANEL), np.float32)
    left = np.eye(rank, dtype=np.float32)
    for first in reversed(range(0, columns, strip)):
        check_wanted()
        positions = slice(first, first + strip)
        of_panels = slice(first // PANEL, (first + strip) // PANEL)
        seen = v[positions] @ left
        block = seen @ v[positions].T
        within, pivots = _unit_upper(
            block, np.arange(len(block), dtype=np.int32), block.diagonal() + rest[positions], _SHORT_SPAN
        )
        panels[of_panels, : len(block)] = within
        squares[positions] = pivots * level
        if first:
            through = _solved(np.hstack(list(within)), seen)
            gain = through / pivots[:, None].astype(np.float32)
            gains[of_panels] = gain.reshape(-1, PANEL, rank).swapaxes(1, 2)
            left -= np.matmul(through.T, gain)
    gains[: strip // PANEL] = 0
    return panels, squares, v.reshape(columns, -1, PANEL).swapaxes(0, 1).copy(), gains


def _solved(upper: Floats, values: Floats) -> Floats:
    """Overwrites `values` with the inverse of a unit upper triangular matrix times them. NumPy has no call for it."""
    for first in reversed(range(0, len(upper), 32)):
        block = slice(first, first + 32)
        later = slice(first + 32, None)
        values[block] = np.linalg.inv(upper[block, block]) @ (values[block] - upper[block, later] @ values[later])
    return values


def _unit_upper(
    hessian: Floats, order: NDArray[np.int32], diagonal: NDArray[np.float64], span: int
) -> tuple[Floats, NDArray[np.float64]]:
    """U's panels and D, a span of columns at a time, so that only that strip is ever in double precision."""
    order = order[::-1]  # Cholesky gives a lower factor; of the reversed matrix, that is the upper one reversed.
    hessian = np.ascontiguousarray(hessian)  # Otherwise `take` copies all of it each time.
    lower = np.zeros(hessian.shape, np.float32)
    squares = np.empty(len(hessian))
    for first in range(0, len(hessian), span):
        check_wanted()
        end = first + span
        columns = order[first:end]
        width = len(columns)
        strip = hessian.take(columns, 0).take(order[first:], 1).T.astype(np.float64)
        strip[range(width), range(width)] = diagonal[columns]
        level = squares[:first].max(initial=1e-300)  # Taken out, as D may be beyond single precision.
        strip -= level * (lower[first:, :first] @ (lower[first:end, :first] * (squares[:first] / level).astype("f")).T)
        top = np.linalg.cholesky(strip[:width])
        roots = top.diagonal()
        squares[first:end] = roots**2
        lower[first:end, first:end] = top / roots
        if end < len(hessian):
            lower[end:, first:end] = strip[width:] @ (np.linalg.inv(top).T / roots)
    del strip, top, roots
    return lower[::-1, ::-1].reshape(len(lower), -1, PANEL).swapaxes(0, 1).copy(), squares[::-1]
