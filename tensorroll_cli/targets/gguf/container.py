"""The GGUF header, with checksum slots, written and read.

The `gguf` package handles a vocabulary one element at a time, which takes longer than encoding a small model,
and its writer cannot say a header's size before writing it.
"""

import hashlib
import math
import mmap
import struct
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ... import limits
from ...checkpoint.safetensors_file import no_model_at_all
from ...errors import DamagedError, InputError
from ..model import Layout, Stored
from .stacks import stacked

ALIGNMENT = 32
TENSOR_CHECKSUMS = "tensorroll.tensor_sha256"
HEADER_CHECKSUM = "tensorroll.header_sha256"
_DIGEST_BYTES = 32
_BYTE, _UINT16, _UINT32, _INT32, _FLOAT32, _BOOL, _STRING, _ARRAY = 0, 2, 4, 5, 6, 7, 8, 9
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_LENGTH = struct.Struct("<Q")

Scalar = str | bool | int | float
Value = Scalar | bytes | Sequence[Scalar]


def padded(size: int, alignment: int = ALIGNMENT) -> int:
    return -(-size // alignment) * alignment


def _strings(texts: Sequence[object]) -> bytes:
    return b"".join([_LENGTH.pack(len(data)) + data for data in [str(text).encode(errors="replace") for text in texts]])


def _value(value: Value | np.integer) -> bytes:
    """A lone integer is written unsigned and one in an array signed, as llama.cpp expects of its keys."""
    if isinstance(value, np.integer):
        return struct.pack("<I", _UINT16 if value.dtype == np.uint16 else _INT32) + value.tobytes()
    if isinstance(value, bytes):
        return struct.pack("<IIQ", _ARRAY, _BYTE, len(value)) + value
    items = [value] if isinstance(value, Scalar) else value
    integer = _UINT32 if isinstance(value, Scalar) else _INT32
    kind = {str: _STRING, bool: _BOOL, float: _FLOAT32}.get(type(items[0]), integer)
    start = struct.pack("<I", kind) if isinstance(value, Scalar) else struct.pack("<IIQ", _ARRAY, kind, len(items))
    return start + (_strings(items) if kind == _STRING else struct.pack(f"<{len(items)}{_NUMBERS[kind]}", *items))


def encode_metadata(metadata: Mapping[str, Value | np.integer]) -> list[bytes]:
    try:
        return [_strings([key]) + _value(value) for key, value in metadata.items()]
    except (struct.error, OverflowError) as error:
        raise InputError(f"config.json: a number in it is too large for GGUF ({error})") from error


def file_type(tensors: Sequence[Stored]) -> int:
    """That of the format with the most weights."""
    weights: Counter[int] = Counter()
    for tensor in tensors:
        weights[tensor.format.file_type] += math.prod(tensor.shape)
    return weights.most_common(1)[0][0] if weights else 0


def lay_out(entries: Sequence[bytes], tensors: Sequence[Stored], mostly: int | None = None) -> Layout:
    """The checksum slots come first, where `seal` can find them without parsing."""
    infos, offsets, data_bytes = [], list[int](), 0
    for tensor, parts in stacked(tensors):
        rank, size = len(tensor.shape), tensor.format.bytes_of(tensor.shape)
        if not size:
            raise InputError(f"{tensor.name}: a tensor of shape {list(tensor.shape)} has no values to store")
        if not 1 <= rank <= 4 or len(tensor.name.encode(errors="replace")) > 63:
            raise InputError(f"{tensor.name}: a GGUF tensor has 1 to 4 axes and a name of at most 63 bytes")
        fields = struct.pack(f"<I{rank}QIQ", rank, *reversed(tensor.shape), tensor.format.ggml_type, data_bytes)
        infos.append(_strings([tensor.name]) + fields)
        offsets += range(data_bytes, data_bytes + size, size // parts)
        data_bytes += padded(size)
    entries = [*_slots(bytes(_DIGEST_BYTES), bytes(_DIGEST_BYTES * len(infos))), *entries]
    entries += encode_metadata({"general.file_type": file_type(tensors) if mostly is None else mostly})
    header = b"".join([b"GGUF", struct.pack("<IQQ", 3, len(infos), len(entries)), *entries, *infos])
    header = header.ljust(padded(len(header)), b"\0")
    return Layout(header, tuple(len(header) + offset for offset in offsets), len(header) + data_bytes)


def _slots(header_digest: bytes, tensor_digests: bytes) -> list[bytes]:
    return encode_metadata({HEADER_CHECKSUM: header_digest, TENSOR_CHECKSUMS: tensor_digests})


def seal(header: bytes, tensor_digests: Sequence[bytes]) -> bytes:
    """The header's own checksum is taken with the tensors' filled in and itself zero."""

    def filled(header_digest: bytes) -> bytes:
        slots = b"".join(_slots(header_digest, b"".join(tensor_digests)))
        return header[:24] + slots + header[24 + len(slots) :]

    return filled(hashlib.sha256(filled(bytes(_DIGEST_BYTES))).digest())


@dataclass(frozen=True)
class TensorInfo:
    name: str
    shape: tuple[int, ...]
    ggml_type: int
    offset: int
    """From the start of the file."""
    path: Path


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Value]
    tensors: tuple[TensorInfo, ...]
    bytes: int
    file_bytes: int

    def spans(self) -> dict[str, range]:
        """Each tensor's bytes and the padding after them."""
        ordered = sorted(self.tensors, key=lambda tensor: tensor.offset)
        ends = [*(tensor.offset for tensor in ordered[1:]), self.file_bytes]
        return {tensor.name: range(tensor.offset, end) for tensor, end in zip(ordered, ends, strict=False)}


class _Reader:
    def __init__(self, data: mmap.mmap) -> None:
        self.data, self.at = data, 0
        self._end = min(len(data), limits.HEADER_BYTES.most)

    def expect(self, count: int) -> None:
        """Fails unless so many more bytes can follow."""
        if self.at + count > len(self.data):
            raise ValueError("it runs past the end of the file")
        limits.HEADER_BYTES.check("it", self.at + count)

    def take(self, count: int) -> bytes:
        if count > self._end - self.at:
            self.expect(count)
        self.at += count
        return self.data[self.at - count : self.at]

    def numbers(self, kind: str, count: int = 1) -> tuple[int, ...]:
        data = self.take(count * struct.calcsize(kind))
        return struct.unpack(f"<{count}{kind}", data)

    def string(self) -> str:
        return self.take(_LENGTH.unpack(self.take(8))[0]).decode(errors="replace")

    def value(self) -> Value:
        (kind,) = self.numbers("I")
        if kind != _ARRAY:
            return self.items(kind, 1)[0]
        (kind,), (count,) = self.numbers("I"), self.numbers("Q")
        return self.take(count) if kind == _BYTE else self.items(kind, count)

    def items(self, kind: int, count: int) -> Sequence[Scalar]:
        self.expect(count * (_LENGTH.size if kind == _STRING else 1))
        limits.ITEMS.check("an array", count)
        if kind == _STRING:
            return [self.string() for _ in range(count)]
        if kind not in _NUMBERS:
            raise ValueError(f"{kind} is not a type of value")
        return self.numbers(_NUMBERS[kind], count)

    def tensor(self) -> tuple[str, tuple[int, ...], int, int]:
        """Its name, shape, type and offset."""
        name, (axes,) = self.string(), self.numbers("I")
        limits.AXES.check(name, axes)
        limits.check_shape(name, shape := self.numbers("Q", axes)[::-1])
        return name, shape, self.numbers("I")[0], self.numbers("Q")[0]


def read_header(path: Path) -> Header:
    try:
        with path.open("rb") as file:
            if (start := file.read(64))[8:9] != b"{" and (cause := no_model_at_all(start)):
                raise DamagedError(f"{path}: {cause}")
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                return _parse(_Reader(data), path)
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}") from error
    except ValueError as error:
        raise DamagedError(f"{path}: not a whole GGUF header: {error}") from error
    except limits.LimitError as error:
        raise DamagedError(f"{path}: {error}") from error


def _parse(reader: _Reader, path: Path) -> Header:
    if reader.take(4) != b"GGUF" or reader.numbers("I")[0] not in (2, 3):
        raise ValueError("it does not start with GGUF and version 2 or 3")
    tensor_count, key_count = reader.numbers("Q", 2)
    reader.expect(_LENGTH.size * (tensor_count + key_count))
    limits.TENSORS.check("it", tensor_count)
    limits.ITEMS.check("it", key_count)
    metadata = {reader.string(): reader.value() for _ in range(key_count)}
    infos = [reader.tensor() for _ in range(tensor_count)]
    alignment = metadata.get("general.alignment", ALIGNMENT)
    if not isinstance(alignment, int) or alignment < 1:
        raise ValueError("its alignment is not a positive integer")
    size = padded(reader.at, alignment)
    tensors = tuple(TensorInfo(name, shape, kind, size + offset, path) for name, shape, kind, offset in infos)
    return Header(metadata, tensors, size, len(reader.data))
