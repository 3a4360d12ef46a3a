"""`restore` is a program too: the ops that turn an artifact back into plain tensors. `eval` runs the same ones."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path

import numpy as np

from ..formats.forms import Raw
from ..formats.protocol import PlanarFormat
from ..models import Model
from ..planning.roll.survey import BAND_WEIGHTS
from ..runtime.documents import parse
from ..sources.checkpoint import GivenTensors
from ..sources.windows import extent_in_file, shape_of, slices_of, spans_of
from ..targets.artifact import Encoding, Restorable
from ..targets.restored import RestoredFolderTarget, RestoredTarget
from .ops import AnyOp, Ir
from .ops.data import Add, AddParams, Emit, EmitParams, Load, LoadParams, NegExp, NegExpParams
from .ops.layout import Gather, GatherParams, Reshape, ReshapeParams, Transpose, padding_op
from .ops.roll import Reconstruct, ReconstructParams


def restoring_ir(
    path: Path,
    tensors: Sequence[Restorable],
    metadata: Mapping[str, str] = {},
    files: Mapping[str, bytes] | None = None,
) -> tuple[Ir, Model]:
    """With the artifact's stored bytes, as a checkpoint to load them from. With `files`, it writes a folder."""
    parts = [part.data for tensor in tensors for part in tensor.parts]
    stored = {data.name: replace(data, path=data.path.absolute()) for data in parts}
    ops = tuple(op for tensor in tensors for op in _ops(tensor))
    target = RestoredTarget if files is None else RestoredFolderTarget
    return Ir(target=target.name, ops=ops), Model(GivenTensors(path, stored, metadata, files or {}))


def _bands(tensor: Restorable) -> list[tuple[tuple[slice, ...], list[Encoding]]]:
    """Boxes that follow one another in the restored file, each with the parts that fill it."""
    shape, groups, reached = tensor.shape, list[list[Encoding]](), 0
    whole = [(spans_of(None, shape), list(tensor.parts))]
    if math.prod(shape) <= BAND_WEIGHTS or tensor.order or tensor.column_order:
        return whole
    for part in sorted(tensor.parts, key=lambda part: extent_in_file(part.slices, shape).start):
        if (run := extent_in_file(part.slices, shape)).start >= reached:
            groups.append([])
        groups[-1].append(part)
        reached = max(reached, run.stop)
    found = []
    for group in groups:
        axes = zip(*(spans_of(part.slices, shape) for part in group), strict=True)
        box = tuple(slice(min(span.start for span in spans), max(span.stop for span in spans)) for spans in axes)
        filled = sum(math.prod(shape_of(part.slices, shape)) for part in group)
        if filled != len(extent_in_file(slices_of(box, shape), shape)):
            return whole
        found.append((box, group))
    return found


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


def _ops(tensor: Restorable) -> Iterator[AnyOp]:
    numbers, bands = count(), _bands(tensor)
    name = f"{tensor.name}:{tensor.parts[0].data.name}" if tensor.slices else tensor.name
    for box, parts in bands:
        values, places = [], []
        for part in parts:
            value = f"{name}:{next(numbers)}"
            yield Load(outputs=(value,), params=_load(part, shape_of(part.slices, tensor.shape)))
            if part.padding:
                yield padding_op(value, value := f"{value}:stripped", part.padding, inverse=True)
            if tensor.logarithm:
                inverse = NegExpParams(inverse=True)
                yield NegExp(inputs=(value,), outputs=(value := f"{value}:logarithm",), params=inverse)
            if tensor.added:
                lowering = AddParams(value=-tensor.added)
                yield Add(inputs=(value,), outputs=(value := f"{value}:lowered",), params=lowering)
            spans = zip(spans_of(part.slices, tensor.shape), box, strict=True)
            values.append(value)
            places.append(part.slices and [(own.start - all.start, own.stop - all.start) for own, all in spans])
        encoded = part.format or (part.form and not isinstance(part.form, Raw))
        changed = tensor.added or tensor.logarithm or part.data.dtype != tensor.dtype
        if encoded or parts[1:] or (part.data.numeric and changed):
            fields = {"dtype": tensor.dtype, "shape": [span.stop - span.start for span in box], "slices": places}
            whole = parse(ReconstructParams, fields, part.data.path)
            yield Reconstruct(inputs=tuple(values), outputs=(value := f"{value}:whole",), params=whole)
        if tensor.order:
            back = GatherParams(order=tuple(np.argsort(tensor.order).tolist()))
            yield Gather(inputs=(value,), outputs=(value := f"{value}:reordered",), params=back)
        if tensor.column_order:
            back = GatherParams(order=tuple(np.argsort(tensor.column_order).tolist()), columns=True)
            yield Gather(inputs=(value,), outputs=(value := f"{value}:columns",), params=back)
        if tensor.source_shape:
            shape = parse(ReshapeParams, {"shape": tensor.source_shape}, part.data.path)
            yield Reshape(inputs=(value,), outputs=(value := f"{value}:reshaped",), params=shape)
        if tensor.transposed:
            yield Transpose(inputs=(value,), outputs=(value := f"{value}:transposed",))
        slices = tuple((span.start, span.stop) for span in box) if bands[1:] else tensor.slices
        yield Emit(inputs=(value,), outputs=(f"{value}:stored",), params=EmitParams(tensor=tensor.name, slices=slices))
