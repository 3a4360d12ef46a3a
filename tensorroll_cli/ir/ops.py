"""The IR: each op's parameters, and the type of its result."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, ClassVar, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BeforeValidator, Field, JsonValue, NonNegativeInt, model_validator

from ..checkpoint import Checkpoint, Source
from ..checkpoint.safetensors_file import ARRAY_TYPES
from ..checkpoint.scan import Chunks
from ..documents import Document
from ..errors import InputError, nearest
from ..formats import F32, FORMATS, FormatName, for_bits
from ..planning.guides import GuideFiles, GuideRef
from ..targets.model import TargetOptions
from .values import ValueType


class NoParams(Document):
    pass


class BaseOp(Document):
    input_counts: ClassVar[tuple[int, ...]] = (1,)
    by_rows: ClassVar[bool] = True
    """Whether a window of its rows can be made without making them all."""

    op: str
    inputs: tuple[str, ...] = ()
    outputs: tuple[str]
    meta: dict[str, JsonValue] = {}

    @abstractmethod
    def result(self, inputs: Sequence[ValueType], checkpoint: Checkpoint) -> ValueType:
        """Raises InputError with the rule that is broken."""


class LoadParams(Document):
    tensor: str | None = None
    chunks: Chunks | None = None
    data: JsonValue = None
    shape: tuple[NonNegativeInt, ...] | None = None

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if (self.tensor is None) == (self.data is None):
            raise ValueError("LOAD takes either `tensor` or `data`")
        return self

    def array(self) -> NDArray[np.float32]:
        try:
            values = np.array(self.data, np.float32)
            if np.isnan(values).any():
                raise ValueError("it holds null or NaN")
            return values if self.shape is None else values.reshape(self.shape)
        except (ValueError, TypeError) as error:
            raise InputError(f"`data` must be evenly nested numbers that fill `shape`: {error}") from error


class Load(BaseOp):
    input_counts: ClassVar[tuple[int, ...]] = (0,)

    op: Literal["LOAD"] = "LOAD"
    params: LoadParams

    def result(self, inputs: Sequence[ValueType], checkpoint: Checkpoint) -> ValueType:
        if self.params.tensor is None:
            return ValueType(self.params.array().shape, F32)
        tensor = checkpoint.tensor(self.params.tensor)
        if tensor.dtype not in ARRAY_TYPES:
            raise InputError(f"{tensor.name} is {tensor.dtype}; only {', '.join(ARRAY_TYPES)} can be loaded")
        return ValueType(tensor.shape, FORMATS[tensor.dtype])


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

    def result(self, inputs: Sequence[ValueType], checkpoint: Checkpoint) -> ValueType:
        return self.params.apply(inputs[0])


class ReshapeParams(Document):
    shape: tuple[Annotated[int, Field(ge=-1)], ...]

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

    def result(self, inputs: Sequence[ValueType], checkpoint: Checkpoint) -> ValueType:
        return self.params.apply(inputs[0])


LayoutStep = ReshapeParams | TransposeParams


class PadParams(Document):
    layout: tuple[LayoutStep, ...] = ()
    """Reshapes and transposes to apply first."""
    axis: int = -1
    length: NonNegativeInt


class Pad(BaseOp):
    by_rows: ClassVar[bool] = False

    op: Literal["PAD"] = "PAD"
    params: PadParams

    def result(self, inputs: Sequence[ValueType], checkpoint: Checkpoint) -> ValueType:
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


class Gather(BaseOp):
    op: Literal["GATHER"] = "GATHER"
    params: GatherParams

    def result(self, inputs: Sequence[ValueType], checkpoint: Checkpoint) -> ValueType:
        order, shape = self.params.order, inputs[0].shape
        if not order or sorted(order) != list(range(len(order))):
            raise InputError("`order` must hold each of 0 ... n-1 once")
        if len(shape) not in (1, 2) or shape[0] % len(order):
            raise InputError(f"runs of {len(order)} do not fill the first axis of a vector or matrix: {list(shape)}")
        return inputs[0].unpacked()


class QuantizeParams(Document):
    format: FormatName | None = None
    bits: int | None = None
    guide: GuideRef | None = None

    @model_validator(mode="after")
    def _one_width(self) -> Self:
        if self.format and self.bits is not None:
            raise ValueError("QUANTIZE takes either `format` or `bits`")
        return self


class Quantize(BaseOp):
    op: Literal["QUANTIZE"] = "QUANTIZE"
    params: QuantizeParams = QuantizeParams()

    def result(self, inputs: Sequence[ValueType], checkpoint: Checkpoint) -> ValueType:
        values, name, bits = inputs[0].unpacked(), self.params.format, self.params.bits
        format = FORMATS[name] if name else for_bits(8 if bits is None else bits, values.columns)
        format.check(self.inputs[0], values.columns)
        return replace(values, format=format)


class Gemm(BaseOp):
    input_counts: ClassVar[tuple[int, ...]] = (2,)

    op: Literal["GEMM"] = "GEMM"
    params: NoParams = NoParams()

    def result(self, inputs: Sequence[ValueType], checkpoint: Checkpoint) -> ValueType:
        left, right = (list(value.shape) for value in inputs)
        if len(right) != 2 or left[-1:] != right[:1]:
            hint = "; TRANSPOSE the second" if len(right) == 2 and left[-1:] == right[1:] else ""
            raise InputError(f"it multiplies [..., k] by [k, n], not {left} by {right}{hint}")
        return ValueType((*left[:-1], right[1]), F32)

    @staticmethod
    def packed_operand(inputs: Sequence[ValueType]) -> int | None:
        """Which input is multiplied without unpacking it: one whose blocks lie along k."""
        return 1 if inputs[1].packed_along(-2) else 0 if inputs[0].packed_along(-1) else None


class EmitParams(Document):
    tensor: str | None = None
    artifact: str | None = None


class Emit(BaseOp):
    op: Literal["EMIT"] = "EMIT"
    params: EmitParams = EmitParams()

    @property
    def tensor(self) -> str:
        return self.params.tensor or self.outputs[0]

    def result(self, inputs: Sequence[ValueType], checkpoint: Checkpoint) -> ValueType:
        if not math.prod(inputs[0].shape):
            raise InputError(f"a tensor of shape {list(inputs[0].shape)} has no values to store")
        return inputs[0] if inputs[0].axis == -1 else inputs[0].unpacked()


AnyOp = Load | Transpose | Reshape | Pad | Gather | Quantize | Gemm | Emit
_NAMES = [kind.model_fields["op"].default for kind in AnyOp.__args__]


def _named(data: object) -> object:
    if not isinstance(data, dict) or not isinstance(data.get("op"), str):
        return data
    if (name := data["op"].strip().upper()) not in _NAMES:
        raise ValueError(f"this release has no op {data['op']!r}; {nearest(name, _NAMES)}")
    return {**data, "op": name}


Op = Annotated[AnyOp, Field(discriminator="op"), BeforeValidator(_named)]


class Ir(Document):
    ir_version: Literal[1] = 1
    target: str = "gguf"
    source: Source | None = None
    target_options: TargetOptions = TargetOptions()
    guide_files: GuideFiles = GuideFiles()
    budget_bytes: int | None = None
    merged: dict[str, Chunks] = {}
    """Source tensors left out for being copies of another, which holds only while they are unchanged."""
    ops: tuple[Op, ...]
