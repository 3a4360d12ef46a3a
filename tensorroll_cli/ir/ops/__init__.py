"""The IR: each op's parameters, and the type of its result."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from ...planning.document import TargetName
from ...runtime import limits
from ...runtime.documents import OutputDocument, within
from ...runtime.errors import nearest
from ...sources.location import Source
from ...sources.scan import Chunks
from ...statistics.references import StatisticsFiles
from ...targets.target import TargetOptions
from .data import Add, Emit, Gemm, Load, NegExp, Quantize
from .gates import Entangle, Measure, Rotate
from .layout import Gather, Pad, Reshape, Slice, Transpose
from .roll import Balance, Factor, Prune, Reconstruct, Residual, Roll, Route

__all__ = [
    "AnyOp",
    "Emit",
    "Entangle",
    "GateOp",
    "Gather",
    "Gemm",
    "Ir",
    "Measure",
    "Quantize",
    "Reconstruct",
    "RefiningOp",
    "Rotate",
    "Transpose",
]

GateOp = Rotate | Entangle | Measure
RefiningOp = Roll | Factor | Prune | Balance | Route | GateOp
_LayoutOp = Transpose | Reshape | Pad | Gather | Slice
AnyOp = Load | _LayoutOp | Quantize | Add | NegExp | Gemm | Emit | RefiningOp | Residual | Reconstruct
OPS: dict[str, type[AnyOp]] = {kind.model_fields["op"].default: kind for kind in AnyOp.__args__}


def _named(data: object) -> object:
    """An op's name may be written in any case."""
    if not isinstance(data, dict) or not isinstance(data.get("op"), str):
        return data
    name = data["op"].strip().upper()
    if name not in OPS:
        raise ValueError(f"this release has no op {data['op']!r}; {nearest(name, OPS)}")
    return {**data, "op": name}


Op = Annotated[AnyOp, Field(discriminator="op"), BeforeValidator(_named)]


class Ir(OutputDocument):
    ir_version: Literal[1] = 1
    target: TargetName | None = None
    """Left out, it goes by the name of the output."""
    source: Source | None = None
    target_options: TargetOptions = TargetOptions()
    guide_files: StatisticsFiles = StatisticsFiles()
    budget_bytes: int | None = None
    merged: dict[str, Chunks] = {}
    """Source tensors left out for being copies of another, which holds only while they are unchanged."""
    ops: Annotated[tuple[Op, ...], within(limits.OPS)]
