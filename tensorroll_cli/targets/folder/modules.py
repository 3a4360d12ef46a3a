"""A module's weight as a folder has it: codes and scales, each a tensor of its own."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace

import numpy as np

from ...formats.arrays import Floats
from ...formats.codebook.levels import e4m3
from ...formats.kernels import Blocks
from ...sources.tensor import Tensor, as_matrix, widened
from ..artifact import Encoding


@dataclass(frozen=True)
class Module(ABC):
    name: str
    parts: dict[str, Tensor]
    """By what each target adds to the name."""

    @property
    @abstractmethod
    def planes(self) -> list[Tensor]:
        """Its codes, or its floats, and then what has a number for each group."""

    @property
    @abstractmethod
    def shape(self) -> tuple[int, ...]: ...

    @property
    @abstractmethod
    def format(self) -> str: ...

    @abstractmethod
    def encoding(self, ours: bool) -> Encoding: ...

    @property
    def codes(self) -> Tensor:
        return self.planes[0]

    @property
    def whole(self) -> Tensor:
        """Of our own files: its planes as one run of bytes."""
        size = sum(plane.bytes for plane in self.planes)
        return replace(self.codes, name=self.name, dtype="U8", shape=(size,), bytes=size)


def bytes_of(tensor: Tensor, rows: range) -> Blocks:
    height = as_matrix(tensor.shape)[0]
    return replace(tensor, dtype="U8", shape=(height, tensor.bytes // max(height, 1))).read(rows)


def scales_of(tensor: Tensor, rows: range, powers: bool) -> Floats:
    """[rows, groups, 1]. Bytes are E4M3, or with `powers` exponents of two."""
    if tensor.numeric:
        return widened(tensor.read(rows))[..., None]
    stored = bytes_of(tensor, rows)[..., None]
    with np.errstate(over="ignore"):
        return np.ldexp(np.float32(1), stored.astype(np.int32) - 127) if powers else e4m3()[0][stored]
