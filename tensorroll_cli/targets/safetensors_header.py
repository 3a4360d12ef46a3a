"""The header of a safetensors file, with each tensor's offset."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..runtime.errors import some
from ..sources.tensor import DTYPE_BITS
from .model import Layout

DIGITS = 64


class Entry(NamedTuple):
    key: str
    dtype: str
    shape: tuple[int, ...]
    bytes: int


def compact(data: object) -> str:
    return json.dumps(data, separators=(",", ":"))


def lay_out(metadata: Mapping[str, str], entries: Sequence[Entry]) -> Layout:
    """The format allows no gaps, so the widest dtypes come first, which keeps every tensor aligned."""
    starts, reached = {}, 0
    for entry in sorted(entries, key=lambda entry: -DTYPE_BITS[entry.dtype]):
        starts[entry.key], reached = reached, reached + entry.bytes
    header = header_of(metadata, entries, starts)
    return Layout(header, tuple(len(header) + starts[entry.key] for entry in entries), len(header) + reached)


def header_of(metadata: Mapping[str, str], entries: Sequence[Entry], starts: Mapping[str, int]) -> bytes:
    fields: dict[str, object] = {"__metadata__": metadata} if metadata else {}
    for key, dtype, shape, size in entries:
        fields[key] = {"dtype": dtype, "shape": shape, "data_offsets": (starts[key], starts[key] + size)}
    text = compact(fields).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def slots_at(key: str) -> int:
    """Where the checksums under this first key start: the header's own, then one for each tensor, in its order."""
    return 8 + len(f'{{"__metadata__":{{"{key}":"')


def seal(key: str, header: bytes, digests: Sequence[bytes]) -> bytes:
    """The header's own checksum is taken with the tensors' filled in and its own digits 0."""
    slots, at = b"".join(digests).hex().encode(), slots_at(key)
    before, after = header[:at], slots + header[at + DIGITS + len(slots) :]
    return before + hashlib.sha256(before + b"0" * DIGITS + after).hexdigest().encode() + after


def is_sealed(key: str, header: bytes) -> bool:
    at = slots_at(key)
    blank = header[:at] + b"0" * DIGITS + header[at + DIGITS :]
    return hashlib.sha256(blank).hexdigest().encode() == header[at : at + DIGITS]


def mismatches(slots: str, digests: Mapping[str, bytes]) -> list[str]:
    """A problem, unless the tensors' digests, in the header's order, are those in the slots."""
    wrong = [name for i, name in enumerate(digests, 1) if digests[name].hex() != slots[DIGITS * i : DIGITS * (i + 1)]]
    return [f"these tensors do not match their checksums: {some(wrong)}"] * bool(wrong)
