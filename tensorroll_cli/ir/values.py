"""The type of a value in the IR."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Self

from ..formats import F32
from ..formats.forms import OPEN, Angles, Raw, StorageForm, family_names, grown
from ..formats.protocol import RowFormat, Shape
from ..runtime import limits
from ..sources.tensor import as_matrix


@dataclass(frozen=True)
class Wires:
    """What earlier ops have settled for later gates."""

    n_qubits: int | None = None
    shots: int | None = None
    seed: int | None = None
    angles: Angles | None = None
    entangled: bool = False
    """These two are gates that wait to run together with the next op's."""

    @property
    def waiting(self) -> bool:
        return self.angles is not None or self.entangled


@dataclass(frozen=True)
class ValueType:
    """A packed value is an array of whole blocks. Layout ops move those as they are wherever they can."""

    shape: tuple[int, ...]
    format: RowFormat
    axis: int = -1
    """The one that blocks lie along, counted from the end."""
    form: StorageForm | None = None
    """A value in a form is one row of bytes."""
    wires: Wires = Wires()

    @property
    def bytes(self) -> int:
        return self.rows * self.row_bytes

    @property
    def label(self) -> str:
        """Its format, or the families of those in its form."""
        if self.form is None or isinstance(self.form, Raw):
            return self.form.dtype if self.form else self.format.name
        return family_names(self.form)

    def grown(self, grow: Callable[[Shape], StorageForm]) -> Self:
        """This type, with the form that `grow` gives in place of each leaf. A plain value is one leaf."""
        leaves = 0

        def counted(shape: Shape) -> StorageForm:
            # As it grows, since one op can multiply the leaves by thousands.
            nonlocal leaves
            part = grow(shape)
            leaves += part.leaves
            limits.LEAVES.check("it", leaves)
            return part

        form = grown(self.form or OPEN, self.shape, counted)
        limits.HEIGHT.check("it", form.height)
        return replace(self, format=F32, axis=-1, form=form)

    def reconstructed(self) -> Self:
        return type(self)(self.shape, F32) if self.form else self

    @property
    def packed(self) -> bool:
        return self.format.block_size > 1

    def packed_along(self, axis: int) -> bool:
        """Whether it is packed along that axis, in blocks that the GEMM kernels read."""
        return self.packed and self.axis == axis and "gemm" in self.format.native

    @property
    def items(self) -> tuple[int, ...]:
        """The shape, in blocks."""
        shape = list(self.shape)
        if self.packed:
            shape[self.axis] //= self.format.block_size
        return tuple(shape)

    @property
    def rows(self) -> int:
        return 1 if self.form else as_matrix(self.items)[0]

    @property
    def columns(self) -> int:
        return as_matrix(self.shape)[1]

    @cached_property
    def row_bytes(self) -> int:
        return self.form.bytes_of(self.shape) if self.form else as_matrix(self.items)[1] * self.format.block_bytes

    def spans(self, rows: range) -> list[range]:
        """Where these rows lie among its bytes in a file, for each of its format's planes."""
        widths = [self.row_bytes * width // self.format.block_bytes for width in self.format.plane_widths]
        starts = accumulate((self.rows * width for width in widths), initial=0)
        planes = zip(starts, widths, strict=False)
        return [range(start + rows.start * width, start + rows.stop * width) for start, width in planes]

    def unpacked(self) -> Self:
        return replace(self, format=F32, axis=-1) if self.packed else self

    def transposed(self, axes: tuple[int, ...]) -> Self:
        axis = axes.index(len(axes) + self.axis) - len(axes) if self.packed else -1
        return replace(self, shape=tuple(self.shape[old] for old in axes), axis=axis)

    def reshaped(self, shape: tuple[int, ...]) -> Self:
        """Still packed if some axis steps through memory as the blocks' axis did, and holds whole blocks."""

        def stride(of: tuple[int, ...], axis: int) -> int:
            return math.prod(of[len(of) + axis + 1 :])

        for axis in range(-len(shape), 0) if self.packed else ():
            if stride(shape, axis) == stride(self.shape, self.axis) and shape[axis] % self.format.block_size == 0:
                return replace(self, shape=shape, axis=axis)
        return replace(self.unpacked(), shape=shape)
