"""Checks that ops fit together, and works out the type of every value."""

from collections.abc import Sequence

from ..formats.forms import Raw
from ..models import Model
from ..runtime import limits
from ..runtime.errors import InputError, nearest
from ..sources.windows import Slices
from .ops import AnyOp, Emit, Entangle, Measure
from .ops.data import Load
from .ops.roll import Reconstruct, Residual
from .values import ValueType


def value_types(ops: Sequence[AnyOp], model: Model) -> dict[str, ValueType]:
    types: dict[str, ValueType] = {}
    emitted: set[tuple[str, Slices | None]] = set()
    for seq, op in enumerate(ops):
        try:
            counts = op.input_counts or (max(len(op.inputs), 1),)
            if len(op.inputs) not in counts:
                raise InputError(f"it takes {' or '.join(map(str, counts))} inputs, not {len(op.inputs)}")
            if undefined := [name for name in op.inputs if name not in types]:
                hint = nearest(undefined[0], types) if types else "LOAD it first"
                raise InputError(f"no earlier op defines its input {undefined[0]!r}; {hint}")
            if op.outputs[0] in types:
                raise InputError("an earlier op has the same output; rename one")
            if isinstance(op, Emit):
                if (op.tensor, op.params.slices) in emitted:
                    raise InputError(f"an earlier op has stored {op.tensor!r}; rename one")
                emitted.add((op.tensor, op.params.slices))
            types[op.outputs[0]] = _result(op, [_as_seen(op, name, types[name], model) for name in op.inputs], model)
        except InputError as error:
            raise InputError(f"op {seq} ({op.op} {op.outputs[0]}): {error}") from error
    if not emitted:
        raise InputError("the IR stores nothing; end it with an EMIT")
    return types


def _result(op: AnyOp, inputs: Sequence[ValueType], model: Model) -> ValueType:
    if (type(op) is Load or type(op) is Reconstruct) and op.params.shape:
        limits.check_shape("`shape`", op.params.shape)
    result = op.result(inputs, model)
    limits.check_shape("its result", result.shape)
    if type(op) is Residual and result.form:
        limits.HEIGHT.check("it", result.form.height)
    return result


def _as_seen(op: AnyOp, name: str, value: ValueType, model: Model) -> ValueType:
    """The type of an input as that op gets it. Refuses one that the op cannot take."""
    if isinstance(value.form, Raw) and not isinstance(op, Emit):
        _ = model.checkpoint.config  # That it is quantized already is the more useful thing to hear.
        raise InputError(
            f"{name} is {value.form.dtype} {list(value.shape)}, with no floats to compute on; only EMIT takes it"
        )
    if value.wires.waiting and not (
        isinstance(op, Measure) or (isinstance(op, Entangle) and not value.wires.entangled)
    ):
        raise InputError(f"the gates of {name} are `fused` with the next op, which cannot run them")
    return value if op.takes_forms else value.reconstructed()
