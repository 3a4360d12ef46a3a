"""The formats of compressed-tensors: a block is a group's codes, then its 16-bit scale. kernels/scaled.h encodes."""

from dataclasses import dataclass
from functools import cache
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from ..checkpoint.safetensors_file import ARRAY_TYPES, widened
from ..errors import InputError
from . import Format
from .codes import LARGEST, code_named
from .feedback import Floats
from .levels import e4m3

ScaleDtype = Literal["F16", "BF16"]
NAMES = ("INT4:channel", "INT4:128", "INT4:64", "INT4", "FP8", "INT8:channel", "INT8:128", "INT8:64", "INT8")
"""Narrowest first. As in the roll container, INT4 and INT8 alone have groups of 32, and FP8 has a scale a row."""
SCALE_BYTES = 2
_LEVELS = ("INT4", "INT8", "FP8")
_LARGEST_WITH_HALVES = 65504.0 * 5


@dataclass(frozen=True)
class Scaled(Format):
    code_bits: int
    per_channel: bool
    scale_dtype: ScaleDtype

    @property
    def floating(self) -> bool:
        return self.name == "FP8"

    @property
    def levels(self) -> int:
        """As the kernel numbers them."""
        return _LEVELS.index(self.name.partition(":")[0])

    @property
    def ordered_in(self) -> int:
        return self.block_size

    def refusal(self, columns: int, largest: float = 0) -> str | None:
        if columns % 8:
            return f"rows of {columns} values do not pack into whole words"
        return super().refusal(columns, largest)

    def check(self, name: str, columns: int, largest: float = 0) -> None:
        if refusal := self.refusal(columns, largest):
            fitting = [one for one in NAMES if not scaled(one, columns, self.scale_dtype).refusal(columns, largest)]
            raise InputError(f"{name}: {refusal}; these fit: {', '.join([*fitting, 'BF16', 'F32'])}")

    def planes(self, blocks: NDArray[np.uint8]) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
        """Rows of codes and rows of scales, which a file keeps apart."""
        groups = blocks.reshape(len(blocks), -1, self.block_bytes)
        codes, scales = (np.ascontiguousarray(one) for one in np.split(groups, [-SCALE_BYTES], axis=2))
        return codes.reshape(len(blocks), -1), scales.reshape(len(blocks), -1)

    def joined(self, codes: NDArray[np.uint8], scales: NDArray[np.uint8]) -> NDArray[np.uint8]:
        groups = codes.reshape(-1, self.block_bytes - SCALE_BYTES), scales.reshape(-1, SCALE_BYTES)
        return np.concatenate(groups, axis=1).reshape(len(codes), -1)

    def plane_bytes(self, columns: int) -> tuple[int, int]:
        """Of a row."""
        return columns * self.code_bits // 8, columns // self.block_size * SCALE_BYTES

    def decode(self, blocks: NDArray[np.uint8]) -> Floats:
        codes, scales = self.planes(blocks)
        levels = e4m3()[0][codes] if self.floating else integers(codes, self.code_bits)
        groups = levels.reshape(len(blocks), -1, self.block_size)
        groups *= widened(scales.view(ARRAY_TYPES[self.scale_dtype]))[..., None]
        return levels


def integers(codes: NDArray[np.uint8], bits: int) -> Floats:
    """Along the last axis: lowest bits first, stored with half their range added."""
    if bits == 4:
        codes = np.stack([codes & 15, codes >> 4], axis=-1).reshape(*codes.shape[:-1], -1)
    return np.subtract(codes, 1 << bits - 1, dtype=np.float32)


def scaled_name(text: str) -> str:
    if not (code := code_named(text)) or code.name not in NAMES:
        raise InputError(f"compressed-tensors has no format {text!r}; choose from {', '.join(NAMES)}, F16, BF16, F32")
    return code.name


@cache
def scaled(text: str, columns: int, scale_dtype: ScaleDtype) -> Scaled:
    """For rows of that length, which decides the block of a format with a scale a row."""
    code = code_named(name := scaled_name(text))
    assert code
    bits, per_channel = int(code.bits), code.scales == "channel"
    group = max(columns, 8) if per_channel else int(code.scales)
    largest = _LARGEST_WITH_HALVES if scale_dtype == "F16" else LARGEST
    return Scaled(name, group, group * bits // 8 + SCALE_BYTES, largest, -1, -1, bits, per_channel, scale_dtype)
