"""What each op does to a window of rows."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from threading import Lock
from typing import Any

import numpy as np

from ..backends.protocol import Backend
from ..formats.arrays import Floats
from ..formats.codebook import LARGEST
from ..formats.dense import narrow_into
from ..formats.forms.encoder import SQUARED_ERROR, FormEncoder, joined
from ..formats.hessian import Importance
from ..formats.kernels import Blocks
from ..formats.protocol import RowFormat
from ..ir.ops import AnyOp, RefiningOp
from ..ir.ops.data import Add, Emit, Gemm, Load, LoadParams, NegExp, Quantize
from ..ir.ops.layout import Gather, LayoutStep, Pad, Reshape, Slice, Transpose, TransposeParams
from ..ir.ops.roll import Balance, Reconstruct, ReconstructParams, Residual, Route
from ..ir.values import ValueType
from ..models import Model
from ..runtime.errors import InputError
from ..sources.scan import extent, read_columns, read_run, refuse_non_finite
from ..sources.tensor import ARRAY_TYPES, Values, as_matrix, widened
from ..sources.windows import extent_in_file, spans_of
from ..statistics import Statistics
from .pieces import BYTE, Schedule


class Operations:
    """Applies ops for the pieces of one subgraph, and holds what they share, such as a Hessian's factor."""

    def __init__(
        self, types: Mapping[str, ValueType], model: Model, statistics: Statistics, schedule: Schedule
    ) -> None:
        self._types, self._model, self._statistics, self._across = types, model, statistics, schedule.across
        self._left = dict(schedule.evaluations)
        self._locks = {name: Lock() for name in schedule.evaluations}
        self._prepared: dict[str, Importance] = {}

    def apply(
        self, op: AnyOp, backend: Backend, windows: Sequence[tuple[list[Values], range]]
    ) -> list[tuple[Values, float | None]]:
        """For each window's inputs and rows: those rows of the result, and their loss where the op has one."""
        input_types = [self._types[name] for name in op.inputs]
        result = self._types[op.outputs[0]]
        if not op.takes_forms:
            windows = [
                (
                    [
                        _reconstructed(values, value_type, backend)
                        for values, value_type in zip(inputs, input_types, strict=True)
                    ],
                    rows,
                )
                for inputs, rows in windows
            ]
            input_types = [value_type.reconstructed() for value_type in input_types]
        if (
            isinstance(op, Quantize)
            and input_types[0].axis == -1
            and result.format.has_blocks_of(input_types[0].format)
        ):
            return [(inputs[0], 0.0) for inputs, _ in windows]
        if isinstance(op, Quantize) and not result.form:
            return self._quantize(
                op, [_unpacked(inputs[0], input_types[0], backend) for inputs, _ in windows], result, backend
            )
        return [(self._apply(op, backend, inputs, input_types, rows), None) for inputs, rows in windows]

    def _apply(
        self, op: AnyOp, backend: Backend, inputs: list[Values], input_types: list[ValueType], rows: range
    ) -> Values:
        result = self._types[op.outputs[0]]

        def unpacked_input() -> Values:
            return _unpacked(inputs[0], input_types[0], backend)

        match op:
            case Load(params=params):
                return self._load(params, result, rows, op.outputs[0] in self._across)
            case Transpose() if op.outputs[0] in self._across:
                return inputs[0].T
            case Transpose() | Reshape():
                return _laid_out(inputs[0], input_types[0], [op.params], backend).reshape(as_matrix(result.items))
            case Pad() if op.is_plain(result):
                return _padded_rows(op, unpacked_input(), input_types[0], result, rows)
            case Pad(params=params):
                return _padded(_laid_out(inputs[0], input_types[0], params.layout, backend), result)
            case Gather():
                return _gathered(op, unpacked_input(), result, rows)
            case Slice(params=params):
                whole = unpacked_input().reshape(input_types[0].shape)
                return whole[spans_of(params.slices, whole.shape)].reshape(as_matrix(result.shape))
            case Add(params=params):
                return widened(unpacked_input()) + np.float32(params.value)
            case NegExp(params=params):
                return _negated_exp(widened(unpacked_input()), bool(params.inverse))
            case Gemm():
                return _product(inputs, input_types, backend)
            case Emit():
                kept = inputs[0] if result == input_types[0] else unpacked_input()
                return np.ascontiguousarray(kept)
            case Reconstruct(params=params):
                return inputs[0] if input_types == [result] else _assembled(inputs, input_types, params, backend)
            case Residual():
                assert input_types[1].form
                whole = _checked(
                    op.inputs[0], _reconstructed(inputs[0], input_types[0], backend), input_types[0], backend
                )
                residual = FormEncoder(backend).residual(
                    whole.reshape(input_types[1].shape), input_types[1].form, inputs[1][0]
                )
                return joined([inputs[1][0], residual.reshape(-1).view(np.uint8)])[None]
        return self._refined(op, inputs[0], input_types[0], result, backend)

    def _load(self, params: LoadParams, result: ValueType, rows: range, across: bool) -> Values:
        if params.tensor is None:
            return params.array().reshape(result.rows, result.columns)[rows.start : rows.stop]
        tensor = self._model.tensor(params.tensor)
        format = result.format
        if len(format.plane_widths) > 1:
            planes = [read_run(tensor.raw(), span, params.chunks) for span in result.spans(rows)]
            return format.joined(planes, len(rows)).view(_item_type(format))
        first = extent_in_file(params.box, tensor.shape).start if params.box else 0
        as_bytes = result.form or params.format or format == BYTE
        tensor, item_bytes = (tensor.raw(), 1) if as_bytes else (tensor, format.block_bytes)
        length = result.row_bytes // item_bytes
        if across:
            start, stop = (format.bytes_of((column,)) // item_bytes for column in (rows.start, rows.stop))
            values = read_columns(replace(tensor, shape=(result.rows, length)), range(start, stop), params.chunks)
        else:
            run = range(first + rows.start * length, first + rows.stop * length)
            values = read_run(tensor, run, params.chunks).reshape(len(rows), length)
        return values.view(_item_type(format)) if params.format else values

    def _refined(
        self, op: RefiningOp | Quantize, values: Values, value_type: ValueType, result: ValueType, backend: Backend
    ) -> Values:
        """Puts a value in the result's form. The form says all that the op does, so the ops share this."""
        if not result.form or result.form == value_type.form:
            return values
        guide = op.params.guide if isinstance(op, Quantize | Balance | Route) else None
        metric = self._statistics.metric(guide, value_type.shape) or SQUARED_ERROR
        if value_type.form:
            return FormEncoder(backend).refine(value_type.form, result.form, value_type.shape, values[0], metric)[None]
        floats = _checked(op.inputs[0], values, value_type, backend).reshape(value_type.shape)
        return FormEncoder(backend).encode(result.form, floats, metric)[None]

    def _quantize(
        self, op: Quantize, windows: list[Values], result: ValueType, backend: Backend
    ) -> list[tuple[Values, float | None]]:
        format = result.format
        for scanned in map(extent, windows):
            if format.name != "F32":
                refuse_non_finite(op.inputs[0], scanned.non_finite)
            format.check(op.inputs[0], result.columns, scanned.largest)
        importance = format.usable(self._importance(op, result, len(windows)))
        encoded = format.encode(backend, np.concatenate(windows) if windows[1:] else windows[0], importance)
        ends = list(accumulate(map(len, windows[:-1])))
        parts = zip(np.split(encoded.blocks, ends), np.split(encoded.losses, ends), strict=True)
        return [(blocks.view(_item_type(format)), math.fsum(losses.tolist())) for blocks, losses in parts]

    def _importance(self, op: Quantize, result: ValueType, pieces: int) -> Importance:
        """Prepared once, for the first piece that needs it, and dropped after the last."""
        name = op.outputs[0]
        with self._locks[name]:
            if name not in self._prepared:
                prepared = self._statistics.importance(op.params.guide, result.shape, result.format.ordered_in)
                self._prepared[name] = prepared.importance
            self._left[name] -= pieces
            return self._prepared[name] if self._left[name] else self._prepared.pop(name)


def _item_type(format: RowFormat) -> np.dtype[Any]:
    return ARRAY_TYPES.get(format.name, np.dtype(f"V{format.block_bytes}"))


def _as_bytes(blocks: Values) -> Blocks:
    return np.ascontiguousarray(blocks).view(np.uint8)


def _unpacked(values: Values, value_type: ValueType, backend: Backend) -> Values:
    """Decodes a packed value. It may be a window of rows only if its blocks lie along the last axis."""
    if not value_type.packed:
        return values
    if value_type.axis == -1:
        return value_type.format.decode(backend, _as_bytes(values))
    blocks = np.moveaxis(values.reshape(value_type.items), value_type.axis, -1)
    decoded = value_type.format.decode(backend, _as_bytes(blocks.reshape(as_matrix(blocks.shape))))
    decoded = np.moveaxis(decoded.reshape(*blocks.shape[:-1], decoded.shape[1]), -1, value_type.axis)
    return decoded.reshape(as_matrix(value_type.shape))


def _gathered(op: Gather, values: Values, result: ValueType, rows: range) -> Values:
    """`values` starts with the run that the first of these rows lies in."""
    run = len(op.params.order)
    within_rows = len(result.shape) == 1 or bool(op.params.columns)
    places = np.arange(result.columns) if within_rows else np.array(rows, int) - rows.start // run * run
    order = places - places % run + np.take(op.params.order, places % run)
    return np.asarray(values.take(order, axis=1 if within_rows else 0))


def _negated_exp(values: Floats, inverse: bool) -> Floats:
    """In double precision, as the last bit of NumPy's single-precision functions goes by the processor."""
    wide = values.astype(np.float64)
    with np.errstate(all="ignore"):
        return np.asarray(np.log(-wide) if inverse else -np.exp(wide), np.float32)


def _checked(name: str, values: Values, value_type: ValueType, backend: Backend) -> Floats:
    """As floats, which a form can hold."""
    values = _unpacked(values, value_type, backend)
    scanned = extent(values)
    refuse_non_finite(name, scanned.non_finite)
    if scanned.largest > LARGEST:
        raise InputError(
            f"{name}: a value of {scanned.largest:.3g} is beyond {LARGEST:g}, the reach of forms; preserve it"
        )
    return np.ascontiguousarray(widened(values))


def _reconstructed(values: Values, value_type: ValueType, backend: Backend) -> Values:
    return _restored(values, value_type, "F32", backend) if value_type.form else values


def _restored(values: Values, value_type: ValueType, dtype: str, backend: Backend) -> Values:
    """The values in `dtype`, as a matrix. They may be a window of rows, unless they are in a form."""
    if value_type.form:
        return (
            FormEncoder(backend)
            .restore(value_type.form, value_type.shape, values[0], dtype)
            .reshape(as_matrix(value_type.shape))
        )
    floats = widened(_unpacked(values, value_type, backend))
    if dtype == "F32":
        return floats
    narrowed = np.empty(floats.shape, ARRAY_TYPES[dtype])
    narrow_into(floats, narrowed)
    return narrowed


def _assembled(
    inputs: Sequence[Values], input_types: Sequence[ValueType], params: ReconstructParams, backend: Backend
) -> Values:
    if len(inputs) == 1:
        return _restored(inputs[0], input_types[0], params.dtype, backend)
    whole = np.empty(params.shape or input_types[0].shape, ARRAY_TYPES[params.dtype])
    for values, value_type, slices in zip(inputs, input_types, params.slices or (), strict=True):
        whole[spans_of(slices, whole.shape)] = _restored(values, value_type, params.dtype, backend).reshape(
            value_type.shape
        )
    return whole.reshape(as_matrix(whole.shape))


def _laid_out(values: Values, value_type: ValueType, steps: Sequence[LayoutStep], backend: Backend) -> Values:
    """After these reshapes and transposes, with all of its axes."""
    for step in steps:
        after = step.apply(value_type)
        if isinstance(step, TransposeParams):
            values = values.reshape(value_type.items).transpose(step.order(len(value_type.shape)))
        elif value_type.packed and not after.packed:
            values = _unpacked(values.reshape(as_matrix(value_type.items)), value_type, backend)
        value_type = after
    return values.reshape(value_type.items)


def _padded(values: Values, result: ValueType) -> Values:
    """Zero bytes are zero values in every format. Blocks stay neighbours in memory, as the GEMM kernels read them."""
    items = list(result.items)
    items.append(items.pop(result.axis))
    padded = np.moveaxis(np.zeros(items, values.dtype), -1, result.axis)
    padded[tuple(map(slice, values.shape))] = values
    return padded.reshape(as_matrix(result.items))


def _padded_rows(op: Pad, values: Values, value_type: ValueType, result: ValueType, rows: range) -> Values:
    """`values` is all of its input, or the rows that these need."""
    padded = np.zeros((len(rows), result.columns), values.dtype)
    if op.pads_rows(result):
        origins = op.origins(value_type, rows)
        first = 0 if len(values) == value_type.rows else op.source_rows(value_type, rows).start
        padded[origins >= 0] = values[origins[origins >= 0] - first]
    else:
        runs = op.params.runs or 1
        shared = min(value_type.columns, result.columns) // runs
        padded.reshape(len(rows), runs, -1)[..., :shared] = values.reshape(len(rows), runs, -1)[..., :shared]
    return padded


def _product(inputs: Sequence[Values], input_types: Sequence[ValueType], backend: Backend) -> Floats:
    def floats(position: int) -> Floats:
        return widened(_unpacked(inputs[position], input_types[position], backend))

    match Gemm.packed_operand(input_types):
        case 0:
            return backend.multiply_packed(floats(1).T, _as_bytes(inputs[0]), input_types[0].format).T
        case 1:
            return backend.multiply_packed(floats(0), _as_bytes(inputs[1].T), input_types[1].format)
    return backend.multiply(floats(0), floats(1))
