"""Tells apart the things that `inspect` takes, and opens them."""

import math
from pathlib import Path

from ..api.inputs import read_stage
from ..backends.circuits.trace import GateTrace
from ..execution.record import Record
from ..formats import FORMATS
from ..ir.ops import Ir
from ..ir.program import MANIFEST, Program
from ..planning.document import Plan
from ..planning.statistics import Statistics, is_statistics
from ..runtime.documents import read_json
from ..runtime.errors import DamagedError, InputError
from ..sources import Checkpoint
from ..sources.config import full_config, refuse_quantized
from ..sources.gguf.header import Scalar, read_header
from ..sources.gguf.parts import read_whole
from ..sources.safetensors.file import is_container
from ..sources.safetensors.shards import INDEX
from ..targets.artifacts import in_our_folder, locate
from ..targets.compressed_tensors.folder import weights_in
from ..targets.roll.container import Container
from .results import FolderListing, GgufListing, StoredTensor

Subject = Container | GgufListing | FolderListing | Statistics | Checkpoint | Record | GateTrace | Plan | Ir | Program


def open_subject(text: str) -> Subject:
    path, start = Path(text), b""
    if path.is_file():
        with path.open("rb") as file:
            start = file.read(4)
    if is_container(path):
        return Container(path)
    if start == b"GGUF" or path.suffix == ".gguf":
        return _gguf(path)
    if in_our_folder(path):
        return _folder(path)
    if not (path / MANIFEST).exists() and (path.suffix != ".json" or path.name == INDEX):
        return Statistics(path) if path.is_file() and is_statistics(path) else Checkpoint(text)
    keys = read_json(path) if path.is_file() else {}
    if "record_version" in keys:
        return Record.read(path)
    return GateTrace.read(path) if "trace_version" in keys else read_stage(path)


def why_no_source(checkpoint: Checkpoint) -> str | None:
    """What `quantize` would say of an adapter or of a checkpoint that is quantized already."""
    try:
        full_config(checkpoint)
        refuse_quantized(checkpoint)
    except InputError as error:
        return str(error).replace(checkpoint.source.model, checkpoint.source.name, 1)
    return None


def _folder(path: Path) -> FolderListing:
    files = locate(path).whole().files
    tensors = tuple(
        StoredTensor(name=one.name, format=one.format, shape=one.shape, bytes=one.whole.bytes, file=file.name)
        for file in files
        for one in weights_in(file).values()
    )
    return FolderListing(bytes=sum(file.stat().st_size for file in files), tensors=tensors)


def _gguf(path: Path) -> GgufListing:
    from gguf import GGMLQuantizationType

    parts, header = {part: read_header(part) for part in locate(path).whole().files}, read_whole(path)
    names = {int(kind): kind.name for kind in GGMLQuantizationType}
    spans, tensors = {name: span for own in parts.values() for name, span in own.spans().items()}, []
    for one in header.tensors:
        format = names.get(one.ggml_type, f"type {one.ggml_type}")
        size = FORMATS[format].bytes_of(one.shape) if format in FORMATS else max(spans[one.name].stop - one.offset, 0)
        if one.offset + max(size, bool(math.prod(one.shape))) > parts[one.path].file_bytes:
            raise DamagedError(f"{one.path}: it is cut short at {one.name}; download or build it again")
        tensors.append(StoredTensor(name=one.name, format=format, shape=one.shape, offset=one.offset, bytes=size))
    keys = {key: one if isinstance(one, Scalar) else f"[{len(one)} items]" for key, one in header.metadata.items()}
    # JSON has no NaN.
    keys |= {key: str(one) for key, one in keys.items() if isinstance(one, float) and not math.isfinite(one)}
    return GgufListing(bytes=header.file_bytes, metadata=keys, tensors=tuple(tensors))
