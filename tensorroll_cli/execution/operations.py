"""What each op does to a window of rows."""

import math
from collections.abc import Mapping, Sequence
from threading import Lock

import numpy as np

from ..backends.protocol import Backend, Blocks
from ..checkpoint import Checkpoint
from ..checkpoint.safetensors_file import ARRAY_TYPES, Values, as_matrix, widened
from ..checkpoint.scan import extent, read_checked, refuse_non_finite
from ..formats.feedback import Floats, Guide
from ..ir.ops import AnyOp, Emit, Gather, Gemm, LayoutStep, Load, Pad, Quantize, Reshape, Transpose, TransposeParams
from ..ir.values import ValueType
from ..planning.guides import Guides


class Operations:
    def __init__(
        self, types: Mapping[str, ValueType], checkpoint: Checkpoint, guides: Guides, evaluations: Mapping[str, int]
    ) -> None:
        self._types, self._checkpoint, self._guides, self._left = types, checkpoint, guides, dict(evaluations)
        self._locks = {name: Lock() for name in evaluations}
        self._prepared: dict[str, Guide] = {}

    def apply(self, op: AnyOp, backend: Backend, inputs: list[Values], rows: range) -> tuple[Values, float | None]:
        """The rows of the result, and their loss where the op has one."""
        kinds, result = [self._types[name] for name in op.inputs], self._types[op.outputs[0]]
        match op:
            case Load(params=params):
                if params.tensor is None:
                    return params.array().reshape(result.rows, result.columns)[rows.start : rows.stop], None
                tensor = self._checkpoint.tensor(params.tensor)
                return read_checked(tensor, rows, params.chunks) if params.chunks else tensor.read(rows), None
            case Transpose() | Reshape():
                return _laid_out(inputs[0], kinds[0], [op.params], backend).reshape(as_matrix(result.items)), None
            case Pad(params=params):
                return _padded(_laid_out(inputs[0], kinds[0], params.layout, backend), result), None
            case Gather(params=params):
                vector, run = len(result.shape) == 1, len(params.order)
                at = np.arange(result.columns) if vector else np.array(rows, int) - rows.start // run * run
                order = at - at % run + np.take(params.order, at % run)
                return _unpacked(inputs[0], kinds[0], backend).take(order, axis=int(vector)), None
            case Quantize():
                return self._quantize(op, _unpacked(inputs[0], kinds[0], backend), result, backend)
            case Gemm():
                return _product(inputs, kinds, backend), None
            case Emit():
                kept = inputs[0] if result == kinds[0] else _unpacked(inputs[0], kinds[0], backend)
                return np.ascontiguousarray(kept), None

    def _quantize(self, op: Quantize, values: Values, result: ValueType, backend: Backend) -> tuple[Values, float]:
        found, format = extent(values), result.format
        if format.name != "F32":
            refuse_non_finite(op.inputs[0], found.non_finite)
        format.check(op.inputs[0], result.columns, found.largest)
        encoded = backend.encode(values, format, self._guide(op, result.shape))
        item = ARRAY_TYPES.get(format.name, f"V{format.block_bytes}")
        return encoded.blocks.view(item), math.fsum(encoded.losses.tolist())

    def _guide(self, op: Quantize, shape: tuple[int, ...]) -> Guide:
        """Prepared once, for the first piece that needs it, and dropped after the last."""
        name = op.outputs[0]
        with self._locks[name]:
            if name not in self._prepared:
                self._prepared[name] = self._guides.prepare(op.params.guide, shape).guide
            self._left[name] -= 1
            return self._prepared[name] if self._left[name] else self._prepared.pop(name)


def _as_bytes(blocks: Values) -> Blocks:
    return np.ascontiguousarray(blocks).view(np.uint8)


def _unpacked(values: Values, kind: ValueType, backend: Backend) -> Values:
    """`values` is whole unless its blocks lie along the last axis."""
    if not kind.packed:
        return values
    if kind.axis == -1:
        return backend.decode(_as_bytes(values), kind.format)
    blocks = np.moveaxis(values.reshape(kind.items), kind.axis, -1)
    decoded = backend.decode(_as_bytes(blocks.reshape(as_matrix(blocks.shape))), kind.format)
    return np.moveaxis(decoded.reshape(*blocks.shape[:-1], decoded.shape[1]), -1, kind.axis).reshape(
        as_matrix(kind.shape)
    )


def _laid_out(values: Values, kind: ValueType, steps: Sequence[LayoutStep], backend: Backend) -> Values:
    """With all of its axes."""
    for step in steps:
        after = step.apply(kind)
        if isinstance(step, TransposeParams):
            values = values.reshape(kind.items).transpose(step.order(len(kind.shape)))
        elif kind.packed and not after.packed:
            values = _unpacked(values.reshape(as_matrix(kind.items)), kind, backend)
        kind = after
    return values.reshape(kind.items)


def _padded(values: Values, result: ValueType) -> Values:
    """Zero bytes are zero values in every format. Blocks stay neighbours in memory, as the GEMM kernels read them."""
    items = list(result.items)
    items.append(items.pop(result.axis))
    padded = np.moveaxis(np.zeros(items, values.dtype), -1, result.axis)
    padded[tuple(map(slice, values.shape))] = values
    return padded.reshape(as_matrix(result.items))


def _product(inputs: Sequence[Values], kinds: Sequence[ValueType], backend: Backend) -> Floats:
    def floats(position: int) -> Floats:
        return widened(_unpacked(inputs[position], kinds[position], backend))

    match Gemm.packed_operand(kinds):
        case 0:
            return backend.multiply_packed(floats(1).T, _as_bytes(inputs[0]), kinds[0].format).T
        case 1:
            return backend.multiply_packed(floats(0), _as_bytes(inputs[1].T), kinds[1].format)
    return backend.multiply(floats(0), floats(1))
