"""The codebook formats of the roll container: integers, FP8, fitted levels and the trellis."""

import re
from dataclasses import dataclass
from functools import cache, cached_property

from ...runtime.errors import InputError
from ...runtime.sizes import rounded
from ..arrays import Floats
from ..hessian import Hessian
from ..kernels import RUN, STRIP, Blocks
from ..protocol import Format, Kernels, RowReader, Shape, matrix_of
from . import encoding
from .codebook import Codebook
from .scales import scale_bytes

LARGEST = 1e15
"""The greatest magnitude whose squares are sure to sum in single precision."""

_NAME = re.compile(r"(INT|CB|TCQ|FP)(\d+(?:\.\d+)?)(?:_?E4M3)?(?::(.*))?", re.ASCII)
_PRESETS = {"W4A16": "INT4:128", "W8A16": "INT8:128"}
_STEP_OF_BITS = {"INT": 1, "CB": 1, "FP": 8, "TCQ": 1 / 8}
_USUAL_SCALES = {"INT": "32", "CB": "32", "FP": "channel", "TCQ": "channel"}


@dataclass(frozen=True)
class CodebookFormat(Codebook, Format):
    """Each value is a level of a table, times its block's scale."""

    largest = LARGEST

    @cached_property
    def name(self) -> str:  # type: ignore[override]
        return f"{self.family}{self.bits:g}" + (f":{self.scales}" if self.scales != _USUAL_SCALES[self.family] else "")

    @property
    def label(self) -> str:
        """The trellis comes in too many widths to list."""
        return self.family if self.trellis else f"{self.family}{self.bits:g}"

    def bytes_of(self, shape: Shape, by_columns: bool = False) -> int:
        head = self.table_bytes + scale_bytes(self.layout(shape).count)
        return rounded(head, 4) + self.runs(shape, by_columns) * self.run_bytes

    def feeds_back_by_columns(self, shape: Shape) -> bool:
        return matrix_of(shape)[0] >= RUN // STRIP

    def encode_array(self, kernels: Kernels, values: Floats, hessian: Hessian | None, by_columns: bool) -> Blocks:
        factor = hessian.strip_factor if hessian and by_columns else None
        return encoding.encode(values, self, by_columns, factor, kernels)

    def row_reader(self, kernels: Kernels, data: Blocks, shape: Shape, by_columns: bool) -> RowReader:
        return encoding.row_reader(data, self, by_columns, shape, kernels)


@cache
def codebook_format(text: str) -> CodebookFormat | None:
    """None if the name is not of these families."""
    text = _PRESETS.get(text.strip().upper(), text)
    match = _NAME.fullmatch(text.strip().upper())
    if not match or match[0] in ("FP16", "FP32"):
        return None
    family = match[1]
    bits = float(match[2])
    scales = (match[3] or _USUAL_SCALES[family]).lower().replace("\N{MULTIPLICATION SIGN}", "x").replace(" ", "")
    if not 2 <= bits <= 8 or bits % _STEP_OF_BITS[family]:
        raise InputError(f"{text}: there are INT2 to INT8, CB2 to CB8, FP8, and TCQ2 to TCQ8 in steps of 0.125")
    if not re.fullmatch(r"tensor|channel|[1-9]\d{0,8}(x[1-9]\d{0,8})*", scales, re.ASCII):
        raise InputError(f"{text}: after the colon write tensor, channel, a length such as 32, or a block, 128x128")
    return CodebookFormat(family, bits, scales)


def trellis_formats() -> list[CodebookFormat]:
    """Without the rates that hold no more levels than a lower one."""
    formats = [CodebookFormat("TCQ", eighths / 8, _USUAL_SCALES["TCQ"]) for eighths in range(64, 15, -1)]
    return list({format.level_count: format for format in formats}.values())[::-1]
