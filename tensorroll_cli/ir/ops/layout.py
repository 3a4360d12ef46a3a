"""The ops that move values about."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from ...models import Model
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
        size, known = math.prod(value.shape), math.prod(length for length in self.shape if length >= 0)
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


class Pad(BaseOp):
    by_rows: ClassVar[bool] = False

    op: Literal["PAD"] = "PAD"
    params: PadParams

    def result(self, inputs: Sequence[ValueType], model: Model) -> ValueType:
        value, axis, length = inputs[0], self.params.axis, self.params.length
        for step in self.params.layout:
            value = step.apply(value)
        shape = list(value.shape)
        if not -len(shape) <= axis < len(shape) or length < shape[axis]:
            raise InputError(f"`axis` {axis} must be an axis of {shape} that is no longer than `length` {length}")
        shape[axis] = length
        if value.packed and shape[value.axis] % value.format.block_size:
            raise InputError(f"`length` {length} is not whole {value.format.name} blocks of {value.format.block_size}")
        return replace(value, shape=tuple(shape))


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
