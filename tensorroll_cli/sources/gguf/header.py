"""A GGUF file's header and its values. The `gguf` package takes a vocabulary an element at a time, far more slowly."""

import mmap
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ...runtime import limits
from ...runtime.errors import DamagedError, InputError
from ...runtime.sizes import rounded
from ..file_type import file_type

ALIGNMENT, _VERSIONS = 32, (2, 3)
BYTE, UINT16, UINT32, INT32, FLOAT32, BOOL, STRING, ARRAY = 0, 2, 4, 5, 6, 7, 8, 9
NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
LENGTH = struct.Struct("<Q")

Scalar = str | bool | int | float
Value = Scalar | bytes | Sequence[Scalar]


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
    entries: dict[str, range]
    """Where each key lies in the file, with its type and value."""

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
        return self.take(LENGTH.unpack(self.take(8))[0]).decode(errors="replace")

    def value(self) -> Value:
        (kind,) = self.numbers("I")
        if kind != ARRAY:
            return self.items(kind, 1)[0]
        (kind,) = self.numbers("I")
        (count,) = self.numbers("Q")
        return self.take(count) if kind == BYTE else self.items(kind, count)

    def items(self, kind: int, count: int) -> Sequence[Scalar]:
        self.expect(count * (LENGTH.size if kind == STRING else 1))
        limits.ITEMS.check("an array", count)
        if kind == STRING:
            return [self.string() for _ in range(count)]
        if kind not in NUMBERS:
            raise ValueError(f"{kind} is not a type of value")
        return self.numbers(NUMBERS[kind], count)

    def tensor(self) -> tuple[str, tuple[int, ...], int, int]:
        """Its name, shape, type and offset."""
        name, (axes,) = self.string(), self.numbers("I")
        limits.AXES.check(name, axes)
        shape = self.numbers("Q", axes)[::-1]
        limits.check_shape(name, shape)
        return name, shape, self.numbers("I")[0], self.numbers("Q")[0]


def read_header(path: Path) -> Header:
    if fault := file_type(path).fault:
        raise DamagedError(f"{path}: {fault}")
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return _parse(_Reader(data), path)
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}") from error
    except ValueError as error:
        raise DamagedError(f"{path}: not a whole GGUF header: {error}") from error
    except limits.LimitError as error:
        raise DamagedError(f"{path}: {error}") from error


def _parse(reader: _Reader, path: Path) -> Header:
    mark, version = reader.take(4), reader.take(4)
    if mark == b"GGUF" and int.from_bytes(version, "big") in _VERSIONS:
        raise InputError(
            f"{path}: its byte order is big-endian, and only little-endian GGUF is read; "
            "convert the model again without --bigendian, or run `gguf-convert-endian FILE little` on a copy"
        )
    if mark != b"GGUF" or int.from_bytes(version, "little") not in _VERSIONS:
        raise ValueError("it does not start with GGUF and version 2 or 3")
    tensor_count, key_count = reader.numbers("Q", 2)
    reader.expect(LENGTH.size * (tensor_count + key_count))
    limits.TENSORS.check("it", tensor_count)
    limits.ITEMS.check("it", key_count)
    metadata, entries = {}, {}
    for _ in range(key_count):
        start, key = reader.at, reader.string()
        metadata[key] = reader.value()
        entries[key] = range(start, reader.at)
    infos = [reader.tensor() for _ in range(tensor_count)]
    alignment = metadata.get("general.alignment", ALIGNMENT)
    if not isinstance(alignment, int) or alignment < 1:
        raise ValueError("its alignment is not a positive integer")
    size = rounded(reader.at, alignment)
    tensors = tuple(TensorInfo(name, shape, kind, size + offset, path) for name, shape, kind, offset in infos)
    return Header(metadata, tensors, size, len(reader.data), entries)


def encode_strings(texts: Sequence[object]) -> bytes:
    return b"".join([LENGTH.pack(len(data)) + data for data in [str(text).encode(errors="replace") for text in texts]])


def _value(value: Value | np.integer) -> bytes:
    """A lone integer is written unsigned and one in an array signed, as llama.cpp expects of its keys."""
    if isinstance(value, np.integer):
        return struct.pack("<I", UINT16 if value.dtype == np.uint16 else INT32) + value.tobytes()
    if isinstance(value, bytes):
        return struct.pack("<IIQ", ARRAY, BYTE, len(value)) + value
    items = [value] if isinstance(value, Scalar) else value
    integer = UINT32 if isinstance(value, Scalar) else INT32
    kind = {str: STRING, bool: BOOL, float: FLOAT32}.get(type(items[0]), integer)
    start = struct.pack("<I", kind) if isinstance(value, Scalar) else struct.pack("<IIQ", ARRAY, kind, len(items))
    return start + (encode_strings(items) if kind == STRING else struct.pack(f"<{len(items)}{NUMBERS[kind]}", *items))


def encode_metadata(metadata: Mapping[str, Value | np.integer]) -> list[bytes]:
    try:
        return [encode_strings([key]) + _value(value) for key, value in metadata.items()]
    except (struct.error, OverflowError) as error:
        raise InputError(f"config.json: a number in it is too large for GGUF ({error})") from error
