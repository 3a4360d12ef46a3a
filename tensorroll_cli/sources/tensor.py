"""A tensor in a file, and windows of its rows."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ..runtime.errors import InputError

Values = NDArray[Any]
"""Weights as stored. NumPy has no BF16, so those travel as their bits, in uint16."""

ARRAY_TYPES: dict[str, np.dtype[Any]] = {"F32": np.dtype("<f4"), "F16": np.dtype("<f2"), "BF16": np.dtype("<u2")}

DTYPE_BITS = {
    **dict.fromkeys(("F64", "I64", "U64", "C64"), 64),
    **dict.fromkeys(("F32", "I32", "U32"), 32),
    **dict.fromkeys(("F16", "BF16", "I16", "U16"), 16),
    **dict.fromkeys(("BOOL", "I8", "U8", "F8_E4M3", "F8_E5M2", "F8_E8M0", "F8_E4M3FNUZ", "F8_E5M2FNUZ"), 8),
    **dict.fromkeys(("F6_E2M3", "F6_E3M2"), 6),
    "F4": 4,
}


def dtype_of(values: Values) -> str:
    return next(name for name, array_type in ARRAY_TYPES.items() if array_type == values.dtype)


def widened(values: Values) -> NDArray[np.float32]:
    if values.dtype == ARRAY_TYPES["BF16"]:
        return np.left_shift(values, 16, dtype=np.uint32).view(np.float32)
    return values.astype(np.float32, copy=False)


def narrowed(values: NDArray[np.float32], dtype: str) -> Values:
    """To the nearest, and from half way to the even one."""
    if dtype != "BF16":
        return values.astype(ARRAY_TYPES[dtype], copy=False)
    bits = values.view(np.uint32)
    return np.where(np.isnan(values), 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)


def as_matrix(shape: tuple[int, ...]) -> tuple[int, int]:
    """Rows and columns: every axis but the last counts as rows."""
    return math.prod(shape[:-1]), shape[-1] if shape else 1


@dataclass(frozen=True)
class Tensor:
    name: str
    dtype: str
    shape: tuple[int, ...]
    path: Path
    offset: int
    bytes: int

    @property
    def numeric(self) -> bool:
        """Whether it has values to compute with. Other tensors are only copied."""
        return self.dtype in ARRAY_TYPES and self.bytes > 0

    def raw(self) -> Self:
        """As one row of bytes."""
        return replace(self, dtype="U8", shape=(self.bytes,))

    def part(self, name: str, rows: range) -> Self:
        """These rows, as a matrix of its own."""
        row_bytes = self.bytes // as_matrix(self.shape)[0]
        shape = (len(rows), self.shape[-1])
        return replace(
            self, name=name, shape=shape, offset=self.offset + rows.start * row_bytes, bytes=len(rows) * row_bytes
        )

    def read(self, *windows: range) -> Values:
        """The rows of these windows, one after another."""
        values = np.empty((sum(map(len, windows)), as_matrix(self.shape)[1]), ARRAY_TYPES.get(self.dtype, np.uint8))
        row_bytes = values.shape[1] * values.itemsize
        rest = values.reshape(-1).view(np.uint8).data
        with self.path.open("rb") as file:
            for rows in windows:
                count = len(rows) * row_bytes
                file.seek(self.offset + rows.start * row_bytes)
                if file.readinto(rest[:count]) != count:
                    raise InputError(f"{self.path}: it ends inside {self.name}; it was cut short while being read")
                rest = rest[count:]
        return values


_STEP_BYTES = 1 << 19
"""Decoded at once, so that reading takes little more memory than its result."""


@dataclass(frozen=True)
class Decoded(Tensor):
    """Values that are computed as they are read. Its bytes are theirs, so a digest of it covers scales too."""

    stride: int
    """The bytes that `decode` gives for a row."""
    decode: Callable[[range], Values] = field(compare=False)
    """Gives those rows of the stored tensor. It can be pickled."""
    first: int = 0
    """The place of its first byte in the stored tensor."""
    widens: bool = False
    """Whether its values are stored in fewer bits than BF16 has."""

    @classmethod
    def of(cls, stored: Tensor, shape: tuple[int, ...], decode: Callable[[range], NDArray[np.float32]]) -> Self:
        size = 4 * math.prod(shape)
        stride = 4 * shape[-1]
        return cls(stored.name, "F32", shape, stored.path, stored.offset, size, stride, decode, widens=True)

    def part(self, name: str, rows: range) -> Self:
        part = super().part(name, rows)
        return replace(part, offset=self.offset, first=self.first + part.offset - self.offset)

    def read(self, *windows: range) -> Values:
        values = np.empty((sum(map(len, windows)), as_matrix(self.shape)[1]), ARRAY_TYPES.get(self.dtype, np.uint8))
        row_bytes = values.shape[1] * values.itemsize
        rest = values.reshape(-1).view(np.uint8)
        stride = self.stride
        for rows in windows:
            end = self.first + rows.stop * row_bytes
            for start in range(end - len(rows) * row_bytes, end, _STEP_BYTES):
                count = min(_STEP_BYTES, end - start)
                decoded = self.decode(range(start // stride, -(-(start + count) // stride)))
                rest[:count] = decoded.reshape(-1).view(np.uint8)[start % stride :][:count]
                rest = rest[count:]
        return values
