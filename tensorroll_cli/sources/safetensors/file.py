"""One safetensors file: its header, checked."""

import math
import os
from pathlib import Path
from typing import Any, BinaryIO

from ...runtime import limits
from ...runtime.documents import ExternalDocument, StatedShape, StatedSize, load_json, parse
from ...runtime.errors import InputError
from ..file_type import AGAIN, file_type
from ..tensor import DTYPE_BITS, Tensor

_STEP = 1 << 20
_IN_JSON = b"\t\n\r" + bytes(range(32, 256))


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
            raise InputError(f"{path}: tensor {name} has {end - begin} bytes, which is not its shape's size; {AGAIN}")
        tensors.append(Tensor(name, entry.dtype, entry.shape, path, data_at + begin, end - begin))

    reached = data_at
    for tensor in sorted(tensors, key=lambda tensor: (tensor.offset, tensor.bytes)):
        if tensor.offset < reached:
            raise InputError(f"{path}: tensor {tensor.name} overlaps the one before it; {AGAIN}")
        reached = tensor.offset + tensor.bytes
    if reached > file_bytes:
        raise InputError(f"{path}: cut short: it has {file_bytes:,} of {reached:,} bytes; {AGAIN}")
    return tensors


def read_metadata(path: Path) -> Any:
    return _read_header(path)[0].get("__metadata__")


def own_metadata(path: Path) -> dict[str, str]:
    """Without the keys by which we describe a file."""
    metadata = read_metadata(path)
    keys = metadata if isinstance(metadata, dict) else {}
    return {key: str(text) for key, text in keys.items() if not key.startswith("tensorroll.")}


def _json_bytes(file: BinaryIO, count: int) -> bytes:
    """In steps, so that a wrong length shows where the JSON ends, and not once memory is full."""
    steps = []
    for start in range(0, count, _STEP):
        step = file.read(min(_STEP, count - start))
        steps.append(step)
        if count > _STEP and step.translate(None, _IN_JSON):
            raise ValueError(f"its length is given as {count:,} bytes, but the JSON ends sooner")
    return b"".join(steps)


def _read_header(path: Path) -> tuple[dict[str, Any], int, int]:
    try:
        with path.open("rb") as file:
            file_bytes = os.fstat(file.fileno()).st_size
            header_bytes = int.from_bytes(file.read(8), "little")
            kind = file_type(path)
            if kind.container == "gguf":
                raise InputError(f"{path}: it is a GGUF file under another name; end its name in .gguf")
            if not kind.container or header_bytes > max(file_bytes, limits.HEADER_BYTES.most):
                raise InputError(f"{path}: {kind.fault or f'not a safetensors file; check the path, or {AGAIN}'}")
            if 8 + header_bytes > file_bytes:
                raise InputError(f"{path}: cut short inside its header; {AGAIN}")
            limits.HEADER_BYTES.check(path, header_bytes)
            header = load_json(_json_bytes(file, header_bytes), path, unique_keys=True)
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}") from error
    except ValueError as error:
        raise InputError(f"{path}: its header is damaged ({error}); {AGAIN}") from error
    return header, 8 + header_bytes, file_bytes
