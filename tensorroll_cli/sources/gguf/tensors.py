"""The tensors of anyone's GGUF file."""

import math
from functools import partial

import numpy as np
from numpy.typing import NDArray

from ...runtime.errors import DamagedError, InputError
from ..tensor import Decoded, Tensor, as_matrix
from .header import TensorInfo


def type_name(info: TensorInfo) -> str:
    from gguf import GGMLQuantizationType

    return GGMLQuantizationType(info.ggml_type).name if info.ggml_type in list(GGMLQuantizationType) else ""


def stored_rows(info: TensorInfo, block: tuple[int, int] | None = None) -> Tensor:
    """Its rows, as bytes. `block` is the values and the bytes of one, where the caller knows them."""
    if block is None:
        from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

        if not type_name(info):
            raise InputError(f"{info.path}: {info.name} is of the unknown type {info.ggml_type}; upgrade `gguf`")
        block = GGML_QUANT_SIZES[GGMLQuantizationType(info.ggml_type)]
    rows, columns = as_matrix(info.shape)
    shape = rows, columns // block[0] * block[1]
    if info.offset + math.prod(shape) > info.path.stat().st_size:
        raise DamagedError(f"{info.path}: it is cut short at {info.name}; download or build it again")
    return Tensor(info.name, "U8", shape, info.path, info.offset, math.prod(shape))


def _dequantized(stored: Tensor, ggml_type: int, rows: range) -> NDArray[np.float32]:
    import gguf

    try:
        return gguf.dequantize(stored.read(rows), kind := gguf.GGMLQuantizationType(ggml_type))
    except NotImplementedError as error:
        cause = f"the `gguf` package cannot decode {kind.name}, the type of {stored.name}"
        raise InputError(f"{stored.path}: {cause}") from error


def decoded(info: TensorInfo) -> Decoded:
    """By the `gguf` package."""
    return Decoded.of(stored := stored_rows(info), info.shape, partial(_dequantized, stored, info.ggml_type))
