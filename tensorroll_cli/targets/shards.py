"""Dividing an artifact's tensors among files of a given size."""

from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate, groupby
from typing import NamedTuple

from ..runtime.errors import InputError, some
from ..runtime.observer import warn
from ..runtime.sizes import show_size
from .layout import File, Layout, Stored

MOST_SHARDS = 9999


class Shard(NamedTuple):
    name: str
    layout: Layout


def small_files(files: Mapping[str, bytes]) -> list[Shard]:
    """Files whose bytes are known already, and so are all header."""
    return [Shard(name, Layout(data, (), len(data))) for name, data in files.items()]


def most_shards(total_bytes: int, split_bytes: int | None, tensors: int) -> int:
    """A bound on their number, which holds as any two neighbouring shards together exceed `split_bytes`."""
    return min(2 * total_bytes // split_bytes + 2, tensors + 1) if split_bytes else 1


def divide(
    tensors: Sequence[Stored], split_bytes: int | None, adds: Callable[[Stored], int], first: int, later: int
) -> list[list[Stored]]:
    """In order. `adds` bounds what a tensor adds to a file; `first` and `later` bound the files when empty."""
    if split_bytes is None:
        return [list(tensors)]
    shards = [list[Stored]()]
    size = first
    oversized = []
    for name, group in groupby(tensors, key=lambda tensor: tensor.name):
        parts = list(group)
        more = sum(map(adds, parts))
        if size + more > split_bytes and size > later:
            shards.append([])
            size = later
        shards[-1] += parts
        size += more
        if size > split_bytes:
            oversized.append(name)
    if first > split_bytes:
        oversized.insert(0, "the metadata")
    if oversized:
        warn(f"--split-size {show_size(split_bytes)} cannot hold {some(oversized)}; each gets a larger file of its own")
    if len(shards) > MOST_SHARDS:
        raise InputError(f"--split-size {show_size(split_bytes)} makes {len(shards):,} files; give a larger size")
    return shards


def joined(shards: Sequence[Shard]) -> Layout:
    before = accumulate((len(layout.offsets) for _, layout in shards), initial=0)
    return Layout(
        header=b"".join(layout.header for _, layout in shards),
        offsets=tuple(offset for _, layout in shards for offset in layout.offsets),
        bytes=sum(layout.bytes for name, layout in shards if holds_weights(name)),
        files=tuple(File(name=name, bytes=layout.bytes, header_bytes=len(layout.header)) for name, layout in shards),
        homes=tuple(index for index, (_, layout) in enumerate(shards) for _ in layout.offsets),
        planes={
            first + number: offsets
            for (_, layout), first in zip(shards, before, strict=False)
            for number, offsets in layout.planes.items()
        },
    )


def holds_weights(name: str) -> bool:
    """Such files count towards the budget, and carry checksums."""
    return name.endswith((".gguf", ".safetensors")) and "/" not in name
