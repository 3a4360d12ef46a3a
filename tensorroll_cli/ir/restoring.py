"""`restore` is a program too: the ops that turn an artifact back into plain tensors."""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ..checkpoint import NoCheckpoint, Source, Tensor
from ..checkpoint.safetensors_file import read_metadata
from ..checkpoint.windows import shape_of
from ..errors import InputError
from ..formats import FORMATS
from ..formats.forms import Leaf, Raw
from ..targets import RESTORED
from ..targets.gguf.container import Header
from ..targets.gguf.origins import Origin, read_origins
from ..targets.roll.container import Container
from .ops import AnyOp, Ir
from .ops.data import Emit, EmitParams, Load, LoadParams
from .ops.layout import Gather, GatherParams, Transpose
from .ops.roll import Reconstruct, ReconstructParams


class Artifact(NoCheckpoint):
    """An artifact's stored bytes, as tensors to load."""

    def __init__(self, path: Path, tensors: dict[str, Tensor], metadata: dict[str, str]) -> None:
        self.source, self.tensors = Source(model=str(path.absolute()), name=path.name), tensors
        self.metadata = {key: text for key, text in metadata.items() if not key.startswith("tensorroll.")}

    def tensor(self, name: str) -> Tensor:
        return self.tensors[name]


def _emit(value: str, name: str) -> Emit:
    return Emit(inputs=(value,), outputs=(f"{name}:stored",), params=EmitParams(tensor=name))


def from_container(container: Container) -> tuple[Ir, Artifact]:
    ops: list[AnyOp] = []
    for name, described in container.tensors.items():
        parts = [f"{name}:{index}" for index in range(len(described.parts))]
        for value, part in zip(parts, described.parts, strict=True):
            params = LoadParams(tensor=part.data, form=part.form, shape=shape_of(part.slices, described.shape))
            ops.append(Load(outputs=(value,), params=params))
        if not isinstance(part.form, Raw):
            fields = {"dtype": described.dtype, "shape": described.shape, "slices": [p.slices for p in described.parts]}
            whole = ReconstructParams.model_validate(fields)
            ops.append(Reconstruct(inputs=tuple(parts), outputs=(value := f"{name}:whole",), params=whole))
        ops.append(_emit(value, name))
    artifact = Artifact(container.path, container.stored, read_metadata(container.path))
    return Ir(target=RESTORED, ops=tuple(ops)), artifact


def from_gguf(path: Path, header: Header) -> tuple[Ir, Artifact]:
    """A file that does not say where its tensors came from gives them in F32, under its own names."""
    origins, formats = read_origins(path, header), {format.ggml_type: format for format in FORMATS.values()}
    tensors, loads = {}, {}
    for info in header.tensors:
        if (format := formats.get(info.ggml_type)) is None or not math.prod(info.shape):
            raise InputError(f"{path}: {info.name} is empty, or of a type that this release does not write")
        tensors[info.name] = Tensor(info.name, "U8", (size := format.bytes_of(info.shape),), path, info.offset, size)
        loads[info.name] = LoadParams(tensor=info.name, form=Leaf(format=format.name), shape=info.shape)
    loads |= {name: loads[one.twin] for name, one in origins.tensors.items() if one.twin in loads and name not in loads}
    ops: list[AnyOp] = []
    for name, load in loads.items():
        if origin := origins.of(name) if origins.tensors else Origin(source=name, dtype="F32"):
            ops += _put_back(load, origin)
    return Ir(target=RESTORED, ops=tuple(ops)), Artifact(path, tensors, {"format": "pt"})


def _put_back(load: LoadParams, origin: Origin) -> Iterator[AnyOp]:
    name = origin.source
    yield Load(outputs=(name,), params=load)
    yield Reconstruct(inputs=(name,), outputs=(value := f"{name}:whole",), params=ReconstructParams(dtype=origin.dtype))
    if origin.order:
        params = GatherParams(order=tuple(np.argsort(origin.order).tolist()))
        yield Gather(inputs=(value,), outputs=(value := f"{name}:reordered",), params=params)
    if origin.transposed:
        yield Transpose(inputs=(value,), outputs=(value := f"{name}:transposed",))
    yield _emit(value, name)
