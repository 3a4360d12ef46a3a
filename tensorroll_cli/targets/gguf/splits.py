"""A GGUF file in several parts, named and numbered as llama.cpp looks for them."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from ...errors import DamagedError
from ..model import Layout, Stored, place_in_stack
from ..shards import Shard, divide, joined
from . import container
from .container import Header

_SUFFIX = re.compile(r"-(\d{5})-of-(\d{5})\.gguf$")
_ENTRY_BYTES = 160
"""The most that a header spends on a tensor: its name, shape, type, offset and checksum."""


def _keys(index: int, count: int, tensors: int) -> list[bytes]:
    return container.encode_metadata(
        {"split.no": np.uint16(index), "split.count": np.uint16(count), "split.tensors.count": np.int32(tensors)}
    )


PART_BYTES = container.lay_out(_keys(0, 0, 0), []).bytes + container.ALIGNMENT
"""The most that each part adds."""


def lay_out(entries: Sequence[bytes], tensors: Sequence[Stored], split_bytes: int | None) -> Layout:
    """One plain file, where that is no larger than a part may be."""
    whole = container.lay_out(entries, tensors)
    if split_bytes is None or whole.bytes <= split_bytes:
        return whole

    def adds(tensor: Stored) -> int:
        first = tensor.slices in (None, place_in_stack(0))
        return container.padded(tensor.format.bytes_of(tensor.shape)) + first * _ENTRY_BYTES

    parts = divide(tensors, split_bytes, adds, PART_BYTES + sum(map(len, entries)), PART_BYTES)
    count, mostly = len({tensor.name for tensor in tensors}), container.file_type(tensors)
    return joined(
        [
            Shard(
                f"-{index + 1:05}-of-{len(parts):05}.gguf",
                container.lay_out([*(() if index else entries), *_keys(index, len(parts), count)], own, mostly),
            )
            for index, own in enumerate(parts)
        ]
    )


def part_path(output: Path, suffix: str) -> Path:
    return output.with_name(re.sub(r"(?i)\.gguf$", "", output.name) + suffix)


def whole_path(path: Path) -> Path:
    """The OUT that a part was written for."""
    return path.with_name(_SUFFIX.sub(".gguf", path.name)) if path.name else path


def named_parts(path: Path) -> list[Path]:
    """From any part, or from the name of the whole. A file that is not split is its only part."""
    if not path.exists() and path.parent.is_dir():
        start = part_path(path, "-00001-of-").name
        firsts = [one for one in path.parent.iterdir() if one.name.startswith(start) and _SUFFIX.search(one.name)]
        path = firsts[0] if len(firsts) == 1 else path
    if not path.exists() or not (found := _SUFFIX.search(path.name)) or int(found[2]) < 2:
        return [path]
    return [part_path(whole_path(path), f"-{n + 1:05}-of-{found[2]}.gguf") for n in range(int(found[2]))]


def read_whole(path: Path) -> Header:
    """The first part's keys, with the tensors and the bytes of all parts."""
    headers = [container.read_header(part) for part in named_parts(path)]
    for index, header in enumerate(headers):
        keys = header.metadata
        if (keys.get("split.no", 0), keys.get("split.count") or 1) != (index, len(headers)):
            raise DamagedError(
                f"{path}: it is split into {keys.get('split.count', 1)} parts, and its names do not say so; "
                "name them in order, like model-00001-of-00002.gguf"
            )
    tensors = tuple(tensor for header in headers for tensor in header.tensors)
    return replace(headers[0], tensors=tensors, file_bytes=sum(header.file_bytes for header in headers))
