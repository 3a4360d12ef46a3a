"""The group formats: a block is a group's codes, then its 16-bit scale. kernels/group_formats.h encodes."""

from dataclasses import dataclass
from functools import cache
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from ..runtime.errors import InputError
from ..sources.tensor import ARRAY_TYPES, widened
from .block import BLOCK_FORMATS
from .codebook import LARGEST, codebook_format
from .codebook.levels import e4m3
from .hessian import Floats
from .kernels import Blocks, Kernels
from .protocol import RowFormat

ScaleDtype = Literal["F16", "BF16", "none"]
"""Only FP8 can do without scales."""
NAMES = ("INT4:channel", "INT4:128", "INT4:64", "INT4", "FP8", "INT8:channel", "INT8:128", "INT8:64", "INT8")
"""Narrowest first. As in the roll container, INT4 and INT8 alone have groups of 32, and FP8 has a scale a row."""
_LARGEST = {"F16": 65504.0 * 5, "BF16": LARGEST, "none": 448.0}


@dataclass(frozen=True)
class GroupFormat(RowFormat):
    code_bits: int
    per_channel: bool
    scale_dtype: ScaleDtype

    @property
    def floating(self) -> bool:
        return self.name == "FP8"

    @property
    def bare(self) -> bool:
        return self.scale_dtype == "none"

    @property
    def kernel(self) -> str:
        return f"{self.name.partition(':')[0]}_{self.scale_dtype}"

    @property
    def by_rows(self) -> bool:
        return True

    @property
    def native(self) -> frozenset[str]:
        return frozenset(("encode", "feedback"))

    @property
    def ordered_in(self) -> int:
        """One order serves every length of group, so that a matrix is factored once for all of them."""
        return 128

    def refusal(self, columns: int, largest: float = 0) -> str | None:
        if columns % 8:
            return f"rows of {columns} values do not pack into whole words"
        return super().refusal(columns, largest)

    def alternatives(self, columns: int) -> list[RowFormat]:
        others = (group_format(name, columns, self.scale_dtype) for name in NAMES if not self.bare)
        return [*others, BLOCK_FORMATS["BF16"], BLOCK_FORMATS["F32"]]

    @property
    def plane_widths(self) -> tuple[int, ...]:
        return (self.block_bytes,) if self.bare else (self.block_bytes - 2, 2)

    def decode(self, kernels: Kernels, blocks: Blocks) -> Floats:
        codes, *scales = self.planes(blocks)
        levels = e4m3()[0][codes] if self.floating else integers(codes, self.code_bits)
        if scales:
            groups = levels.reshape(len(blocks), -1, self.block_size)
            groups *= widened(scales[0].view(ARRAY_TYPES[self.scale_dtype]))[..., None]
        return levels


def integers(codes: NDArray[np.uint8], bits: int) -> Floats:
    """Along the last axis: lowest bits first, stored with half their range added."""
    if bits == 4:
        codes = np.stack([codes & 15, codes >> 4], axis=-1).reshape(*codes.shape[:-1], -1)
    return np.subtract(codes, 1 << bits - 1, dtype=np.float32)


def group_format_name(text: str) -> str:
    if not (code := codebook_format(text)) or code.name not in NAMES:
        raise InputError(f"compressed-tensors has no format {text!r}; choose from {', '.join(NAMES)}, F16, BF16, F32")
    return code.name


@cache
def group_format(text: str, columns: int, scale_dtype: ScaleDtype) -> GroupFormat:
    """For rows of that length, which decides the block of a format with a scale a row."""
    code = codebook_format(name := group_format_name(text))
    assert code
    bits, per_channel = int(code.bits), code.scales == "channel"
    group = max(columns, 8) if per_channel else int(code.scales)
    if scale_dtype == "none" and name != "FP8":
        raise InputError(f"{name} needs scales; give a `scale_dtype` of F16 or BF16")
    block_bytes = group * bits // 8 + 2 * (scale_dtype != "none")
    return GroupFormat(name, group, block_bytes, _LARGEST[scale_dtype], bits, per_channel, scale_dtype)
