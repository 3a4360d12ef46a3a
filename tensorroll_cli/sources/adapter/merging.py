"""The arithmetic of a merge, for any window of rows. A value never depends on the window or on the processor."""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Self

import numpy as np
from numpy.typing import NDArray

from ...runtime.errors import InputError
from ..scan import window_rows, windows
from ..tensor import Decoded, Tensor, Values, as_matrix, narrowed, widened

Floats = NDArray[np.float32]
Doubles = NDArray[np.float64]
_BITS = 21
"""Factors become whole numbers of this many bits. Their products then sum exactly, in any order, up to rank 2048."""


def _whole(tensor: Tensor) -> Floats:
    values = widened(tensor.read(range(as_matrix(tensor.shape)[0])))
    if not np.isfinite(values).all():
        raise InputError(f"{tensor.path}: {tensor.name} has values that are NaN or infinite; its training diverged")
    return values


def _fixed(values: Floats, axis: int) -> Floats:
    """Rounded to whole multiples of a power of two, which those along the axis share."""
    shift = _BITS - np.frexp(np.abs(values).max(axis, keepdims=True))[1]
    return np.asarray(np.ldexp(np.rint(np.ldexp(values, shift)), -shift))


@dataclass(frozen=True, eq=False)
class _Stored:
    """Equal only to itself, so that a cache never serves an earlier file of the same name."""

    tensor: Tensor


@lru_cache(maxsize=4)
def _kept(stored: _Stored) -> Floats:
    """A stack's factors are read once for all its experts."""
    return _whole(stored.tensor)


@dataclass(frozen=True)
class Factor:
    """A matrix within a tensor of the adapter."""

    stored: _Stored
    rows: range
    columns: range
    transposed: bool = False

    @classmethod
    def of(cls, tensor: Tensor) -> Self:
        rows, columns = as_matrix(tensor.shape)
        return cls(_Stored(tensor), range(rows), range(columns))

    @property
    def shape(self) -> tuple[int, int]:
        rows = len(self.rows)
        columns = len(self.columns)
        return (columns, rows) if self.transposed else (rows, columns)

    def turned(self) -> Self:
        return replace(self, transposed=not self.transposed)

    def band(self, number: int, count: int) -> Self:
        """One of so many equal bands of its rows."""
        height = self.shape[0] // count
        band = slice(number * height, (number + 1) * height)
        return replace(self, columns=self.columns[band]) if self.transposed else replace(self, rows=self.rows[band])

    def read(self) -> Floats:
        values = _kept(self.stored)[np.ix_(self.rows, self.columns)]
        return values.T if self.transposed else values


@dataclass(frozen=True, eq=False)
class LowRankUpdate:
    base: Tensor
    down: Factor
    """peft's A, as [rank, inputs]."""
    up: Factor
    """Its B, as [outputs, rank]."""
    scale: float
    transposed: bool
    """Whether the base is [inputs, outputs]."""
    magnitudes: Tensor | None
    """For DoRA: the length that each output's weights are given."""
    outputs: slice | None = None
    """Those of the base that it changes, if not all."""

    def summed(self, rows: range) -> Doubles:
        left, right = _factors(self)
        with np.errstate(all="ignore"):
            return widened(self.base.read(rows)) + self.scale * (left[rows.start : rows.stop] @ right)

    def __call__(self, rows: range) -> Values:
        values = self.summed(rows)
        with np.errstate(all="ignore"):  # The scan reports what is not finite.
            if self.magnitudes and self.transposed:
                values *= _column_gains(self, self.magnitudes)
            elif self.magnitudes:
                wanted = _whole(self.magnitudes).reshape(-1, 1)[rows.start : rows.stop]
                values *= wanted / np.sqrt(np.square(values).sum(1, keepdims=True))
            return narrowed(values.astype(np.float32), self.base.dtype)


@lru_cache(maxsize=16)
def _factors(update: LowRankUpdate) -> tuple[Floats, Doubles]:
    down, up = _fixed(update.down.read(), 0), _fixed(update.up.read(), 1)
    if update.outputs:
        spread = np.zeros((update.base.shape[update.transposed], up.shape[1]), np.float32)
        spread[update.outputs] = up
        up = spread
    left, right = (down.T, up.T) if update.transposed else (up, down)
    return left, right.astype(np.float64)


@lru_cache(maxsize=256)
def _column_gains(update: LowRankUpdate, magnitudes: Tensor) -> Doubles:
    shape = update.base.shape
    squares = sum(np.square(update.summed(rows)).sum(0) for rows in windows(shape[0], window_rows(shape) // 8 + 1))
    return np.asarray(_whole(magnitudes).reshape(-1) / np.sqrt(squares))


@dataclass(frozen=True)
class ReplacedRows:
    base: Tensor
    values: Tensor
    places: tuple[int, ...]

    def __call__(self, rows: range) -> Values:
        values = self.base.read(rows)
        for row, place in enumerate(self.places):
            if place in rows:
                values[place - rows.start] = narrowed(widened(self.values.read(range(row, row + 1))), self.base.dtype)
        return values


@dataclass(frozen=True)
class ReplacedBands:
    base: Tensor
    bands: dict[range, Tensor]

    def __call__(self, rows: range) -> Values:
        values = self.base.read(rows)
        for band, tensor in self.bands.items():
            start, stop = max(band.start, rows.start), min(band.stop, rows.stop)
            if start < stop:
                values[start - rows.start : stop - rows.start] = tensor.read(
                    range(start - band.start, stop - band.start)
                )
        return values


@dataclass(frozen=True)
class AddedBias:
    base: Tensor
    values: Tensor
    scale: float

    def __call__(self, rows: range) -> Values:
        return narrowed(_whole(self.base) + np.float32(self.scale) * _whole(self.values), self.base.dtype)


def merged(change: LowRankUpdate | ReplacedRows | ReplacedBands | AddedBias) -> Decoded:
    """In the type of its base, as peft leaves it."""
    base = change.base
    stride = base.bytes // as_matrix(base.shape)[0]
    widens = isinstance(base, Decoded) and base.widens
    return Decoded(base.name, base.dtype, base.shape, base.path, base.offset, base.bytes, stride, change, widens=widens)
