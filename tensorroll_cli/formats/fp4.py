"""NVFP4 and MXFP4 with codes and scales apart. In memory the blocks are ggml's, and so is the arithmetic."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..sources.tensor import Values, widened
from .arrays import Floats
from .block import BLOCK_FORMATS
from .hessian import Importance
from .kernels import Blocks, Encoded
from .protocol import Kernels, PlanarFormat, RowFormat


@dataclass(frozen=True)
class PlanarFp4(PlanarFormat):
    coding = "fp4"

    group: int
    divisor: float
    """Of every value. It is one number for all tensors, since runtimes fuse some and then keep only one."""

    @property
    def native(self) -> frozenset[str]:
        return BLOCK_FORMATS[self.name].native

    @property
    def direct(self) -> bool:
        return False

    def has_blocks_of(self, other: RowFormat) -> bool:
        return self.divisor == 1 and other == BLOCK_FORMATS[self.name]

    def _scaled(self, values: Values) -> Values:
        return values if self.divisor == 1 else widened(values) * np.float32(self.divisor)

    def encode(self, kernels: Kernels, values: Values, importance: Importance = None) -> Encoded:
        encoded = kernels.encode(self._scaled(values), BLOCK_FORMATS[self.name], importance)
        return Encoded(encoded.blocks, encoded.losses / self.divisor**2)

    def decode(self, kernels: Kernels, blocks: Blocks) -> Floats:
        return kernels.decode(blocks, BLOCK_FORMATS[self.name]) / np.float32(self.divisor)

    @property
    def plane_widths(self) -> tuple[int, ...]:
        return self.block_size // 2, self.block_size // self.group

    def planes(self, blocks: Blocks) -> list[Blocks]:
        """ggml has the scales first, and a group's values i and i + half in byte i. A file pairs neighbours."""
        scales, codes = np.split(blocks.reshape(-1, self.block_bytes), [self.plane_widths[1]], axis=1)
        groups = codes.reshape(-1, self.group // 2)
        values = np.hstack([groups & 15, groups >> 4])
        paired = values[:, ::2] | values[:, 1::2] << 4
        return [np.ascontiguousarray(plane).reshape(len(blocks), -1) for plane in (paired, scales)]

    def joined(self, planes: Sequence[Blocks], rows: int) -> Blocks:
        codes, scales = planes
        low, high = np.split(np.stack([codes & 15, codes >> 4], axis=-1).reshape(-1, self.group), 2, axis=1)
        parts = scales.reshape(-1, self.plane_widths[1]), (low | high << 4).reshape(-1, self.plane_widths[0])
        return np.hstack(parts).reshape(rows, -1)


# With NVFP4's divisor, its 8-bit scales keep their precision for groups whose largest value is 0.0007 to 21.
FP4_FORMATS = {
    "MXFP4": PlanarFp4("MXFP4", 32, 17, BLOCK_FORMATS["MXFP4"].largest, 4, "U8", 32, 1),
    "NVFP4": PlanarFp4("NVFP4", 64, 36, BLOCK_FORMATS["NVFP4"].largest / 128, 4, "F8_E4M3", 16, 128),
}
