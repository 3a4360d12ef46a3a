"""A GGUF file in several parts, named and numbered as llama.cpp looks for them."""

from collections.abc import Sequence

import numpy as np

from ...runtime.sizes import rounded
from ...sources.gguf.header import ALIGNMENT, encode_metadata
from ..layout import Layout, Stored
from ..shards import Shard, divide, joined
from ..stacks import place_in_stack
from . import container

_ENTRY_BYTES = 160
"""The most that a header spends on a tensor: its name, shape, type, offset and checksum."""


def _keys(index: int, count: int, tensors: int) -> list[bytes]:
    return encode_metadata(
        {"split.no": np.uint16(index), "split.count": np.uint16(count), "split.tensors.count": np.int32(tensors)}
    )


PART_BYTES = container.lay_out(_keys(0, 0, 0), []).bytes + ALIGNMENT
"""The most that each part adds."""


def lay_out(
    entries: Sequence[bytes], tensors: Sequence[Stored], split_bytes: int | None, file_type: int | None = None
) -> Layout:
    """One plain file, where that is no larger than a part may be."""
    whole = container.lay_out(entries, tensors, file_type)
    if split_bytes is None or whole.bytes <= split_bytes:
        return whole

    def adds(tensor: Stored) -> int:
        first = tensor.slices in (None, place_in_stack(0))
        return rounded(tensor.bytes, ALIGNMENT) + (_ENTRY_BYTES if first else 0)

    parts = divide(tensors, split_bytes, adds, PART_BYTES + sum(map(len, entries)), PART_BYTES)
    count = len({tensor.name for tensor in tensors})
    mostly = container.file_type(tensors) if file_type is None else file_type
    return joined(
        [
            Shard(
                f"-{index + 1:05}-of-{len(parts):05}.gguf",
                container.lay_out([*(() if index else entries), *_keys(index, len(parts), count)], part, mostly),
            )
            for index, part in enumerate(parts)
        ]
    )
