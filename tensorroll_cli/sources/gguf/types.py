"""ggml's types of tensor. Those that are not plain numbers are known to the `gguf` package, which is slow to import."""

from functools import cache
from typing import NamedTuple


class GgmlType(NamedTuple):
    name: str
    number: int
    block_size: int
    block_bytes: int


_FLOATS = GgmlType("F32", 0, 1, 4), GgmlType("F16", 1, 1, 2), GgmlType("BF16", 30, 1, 2)


@cache
def ggml_type(key: str | int) -> GgmlType | None:
    """By its name or its number."""
    for plain in _FLOATS:
        if key in (plain.name, plain.number):
            return plain
    from gguf import GGML_QUANT_SIZES

    types = (GgmlType(kind.name, kind.value, *block) for kind, block in GGML_QUANT_SIZES.items())
    return next((packed for packed in types if key in (packed.name, packed.number)), None)
