"""The native kernels, on this processor."""

import math
import os
import platform

import numpy as np
from numpy.typing import NDArray

from .. import _native
from ..checkpoint.safetensors_file import Values, dtype_of
from ..errors import UnavailableError
from ..formats import Format
from ..formats.feedback import Factor, Guide
from .protocol import Encoded

_LEAST_IMPORTANCE = 1e-6


class CpuBackend:
    name = "cpu"

    def __init__(self, instruction_set: str | None = None) -> None:
        usable = _native.instruction_sets()
        self.instruction_set = instruction_set or os.environ.get("TENSORROLL_INSTRUCTION_SET") or usable[0]
        if self.instruction_set not in usable:
            raise UnavailableError(
                f"this processor runs {', '.join(usable)}, not {self.instruction_set}; unset TENSORROLL_INSTRUCTION_SET"
            )
        self.device = f"{platform.machine()} {self.instruction_set}"

    def encode(self, values: Values, format: Format, guide: Guide = None) -> Encoded:
        rows, columns = values.shape
        blocks, losses = np.empty((rows, format.bytes_of((columns,))), np.uint8), np.empty(rows, np.float32)
        what = (self.instruction_set, format.name, values, dtype_of(values))
        if isinstance(guide, Factor) and format.block_size > 1:
            _native.encode_with_feedback(
                *what, guide.order, guide.panels, guide.pivots, guide.pivots_by_column, blocks, losses
            )
            return Encoded(blocks, losses * np.float64(guide.scale))
        importance, scale = guide.diagonal if isinstance(guide, Factor) else guide, 1.0
        if importance is not None:
            # The kernels want positive weights of about 1. A power of two scales them without rounding.
            scale = math.ldexp(1, math.frexp(importance.max(initial=0))[1] - 1)
            importance = np.maximum(importance / np.float64(scale), _LEAST_IMPORTANCE).astype(np.float32)
        _native.encode(*what, importance, blocks, losses)
        return Encoded(blocks, losses * np.float64(scale))

    def decode(self, blocks: NDArray[np.uint8], format: Format) -> NDArray[np.float32]:
        values = np.empty((len(blocks), blocks.shape[1] // format.block_bytes * format.block_size), np.float32)
        _native.decode(self.instruction_set, format.name, blocks, values)
        return values
