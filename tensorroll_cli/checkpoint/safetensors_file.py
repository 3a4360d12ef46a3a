"""One safetensors file: its header, checked, and windows of its tensors' rows."""

import math
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from .. import limits
from ..documents import LFS_POINTER, LFS_REMEDY, Foreign, StatedShape, StatedSize, load_json, parse
from ..errors import InputError

Values = NDArray[Any]
"""Weights as stored. NumPy has no BF16, so those travel as their bits, in uint16."""

ARRAY_TYPES: dict[str, np.dtype[Any]] = {"F32": np.dtype("<f4"), "F16": np.dtype("<f2"), "BF16": np.dtype("<u2")}
DTYPE_BITS = {
    **dict.fromkeys(("F64", "I64", "U64", "C64"), 64),
    **dict.fromkeys(("F32", "I32", "U32"), 32),
    **dict.fromkeys(("F16", "BF16", "I16", "U16"), 16),
    **dict.fromkeys(("BOOL", "I8", "U8", "F8_E4M3", "F8_E5M2", "F8_E8M0", "F8_E4M3FNUZ", "F8_E5M2FNUZ"), 8),
    **dict.fromkeys(("F6_E2M3", "F6_E3M2"), 6),
    "F4": 4,
}
ROLL_CHECKSUMS, ROLL_MANIFEST = "tensorroll.sha256", "tensorroll.roll"
_AGAIN = "download or copy it again"


def dtype_of(values: Values) -> str:
    return next(name for name, array_type in ARRAY_TYPES.items() if array_type == values.dtype)


def widened(values: Values) -> NDArray[np.float32]:
    if values.dtype == ARRAY_TYPES["BF16"]:
        return (values.astype(np.uint32) << 16).view(np.float32)
    return values.astype(np.float32, copy=False)


def as_matrix(shape: tuple[int, ...]) -> tuple[int, int]:
    """Rows and columns: every axis but the last counts as rows."""
    return math.prod(shape[:-1]), shape[-1] if shape else 1


@dataclass(frozen=True)
class Tensor:
    name: str
    dtype: str
    shape: tuple[int, ...]
    path: Path
    offset: int
    bytes: int

    @property
    def numeric(self) -> bool:
        """Whether it has values to compute with. Other tensors are only copied."""
        return self.dtype in ARRAY_TYPES and self.bytes > 0

    def raw(self) -> Self:
        """As one row of bytes."""
        return replace(self, dtype="U8", shape=(self.bytes,))

    def part(self, name: str, rows: range) -> Self:
        """These rows, as a matrix of its own."""
        row_bytes, shape = self.bytes // as_matrix(self.shape)[0], (len(rows), self.shape[-1])
        return replace(
            self, name=name, shape=shape, offset=self.offset + rows.start * row_bytes, bytes=len(rows) * row_bytes
        )

    def read(self, *windows: range) -> Values:
        """The rows of these windows, one after another."""
        values = np.empty((sum(map(len, windows)), as_matrix(self.shape)[1]), ARRAY_TYPES.get(self.dtype, np.uint8))
        row_bytes, rest = values.shape[1] * values.itemsize, values.reshape(-1).view(np.uint8).data
        with self.path.open("rb") as file:
            for rows in windows:
                count = len(rows) * row_bytes
                file.seek(self.offset + rows.start * row_bytes)
                if file.readinto(rest[:count]) != count:
                    raise InputError(f"{self.path}: it ends inside {self.name}; it was cut short while being read")
                rest = rest[count:]
        return values


class _Entry(Foreign):
    dtype: str
    shape: StatedShape
    data_offsets: tuple[StatedSize, StatedSize]


def read_tensors(path: Path) -> list[Tensor]:
    header, data_at, file_bytes = _read_header(path)
    limits.TENSORS.check(path, len(header) - ("__metadata__" in header))
    tensors = []
    for name, fields in header.items():
        if name == "__metadata__":
            continue
        entry = parse(_Entry, fields, f"{path}: tensor {name}")
        begin, end = entry.data_offsets
        if entry.dtype not in DTYPE_BITS:
            raise InputError(f"{path}: tensor {name} has the dtype {entry.dtype!r}, which safetensors does not define")
        if (end - begin) * 8 != math.prod(entry.shape) * DTYPE_BITS[entry.dtype]:
            raise InputError(f"{path}: tensor {name} has {end - begin} bytes, which is not its shape's size; {_AGAIN}")
        tensors.append(Tensor(name, entry.dtype, entry.shape, path, data_at + begin, end - begin))

    reached = data_at
    for tensor in sorted(tensors, key=lambda tensor: (tensor.offset, tensor.bytes)):
        if tensor.offset < reached:
            raise InputError(f"{path}: tensor {tensor.name} overlaps the one before it; {_AGAIN}")
        reached = tensor.offset + tensor.bytes
    if reached > file_bytes:
        raise InputError(f"{path}: cut short: it has {file_bytes:,} of {reached:,} bytes; {_AGAIN}")
    return tensors


def is_container(path: Path) -> bool:
    """Whether we wrote it as a roll container, whole or not."""
    return starts_with_key(path, ROLL_CHECKSUMS)


def starts_with_key(path: Path, key: str) -> bool:
    try:
        with path.open("rb") as file:
            return f'"{key}"'.encode() in file.read(128)
    except OSError:
        return False


def read_metadata(path: Path) -> Any:
    return _read_header(path)[0].get("__metadata__")


def _read_header(path: Path) -> tuple[dict[str, Any], int, int]:
    try:
        with path.open("rb") as file:
            file_bytes = os.fstat(file.fileno()).st_size
            start = file.read(64)
            header_bytes = int.from_bytes(start[:8], "little")
            if start[8:9] != b"{" or header_bytes > max(file_bytes, limits.HEADER_BYTES.most):
                raise InputError(f"{path}: {_what_else(start)}")
            if 8 + header_bytes > file_bytes:
                raise InputError(f"{path}: cut short inside its header; {_AGAIN}")
            limits.HEADER_BYTES.check(path, header_bytes)
            file.seek(8)
            header = load_json(file.read(header_bytes), path, unique_keys=True)
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}") from error
    except ValueError as error:
        raise InputError(f"{path}: its header is damaged ({error}); {_AGAIN}") from error
    return header, 8 + header_bytes, file_bytes


PICKLE_REMEDY = "pickles are never loaded; save the model as safetensors, as transformers' `save_pretrained` does"


def no_model_at_all(start: bytes) -> str | None:
    """The cause and the remedy, if a file's first bytes show it to be neither safetensors nor GGUF."""
    if not start:
        return f"the file is empty; {_AGAIN}"
    if start.startswith(LFS_POINTER):
        return LFS_REMEDY
    if start.startswith((b"PK\x03\x04", b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")):
        return f"it is a PyTorch pickle, and {PICKLE_REMEDY}"
    return None


def _what_else(start: bytes) -> str:
    if start.startswith(b"GGUF"):
        return "it is a GGUF file, already converted; give the safetensors checkpoint that it was made from"
    return no_model_at_all(start) or f"not a safetensors file; check the path, or {_AGAIN}"
