"""The ops that move values about."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, PositiveInt

from ...models import Model
from ...models.parameters import Padding
from ...runtime.documents import POSSIBLE_SHAPE, Document, StatedSize
from ...runtime.errors import InputError
from ...sources.windows import Slices, shape_of
from ..values import ValueType
from .base import BaseOp


class TransposeParams(Document):
    axes: tuple[int, ...] | None = None

    def order(self, rank: int) -> tuple[int, ...]:
        if self.axes is None and rank != 2:
            raise InputError(f"without `axes` its input must be a matrix, and this has {rank} axes")
        order = (1, 0) if self.axes is None else tuple(axis + rank if axis < 0 else axis for axis in self.axes)
        if sorted(order) != list(range(rank)):
            raise InputError(f"`axes` must name each of its input's {rank} axes once")
        return order

    def apply(self, value: ValueType) -> ValueType:
        return value.transposed(self.order(len(value.shape)))


class Transpose(BaseOp):
    by_rows: ClassVar[bool] = False

    op: Literal["TRANSPOSE"] = "TRANSPOSE"
    params: TransposeParams = TransposeParams()

    def result(self, inputs: Sequence[ValueType], model: Model) -> ValueType:
        return self.params.apply(inputs[0])


class ReshapeParams(Document):
    shape: Annotated[tuple[Annotated[int, Field(ge=-1)], ...], POSSIBLE_SHAPE]

    def apply(self, value: ValueType) -> ValueType:
        size = math.prod(value.shape)
        known = math.prod(length for length in self.shape if length >= 0)
        shape = tuple(size // max(known, 1) if length < 0 else length for length in self.shape)
        if self.shape.count(-1) > 1 or math.prod(shape) != size:
            raise InputError(f"`shape` {list(self.shape)} does not hold the {size} values of {list(value.shape)}")
        return value.reshaped(shape)


class Reshape(BaseOp):
    by_rows: ClassVar[bool] = False

    op: Literal["RESHAPE"] = "RESHAPE"
    params: ReshapeParams

    def result(self, inputs: Sequence[ValueType], model: Model) -> ValueType:
        return self.params.apply(inputs[0])


LayoutStep = ReshapeParams | TransposeParams


class PadParams(Document):
    layout: tuple[LayoutStep, ...] = ()
    """Reshapes and transposes to apply first."""
    axis: int = -1
    length: StatedSize
    runs: PositiveInt | None = None
    """The axis is so many equal runs, and the zeros go at the end of each."""
    inverse: Literal[True] | None = None
    """It takes the padding off, down to `length`."""


class Pad(BaseOp):
    op: Literal["PAD"] = "PAD"
    params: PadParams

    def result(self, inputs: Sequence[ValueType], model: Model) -> ValueType:
        value = inputs[0]
        axis = self.params.axis
        length = self.params.length
        for step in self.params.layout:
            value = step.apply(value)
        shape = list(value.shape)
        runs = self.params.runs
        inverse = self.params.inverse
        if not -len(shape) <= axis < len(shape) or (length > shape[axis] if inverse else length < shape[axis]):
            bound = "shorter" if inverse else "longer"
            raise InputError(f"`axis` {axis} must be an axis of {shape} that is no {bound} than `length` {length}")
        if inverse or runs:
            if self.params.layout or len(shape) > 2 or not length or length % (runs or 1) or shape[axis] % (runs or 1):
                raise InputError("`runs` and `inverse` need a vector or matrix, no `layout`, and whole runs")
            value = value.unpacked()
        shape[axis] = length
        if value.packed and shape[value.axis] % value.format.block_size:
            raise InputError(f"`length` {length} is not whole {value.format.name} blocks of {value.format.block_size}")
        return replace(value, shape=tuple(shape))

    def is_plain(self, result: ValueType) -> bool:
        """Whether it only moves the values of a vector or matrix, and so can do a window of rows at a time."""
        return not (self.params.layout or result.packed or len(result.shape) > 2)

    def pads_rows(self, result: ValueType) -> bool:
        return len(result.shape) == 2 and self.params.axis in (0, -2)

    def origins(self, source: ValueType, span: range) -> NDArray[np.intp]:
        """For these places along its axis, those in its input; -1 for the zeros."""
        runs = self.params.runs or 1
        run, within = np.divmod(np.array(span), self.params.length // runs)
        source_run_length = source.shape[self.params.axis] // runs
        return np.where(within < source_run_length, run * source_run_length + within, -1)

    def source_rows(self, source: ValueType, rows: range) -> range:
        """The input's rows that these rows need. At least one, as not every source can read an empty window."""
        origins = self.origins(source, rows)
        wanted = origins[origins >= 0]
        return range(int(wanted[0]), int(wanted[-1]) + 1) if len(wanted) else range(min(source.rows, 1))


def padding_op(value: str, output: str, padding: Padding, inverse: bool = False) -> Pad:
    length = padding.length if inverse else padding.to
    runs = padding.runs if padding.runs > 1 else None
    params = PadParams(axis=padding.axis, length=length, runs=runs, inverse=inverse or None)
    return Pad(inputs=(value,), outputs=(output,), params=params)


class GatherParams(Document):
    order: tuple[int, ...]
    columns: Literal[True] | None = None
    """The runs are of a matrix's columns, and not of its rows."""


class Gather(BaseOp):
    op: Literal["GATHER"] = "GATHER"
    params: GatherParams

    def result(self, inputs: Sequence[ValueType], model: Model) -> ValueType:
        order, shape = self.params.order, inputs[0].shape
        if not order or sorted(order) != list(range(len(order))):
            raise InputError("`order` must hold each of 0 ... n-1 once")
        if len(shape) not in (1, 2) or shape[-1 if self.params.columns else 0] % len(order):
            axis = "last" if self.params.columns else "first"
            raise InputError(f"runs of {len(order)} do not fill the {axis} axis of a vector or matrix: {list(shape)}")
        return inputs[0].unpacked()


class SliceParams(Document):
    slices: Slices


class Slice(BaseOp):
    by_rows: ClassVar[bool] = False

    op: Literal["SLICE"] = "SLICE"
    params: SliceParams

    def result(self, inputs: Sequence[ValueType], model: Model) -> ValueType:
        return replace(inputs[0].unpacked(), shape=shape_of(self.params.slices, inputs[0].shape))
