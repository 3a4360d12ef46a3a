"""The header of a safetensors file, with each tensor's offset."""

import json
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..checkpoint.safetensors_file import DTYPE_BITS
from .model import Layout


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
    fields: dict[str, object] = {"__metadata__": metadata} if metadata else {}
    for key, dtype, shape, size in entries:
        fields[key] = {"dtype": dtype, "shape": shape, "data_offsets": (starts[key], starts[key] + size)}
    text = compact(fields).encode()
    text += b" " * (-len(text) % 8)
    header = len(text).to_bytes(8, "little") + text
    return Layout(header, tuple(len(header) + starts[entry.key] for entry in entries), len(header) + reached)
