"""The ops that read, quantize, add, multiply and store."""

from collections.abc import Sequence
from itertools import count
from typing import Annotated, ClassVar, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, JsonValue, NonNegativeInt, model_validator

from ...formats import BY_BITS, F32, FORMATS, FormatName, format_for_bits, format_named, row_format_named
from ...formats.forms import Leaf, Raw, StorageForm
from ...formats.group import group_format
from ...formats.protocol import Format, RowFormat, ScaleDtype, Shape
from ...models import Model
from ...runtime.documents import Document
from ...runtime.errors import InputError
from ...sources.scan import Chunks
from ...sources.tensor import as_matrix
from ...sources.windows import Slices, enclosing_run, shape_of
from ...statistics.references import StatisticsRef
from ...targets.layout import Place
from ..values import ValueType
from .base import BaseOp, NoParams


class LoadParams(Document):
    tensor: str | None = None
    chunks: Chunks | None = None
    band: tuple[int, int] | None = None
    """Only this part of the first axis."""
    slices: Slices | None = None
    """Only this box, whose values are neighbours in the file."""
    form: StorageForm | None = None
    format: FormatName | None = None
    """The tensor's bytes are values of `shape`, in this form or as rows in this GGUF format."""
    scale_dtype: ScaleDtype | None = None
    """With it the format is a group format, and the bytes are all its codes and then all its scales."""
    data: JsonValue = None
    shape: tuple[NonNegativeInt, ...] | None = None

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if (self.tensor is None) == (self.data is None):
            raise ValueError("LOAD takes either `tensor` or `data`")
        given = [option for option in (self.band, self.slices, self.form, self.format) if option]
        if given and not (self.tensor is not None and len(given) == 1 and (self.shape is None) == bool(self.box)):
            raise ValueError("a `tensor` takes either a `band` or `slices`, or a `form` or `format` and a `shape`")
        return self

    @property
    def box(self) -> Slices | None:
        return (self.band,) if self.band else self.slices

    def array(self) -> NDArray[np.float32]:
        try:
            with np.errstate(over="ignore"):
                values = np.array(self.data, np.float32)
            if not np.isfinite(values).all():
                raise ValueError("it holds null, NaN or a number beyond F32")
            return values if self.shape is None else values.reshape(self.shape)
        except (ValueError, TypeError, OverflowError) as error:
            raise InputError(f"`data` must be evenly nested numbers that fill `shape`: {error}") from error


class Load(BaseOp):
    input_counts: ClassVar[tuple[int, ...]] = (0,)

    op: Literal["LOAD"] = "LOAD"
    params: LoadParams

    def result(self, inputs: Sequence[ValueType], model: Model) -> ValueType:
        if self.params.tensor is None:
            values = self.params.array()
            if not values.size:
                raise InputError("`data` has no values")
            return ValueType(values.shape, F32)
        tensor = model.tensor(self.params.tensor)
        shape = self.params.shape or ()
        if form := self.params.form:
            size = form.bytes_of(shape)
            if size != tensor.bytes:
                raise InputError(f"that form takes {size} bytes, and {tensor.name} has {tensor.bytes}")
            return ValueType(shape, F32, form=form)
        if name := self.params.format:
            scale_dtype = self.params.scale_dtype
            format = group_format(name, as_matrix(shape)[1], scale_dtype) if scale_dtype else row_format_named(name)
            value = ValueType(shape, format)
            value.format.check(tensor.name, value.columns)
            if value.bytes != tensor.bytes or not value.bytes:
                raise InputError(f"those rows take {value.bytes} bytes, and {tensor.name} has {tensor.bytes}")
            return value
        if self.params.slices and (not tensor.numeric or enclosing_run(self.params.slices, tensor.shape)[1]):
            raise InputError("`slices` must mark floats that are neighbours in the file; for other boxes, SLICE")
        if self.params.band and (len(tensor.shape) < 2 or not tensor.numeric):
            raise InputError("`band` needs a tensor of floats with two axes or more")
        if not tensor.numeric:
            return ValueType(tensor.shape, F32, form=Raw(dtype=tensor.dtype))
        return ValueType(shape_of(self.params.box, tensor.shape), FORMATS[tensor.dtype])


class QuantizeParams(Document):
    format: FormatName | None = None
    formats: Annotated[tuple[FormatName, ...], Field(min_length=1)] | None = None
    """For the leaves, in turn."""
    bits: int | None = None
    scale_dtype: ScaleDtype | None = None
    """With it the format is a group format, and not one of GGUF or of the roll container."""
    guide: StatisticsRef | None = None

    @model_validator(mode="after")
    def _one_width(self) -> Self:
        if [self.format, self.formats, self.bits].count(None) < 2:
            raise ValueError("QUANTIZE takes either `format` or `bits`, or `formats` for several leaves")
        if self.scale_dtype and not self.format:
            raise ValueError("`scale_dtype` goes with a `format`")
        return self


class Quantize(BaseOp):
    takes_forms: ClassVar[bool] = True

    op: Literal["QUANTIZE"] = "QUANTIZE"
    params: QuantizeParams = QuantizeParams()

    def formats(self, value: ValueType) -> list[Format]:
        if self.params.scale_dtype and self.params.format:
            if value.form:
                raise InputError("`scale_dtype` is for plain values; RECONSTRUCT its input first")
            return [group_format(self.params.format, value.columns, self.params.scale_dtype)]
        if names := self.params.formats or (self.params.format and [self.params.format]):
            return list(map(format_named, names))
        bits = 8 if self.params.bits is None else self.params.bits
        fitting = not value.form and bits in BY_BITS and not FORMATS[BY_BITS[bits]].refusal(value.columns)
        return [FORMATS[BY_BITS[bits]] if fitting else format_for_bits(bits)]

    def result(self, inputs: Sequence[ValueType], model: Model) -> ValueType:
        value = inputs[0]
        formats = self.formats(value)
        if isinstance(formats[0], RowFormat) and not (value.form or self.params.formats):
            formats[0].check(self.inputs[0], value.columns)
            return ValueType(value.shape, formats[0])
        turns = count()

        def leaf(shape: Shape) -> Leaf:
            return Leaf.of(formats[next(turns) % len(formats)], shape, with_feedback=bool(self.params.guide))

        result = value.grown(leaf)
        leaves = next(turns)
        if leaves % len(formats):
            raise InputError(f"{len(formats)} formats do not go evenly into its {leaves} leaves")
        return result


class AddParams(Document):
    value: Annotated[float, Field(gt=-1e38, lt=1e38)]


class Add(BaseOp):
    op: Literal["ADD"] = "ADD"
    params: AddParams

    def result(self, inputs: Sequence[ValueType], model: Model) -> ValueType:
        return ValueType(inputs[0].shape, F32)


class NegExpParams(Document):
    inverse: Literal[True] | None = None


class NegExp(BaseOp):
    op: Literal["NEG_EXP"] = "NEG_EXP"
    params: NegExpParams = NegExpParams()

    def result(self, inputs: Sequence[ValueType], model: Model) -> ValueType:
        return ValueType(inputs[0].shape, F32)


class Gemm(BaseOp):
    input_counts: ClassVar[tuple[int, ...]] = (2,)

    op: Literal["GEMM"] = "GEMM"
    params: NoParams = NoParams()

    def result(self, inputs: Sequence[ValueType], model: Model) -> ValueType:
        left, right = (list(value.shape) for value in inputs)
        if len(right) != 2 or left[-1:] != right[:1]:
            hint = "; TRANSPOSE the second" if len(right) == 2 and left[-1:] == right[1:] else ""
            raise InputError(f"it multiplies [..., k] by [k, n], not {left} by {right}{hint}")
        return ValueType((*left[:-1], right[1]), F32)

    @staticmethod
    def packed_operand(inputs: Sequence[ValueType]) -> int | None:
        """Which input is multiplied without unpacking it: one whose blocks lie along k."""
        if inputs[1].packed_along(-2):
            return 1
        return 0 if inputs[0].packed_along(-1) else None


class EmitParams(Document):
    tensor: str | None = None
    artifact: str | None = None
    slices: Slices | None = None
    """The part of the source tensor of that name which it stands for; or else an expert's place in its stack."""
    also: tuple[Place, ...] | None = None
    """Other places that have the same values."""


class Emit(BaseOp):
    takes_forms: ClassVar[bool] = True

    op: Literal["EMIT"] = "EMIT"
    params: EmitParams = EmitParams()

    @property
    def tensor(self) -> str:
        return self.outputs[0] if self.params.tensor is None else self.params.tensor

    def result(self, inputs: Sequence[ValueType], model: Model) -> ValueType:
        return inputs[0] if inputs[0].axis == -1 else inputs[0].unpacked()
