"""Tensor parallelism. vLLM cuts the rows of some matrices among the GPUs, and no group may be cut with them."""

from collections.abc import Sequence

from ...formats.fp4 import PlanarFp4
from ...formats.group import GroupFormat
from ...formats.protocol import RowFormat
from ...models.families.base import Family
from ...models.parameters import ATTENTION_OUT, DOWN, STATE_OUT, Parameter

_COUNTS = (1, 2, 4, 8)
_CUT = (ATTENTION_OUT, DOWN, STATE_OUT)
_SHORTEST_GROUP, _WORD_BITS = 32, 32


def _splits(columns: int, format: RowFormat, count: int) -> bool:
    share, rest = divmod(columns, count)
    if isinstance(format, GroupFormat) and format.per_channel:
        return not rest and share * format.code_bits % _WORD_BITS == 0
    return not rest and share % (format.group if isinstance(format, PlanarFp4) else format.block_size) == 0


def _listed(counts: Sequence[int]) -> str:
    *others, last = map(str, counts)
    return f"{', '.join(others)} or {last} GPUs" if others else "1 GPU only"


class TensorParallelism:
    def __init__(self, family: Family, parameters: Sequence[Parameter]) -> None:
        self._counts = [count for count in _COUNTS if family.divides_among(count)]
        self._of_experts = next(
            (parameter for parameter in parameters if parameter.expert and parameter.role == DOWN), None
        )

    def objection(self, parameter: Parameter, format: RowFormat) -> str | None:
        """Groups must split over 8 GPUs if any do, and else over as many as the rows and the heads allow."""
        cut = self._of_experts if parameter.expert else parameter  # All experts share a format.
        if not cut or cut.role not in _CUT:
            return None
        columns = cut.shape[-1]
        allowed = [count for count in _COUNTS if columns % (count * _SHORTEST_GROUP) == 0]
        most = max((count for count in allowed if count in self._counts or count == _COUNTS[-1]), default=1)
        if _splits(columns, format, most) or most == 1:
            return None
        return f"its groups would not split over {most} GPUs"

    def statement(self, formats: Sequence[tuple[Parameter, RowFormat]]) -> tuple[str, bool]:
        """The counts that work, and whether the formats rule out any that the source allows."""
        cut = [(parameter, format) for parameter, format in formats if parameter.role in _CUT]
        in_the_way = {
            count: next(
                ((parameter, format) for parameter, format in cut if not _splits(parameter.shape[-1], format, count)),
                None,
            )
            for count in self._counts[1:]
        }
        text = f"tensor parallelism can use {_listed([count for count in self._counts if not in_the_way.get(count)])}"
        for count, obstacle in in_the_way.items():
            if obstacle:
                parameter, format = obstacle
                rows = f"{parameter.source.name} has rows of {parameter.shape[-1]:,}"
                return f"{text}: {rows}, which do not split over {count} in {format.name}", True
        return text, False
