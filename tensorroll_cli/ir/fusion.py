"""The pass that runs a circuit's gates, and its readout, in one go."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from .ops import AnyOp, Entangle, Measure, Rotate
from .values import ValueType


def fuse_circuits(ops: Sequence[AnyOp], types: Mapping[str, ValueType]) -> list[AnyOp]:
    """Every op stays in the program, so that the record can speak of it."""
    consumers: dict[str, list[AnyOp]] = defaultdict(list)
    for op in ops:
        for name in op.inputs:
            consumers[name].append(op)

    def fuses_with_next(op: AnyOp) -> bool:
        if not isinstance(op, Rotate | Entangle) or (isinstance(op, Rotate) and op.params.haar):
            return False
        match op, consumers[op.outputs[0]]:
            case Rotate(), [Entangle(params=params)]:
                return params.n_qubits in (None, types[op.outputs[0]].wires.n_qubits)
            case _, [Measure()]:
                return True
        return False

    def fused(op: AnyOp) -> AnyOp:
        return op.model_copy(update={"params": op.params.model_copy(update={"fused": True})})

    return [fused(op) if fuses_with_next(op) else op for op in ops]
