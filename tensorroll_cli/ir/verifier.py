"""Checks that ops fit together, and works out the type of every value."""

from collections.abc import Sequence

from ..checkpoint import Checkpoint
from ..errors import InputError, nearest
from .ops import AnyOp, Emit
from .values import ValueType


def value_types(ops: Sequence[AnyOp], checkpoint: Checkpoint) -> dict[str, ValueType]:
    types: dict[str, ValueType] = {}
    emitted: set[str] = set()
    for seq, op in enumerate(ops):
        try:
            if len(op.inputs) not in op.input_counts:
                raise InputError(f"it takes {' or '.join(map(str, op.input_counts))} inputs, not {len(op.inputs)}")
            if undefined := [name for name in op.inputs if name not in types]:
                hint = nearest(undefined[0], types) if types else "LOAD it first"
                raise InputError(f"no earlier op defines its input {undefined[0]!r}; {hint}")
            if op.outputs[0] in types:
                raise InputError("an earlier op has the same output; rename one")
            if isinstance(op, Emit):
                if op.tensor in emitted:
                    raise InputError(f"an earlier op has stored {op.tensor!r}; rename one")
                emitted.add(op.tensor)
            types[op.outputs[0]] = op.result([types[name] for name in op.inputs], checkpoint)
        except InputError as error:
            raise InputError(f"op {seq} ({op.op} {op.outputs[0]}): {error}") from error
    if not emitted:
        raise InputError("the IR stores nothing; end it with an EMIT")
    return types
