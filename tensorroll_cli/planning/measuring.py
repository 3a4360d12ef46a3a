"""The loss of each format on a sample of a tensor's rows."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..formats.arrays import Floats
from ..formats.hessian import Factor, Importance, with_idle_columns
from ..formats.protocol import RowFormat
from ..models.parameters import Parameter
from ..runtime.memory import Footprint
from ..sources.scan import CHUNK_WEIGHTS, window_rows, windows
from ..sources.tensor import Values, as_matrix, widened
from ..statistics.matrix import MatrixImportance

Measure = Callable[[Values, Sequence[RowFormat], Importance], Sequence[NDArray[np.float64]]]
"""For each format, the loss of each row once it is encoded."""

_LEAST_WEIGHTS, _MOST_WEIGHTS, _SHARE = 1 << 14, 1 << 20, 64


class Measurement(NamedTuple):
    relative: dict[str, float]
    """By format: loss over the loss of leaving the tensor out."""
    whole: float | None = None
    """The loss of leaving it out, in KL divergence, where statistics tell."""
    note: str | None = None


def sampled_weights(weights: int) -> int:
    return min(max(weights // _SHARE, _LEAST_WEIGHTS), _MOST_WEIGHTS)


def sample_rows(shape: tuple[int, ...], shares: Floats | NDArray[np.float64] | None) -> list[int]:
    """In proportion to their shares. The golden ratio falls in step with no period in the rows, such as the heads'."""
    rows, columns = shape
    count = -(-sampled_weights(rows * columns) // (16 * columns)) * 16
    if shares is None and 2 * count >= rows:
        return list(range(rows))
    points = np.sort(np.arange(1, count + 1, dtype=np.uint64) * 0x9E3779B9 % 2**32) / 2**32
    reached = np.cumsum(np.ones(rows) if shares is None else shares, dtype=np.float64)
    return [int(row) for row in np.searchsorted(reached, points * reached[-1])]


def read_rows(parameter: Parameter, rows: Sequence[int]) -> Values:
    if parameter.transposed:
        bands = windows(parameter.source.shape[0], window_rows(parameter.source.shape))
        values = np.concatenate([parameter.source.read(band).take(rows, axis=1) for band in bands]).T
    else:
        values = parameter.source.read(*(range(row, row + 1) for row in rows))
    for step in parameter.steps:
        values = step.on_sample(values)
    return values


def measure_parameter(
    parameter: Parameter, formats: Sequence[RowFormat], prepared: MatrixImportance, measure: Measure
) -> Measurement:
    sample, importance = read_rows(parameter, sample_rows(parameter.shape, prepared.shares)), prepared.importance
    by_column = importance.diagonal if isinstance(importance, Factor) else 1 if importance is None else importance
    energy = float((np.square(widened(sample), dtype=np.float64) * by_column).sum())

    # A format whose blocks do not fill the rows is on offer only if they may be padded.
    shortfalls, losses = {format: -sample.shape[1] % format.block_size for format in formats}, {}
    for zeros in set(shortfalls.values()):
        alike = [format for format in formats if shortfalls[format] == zeros]
        values = np.pad(sample, ((0, 0), (0, zeros))) if zeros else sample
        for format, by_row in zip(alike, measure(values, alike, with_idle_columns(importance, zeros)), strict=True):
            # A row's loss can overflow single precision where its values do not.
            losses[format.name] = math.fsum(by_row.tolist())
    relative = {format.name: min(1.0, losses[format.name] / (energy or 1)) for format in formats}
    return Measurement(relative, None if prepared.shares is None else energy / len(sample), prepared.note)


def measuring_footprint(parameter: Parameter, factor_bytes: int) -> Footprint:
    """No less than encoding a piece of it will take."""
    rows, columns = as_matrix(parameter.shape)
    window = min(rows * columns, max(CHUNK_WEIGHTS, 16 * columns))
    name = f"{parameter.source.name}, with its Hessian," if factor_bytes else parameter.source.name
    whole = parameter.source.bytes * 3 if parameter.transposed and rows * columns <= 4 * CHUNK_WEIGHTS else 0
    return Footprint(24 * window + 32 * rows + whole + factor_bytes, f"encoding {name}")
