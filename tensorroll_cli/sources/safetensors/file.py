"""One safetensors file: its header, checked, and windows of its tensors' rows."""

import math
import os
from pathlib import Path
from typing import Any

from ...runtime import limits
from ...runtime.documents import LFS_POINTER, LFS_REMEDY, ExternalDocument, StatedShape, StatedSize, load_json, parse
from ...runtime.errors import InputError
from ..tensor import DTYPE_BITS, Tensor

ROLL_CHECKSUMS, ROLL_MANIFEST = "tensorroll.sha256", "tensorroll.roll"
_AGAIN = "download or copy it again"


class _Entry(ExternalDocument):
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
