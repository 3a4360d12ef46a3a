"""Tells apart the things that `inspect` takes, and opens them."""

from pathlib import Path

from ..api.inputs import read_stage
from ..backends.circuits.trace import GateTrace
from ..execution.record import Record
from ..ir.ops import Ir
from ..ir.program import MANIFEST, Program
from ..planning.document import Plan
from ..runtime.documents import read_json
from ..runtime.errors import InputError
from ..sources import open_as_saved
from ..sources.adapter.config import CONFIG
from ..sources.checkpoint import Checkpoint
from ..sources.safetensors.shards import INDEX
from ..statistics.file import StatisticsFile, is_statistics
from ..targets import find_artifact, open_artifact
from ..targets.artifact import Artifact

Subject = Artifact | StatisticsFile | Checkpoint | Record | GateTrace | Plan | Ir | Program


def open_subject(text: str) -> Subject:
    """Another tool's compressed-tensors folder is shown as the checkpoint that it is."""
    path = Path(text)
    artifact = find_artifact(path)
    if artifact and artifact.recognised:
        return open_artifact(path)
    if not (path / MANIFEST).exists() and (path.suffix != ".json" or path.name == INDEX):
        return StatisticsFile(path) if is_statistics(path) else open_as_saved(text)
    keys = read_json(path) if path.is_file() else {}
    if "record_version" in keys:
        return Record.read(path)
    return GateTrace.read(path) if "trace_version" in keys else read_stage(path)


def why_no_source(checkpoint: Checkpoint) -> str | None:
    """What `quantize` would say of an adapter or of a checkpoint that is quantized already."""
    adapter = {} if checkpoint.side_file("config.json") else checkpoint.side_file(CONFIG)
    if adapter:
        base = adapter.get("base_model_name_or_path")
        return f"{checkpoint.source.name} is a LoRA adapter for {base}; `quantize` merges it into that model"
    try:
        checkpoint.refuse_quantized()
    except InputError as error:
        return str(error).replace(checkpoint.source.model, checkpoint.source.name, 1)
    return None
