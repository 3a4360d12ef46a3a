"""llama.cpp's importance matrices, as GGUF or in the older binary layout: mean squared inputs, by column."""

import io
import struct
from pathlib import Path

import numpy as np
import xxhash

from ..errors import InputError
from ..formats.feedback import Floats
from ..targets.gguf.container import read_header

_SUMS = ".in_sum2"


class Imatrix:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            data = path.read_bytes()
            self._sums = _from_gguf(path, data) if data.startswith(b"GGUF") else _from_old_layout(io.BytesIO(data))
        except OSError as error:
            raise InputError(f"{path}: cannot be read: {error.strerror}") from error
        except (ValueError, struct.error):
            self._sums = {}
        if not self._sums:
            raise InputError(f"{path}: not a whole importance matrix; give a file that llama-imatrix wrote")
        self.digest = xxhash.xxh3_128_hexdigest(data)

    def __contains__(self, name: str) -> bool:
        return name in self._sums

    def importance(self, name: str, columns: int) -> Floats:
        """Up to a factor. `name` is the tensor's in GGUF."""
        sums = self._sums.get(name, np.empty(0, np.float32))
        if len(sums) != columns:
            raise InputError(
                f"{self.path}: it has {len(sums)} values for {name}, not {columns}; is it another model's?"
            )
        if not np.all(np.isfinite(sums) & (sums >= 0)):
            raise InputError(f"{self.path}: {name} has negative or non-finite values; run llama-imatrix again")
        return sums


def _from_gguf(path: Path, data: bytes) -> dict[str, Floats]:
    return {
        tensor.name.removesuffix(_SUMS): np.frombuffer(data, np.float32, int(np.prod(tensor.shape)), tensor.offset)
        for tensor in read_header(path).tensors
        if tensor.name.endswith(_SUMS) and tensor.ggml_type == 0
    }


def _from_old_layout(file: io.BytesIO) -> dict[str, Floats]:
    """A count; then for each tensor its name, a number of calls, and its values."""

    def number() -> int:
        return int(struct.unpack("<I", file.read(4))[0])

    sums = {}
    for _ in range(number()):
        name, _calls, count = file.read(number()).decode(), number(), number()
        sums[name] = np.frombuffer(file.read(4 * count), np.float32, count)
    return sums
