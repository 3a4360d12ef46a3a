"""What each format costs, and which rows and values it accepts. The arithmetic is in kernels/."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated

from pydantic import AfterValidator

from ..runtime.errors import InputError, nearest
from .codebook import CodebookFormat, codebook_format

_HALF = 65504.0


@dataclass(frozen=True)
class Format:
    name: str
    block_size: int
    block_bytes: int
    largest: float
    """The greatest magnitude that its half-precision scales are sure to reach."""
    ggml_type: int
    file_type: int
    """What llama.cpp calls a file that is mostly of this format."""

    @property
    def bits(self) -> float:
        return 8 * self.block_bytes / self.block_size

    @property
    def ordered_in(self) -> int | None:
        """The groups that error feedback must round together, where GGUF's usual order will not do."""
        return None

    def bytes_of(self, shape: tuple[int, ...]) -> int:
        return math.prod(shape) // self.block_size * self.block_bytes

    def refusal(self, columns: int, largest: float = 0) -> str | None:
        """Why it cannot hold such rows, if it cannot."""
        if columns % self.block_size:
            return f"rows of {columns} values do not split into {self.name} blocks of {self.block_size}"
        if largest > self.largest:
            return f"a value of {largest:.3g} is beyond {self.name}, which reaches {self.largest:.3g}"
        return None

    def check(self, name: str, columns: int, largest: float = 0) -> None:
        if refusal := self.refusal(columns, largest):
            fitting = ", ".join(format.name for format in legal(FORMATS.values(), columns, largest))
            raise InputError(f"{name}: {refusal}; these fit: {fitting}")


# Narrowest first; of two that are equally wide, the one that is usually better.
FORMATS = {
    format.name: format
    for format in (
        Format("Q2_K", 256, 84, _HALF * 15, 10, 10),
        Format("Q3_K", 256, 110, _HALF * 31 * 3, 11, 12),
        Format("IQ4_XS", 256, 136, _HALF * 28 * 95, 23, 30),
        Format("Q4_K", 256, 144, _HALF * 61, 12, 15),
        Format("IQ4_NL", 32, 18, _HALF * 95, 20, 25),
        Format("Q4_0", 32, 18, _HALF * 7, 2, 2),
        Format("Q4_1", 32, 20, _HALF, 3, 3),
        Format("Q5_K", 256, 176, _HALF * 61, 13, 17),
        Format("Q5_0", 32, 22, _HALF * 14, 6, 8),
        Format("Q5_1", 32, 24, _HALF, 7, 9),
        Format("Q6_K", 256, 210, _HALF * 128 * 29, 14, 18),
        Format("Q8_0", 32, 34, _HALF * 125, 8, 7),
        Format("F16", 1, 2, _HALF, 1, 1),
        Format("BF16", 1, 2, float.fromhex("0x1.fep127"), 30, 32),
        Format("F32", 1, 4, math.inf, 0, 0),
    )
}
F32 = FORMATS["F32"]
BY_BITS = {2: "Q2_K", 3: "Q3_K", 4: "Q4_K", 5: "Q5_K", 6: "Q6_K", 8: "Q8_0", 16: "F16", 32: "F32"}


def format_named(text: str) -> Format:
    name = text.strip().upper()
    if name in FORMATS:
        return FORMATS[name]
    if preset := re.fullmatch(r"(Q\d_K)_(S|M|L|XL)", name):
        plain = FORMATS.get(preset[1], FORMATS["Q8_0"])
        raise InputError(
            f"{text} is a llama.cpp preset, a mix of formats; for a measured mix give --bits (or --size), "
            f"for example --bits {plain.bits + 0.4:.1f}, or for one format --type {plain.name}"
        )
    if codebook_format(name):
        raise InputError(
            f"GGUF cannot hold {name}; write a roll container (.safetensors), or give --target compressed-tensors"
        )
    raise InputError(f"unknown format {text!r}; {nearest(name, [*FORMATS, 'INT4', 'FP8', 'CB4', 'TCQ4'])}")


def any_format(text: str) -> Format | CodebookFormat:
    """One of GGUF's, or one that only the roll container holds."""
    return FORMATS.get(text) or codebook_format(text) or format_named(text)


def legal(formats: Iterable[Format], columns: int, largest: float) -> list[Format]:
    return [format for format in formats if not format.refusal(columns, largest)]


def no_narrower(wanted: Format, columns: int, largest: float, among: Iterable[Format] = ()) -> list[Format]:
    """The wanted format; failing that, the smallest legal ones at least as wide, from `among` if it has any."""
    if not wanted.refusal(columns, largest):
        return [wanted]
    wide = [format for format in legal(FORMATS.values(), columns, largest) if format.bits >= wanted.bits]
    wide = [format for format in wide if format in among] or wide
    return [format for format in wide if format.bits == wide[0].bits]


def for_bits(bits: int, columns: int, largest: float = 0) -> Format:
    """What a short plan or IR means by `bits`."""
    if bits not in BY_BITS:
        raise InputError(f"no format has {bits} bits; choose from {', '.join(map(str, BY_BITS))}")
    return no_narrower(FORMATS[BY_BITS[bits]], columns, largest)[0]


def format_for_bits(bits: int) -> Format | CodebookFormat:
    """What `bits` means in the roll container."""
    if bits not in (*range(2, 9), 16, 32):
        raise InputError(f"no format has {bits} bits; choose from 2 to 8, 16 and 32")
    return any_format(f"INT{bits}" if bits <= 8 else f"F{bits}")


def _canonical(text: str) -> str:
    try:
        return any_format(text).name
    except InputError as error:
        raise ValueError(str(error)) from error


FormatName = Annotated[str, AfterValidator(_canonical)]
