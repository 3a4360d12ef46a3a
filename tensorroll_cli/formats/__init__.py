"""How numbers are stored, and the formats' names."""

import re
from typing import Annotated

from pydantic import AfterValidator

from ..runtime.errors import InputError, nearest
from .block import BLOCK_FORMATS
from .codebook import codebook_format
from .group import affine_name, group_format
from .presets import PRESETS
from .protocol import Format, RowFormat

FORMATS: dict[str, RowFormat] = {**BLOCK_FORMATS}
"""Those with a fixed name. The names of codebook and group formats hold their parameters."""
F32 = FORMATS["F32"]
BY_BITS = {2: "Q2_K", 3: "Q3_K", 4: "Q4_K", 5: "Q5_K", 6: "Q6_K", 8: "Q8_0", 16: "F16", 32: "F32"}


def row_format_named(text: str) -> RowFormat:
    name = text.strip().upper()
    if name in FORMATS:
        return FORMATS[name]
    if name in PRESETS or re.fullmatch(r"Q\d_K_(S|M|L|XL)", name):
        similar = (preset for preset in reversed(PRESETS) if preset[:4] == name[:4])
        like = name if name in PRESETS else next(similar, "Q8_0")
        raise InputError(f"{text} is a mix of formats; give --preset {like}, or the format {PRESETS[like].mostly}")
    if codebook_format(name):
        raise InputError(f"{name} needs a roll container (.safetensors), or --target compressed-tensors")
    if affine := affine_name(name):
        raise InputError(f"{affine} needs --target mlx")
    if re.fullmatch(r"[\d.]+", name):
        raise InputError(f"{text} is no format's name; for a file of that many bits a weight, give --bits {name}")
    raise InputError(f"unknown format {text!r}; {nearest(name, [*FORMATS, 'INT4', 'FP8', 'CB4', 'TCQ4', 'AFFINE4'])}")


def format_named(text: str) -> Format:
    return FORMATS.get(text) or codebook_format(text) or row_format_named(text)


def format_name(text: str) -> str:
    """Of any target's format."""
    return affine_name(text) or format_named(text).name


def format_bits(text: str) -> float:
    return (group_format(text, 0, "BF16") if affine_name(text) else format_named(text)).bits


def format_for_bits(bits: int) -> Format:
    """What `bits` means in the roll container."""
    if bits not in (*range(2, 9), 16, 32):
        raise InputError(f"no format has {bits} bits; choose from 2 to 8, 16 and 32")
    return format_named(f"INT{bits}" if bits <= 8 else f"F{bits}")


def _canonical(text: str) -> str:
    try:
        return format_name(text)
    except InputError as error:
        raise ValueError(str(error)) from error


FormatName = Annotated[str, AfterValidator(_canonical)]
