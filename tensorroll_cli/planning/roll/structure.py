"""Looks for structure that is worth its bytes, so that only promising forms are measured.

One more bit a weight divides the loss by 4, which puts a price on any bytes that a form adds.
"""

import math

import numpy as np

from ...formats.arrays import Doubles, Floats
from ...formats.dense import places_beyond, row_squares
from ...formats.forms.lowrank import factors
from ...formats.kernels import RUN, STRIP
from ...formats.protocol import matrix_of

_BIT = math.log(4)
_WORTH_TRYING = 0.02
_MOST_RANK = 32
_OUTLIER_BITS = 48
_ENOUGH_ROWS = 256
_UNIT = RUN // STRIP


def spread(weights: Doubles) -> float:
    """The logarithm of what a rate for each would gain over one rate for all."""
    weights = weights + 1e-4 * weights.mean() + 1e-300
    return math.log(weights.mean()) - float(np.log(weights).mean())


def some_rows(matrix: Floats) -> Floats:
    """Enough to tell each column's variance to a few per cent. A transpose's would cost as much to read as all."""
    every = len(matrix) // _ENOUGH_ROWS
    return np.ascontiguousarray(matrix[:: every | 1]) if every > 1 and matrix.flags.c_contiguous else matrix


def takes_few_values(values: Floats) -> bool:
    """Only then can a codebook beat the trellis."""
    return len(np.unique(values.flat[:: values.size // 1024 + 1 | 1])) <= 32


def better_transposed(matrix: Floats, squares: Doubles) -> bool:
    """Rows can each have their own rate; columns can only be scaled, which gains about half as much."""
    if min(matrix.shape) < 64:
        return False
    return spread(row_squares(some_rows(matrix).T)) > spread(squares) + 3 * _WORTH_TRYING


def are_unlike(first: Floats, second: Floats) -> bool:
    """Whether halves differ in a way that a rate for each row does not make up for: zeros, levels or columns."""
    samples = [half.flat[:: half.size // 1024 + 1 | 1] for half in (first, second)]
    if abs(np.mean(samples[0] == 0) - np.mean(samples[1] == 0)) > 0.1 or any(map(takes_few_values, samples)):
        return True
    a, b = (row_squares(some_rows(half.reshape(matrix_of(half.shape))).T) for half in (first, second))
    if len(a) != len(b) or not (a.any() and b.any()):
        return True
    a, b = (columns / columns.mean() + 1e-4 for columns in (a, b))
    return bool(np.log((a + b) / 2 / np.sqrt(a * b)).mean() > 3 * _WORTH_TRYING)


def row_groups(weights: Doubles, groups: int) -> list[tuple[int, float]]:
    """The rows and the total weight of each, by k-means on logarithms. All but the last hold whole strips."""
    ordered = np.sort(weights)[::-1]
    starts = np.arange(max(len(ordered) // _UNIT, 1)) * _UNIT
    sums = np.add.reduceat(ordered, starts)
    logs = np.log(sums / np.diff([*starts, len(ordered)]) + 1e-4 * ordered.mean() + 1e-300)
    centres = np.linspace(logs[0], logs[-1], 2 * groups + 1)[1::2]
    for _ in range(12):
        firsts = np.unique([0, *np.searchsorted(-logs, -(centres[1:] + centres[:-1]) / 2).clip(max=len(logs) - 1)])
        before, centres = centres, np.add.reduceat(logs, firsts) / np.diff([*firsts, len(logs)])
        if np.array_equal(before, centres):
            break
    return list(
        zip(np.diff([*starts[firsts], len(ordered)]).tolist(), np.add.reduceat(sums, firsts).tolist(), strict=True)
    )


def paying_rank(
    matrix: Floats, energy: float, largest: float, asked: int | None
) -> tuple[tuple[Floats, Floats], int, float] | None:
    """Factors, the bits for them, and the share of the energy that they leave."""
    most = min(asked, *matrix.shape) if asked else min(_MOST_RANK, min(matrix.shape) // 4)
    if not most:
        return None
    first, second = factors(matrix, most, 1, largest)
    held = np.square(row_squares(first))
    left = np.maximum(1 - np.cumsum(held) / energy, 1e-7)
    # The factors' own rounding errors stay in the residual, and should be a small part of it.
    bits = np.ceil(np.log(60 * np.maximum(1 - left, 1e-7) / left) / _BIT).clip(3, 8)
    cost = np.log(left) + _BIT * (bits + 0.25) * np.arange(1, most + 1) * sum(matrix.shape) / matrix.size
    best = most - 1 if asked else int(cost.argmin())
    if not asked and cost[best] >= -_WORTH_TRYING:
        return None
    return (first[: best + 1], second[: best + 1]), int(bits[best]), float(left[best])


def paying_outliers(values: Floats, energy: float, largest: float) -> int:
    bound = math.sqrt(_BIT * _OUTLIER_BITS * energy / values.size)
    if largest <= bound:
        return 0
    outliers = np.square(values.flat[places_beyond(values, bound)], dtype=np.float64)
    left = max(1 - float(outliers.sum()) / energy, 1e-7)
    cost = math.log(left) + _BIT * _OUTLIER_BITS * len(outliers) / values.size
    return len(outliers) if cost < -_WORTH_TRYING else 0
