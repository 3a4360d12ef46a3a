"""The most memory that making a piece takes."""

import math

from ..ir.ops import AnyOp, Gather, Gemm, Measure, Quantize, Reconstruct
from ..ir.ops.data import Add, Load, NegExp
from ..ir.ops.roll import Balance, Route
from ..ir.windowing import Types
from ..planning.footprints import DECODING_BYTES, ENCODING_BYTES, FEEDBACK_BYTES, SAMPLING_BYTES
from ..runtime.memory import Footprint
from ..sources.scan import CHUNK_WEIGHTS
from ..statistics import Statistics
from ..statistics.footprints import metric_bytes
from ..statistics.references import MeasuredRef
from .pieces import Ops, Schedule


def footprint_of(
    subgraph: Ops, types: Types, schedule: Schedule, statistics: Statistics, share: float, label: str
) -> Footprint:
    """`share` is the largest part of an output that one piece of this subgraph of ops is."""
    windowed = 0  # Values that each piece makes for itself.
    whole = 0  # Values that the pieces share.
    making = 0  # The peak while a whole value is being made.
    alive: dict[str, int] = {}
    for op in subgraph.values():
        name = op.outputs[0]
        if not schedule.evaluations[name]:
            continue
        if name in schedule.held:
            making = max(making, sum(alive.values()) + types[name].bytes + _working_bytes(op, types, 1))
            alive = {other: size for other, size in alive.items() if other not in op.inputs}
            if schedule.uses[name] > 1:
                whole += types[name].bytes
            elif op.op != "EMIT":
                alive[name] = types[name].bytes
        else:
            windowed += int(share * types[name].bytes) + _working_bytes(op, types, share)
        if isinstance(op, Quantize) and not types[name].form and isinstance(op.params.guide, MeasuredRef):
            windowed += FEEDBACK_BYTES * types[name].columns
            padding = op.params.guide.padding
            whole += statistics.factor_bytes(padding.stripped(types[name].shape) if padding else types[name].shape)
            label = f"{label}, with its Hessian,"
    return Footprint(windowed + making, label, whole, min(subgraph))


def _working_bytes(op: AnyOp, types: Types, share: float) -> int:
    """The memory that an op takes while it runs, beside its inputs and its result."""
    values = [types[name] for name in (*op.inputs, op.outputs[0])]
    weights = int(share * max(math.prod(value.shape) for value in values))
    if isinstance(op, Load):
        reads_part = op.params.chunks and (share < 1 or op.params.box)
        return 2 * CHUNK_WEIGHTS * values[0].format.block_bytes if reads_part else 0
    if isinstance(op, NegExp):
        return 28 * weights
    if isinstance(op, Reconstruct | Add):
        return (DECODING_BYTES if any(value.form for value in values) else 8) * weights
    if any(value.form for value in values) and op.op != "EMIT":
        guide = op.params.guide if isinstance(op, Quantize | Balance | Route) else None
        columns = 0
        if guide:
            columns = values[0].shape[0 if guide.transposed else -1]
        sampled = isinstance(op, Measure) and (op.params.shots or values[0].wires.shots)
        return (ENCODING_BYTES + (SAMPLING_BYTES if sampled else 0)) * weights + metric_bytes(columns)
    if isinstance(op, Gemm):
        return 8 * (weights + math.prod(values[1].shape))
    unpacks = values[0].packed and (op.op != "EMIT" or values[0].axis != -1)
    if unpacks:
        return 8 * weights
    return 16 * values[-1].rows if isinstance(op, Gather) and share == 1 else 0
