"""llama.cpp's importance matrices, as GGUF or in the older binary layout: mean squared inputs, by column."""

import math
import os
import struct
from pathlib import Path
from typing import BinaryIO

import numpy as np
import xxhash

from ..formats.hessian import Floats
from ..runtime import limits
from ..runtime.errors import InputError
from ..sources.gguf.header import read_header

_SUMS = ".in_sum2"
_MOST_NAME_BYTES = 4096
_Places = dict[str, tuple[int, int]]
"""By name: the offset of its values, and their number."""


class Imatrix:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            # The places come first, so that a large file of another kind is never read whole.
            with path.open("rb") as file:
                size = os.fstat(file.fileno()).st_size
                places = _in_gguf(path) if file.read(4) == b"GGUF" else _in_old_layout(file, size)
            whole = all(offset + 4 * count <= size for offset, count in places.values())
            data = path.read_bytes() if places and whole else b""
            self._sums = {name: np.frombuffer(data, np.float32, count, at) for name, (at, count) in places.items()}
        except OSError as error:
            raise InputError(f"{path}: cannot be read: {error.strerror}") from error
        except (ValueError, OverflowError, struct.error):
            self._sums = {}
        if not self._sums:
            raise InputError(f"{path}: not a whole importance matrix; give a file that llama-imatrix wrote")
        self.digest = xxhash.xxh3_128_hexdigest(data)

    def __contains__(self, name: str) -> bool:
        return name in self._sums

    def importance(self, name: str, columns: int, expert: int | None = None) -> Floats:
        """Up to a factor. `name` is the tensor's in GGUF, and a stack has each expert's values in turn."""
        sums = self._sums.get(name, np.empty(0, np.float32))
        if expert is not None and len(sums) % columns == 0:
            sums, name = sums[expert * columns : (expert + 1) * columns], f"expert {expert} of {name}"
        if len(sums) != columns:
            raise InputError(
                f"{self.path}: it has {len(sums)} values for {name}, not {columns}; is it another model's?"
            )
        if not np.all(np.isfinite(sums) & (sums >= 0)):
            raise InputError(f"{self.path}: {name} has negative or non-finite values; run llama-imatrix again")
        return sums


def _in_gguf(path: Path) -> _Places:
    return {
        tensor.name.removesuffix(_SUMS): (tensor.offset, math.prod(tensor.shape))
        for tensor in read_header(path).tensors
        if tensor.name.endswith(_SUMS) and tensor.ggml_type == 0
    }


def _in_old_layout(file: BinaryIO, size: int) -> _Places:
    """A count; then for each tensor its name, a number of calls, and its values."""

    def number(most: int = 1 << 32) -> int:
        if (found := int(struct.unpack("<I", file.read(4))[0])) > most:
            raise ValueError("the file is of another kind, or damaged")
        return found

    file.seek(0)
    places = {}
    for _ in range(number(min(size // 12, limits.TENSORS.most))):
        name, _calls, count = file.read(number(_MOST_NAME_BYTES)).decode(), number(), number()
        places[name] = (file.tell(), count)
        file.seek(4 * count, os.SEEK_CUR)
    return places
