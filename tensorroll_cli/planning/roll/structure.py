"""Looks for structure that is worth its bytes, so that only promising forms are measured.

One more bit a weight divides the loss by 4, which puts a price on any bytes that a form adds.
"""

import math

import numpy as np

from ...formats.forms.lowrank import factors
from ...formats.hessian import Floats
from ...formats.kernels import RUN, STRIP
from ...formats.metric import Doubles

_BIT = math.log(4)
_WORTH_TRYING = 0.02
_MOST_RANK = 32
_OUTLIER_BITS = 48
_UNIT = RUN // STRIP


def spread(weights: Doubles) -> float:
    """The logarithm of what a rate for each would gain over one rate for all."""
    weights = weights + 1e-4 * weights.mean() + 1e-300
    return math.log(weights.mean()) - float(np.log(weights).mean())


def takes_few_values(values: Floats) -> bool:
    """Only then can a codebook beat the trellis."""
    return len(np.unique(values.flat[:: values.size // 1024 + 1 | 1])) <= 32


def better_transposed(matrix: Floats) -> bool:
    """Rows can each have their own rate; columns can only be scaled, which gains about half as much."""
    if min(matrix.shape) < 64:
        return False
    squares = np.square(matrix)
    return spread(squares.sum(0).astype(np.float64)) > spread(squares.sum(1).astype(np.float64)) + 3 * _WORTH_TRYING


def row_groups(weights: Doubles, groups: int) -> list[tuple[int, float]]:
    """The rows and the total weight of each, by k-means on logarithms. All but the last hold whole strips."""
    ordered = np.sort(weights)[::-1]
    starts = np.arange(max(len(ordered) // _UNIT, 1)) * _UNIT
    sums = np.add.reduceat(ordered, starts)
    logs = np.log(sums / np.diff([*starts, len(ordered)]) + 1e-4 * ordered.mean() + 1e-300)
    centres = np.linspace(logs[0], logs[-1], 2 * groups + 1)[1::2]
    for _ in range(12):
        firsts = np.unique([0, *np.searchsorted(-logs, -(centres[1:] + centres[:-1]) / 2).clip(max=len(logs) - 1)])
        centres = np.add.reduceat(logs, firsts) / np.diff([*firsts, len(logs)])
    return list(
        zip(np.diff([*starts[firsts], len(ordered)]).tolist(), np.add.reduceat(sums, firsts).tolist(), strict=True)
    )


def paying_rank(matrix: Floats, energy: float, asked: int | None) -> tuple[int, int, float] | None:
    """A rank, the bits for its factors, and the share of the energy that it leaves."""
    most = min(asked, *matrix.shape) if asked else min(_MOST_RANK, min(matrix.shape) // 4)
    if not most:
        return None
    held = np.square(np.square(factors(matrix, most, rounds=1)[0], dtype=np.float64).sum(1))
    left = np.maximum(1 - np.cumsum(held) / energy, 1e-7)
    # The factors' own rounding errors stay in the residual, and should be a small part of it.
    bits = np.ceil(np.log(60 * np.maximum(1 - left, 1e-7) / left) / _BIT).clip(3, 8)
    cost = np.log(left) + _BIT * (bits + 0.25) * np.arange(1, most + 1) * sum(matrix.shape) / matrix.size
    best = most - 1 if asked else int(cost.argmin())
    return (best + 1, int(bits[best]), float(left[best])) if asked or cost[best] < -_WORTH_TRYING else None


def paying_outliers(values: Floats, energy: float) -> int:
    squares = np.square(values)
    outliers = squares[squares > _BIT * _OUTLIER_BITS * energy / values.size]
    left = max(1 - float(outliers.sum(dtype=np.float64)) / energy, 1e-7)
    cost = math.log(left) + _BIT * _OUTLIER_BITS * len(outliers) / values.size
    return len(outliers) if cost < -_WORTH_TRYING else 0
