"""How much of each kind of work some ops would give to a GPU, which decides `auto`."""

import math
from collections import Counter
from collections.abc import Sequence

from ..backends import backend_spec, settled, weighs_work
from ..backends.protocol import Kind, Settings, Work
from ..models import Model
from ..statistics.references import MeasuredRef
from .lowering import backend_of
from .ops import AnyOp, Gemm, Ir, Quantize, Reconstruct
from .verifier import value_types
from .windowing import Types


def work_of(ops: Sequence[AnyOp], types: Types) -> Work:
    """Empty for a container's ops: most of their work stays on the host, and the rest would cross at every step."""
    work = Counter[Kind]()
    for op in ops:
        if backend_of(op, types, backend_spec("cuda"), "cuda") == "cpu":
            continue
        first = types[op.inputs[0]]
        result = types[op.outputs[0]]
        if first.form or result.form:
            return {}
        if isinstance(op, Gemm):
            work["products"] += math.prod(result.shape) * first.columns
        elif isinstance(op, Reconstruct):
            work["decoding"] += math.prod(result.shape)
        elif isinstance(op, Quantize):
            work["feedback" if isinstance(op.params.guide, MeasuredRef) else "rounding"] += math.prod(result.shape)
    return +work


def backend_for(ir: Ir, model: Model, asked: str, settings: Settings) -> str:
    """What `auto` comes to for this IR, if that is what was asked for."""
    work = work_of(ir.ops, value_types(ir.ops, model)) if weighs_work(asked, settings) else {}
    return settled(asked, settings, work)
