"""The header of a safetensors file, with each tensor's offset and, in those of ours that have them, checksums."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ..formats.forms import Raw
from ..runtime import limits
from ..runtime.errors import DamagedError, InputError
from ..sources.tensor import DTYPE_BITS, Tensor
from .artifact import Checksums
from .layout import Layout, Stored

DIGITS = 64


class Entry(NamedTuple):
    key: str
    dtype: str
    shape: tuple[int, ...]
    bytes: int


def compact(data: object) -> str:
    return json.dumps(data, separators=(",", ":"))


def native_entry(tensor: Stored) -> Entry | None:
    """None unless safetensors itself has its format."""
    if isinstance(tensor.form, Raw):
        if tensor.form.dtype not in DTYPE_BITS:
            raise InputError(f"{tensor.name}: it is {tensor.form.dtype}, which only GGUF can hold; write a .gguf")
        return Entry(tensor.name, tensor.form.dtype, tensor.shape, tensor.form.bytes_of(tensor.shape))
    if tensor.form is None and tensor.format.block_size == 1:
        return Entry(tensor.name, tensor.format.name, tensor.shape, tensor.format.bytes_of(tensor.shape))
    return None


def widest_first(entries: Sequence[Entry]) -> list[Entry]:
    """The format allows no gaps, and in this order every tensor is aligned."""
    return sorted(entries, key=lambda entry: -DTYPE_BITS[entry.dtype])


def lay_out(
    metadata: Mapping[str, str], entries: Sequence[Entry], in_file: Sequence[Entry] = (), header_bytes: int = 0
) -> Layout:
    """Unless `in_file` gives an order, the widest dtypes come first."""
    starts = {}
    reached = 0
    for entry in in_file or widest_first(entries):
        starts[entry.key] = reached
        reached = reached + entry.bytes
    fields: dict[str, object] = {"__metadata__": metadata} if metadata else {}
    for key, dtype, shape, size in entries:
        fields[key] = {"dtype": dtype, "shape": shape, "data_offsets": (starts[key], starts[key] + size)}
    text = compact(fields).encode().ljust(header_bytes - 8)
    text += b" " * (-len(text) % 8)
    header = len(text).to_bytes(8, "little") + text
    return Layout(header, tuple(len(header) + starts[entry.key] for entry in entries), len(header) + reached)


def blank_slots(key: str, tensors: int) -> dict[str, str]:
    """To come first in the metadata."""
    return {key: "0" * DIGITS * (tensors + 1)}


def _slots_at(key: str) -> int:
    """Where the checksums under this first key start: the header's own, then one for each tensor, in its order."""
    return 8 + len(f'{{"__metadata__":{{"{key}":"')


def seal(key: str, header: bytes, digests: Sequence[bytes]) -> bytes:
    """The header's own checksum is taken with the tensors' filled in and its own digits 0."""
    slots = b"".join(digests).hex().encode()
    at = _slots_at(key)
    before = header[:at]
    after = slots + header[at + DIGITS + len(slots) :]
    return before + hashlib.sha256(before + b"0" * DIGITS + after).hexdigest().encode() + after


def damaged(path: Path, cause: str) -> DamagedError:
    return DamagedError(f"{path}: it is damaged: {cause}; copy or build it again")


def sealed_checksums(key: str, path: Path, tensors: Sequence[Tensor]) -> Checksums:
    """`tensors` are in the order of their slots. All that lies before them is header, and must be intact."""
    size = path.stat().st_size
    at = _slots_at(key)
    with path.open("rb") as file:
        header = file.read(min([size, limits.HEADER_BYTES.most, *(tensor.offset for tensor in tensors)]))

    def slot(index: int) -> bytes:
        return header[at + DIGITS * index : at + DIGITS * (index + 1)]

    if hashlib.sha256(header[:at] + b"0" * DIGITS + header[at + DIGITS :]).hexdigest().encode() != slot(0):
        raise damaged(path, "its header does not match its checksum")
    if size != len(header) + sum(tensor.bytes for tensor in tensors):
        raise damaged(path, "it has bytes that belong to no tensor")

    spans = {tensor.name: range(tensor.offset, tensor.offset + tensor.bytes) for tensor in tensors}
    return Checksums(spans, {name: slot(index) for index, name in enumerate(spans, 1)})
