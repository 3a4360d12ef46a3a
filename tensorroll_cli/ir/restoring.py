"""`restore` is a program too: the ops that turn an artifact back into plain tensors. `eval` runs the same ones."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path

from ..formats.forms import Raw
from ..formats.protocol import PlanarFormat
from ..models import Model
from ..models.steps import ColumnsReordered, RowsReordered, undoing
from ..planning.roll.survey import BAND_WEIGHTS
from ..runtime.documents import parse
from ..sources.checkpoint import GivenTensors
from ..sources.windows import extent_in_file, shape_of, slices_of, spans_of
from ..targets.artifact import Encoding, Restorable
from ..targets.restored import RestoredFolderTarget, RestoredTarget
from .ops import AnyOp, Ir
from .ops.data import Emit, EmitParams, Load, LoadParams
from .ops.layout import padding_op
from .ops.roll import Reconstruct, ReconstructParams
from .steps import step_ops


def restoring_ir(
    path: Path,
    tensors: Sequence[Restorable],
    metadata: Mapping[str, str] = {},
    files: Mapping[str, bytes] | None = None,
) -> tuple[Ir, Model]:
    """The IR, and the artifact's stored bytes as a checkpoint to load from. With `files`, the IR writes a folder."""
    parts = [part.data for tensor in tensors for part in tensor.parts]
    stored = {data.name: replace(data, path=data.path.absolute()) for data in parts}
    ops = tuple(op for tensor in tensors for op in _ops(tensor))
    target = RestoredTarget if files is None else RestoredFolderTarget
    return Ir(target=target.name, ops=ops), Model(GivenTensors(path, stored, metadata, files or {}))


def _bands(tensor: Restorable) -> list[tuple[tuple[slice, ...], list[Encoding]]]:
    """Boxes that follow one another in the restored file, each with the parts that fill it."""
    shape = tensor.shape
    groups: list[list[Encoding]] = []
    reached = 0
    whole = [(spans_of(None, shape), list(tensor.parts))]
    is_reordered = any(isinstance(step, RowsReordered | ColumnsReordered) for step in tensor.steps)
    if math.prod(shape) <= BAND_WEIGHTS or is_reordered:
        return whole
    for part in sorted(tensor.parts, key=lambda part: extent_in_file(part.slices, shape).start):
        run = extent_in_file(part.slices, shape)
        if run.start >= reached:
            groups.append([])
        groups[-1].append(part)
        reached = max(reached, run.stop)
    bands = []
    for group in groups:
        axes = zip(*(spans_of(part.slices, shape) for part in group), strict=True)
        box = tuple(slice(min(span.start for span in spans), max(span.stop for span in spans)) for spans in axes)
        filled = sum(math.prod(shape_of(part.slices, shape)) for part in group)
        if filled != len(extent_in_file(slices_of(box, shape), shape)):
            return whole
        bands.append((box, group))
    return bands


def _load(part: Encoding, shape: tuple[int, ...]) -> LoadParams:
    if isinstance(part.form, Raw):
        return LoadParams(tensor=part.data.name)
    shape = part.padding.grown(shape) if part.padding else shape
    fields = {
        "tensor": part.data.name,
        "form": part.form,
        "format": part.format and part.format.name,
        "scale_dtype": part.format.scale_dtype if isinstance(part.format, PlanarFormat) else None,
        "shape": shape if part.form or part.format else None,
    }
    return parse(LoadParams, fields, part.data.path)


def _ops(tensor: Restorable) -> list[AnyOp]:
    """Steps that change values are undone in F32, before RECONSTRUCT rounds to the source's dtype."""
    undone = undoing(tensor.steps)
    changing = [step for step in undone if step.changes_values]
    moving = [step for step in undone if not step.changes_values]
    numbers = count()
    bands = _bands(tensor)
    first = tensor.parts[0].data
    name = f"{tensor.name}:{first.name}" if tensor.slices else tensor.name
    ops: list[AnyOp] = []

    def last_value() -> str:
        return ops[-1].outputs[0]

    for box, parts in bands:
        values = []
        for part in parts:
            ops.append(
                Load(outputs=(f"{name}:{next(numbers)}",), params=_load(part, shape_of(part.slices, tensor.shape)))
            )
            if part.padding:
                ops.append(padding_op(last_value(), f"{last_value()}:stripped", part.padding, inverse=True))
            ops += step_ops(changing, last_value(), last_value(), first.path)
            values.append(last_value())
        if _needs_reconstructing(tensor, parts, bool(changing)):
            places = [_place_within(box, part, tensor.shape) for part in parts]
            fields = {"dtype": tensor.dtype, "shape": [span.stop - span.start for span in box], "slices": places}
            params = parse(ReconstructParams, fields, first.path)
            ops.append(Reconstruct(inputs=tuple(values), outputs=(f"{last_value()}:whole",), params=params))
        ops += step_ops(moving, last_value(), last_value(), first.path)
        slices = tuple((span.start, span.stop) for span in box) if len(bands) > 1 else tensor.slices
        stored = EmitParams(tensor=tensor.name, slices=slices)
        ops.append(Emit(inputs=(last_value(),), outputs=(f"{last_value()}:stored",), params=stored))
    return ops


def _needs_reconstructing(tensor: Restorable, parts: Sequence[Encoding], values_change: bool) -> bool:
    """Otherwise the stored bytes are the tensor's own."""
    part = parts[-1]
    is_encoded = part.format or (part.form and not isinstance(part.form, Raw))
    is_converted = part.data.numeric and (values_change or part.data.dtype != tensor.dtype)
    return bool(is_encoded or is_converted or len(parts) > 1)


def _place_within(box: tuple[slice, ...], part: Encoding, shape: tuple[int, ...]) -> list[tuple[int, int]] | None:
    if not part.slices:
        return None
    spans = zip(spans_of(part.slices, shape), box, strict=True)
    return [(span.start - outer.start, span.stop - outer.start) for span, outer in spans]
