"""The tensors of anyone's GGUF file."""

import math
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from ...runtime.errors import DamagedError, InputError
from ..tensor import Decoded, Tensor, as_matrix
from .header import TensorInfo
from .types import ggml_type


def stored(info: TensorInfo) -> Tensor:
    """With ggml's name for its type as its dtype."""
    kind = ggml_type(info.ggml_type)
    if not kind:
        raise InputError(f"{info.path}: {info.name} is of the unknown type {info.ggml_type}; upgrade `gguf`")
    if as_matrix(info.shape)[1] % kind.block_size:
        raise DamagedError(f"{info.path}: the rows of {info.name} are not whole {kind.name} blocks; build it again")
    size = math.prod(info.shape) // kind.block_size * kind.block_bytes
    if info.offset + size > info.path.stat().st_size:
        raise DamagedError(f"{info.path}: it is cut short at {info.name}; download or build it again")
    return Tensor(info.name, kind.name, info.shape, info.path, info.offset, size)


def stored_rows(info: TensorInfo) -> Tensor:
    """Its rows, as bytes."""
    tensor = stored(info)
    rows = as_matrix(info.shape)[0]
    return replace(tensor, dtype="U8", shape=(rows, tensor.bytes // max(rows, 1)))


def _dequantized(stored: Tensor, ggml_type: int, rows: range) -> NDArray[np.float32]:
    import gguf

    kind = gguf.GGMLQuantizationType(ggml_type)
    try:
        return gguf.dequantize(stored.read(rows), kind)
    except NotImplementedError as error:
        cause = f"the `gguf` package cannot decode {kind.name}, the type of {stored.name}"
        raise InputError(f"{stored.path}: {cause}") from error


def decoded(info: TensorInfo) -> Decoded:
    """By the `gguf` package."""
    rows = stored_rows(info)
    return Decoded.of(rows, info.shape, partial(_dequantized, rows, info.ggml_type))
