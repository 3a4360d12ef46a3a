"""Passes over a matrix of floats on the host. Unlike NumPy's, they give the same bits on any processor.

A matrix may be another's transpose, and is then read as it lies.
"""

import math

import numpy as np
from numpy.typing import NDArray

from .. import _native
from ..runtime.sizes import rounded
from ..sources.scan import windows
from ..sources.tensor import Values, dtype_of
from .arrays import Doubles, Floats

_FASTEST = _native.instruction_sets()[0]
_CACHED_VALUES = 1 << 18


def cached_rows(shape: tuple[int, ...], block: int = 1, batch_values: int = 0) -> list[slice]:
    """Windows of a matrix that stay in a core's cache from one pass to the next, each starting on a whole block.

    They are larger if a back end wants its values in larger batches.
    """
    rows, columns = shape
    fitting_rows = max(max(_CACHED_VALUES, batch_values) // max(columns, 1), 1)
    window_rows = rounded(fitting_rows, block // math.gcd(block, columns))
    return [slice(window.start, window.stop) for window in windows(rows, window_rows)]


def _lies_transposed(matrix: Floats) -> bool:
    return matrix.flags.f_contiguous and not matrix.flags.c_contiguous


def product(left: Floats, right: Floats) -> Floats:
    out = np.zeros((len(left), right.shape[1]), np.float32)
    _native.add_product(_FASTEST, left, contiguous(right), out)
    return out


def transpose_into(matrix: Floats, out: Floats) -> None:
    """The rows of both are contiguous."""
    _native.transpose(_FASTEST, matrix, out)


def contiguous(matrix: Floats) -> Floats:
    if not _lies_transposed(matrix):
        return np.ascontiguousarray(matrix)
    out = np.empty(matrix.shape, np.float32)
    transpose_into(matrix.T, out)
    return out


def row_squares(matrix: Floats, weights: Floats | None = None) -> Doubles:
    """Each row's sum of squares, with a weight for each column."""
    sums = np.empty(len(matrix))
    along_rows = not _lies_transposed(matrix)
    _native.sum_squares(_FASTEST, matrix if along_rows else matrix.T, along_rows, weights, sums)
    return sums


def narrow_into(values: Floats, out: Values) -> None:
    """To the nearest of a contiguous array's dtype, with saturation."""
    dtype = dtype_of(out)
    if dtype == "F32":
        out[...] = values
    else:
        _native.narrow(_FASTEST, values.reshape(-1), dtype == "BF16", out.reshape(-1).view(np.uint16))


def places_beyond(values: Floats, bound: float) -> NDArray[np.intp]:
    """Of the flattened values whose magnitude is above it."""
    flat = values.reshape(-1)
    limit = np.float32(bound)
    return np.concatenate(
        [np.flatnonzero(np.abs(flat[window]) > limit) + window.start for window in cached_rows((len(flat), 1))]
    )
