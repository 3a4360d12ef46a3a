"""`restore` is a program too: the ops that turn an artifact back into plain tensors."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..formats.block import BLOCK_FORMATS
from ..formats.forms import Raw
from ..planning.roll.survey import BAND_WEIGHTS
from ..runtime.documents import parse
from ..runtime.errors import InputError
from ..sources import NoCheckpoint, Source, Tensor
from ..sources.gguf.header import Header
from ..sources.safetensors.file import read_metadata
from ..sources.windows import Slices, extent_in_file, shape_of, slices_of, spans_of
from ..targets import RESTORED
from ..targets.compressed_tensors.folder import source_dtypes, weights_in
from ..targets.gguf.origins import Origin, read_origins
from ..targets.roll.container import Container
from ..targets.roll.manifest import Described, Part
from .ops import AnyOp, Ir
from .ops.data import Add, AddParams, Emit, EmitParams, Load, LoadParams
from .ops.layout import Gather, GatherParams, Transpose
from .ops.roll import Reconstruct, ReconstructParams


class Artifact(NoCheckpoint):
    """An artifact's stored bytes, as tensors to load."""

    def __init__(self, path: Path, tensors: dict[str, Tensor], metadata: dict[str, str]) -> None:
        self.source, self.tensors = Source(model=str(path.absolute()), name=path.name), {}
        self.tensors |= {name: replace(tensor, path=tensor.path.absolute()) for name, tensor in tensors.items()}
        self.metadata = {key: text for key, text in metadata.items() if not key.startswith("tensorroll.")}

    def tensor(self, name: str) -> Tensor:
        return self.tensors[name]

    def files(self) -> list[Path]:
        return sorted({tensor.path for tensor in self.tensors.values()})


def _emit(value: str, name: str, slices: Slices | None = None) -> Emit:
    return Emit(inputs=(value,), outputs=(f"{value}:stored",), params=EmitParams(tensor=name, slices=slices))


def _bands(described: Described) -> list[tuple[tuple[slice, ...], list[Part]]]:
    """Boxes that follow one another in the restored file, each with the parts that fill it."""
    shape, groups, reached = described.shape, list[list[Part]](), 0
    whole = [(spans_of(None, shape), list(described.parts))]
    if math.prod(shape) <= BAND_WEIGHTS:
        return whole
    for part in sorted(described.parts, key=lambda part: extent_in_file(part.slices, shape).start):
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


def _restored(name: str, described: Described) -> Iterator[AnyOp]:
    numbers = count()
    for box, parts in (found := _bands(described)):
        values, places = [], []
        for part in parts:
            values.append(value := f"{name}:{next(numbers)}")
            spans = zip(spans_of(part.slices, described.shape), box, strict=True)
            places.append(part.slices and [(own.start - all.start, own.stop - all.start) for own, all in spans])
            params = LoadParams(tensor=part.data, form=part.form, shape=shape_of(part.slices, described.shape))
            yield Load(outputs=(value,), params=params)
        if not isinstance(part.form, Raw):
            fields = {"dtype": described.dtype, "shape": [span.stop - span.start for span in box], "slices": places}
            whole = ReconstructParams.model_validate(fields)
            yield Reconstruct(inputs=tuple(values), outputs=(value := f"{value}:whole",), params=whole)
        yield _emit(value, name, tuple((span.start, span.stop) for span in box) if len(found) > 1 else None)


def from_container(container: Container) -> tuple[Ir, Artifact]:
    ops = [op for name, described in container.tensors.items() for op in _restored(name, described)]
    artifact = Artifact(container.path, container.stored, read_metadata(container.path))
    return Ir(target=RESTORED, ops=tuple(ops)), artifact


def from_folder(path: Path, files: Sequence[Path]) -> tuple[Ir, Artifact]:
    tensors, ops, dtypes = {}, list[AnyOp](), source_dtypes(files[0])
    weights = {name: weight for file in files for name, weight in weights_in(file).items()}
    if embedding := next((weight for weight in weights.values() if weight.is_embedding), None):
        weights |= {name: embedding for name in dtypes if name and name not in weights}
    for name, weight in weights.items():
        load, dtype = dict[str, object](tensor=name), dtypes.get(name, dtypes.get(""))
        if packed := weight.scales or weight.is_bare_embedding:
            scales = weight.scales.dtype if weight.scales else "none"
            load |= {"format": weight.format, "shape": weight.shape, "scale_dtype": scales}
        tensors[name], params = weight.whole if packed else weight.codes, parse(LoadParams, load, path)
        if packed or (weight.codes.numeric and weight.codes.dtype != dtype):
            ops += _put_back(params, parse(Origin, {"source": name, "dtype": dtype}, path))
        else:
            ops += [Load(outputs=(name,), params=params), _emit(name, name)]
    return Ir(target=RESTORED, ops=tuple(ops)), Artifact(path, tensors, {"format": "pt"})


def from_gguf(path: Path, header: Header) -> tuple[Ir, Artifact]:
    """A file that does not say where its tensors came from gives them in F32, under its own names."""
    origins, formats = read_origins(path, header), {format.ggml_type: format for format in BLOCK_FORMATS.values()}
    tensors, loads = {}, {}
    for info in header.tensors:
        if (format := formats.get(info.ggml_type)) is None or not math.prod(info.shape):
            raise InputError(f"{path}: {info.name} is empty, or of a type that this release does not write")
        tensors[info.name] = Tensor(
            info.name, "U8", (size := format.bytes_of(info.shape),), info.path, info.offset, size
        )
        loads[info.name] = LoadParams(tensor=info.name, format=format.name, shape=info.shape)
    loads |= {name: loads[one.twin] for name, one in origins.tensors.items() if one.twin in loads and name not in loads}
    bands = defaultdict[str, list[_Band]](list)
    for name, load in loads.items():
        if origin := origins.of(name) if origins.tensors else Origin(source=name, dtype="F32"):
            stacked = origin.experts or origin.rows
            for band in _experts(load, origin, tensors) if stacked else [_Band(load, origin)]:
                bands[band.origin.source].append(band)
    in_order = (band for own in bands.values() for band in sorted(own, key=lambda band: band.slices or ()))
    ops = tuple(op for band in in_order for op in _put_back(*band))
    return Ir(target=RESTORED, ops=ops), Artifact(path, tensors, {"format": "pt"})


class _Band(NamedTuple):
    load: LoadParams
    origin: Origin
    slices: Slices | None = None


def _experts(load: LoadParams, origin: Origin, tensors: dict[str, Tensor]) -> Iterator[_Band]:
    """Adds each expert's bytes to `tensors`."""
    stack, shape = tensors[str(load.tensor)], load.shape or ()
    if len(shape) != 3:
        raise InputError(f"{stack.path}: {stack.name} is said to be a stack of experts, but is not; build it again")
    for number in range(shape[0]):
        name = f"{stack.name}#{number}"
        tensors[name] = replace(stack, shape=(shape[0], stack.bytes // shape[0])).part(name, range(number, number + 1))
        yield _Band(
            load.model_copy(update={"tensor": name, "shape": shape[1:]}),
            origin.model_copy(update={"source": origin.source.replace("#", str(number), 1)}),
            origin.rows and ((number, number + 1), origin.rows, (0, shape[2])),
        )


def _put_back(load: LoadParams, origin: Origin, slices: Slices | None = None) -> Iterator[AnyOp]:
    name = value = f"{origin.source}:{load.tensor}" if slices else origin.source
    yield Load(outputs=(name,), params=load)
    if origin.added:
        yield Add(inputs=(name,), outputs=(value := f"{name}:lowered",), params=AddParams(value=-origin.added))
    yield Reconstruct(
        inputs=(value,), outputs=(value := f"{name}:whole",), params=ReconstructParams(dtype=origin.dtype)
    )
    if origin.order:
        params = GatherParams(order=tuple(np.argsort(origin.order).tolist()))
        yield Gather(inputs=(value,), outputs=(value := f"{name}:reordered",), params=params)
    if origin.transposed:
        yield Transpose(inputs=(value,), outputs=(value := f"{name}:transposed",))
    yield _emit(value, origin.source, slices)
