"""What `inspect` prints for each kind of thing: a JSON document, or a summary and then the details."""

import math
from pathlib import Path
from typing import Any

from ..backends.circuits.trace import GateTrace
from ..execution.record import Record
from ..ir.ops import Ir
from ..ir.program import Program
from ..planning.document import Plan
from ..runtime.sizes import show_size
from ..sources.checkpoint import Checkpoint
from ..statistics.file import StatisticsFile
from ..targets.artifact import Artifact
from .results import CheckpointListing, SourceTensor
from .subjects import Subject, why_no_source
from .summaries import counted, headline, ir_line, plan_lines, program_line
from .terminal import table
from .trees import show_shape
from .views import view_of

Listing = tuple[dict[str, Any], list[str]]


def listing_of(path: Path, subject: Subject) -> Listing:
    match subject:
        case Artifact():
            return _artifact(path, subject)
        case StatisticsFile():
            return _statistics(subject)
        case Checkpoint():
            return _checkpoint(subject)
        case Record():
            return _record(path, subject)
        case GateTrace():
            return _trace(path, subject)
        case Plan():
            return _plan(path, subject)
        case Ir():
            return _ir(path, subject)
        case Program():
            return _program(path, subject)


def _trace(path: Path, trace: GateTrace) -> Listing:
    lines = [f"{path}: {counted(len(trace.circuits), 'circuit')}; the checksum matches"]
    for index, circuit in enumerate(trace.circuits):
        readout = f"{circuit.shots:,} shots" if circuit.shots else "exact"
        work = f"{circuit.blocks:,} blocks in {len(circuit.ops)} ops"
        lines.append(f"circuit {index}: {circuit.n_qubits} qubits, {readout}, {work}")
        for gate in circuit.gates:
            angle = "" if gate.angle is None else f" by {gate.angle:g}"
            lines.append(f"  {gate.gate} {' '.join(map(str, gate.qubits))}{angle}")
    return {"kind": "trace", **trace.as_json()}, lines


def _artifact(path: Path, artifact: Artifact) -> Listing:
    document = {"kind": artifact.target.name, "bytes": artifact.bytes, **artifact.listing()}
    view = view_of(artifact.target.name)
    weights, details = view.artifact_details(artifact, document)
    return document | details.document, [headline(path, artifact.bytes, weights), *details.lines]


def _checkpoint(checkpoint: Checkpoint) -> Listing:
    tensors = checkpoint.stored.values()
    listed = tuple(
        SourceTensor(
            name=tensor.name, dtype=tensor.dtype, shape=tensor.shape, bytes=tensor.bytes, file=tensor.path.name
        )
        for tensor in tensors
    )
    rows = [(tensor.name, tensor.dtype, show_shape(tensor.shape), show_size(tensor.bytes)) for tensor in tensors]
    weights = sum(math.prod(tensor.shape) for tensor in tensors)
    size = sum(tensor.bytes for tensor in tensors)
    stated = checkpoint.side_file("config.json").get("model_type")
    model_type = stated if isinstance(stated, str) else None
    summary = f"{checkpoint.source.name} ({model_type or 'no model type'}): {len(rows)} tensors, {weights:,} values"
    note = why_no_source(checkpoint)
    listing = CheckpointListing(source=checkpoint.source, model_type=model_type, note=note, tensors=listed)
    lines = [f"{summary}, {show_size(size)}", *filter(None, [note]), ""]
    lines += table([("tensor", "dtype", "shape", "size"), *rows], "<<>>")
    return listing.as_json() | {"model_type": model_type}, lines


def _statistics(file: StatisticsFile) -> Listing:
    manifest = file.manifest
    rows = [(name, f"{entry.samples:.0f}") for name, entry in manifest.matrices.items()]
    summary = f"{file.path}: statistics of {manifest.model}, from {manifest.tokens:,} tokens ({manifest.text})"
    lines = table([("matrix", "effective tokens"), *rows], "<>")
    return {"kind": "statistics", **manifest.as_json()}, [summary, "", *lines]


def _plan(path: Path, plan: Plan) -> Listing:
    document = {"kind": "plan", "edited": plan.edited, **plan.as_json()}
    details = view_of(plan.target).plan_details(plan)
    return document | details.document, [*plan_lines(path, plan), "", *details.lines]


def _ir(path: Path, ir: Ir) -> Listing:
    rows = []
    for seq, op in enumerate(ir.ops):
        params = op.params.model_dump(exclude_none=True, exclude={"chunks", "data", "order"})
        rows.append((seq, op.op, op.outputs[0], " ".join([*op.inputs, *(f"{k}={v}" for k, v in params.items())])))
    lines = table([("seq", "op", "output", "from"), *rows], "><<<")
    return {"kind": "ir", **ir.as_json()}, [ir_line(path, ir), "", *lines]


def _program(path: Path, program: Program) -> Listing:
    manifest = program.manifest
    rows = [
        (output.tensor, output.format, show_shape(output.shape), output.offset, output.bytes)
        for output in manifest.outputs
    ]
    lines = table([("tensor", "format", "shape", "offset", "bytes"), *rows], "<<>>>")
    return {"kind": "program", **manifest.as_json()}, [program_line(path, manifest), "", *lines]


def _record(path: Path, record: Record) -> Listing:
    def ms(time: float | None) -> str:
        return "" if time is None else f"{time:.1f}"

    rows = [
        (op.seq, op.op, " ".join(op.outputs), op.backend, op.state, ms(op.ms), op.reason or "") for op in record.ops
    ]
    executed = sum(op.state == "EXECUTED" for op in record.ops)
    lines = [
        f"{path}: {executed} of {len(rows)} ops executed in {record.seconds:.1f} s on {record.threads} threads",
        *(f"  {file.path}: {file.bytes:,} bytes, SHA-256 {file.sha256}" for file in record.artifacts),
        *([f"  failed: {record.error}"] if record.error else []),
        "",
        *table([("seq", "op", "output", "back end", "state", "ms", ""), *rows], "><<<<><"),
    ]
    return {"kind": "record", **record.as_json()}, lines
