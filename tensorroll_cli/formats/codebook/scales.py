"""Which scale each element of a tensor has, and how scales are stored: a byte each."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ..arrays import Floats

Steps = NDArray[np.uint8]
HALF_STEP = 2 ** (-1 / 16)
_FRACTIONS = (2.0 ** (-np.arange(256) / 8)).astype(np.float32)


@dataclass(frozen=True)
class ScaleLayout:
    """Blocks of one shape tile the tensor from its first element. Those at the far edges may be cut short."""

    shape: tuple[int, ...]
    block: tuple[int, ...]

    @property
    def grid(self) -> tuple[int, ...]:
        return tuple(-(-length // side) for length, side in zip(self.shape, self.block, strict=True))

    @property
    def count(self) -> int:
        return math.prod(self.grid)

    def blocks(self, values: Floats, padding: float, multiple: int = 1) -> Floats:
        """A row for each block, padded to a multiple of so many values."""
        sides = [min(side, length) for side, length in zip(self.block, self.shape, strict=True)]
        values = values.reshape(self.shape)
        axes = 2 * len(sides)
        short = [-length % side for length, side in zip(self.shape, sides, strict=True)]
        if any(short):
            values = np.pad(values, [(0, count) for count in short], constant_values=padding)
        tiled = values.reshape([length for pair in zip(self.grid, sides, strict=True) for length in pair])
        rows = tiled.transpose(*range(0, axes, 2), *range(1, axes, 2)).reshape(self.count, -1)
        spare = -rows.shape[1] % multiple
        return np.pad(rows, ((0, 0), (0, spare)), constant_values=padding) if spare else rows

    def spread(self, scales: Floats) -> Floats:
        """Each element's scale, in a shape that broadcasts to the tensor's."""
        scales = scales.reshape(self.grid)
        for axis, (length, side) in enumerate(zip(self.shape, self.block, strict=True)):
            if 1 < side < length:
                scales = scales.repeat(_lengths(length, side), axis)
        return scales

    def sizes(self) -> Floats:
        """How many elements each block has."""
        sides = [_lengths(length, side) for length, side in zip(self.shape, self.block, strict=True)]
        return np.asarray(math.prod(np.ix_(*sides)), np.float32).reshape(-1)


def _lengths(length: int, side: int) -> NDArray[np.intp]:
    return np.minimum(length - np.arange(0, length, side), side)


def power_above(value: float) -> float:
    """Kept in a range where every scale below it is a normal number."""
    return math.ldexp(1, min(max(math.frexp(value)[1], -90), 120)) if value else 1.0


def rounded_up(scales: Floats) -> tuple[float, Steps]:
    """A power of two, and for each scale how many eighths of an octave below that it lies."""
    top = power_above(float(scales.max()))
    return top, (255 - np.searchsorted(_FRACTIONS[::-1] * top, scales).clip(max=255)).astype(np.uint8)


def scales_of(top: float, steps: Steps) -> Floats:
    return _FRACTIONS[steps] * np.float32(top)


def scale_bytes(count: int) -> int:
    return 4 + count


def pack_scales(top: float, steps: Steps) -> NDArray[np.uint8]:
    return np.concatenate([np.array([top], "<f4").view(np.uint8), steps.reshape(-1)])


def unpack_scales(data: NDArray[np.uint8], count: int) -> Floats:
    return scales_of(data[:4].view("<f4")[0], data[4 : 4 + count])
