"""The group formats, whose codes and scales a file keeps in tensors of their own.

A block is a group's codes, then its 16-bit scale and, if it is affine, its offset. kernels/group_formats.h encodes.
"""

import re
from dataclasses import dataclass
from functools import cache
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from ..runtime.errors import InputError
from ..sources.tensor import ARRAY_TYPES, widened
from .arrays import Floats
from .block import BLOCK_FORMATS
from .codebook import LARGEST, codebook_format
from .codebook.levels import e4m3
from .fp4 import FP4_FORMATS
from .kernels import Blocks
from .protocol import Kernels, PlanarFormat, RowFormat, ScaleDtype


def _integers(widths: range) -> list[str]:
    return [f"INT{bits}{group}" for bits in widths for group in (":channel", ":128", ":64", "")]


NAMES = (*_integers(range(2, 8)), "FP8", *_integers(range(8, 9)))
"""Narrowest first. As in the roll container, INT4 alone has groups of 32, and FP8 has a scale a row."""
AFFINE_NAMES = tuple(f"AFFINE{bits}{group}" for bits in (2, 3, 4, 5, 6, 8) for group in (":128", "", ":32"))
"""Narrowest first. As in MLX, the usual group is 64."""
_AFFINE = re.compile(r"(?:AFFINE(\d+)|(\d+)-?BIT)(?::(\d+))?", re.ASCII)
_LARGEST = {"F16": 65504.0, "BF16": LARGEST, "none": 448.0}


@dataclass(frozen=True)
class GroupFormat(PlanarFormat):
    family: Literal["INT", "FP8", "AFFINE"]
    per_channel: bool

    @property
    def floating(self) -> bool:
        return self.family == "FP8"

    @property
    def kernel(self) -> str:
        return f"{self.family}_{self.scale_dtype}"

    @property
    def team(self) -> int:
        if self.bare:
            return 1
        return 4 if self.floating else 32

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
        if columns % 8 or columns * self.code_bits % 32:
            return f"rows of {columns} values do not pack into whole words"
        return super().refusal(columns, largest)

    def alternatives(self, columns: int) -> list[RowFormat]:
        names = AFFINE_NAMES if self.family == "AFFINE" else NAMES
        others = (group_format(name, columns, self.scale_dtype) for name in names if not self.bare)
        return [*others, BLOCK_FORMATS["BF16"], BLOCK_FORMATS["F32"]]

    @property
    def plane_widths(self) -> tuple[int, ...]:
        codes = self.block_size * self.code_bits // 8
        return codes, *[2] * ((self.block_bytes - codes) // 2)

    def decode(self, kernels: Kernels, blocks: Blocks) -> Floats:
        codes, *scales = self.planes(blocks)
        if self.family == "AFFINE":
            levels = unsigned(codes, self.code_bits).astype(np.float32)
        else:
            levels = e4m3()[0][codes] if self.floating else integers(codes, self.code_bits)
        groups = levels.reshape(len(blocks), -1, self.block_size)
        for plane, operation in zip(scales, (np.multiply, np.add), strict=False):
            operation(groups, widened(plane.view(ARRAY_TYPES[self.scale_dtype]))[..., None], out=groups)
        return levels


def unsigned(codes: NDArray[np.uint8], bits: int) -> NDArray[np.uint8]:
    """Unpacks codes along the last axis, which is one stream of bits, lowest first."""
    if bits == 8:
        return codes
    padded = np.pad(codes, [*[(0, 0)] * (codes.ndim - 1), (0, -codes.shape[-1] % bits)])
    runs = padded.reshape(-1, bits)
    unpacked = np.empty((len(runs), 8), np.uint8)
    for place in range(8):
        byte, shift = divmod(place * bits, 8)
        above = runs[:, byte + 1] << 8 - shift if shift + bits > 8 else 0
        unpacked[:, place] = (runs[:, byte] >> shift | above) & (1 << bits) - 1
    return unpacked.reshape(*codes.shape[:-1], -1)[..., : codes.shape[-1] * 8 // bits]


def integers(codes: NDArray[np.uint8], bits: int) -> Floats:
    """Unpacks signed codes, which are stored with half their range added."""
    return np.subtract(unsigned(codes, bits), 1 << bits - 1, dtype=np.float32)


def affine_name(text: str) -> str | None:
    """None if it is not meant as one. `4bit` is what MLX's users call AFFINE4."""
    match = _AFFINE.fullmatch(text.strip().upper())
    if not match:
        return None
    bits = match[1] or match[2]
    group = match[3]
    name = f"AFFINE{bits}" if group in (None, "64") else f"AFFINE{bits}:{group}"
    if name not in AFFINE_NAMES:
        raise InputError(f"{text}: affine codes have 2, 3, 4, 5, 6 or 8 bits, in groups of 32, 64 or 128: AFFINE4:32")
    return name


def group_format_name(text: str) -> str:
    """Of the symmetric ones, which compressed-tensors has."""
    name = text.strip().upper()
    if name in FP4_FORMATS:
        return name
    code = codebook_format(text)
    if not code or code.name not in NAMES:
        raise InputError(
            f"compressed-tensors has no format {text!r}; choose from INT2 to INT8, each alone or with :64, :128 or "
            ":channel, and FP8, NVFP4, MXFP4, F16, BF16 and F32"
        )
    return code.name


@cache
def group_format(text: str, columns: int, scale_dtype: ScaleDtype) -> PlanarFormat:
    """For rows of that length, which decides the block of a format with a scale a row."""
    name = affine_name(text) or group_format_name(text)
    if name in FP4_FORMATS:
        return FP4_FORMATS[name]
    if scale_dtype not in ("F16", "BF16") and (name, scale_dtype) != ("FP8", "none"):
        raise InputError(f"{name} needs scales; give a `scale_dtype` of F16 or BF16")
    largest = _LARGEST[scale_dtype]
    scale_bytes = 0 if scale_dtype == "none" else 2
    if name in AFFINE_NAMES:
        bits = int(name[len("AFFINE")])
        group = int(name.partition(":")[2] or 64)
        return GroupFormat(
            name, group, group * bits // 8 + 2 * scale_bytes, largest, bits, scale_dtype, "AFFINE", False
        )
    code = codebook_format(name)
    assert code
    bits = int(code.bits)
    per_channel = code.scales == "channel"
    group = max(columns, 8) if per_channel else int(code.scales)
    family: Literal["INT", "FP8"] = "FP8" if name == "FP8" else "INT"
    if scale_dtype == "F16" and bits > 3:
        largest *= 5  # A scale is a value divided by the end of the grid.
    return GroupFormat(name, group, group * bits // 8 + scale_bytes, largest, bits, scale_dtype, family, per_channel)
