"""Which values can be made a window at a time, so that they need never be in memory whole."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence

from ..sources.scan import CHUNK_WEIGHTS, window_rows
from .ops import AnyOp, Emit, Gather, Reconstruct, Transpose
from .ops.data import Load
from .ops.layout import Pad
from .values import ValueType

Types = Mapping[str, ValueType]
HUGE_WEIGHTS = 4 * CHUNK_WEIGHTS
_LONG_RUN = 512
"""Of rows that are reordered. Each window of the result would read a whole run again."""


def by_rows(op: AnyOp, types: Types) -> bool:
    """Whether a window of its result's rows can be made without making them all."""
    values = [types[name] for name in (*op.inputs, op.outputs[0])]
    if any(value.form for value in values) or values[0].axis != -1:
        return False
    if isinstance(op, Gather) and not op.params.columns and len(op.params.order) > _LONG_RUN:
        return False
    if isinstance(op, Pad):
        return op.is_plain(values[-1])
    return op.by_rows or (isinstance(op, Reconstruct) and len(op.inputs) == 1)


def read_across(ops: Sequence[AnyOp], types: Types) -> dict[str, int]:
    """The values that are read in bands of columns: huge matrices that are only loaded and then transposed.

    Gives each value on that way, with the number that the width of a band must be a multiple of.
    """
    makers = {op.outputs[0]: op for op in ops}
    uses = Counter(name for op in ops for name in op.inputs)
    multiples: dict[str, int] = {}
    for op in ops:
        shape = types[op.outputs[0]].shape
        if isinstance(op, Transpose) and op.params.axes is None and math.prod(shape) > HUGE_WEIGHTS:
            chain = [makers[op.inputs[0]]]
            if isinstance(chain[0], Reconstruct) and by_rows(chain[0], types):
                chain.append(makers[chain[0].inputs[0]])
            load = chain[-1]
            names = [link.outputs[0] for link in chain]
            format = types[names[-1]].format
            loads_whole = isinstance(load, Load) and load.params.tensor and not (load.params.box or load.params.form)
            is_used_once = all(uses[name] == 1 for name in names)
            if loads_whole and is_used_once and len(format.plane_widths) == 1 and not types[names[0]].packed:
                multiples |= dict.fromkeys((op.outputs[0], *names), format.block_size)
    return multiples


def piece_rows(ops: Sequence[AnyOp], types: Types) -> dict[str, int]:
    """The rows in a piece of each EMIT. That is all of them for a value that is made at once anyway."""
    across = read_across(ops, types)
    multiples = dict(across)
    whole: set[str] = set()
    for op in ops:
        name, first = op.outputs[0], op.inputs[:1]
        at_once = isinstance(op, Transpose | Reconstruct) and not (name in across or by_rows(op, types))
        if at_once or types[name].form or whole.intersection(first):
            whole.add(name)
        if first and first[0] in multiples:
            multiples[name] = multiples[first[0]]
    emitted = {op.outputs[0]: types[op.outputs[0]].shape for op in ops if isinstance(op, Emit)}
    return {
        name: max(math.prod(shape[:-1]), 1) if name in whole else max(window_rows(shape), multiples.get(name, 1))
        for name, shape in emitted.items()
    }
