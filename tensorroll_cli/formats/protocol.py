"""What every format says of itself: what it costs, what it accepts, and how it encodes and decodes."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from ..runtime.errors import InputError
from ..sources.scan import extent
from ..sources.tensor import Values
from .arrays import Floats
from .hessian import Factor, Hessian, Importance
from .kernels import Blocks, Encoded, Gates, RunCode

Shape = tuple[int, ...]
RowReader = Callable[[slice], Floats]
"""Gives rows of an array's matrix, each only once: the caller may overwrite them."""
Coding = Literal["levels", "codewords", "fp4", "ternary"]
"""What a code stands for: one level of a table, several values at once, a 4-bit float, or one of -1, 0 and 1."""
ScaleDtype = Literal["F16", "BF16", "F8_E4M3", "U8", "none"]
"""As safetensors names them. Only FP8 can do without scales."""


def matrix_of(shape: Shape) -> tuple[int, int]:
    """How the container sees a tensor. A short last axis, such as a kernel's, is no row: all but the first are."""
    if len(shape) > 2 and shape[-1] < 64:
        return shape[0], math.prod(shape[1:])
    return math.prod(shape[:-1]), shape[-1] if shape else 1


def reader_of(values: Floats) -> RowReader:
    return values.reshape(matrix_of(values.shape)).__getitem__


def blockwise(decode: Callable[[slice], Floats], size: int, shape: Shape) -> RowReader:
    """For blocks of so many values that run on across rows. `decode` takes a slice of the blocks."""
    columns = matrix_of(shape)[1]

    def read(rows: slice) -> Floats:
        start = rows.start * columns
        stop = rows.stop * columns
        values = decode(slice(start // size, -(-stop // size))).reshape(-1)
        return values[start % size :][: stop - start].reshape(-1, columns)

    return read


def in_rows(values: Floats, length: int) -> Floats:
    """Flattened, and padded with zeros."""
    flat = values.reshape(-1)
    return (np.pad(flat, (0, -len(flat) % length)) if len(flat) % length else flat).reshape(-1, length)


class Kernels(Protocol):
    """The arithmetic that formats need of a back end."""

    @property
    def batch_values(self) -> int:
        """How many values to give it at once, for it to be fast."""

    def encode(self, values: Values, format: "RowFormat", importance: Importance = None) -> Encoded:
        """`values` is a matrix with any strides. A factor turns on error feedback, in the formats with blocks."""

    def losses(
        self, values: Values, formats: Sequence["RowFormat"], importance: Importance = None
    ) -> NDArray[np.float64]:
        """Those of `encode` in each of these, without the blocks."""

    def decode(self, blocks: Blocks, format: "RowFormat") -> Floats: ...

    def encode_runs(self, runs: Floats, levels: Floats, format: RunCode) -> Blocks:
        """Rows of 256 scaled values. `levels` ascend."""

    def decode_runs(self, stored: Blocks, levels: Floats, format: RunCode) -> Floats: ...

    def feed_back_runs(
        self, columns: Floats, scales: Floats, panels: Floats, levels: Floats, format: RunCode
    ) -> Blocks:
        """Takes a row for each column, and a scale for each value. Each strip gets the errors of those before it."""

    def piece_errors(self, pieces: Floats, scales: Floats, levels: Floats) -> Floats:
        """The squared error of each row of 32 values, rounded to the levels times its scale. A NaN costs nothing."""

    def apply_gates(self, blocks: Floats, gates: Gates) -> Floats:
        """A row for each state, times its norm."""

    def sample_gates(self, blocks: Floats, gates: Gates, shots: int, seed: int) -> Floats:
        """The same, with each magnitude estimated from so many measurements of its state."""


class Format(ABC):
    """A way to store an array of any shape. `by_columns` is an order that some formats need for error feedback."""

    name: str
    bits: float
    largest: float
    """The greatest magnitude that its scales are sure to reach."""

    @abstractmethod
    def bytes_of(self, shape: Shape, by_columns: bool = False) -> int: ...

    @abstractmethod
    def encode_array(self, kernels: Kernels, values: Floats, hessian: Hessian | None, by_columns: bool) -> Blocks:
        """As one run of bytes."""

    @abstractmethod
    def row_reader(self, kernels: Kernels, data: Blocks, shape: Shape, by_columns: bool) -> RowReader: ...

    def feeds_back_by_columns(self, shape: Shape) -> bool:
        return False

    @property
    def label(self) -> str:
        """What summaries count it under."""
        return self.name


@dataclass(frozen=True)
class RowFormat(Format):
    """Each row is whole blocks, so that any window of rows can be encoded on its own.

    One without native kernels gives its own `encode` and `decode`.
    """

    coding: ClassVar[Coding] = "levels"

    name: str
    block_size: int
    block_bytes: int
    largest: float

    @property
    def bits(self) -> float:  # type: ignore[override]
        return 8 * self.block_bytes / self.block_size

    @property
    def native(self) -> frozenset[str]:
        """The kernels that it has, of `encode`, `feedback`, `decode` and `gemm`."""
        return frozenset()

    @property
    def direct(self) -> bool:
        """Whether `encode` is its kernel's alone, so that a GPU can measure it and keep the blocks to itself."""
        return "encode" in self.native

    @property
    def team(self) -> int:
        """The most threads that can share out the trials of one group's scales."""
        return 1

    @property
    def kernel(self) -> str:
        """Its name in kernels/."""
        return self.name

    @property
    def lattice(self) -> NDArray[np.uint32]:
        """The codewords that its kernels take, if any."""
        return np.empty(0, np.uint32)

    @property
    def by_rows(self) -> bool:
        """Whether its kernel takes whole rows, as error feedback does, even without a factor."""
        return False

    @property
    def ordered_in(self) -> int | None:
        """The longest run of columns that error feedback must keep together, where the usual order will not do."""
        return None

    def bytes_of(self, shape: Shape, by_columns: bool = False) -> int:
        return -(-math.prod(shape) // self.block_size) * self.block_bytes

    def refusal(self, columns: int, largest: float = 0) -> str | None:
        """Why it cannot hold such rows, if it cannot."""
        if columns % self.block_size:
            return f"rows of {columns} values do not split into {self.name} blocks of {self.block_size}"
        if largest > self.largest:
            return f"a value of {largest:.3g} is beyond {self.name}, which reaches {self.largest:.3g}"
        return None

    def has_blocks_of(self, other: "RowFormat") -> bool:
        """Whether blocks of the other format are valid in this one, and mean the same."""
        return False

    def alternatives(self, columns: int) -> Iterable["RowFormat"]:
        """The formats to suggest when it refuses a tensor."""
        return ()

    def check(self, name: str, columns: int, largest: float = 0) -> None:
        if refusal := self.refusal(columns, largest):
            fitting = ", ".join(format.name for format in legal(self.alternatives(columns), columns, largest))
            raise InputError(f"{name}: {refusal}; {f'these fit: {fitting}' if fitting else 'choose another format'}")

    def usable(self, importance: Importance) -> Importance:
        """Only native kernels feed errors back. Any other `encode` is given a weight for each column, or None."""
        return importance.diagonal if isinstance(importance, Factor) and not self.native else importance

    def encode(self, kernels: Kernels, values: Values, importance: Importance = None) -> Encoded:
        return kernels.encode(values, self, importance)

    def decode(self, kernels: Kernels, blocks: Blocks) -> Floats:
        return kernels.decode(blocks, self)

    def encode_array(self, kernels: Kernels, values: Floats, hessian: Hessian | None, by_columns: bool) -> Blocks:
        self.check("a leaf", self.block_size, extent(values).largest)
        if hessian and len(hessian.matrix) % self.block_size == 0:
            importance = hessian.factor if self.native else hessian.matrix.diagonal()
            return self.encode(kernels, values.reshape(-1, len(hessian.matrix)), importance).blocks.ravel()
        rows = in_rows(values, self.block_size if self.block_size > 1 else values.size)
        return self.encode(kernels, rows).blocks.ravel()

    def row_reader(self, kernels: Kernels, data: Blocks, shape: Shape, by_columns: bool) -> RowReader:
        blocks = data.reshape(-1, self.block_bytes)
        return blockwise(lambda span: self.decode(kernels, blocks[span].reshape(1, -1)), self.block_size, shape)

    @property
    def plane_widths(self) -> tuple[int, ...]:
        """The bytes of each part of a block that a file keeps apart: every block's first part, then the next."""
        return (self.block_bytes,)

    def planes(self, blocks: Blocks) -> list[Blocks]:
        ends = np.cumsum(self.plane_widths[:-1], 0, int)
        parts = np.split(blocks.reshape(len(blocks), -1, self.block_bytes), ends, 2)
        return [np.ascontiguousarray(part).reshape(len(blocks), -1) for part in parts]

    def joined(self, planes: Sequence[Blocks], rows: int) -> Blocks:
        parts = [plane.reshape(-1, width) for plane, width in zip(planes, self.plane_widths, strict=True)]
        return np.concatenate(parts, axis=1).reshape(rows, -1)


@dataclass(frozen=True)
class PlanarFormat(RowFormat):
    """One of the group formats: a file has its codes in one tensor, and its scales in another."""

    code_bits: int
    scale_dtype: ScaleDtype

    @property
    def bare(self) -> bool:
        return self.scale_dtype == "none"


Row = TypeVar("Row", bound=RowFormat)


def legal(formats: Iterable[Row], columns: int, largest: float) -> list[Row]:
    return [format for format in formats if not format.refusal(columns, largest)]
