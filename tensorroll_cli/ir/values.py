"""The type of a value in the IR."""

import math
from dataclasses import dataclass, replace
from typing import Self

from ..checkpoint.safetensors_file import as_matrix
from ..formats import F32, Format


@dataclass(frozen=True)
class ValueType:
    """A packed value is an array of whole blocks. Layout ops move those as they are wherever they can."""

    shape: tuple[int, ...]
    format: Format
    axis: int = -1
    """The one that blocks lie along, counted from the end."""

    @property
    def packed(self) -> bool:
        return self.format.block_size > 1

    def packed_along(self, axis: int) -> bool:
        return self.packed and self.axis == axis

    @property
    def items(self) -> tuple[int, ...]:
        """The shape, in blocks."""
        shape = list(self.shape)
        if self.packed:
            shape[self.axis] //= self.format.block_size
        return tuple(shape)

    @property
    def rows(self) -> int:
        return as_matrix(self.items)[0]

    @property
    def columns(self) -> int:
        return as_matrix(self.shape)[1]

    @property
    def row_bytes(self) -> int:
        return as_matrix(self.items)[1] * self.format.block_bytes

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
