"""The IR: each op's parameters, and the type of its result."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, ClassVar, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BeforeValidator, Field, JsonValue, NonNegativeInt, model_validator

from ..checkpoint import Checkpoint, Source
from ..checkpoint.safetensors_file import ARRAY_TYPES, as_matrix
from ..checkpoint.scan import Chunks
from ..documents import Document
from ..errors import InputError, nearest
from ..formats import F32, FORMATS, Format, FormatName, for_bits
from ..planning.guides import GuideFiles, GuideRef
from ..targets.model import TargetOptions


@dataclass(frozen=True)
class ValueType:
    shape: tuple[int, ...]
    format: Format

    @property
    def rows(self) -> int:
        return as_matrix(self.shape)[0]

    @property
    def columns(self) -> int:
        return as_matrix(self.shape)[1]

    @property
    def row_bytes(self) -> int:
        return self.format.bytes_of((self.columns,))


def _unpacked(value: ValueType) -> ValueType:
    if value.format.name not in ARRAY_TYPES:
        raise InputError(f"its input is already packed as {value.format.name}; put this op before the QUANTIZE")
    return value


class NoParams(Document):
    pass


class BaseOp(Document):
    input_counts: ClassVar[tuple[int, ...]] = (1,)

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


class Transpose(BaseOp):
    op: Literal["TRANSPOSE"] = "TRANSPOSE"
    params: NoParams = NoParams()

    def result(self, inputs: Sequence[ValueType], checkpoint: Checkpoint) -> ValueType:
        if len(inputs[0].shape) != 2:
            raise InputError(f"its input must be a matrix, not of shape {list(inputs[0].shape)}")
        return replace(_unpacked(inputs[0]), shape=inputs[0].shape[::-1])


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
        return _unpacked(inputs[0])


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
        values, name, bits = _unpacked(inputs[0]), self.params.format, self.params.bits
        format = FORMATS[name] if name else for_bits(8 if bits is None else bits, values.columns)
        format.check(self.inputs[0], values.columns)
        return replace(values, format=format)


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
        return inputs[0]


AnyOp = Load | Transpose | Gather | Quantize | Emit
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
