"""Dividing an artifact's tensors among files of a given size."""

from collections.abc import Callable, Sequence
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


def most_shards(total_bytes: int, split_bytes: int | None, tensors: int) -> int:
    """Any two neighbours are together larger than one may be."""
    return min(2 * total_bytes // split_bytes + 2, tensors + 1) if split_bytes else 1


def divide(
    tensors: Sequence[Stored], split_bytes: int | None, adds: Callable[[Stored], int], first: int, later: int
) -> list[list[Stored]]:
    """In order. `adds` bounds what a tensor adds to a file; `first` and `later` bound the files when empty."""
    if split_bytes is None:
        return [list(tensors)]
    shards, size, oversized = [list[Stored]()], first, []
    for name, group in groupby(tensors, key=lambda tensor: tensor.name):
        more = sum(map(adds, parts := list(group)))
        if size + more > split_bytes and size > later:
            shards.append([])
            size = later
        shards[-1] += parts
        if (size := size + more) > split_bytes:
            oversized.append(name)
    if oversized := ["the metadata"] * (first > split_bytes) + oversized:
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
            at + n: own for (_, layout), at in zip(shards, before, strict=False) for n, own in layout.planes.items()
        },
    )


def holds_weights(name: str) -> bool:
    """Such files count towards the budget, and carry checksums."""
    return name.endswith((".gguf", ".safetensors")) and "/" not in name
