"""The ops that put a value in a form, each acting on every leaf; and the one that takes it out again."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, ClassVar, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from ...formats import F32, FORMATS
from ...formats.forms import (
    OPEN,
    Balanced,
    Depth,
    Product,
    Routed,
    Seed,
    Shots,
    Sparse,
    Split,
    StorageForm,
    Sum,
    first_half,
)
from ...formats.protocol import Shape, matrix_of
from ...models import Model
from ...runtime.documents import Document
from ...runtime.errors import InputError
from ...sources.windows import Slices, check_tiling, shape_of
from ...statistics.references import StatisticsRef
from ..values import ValueType
from .base import BaseOp, NoParams


class FormOp(BaseOp):
    by_rows: ClassVar[bool] = False
    takes_forms: ClassVar[bool] = True


class RollParams(Document):
    depth: Depth = 1
    axis: int | None = None
    """By default the first that can be halved."""
    shots: Shots | None = None
    seed: Seed | None = None
    """These two are for a later MEASURE that gives none."""


class Roll(FormOp):
    op: Literal["ROLL"] = "ROLL"
    params: RollParams = RollParams()

    def result(self, inputs: Sequence[ValueType], model: Model) -> ValueType:
        value, axis = inputs[0], self.params.axis
        if axis is not None and not -len(value.shape) <= axis < len(value.shape):
            raise InputError(f"{list(value.shape)} has no axis {axis}")

        def halved(shape: Shape, depth: int) -> StorageForm:
            axes = [
                index for index, length in enumerate(shape) if length > 1 and axis in (None, index, index - len(shape))
            ]
            if not depth or not axes:
                return OPEN
            shapes = Split(axis=axes[0]).part_shapes(shape)
            return Split(axis=axes[0], parts=tuple(halved(half, depth - 1) for half in shapes))

        wires = replace(value.wires, shots=self.params.shots, seed=self.params.seed)
        return replace(value.grown(lambda shape: halved(shape, self.params.depth)), wires=wires)


class FactorParams(Document):
    rank: PositiveInt = 4


class Factor(FormOp):
    op: Literal["FACTOR"] = "FACTOR"
    params: FactorParams = FactorParams()

    def result(self, inputs: Sequence[ValueType], model: Model) -> ValueType:
        return inputs[0].grown(lambda shape: Product(rank=min(self.params.rank, *matrix_of(shape)), parts=(OPEN, OPEN)))


class PruneParams(Document):
    keep: NonNegativeInt | None = None
    """How many values of each leaf; by default half."""


class Prune(FormOp):
    op: Literal["PRUNE"] = "PRUNE"
    params: PruneParams = PruneParams()

    def result(self, inputs: Sequence[ValueType], model: Model) -> ValueType:
        def sparse(shape: Shape) -> StorageForm:
            keep = first_half(math.prod(shape)) if self.params.keep is None else self.params.keep
            form = Sparse(keep=keep, parts=(OPEN,) if keep else ())
            form.own_bytes(shape)  # Refuses a `keep` that does not suit the shape.
            return form

        return inputs[0].grown(sparse)


class Residual(FormOp):
    input_counts: ClassVar[tuple[int, ...]] = (2,)

    op: Literal["RESIDUAL"] = "RESIDUAL"
    params: NoParams = NoParams()

    def result(self, inputs: Sequence[ValueType], model: Model) -> ValueType:
        whole, first = inputs
        if not first.form or first.shape != whole.shape:
            raise InputError(f"its second input must be a first stage of {list(whole.shape)}, from FACTOR or PRUNE")
        return ValueType(whole.shape, F32, form=Sum(parts=(first.form, OPEN)))


class BalanceParams(Document):
    transposed: bool = False
    block: PositiveInt | None = None
    seed: Seed = 0
    guide: StatisticsRef | None = None


class Balance(FormOp):
    op: Literal["BALANCE"] = "BALANCE"
    params: BalanceParams = BalanceParams()

    def result(self, inputs: Sequence[ValueType], model: Model) -> ValueType:
        params = self.params
        form = Balanced(transposed=params.transposed or None, seed=params.seed, block=params.block, parts=(OPEN,))
        return inputs[0].grown(lambda shape: form)


class RouteParams(Document):
    counts: Annotated[tuple[PositiveInt, ...], Field(min_length=1, max_length=256)] | None = None
    """Of rows in each group; by default two halves."""
    guide: StatisticsRef | None = None


class Route(FormOp):
    op: Literal["ROUTE"] = "ROUTE"
    params: RouteParams = RouteParams()

    def result(self, inputs: Sequence[ValueType], model: Model) -> ValueType:
        def routed(shape: Shape) -> StorageForm:
            rows, _ = matrix_of(shape)
            if rows < 2:
                raise InputError(f"it regroups rows, and {list(shape)} has only one")
            counts = self.params.counts or (first_half(rows), rows // 2)
            form = Routed(counts=counts, parts=(OPEN,) * len(counts))
            form.inside(shape)  # Refuses counts that do not add up to the rows.
            return form

        return inputs[0].grown(routed)


class ReconstructParams(Document):
    dtype: Literal["F32", "F16", "BF16"] = "F32"
    shape: tuple[PositiveInt, ...] | None = None
    slices: tuple[Slices | None, ...] | None = None
    """For several inputs: where each goes within `shape`."""


class Reconstruct(FormOp):
    input_counts: ClassVar[tuple[int, ...]] = ()

    op: Literal["RECONSTRUCT"] = "RECONSTRUCT"
    params: ReconstructParams = ReconstructParams()

    def result(self, inputs: Sequence[ValueType], model: Model) -> ValueType:
        shape = self.params.shape or inputs[0].shape
        windows = self.params.slices or (None,)
        if [shape_of(slices, shape) for slices in windows] != [value.shape for value in inputs]:
            raise InputError("`slices` must give each input a place of its own shape within `shape`")
        check_tiling(shape, windows)
        return ValueType(shape, FORMATS[self.params.dtype])
