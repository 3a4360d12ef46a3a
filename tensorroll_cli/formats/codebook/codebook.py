"""A codebook format's parameters, and the sizes that follow from them."""

import math
from dataclasses import dataclass
from functools import cached_property

from ...runtime.sizes import rounded
from ..kernels import RUN, STRIP
from ..protocol import Shape, matrix_of
from .scales import ScaleLayout


@dataclass(frozen=True)
class Codebook:
    family: str
    bits: float
    scales: str
    """`tensor`; `channel`, a row; a number of values along a row; or a block's shape, such as `128x128`."""

    @property
    def trellis(self) -> bool:
        return self.family == "TCQ"

    @cached_property
    def run_bytes(self) -> int:
        return int(self.bits * RUN / 8)

    @cached_property
    def level_count(self) -> int:
        """A trellis spends a bit on its branch, and the rest on a level of one of four subsets."""
        if self.trellis:
            return 4 * math.isqrt(math.isqrt(math.isqrt(2 ** int(8 * (self.bits - 1)))))
        return 1 << int(self.bits)

    @cached_property
    def table_bytes(self) -> int:
        return self.level_count * {"CB": 4, "TCQ": 2}.get(self.family, 0)

    def layout(self, shape: Shape) -> ScaleLayout:
        if "x" in self.scales:
            shape = shape or (1,)
            return ScaleLayout(shape, ((1,) * len(shape) + tuple(map(int, self.scales.split("x"))))[-len(shape) :])
        rows, columns = matrix_of(shape)
        block = {"tensor": (rows, columns), "channel": (1, columns)}.get(self.scales) or (1, int(self.scales))
        return ScaleLayout((rows, columns), block)

    def runs(self, shape: Shape, by_columns: bool) -> int:
        rows, columns = matrix_of(shape)
        return -(-(rounded(rows, RUN // STRIP) if by_columns else rows) * columns // RUN)
