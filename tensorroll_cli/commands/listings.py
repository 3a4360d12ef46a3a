"""What `inspect` prints for each kind of thing: a JSON document, or a summary and then the details."""

import math
from pathlib import Path
from typing import Any

from ..backends.circuits.trace import GateTrace
from ..execution.record import Record, format_shares
from ..ir.ops import Ir
from ..ir.program import Program
from ..planning.document import Plan
from ..runtime.sizes import show_size
from ..sources.checkpoint import Checkpoint
from ..statistics.file import StatisticsFile
from ..targets import holds_trees
from ..targets.artifact import Artifact
from .results import CheckpointListing, SourceTensor
from .subjects import Subject, why_no_source
from .summaries import counted, headline, ir_line, plan_lines, program_line, share_lines
from .terminal import table
from .trees import container_nodes, plan_nodes, show_shape, total_lines, totals, tree_lines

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
    for index, one in enumerate(trace.circuits):
        readout = f"{one.shots:,} shots" if one.shots else "exact"
        lines.append(f"circuit {index}: {one.n_qubits} qubits, {readout}, {one.blocks:,} blocks in {len(one.ops)} ops")
        for gate in one.gates:
            angle = "" if gate.angle is None else f" by {gate.angle:g}"
            lines.append(f"  {gate.gate} {' '.join(map(str, gate.qubits))}{angle}")
    return {"kind": "trace", **trace.as_json()}, lines


def _artifact(path: Path, artifact: Artifact) -> Listing:
    document = {"kind": artifact.target.name, "bytes": artifact.bytes, **artifact.listing()}
    if artifact.target.holds_trees:
        decisions = totals(nodes := container_nodes(artifact))
        weights = sum(one["weights"] for name, one in decisions.items() if name != "MERGED")
        summary: tuple[str, ...] = headline(path, artifact.bytes, weights), *total_lines(nodes)
        if carried := artifact.carried:
            size = show_size(sum(one.bytes for one in carried.values()))
            summary += (f"  It carries {', '.join(carried)}, in {size}",)
        return document | {"decisions": decisions}, [*summary, "", *tree_lines(nodes)]
    tensors, metadata = artifact.stored_tensors(), document.get("metadata", {})
    shares = format_shares((one.format, math.prod(one.shape), one.bytes) for one in tensors)
    keys = [(key, f"{one:.7g}" if isinstance(one, float) else str(one)[:72]) for key, one in metadata.items()]
    rows = [(one.name, one.format, show_shape(one.shape), show_size(one.bytes)) for one in tensors]
    return document, [
        headline(path, artifact.bytes, sum(share.weights for share in shares.values())),
        *share_lines(shares),
        *(["", *table(keys, "<<")] if keys else []),
        "",
        *table([("tensor", "format", "shape", "size"), *rows], "<<>>"),
    ]


def _checkpoint(checkpoint: Checkpoint) -> Listing:
    tensors = checkpoint.stored.values()
    listed = tuple(
        SourceTensor(name=one.name, dtype=one.dtype, shape=one.shape, bytes=one.bytes, file=one.path.name)
        for one in tensors
    )
    rows = [(one.name, one.dtype, show_shape(one.shape), show_size(one.bytes)) for one in tensors]
    weights, size = sum(math.prod(one.shape) for one in tensors), sum(one.bytes for one in tensors)
    stated = checkpoint.side_file("config.json").get("model_type")
    model_type = stated if isinstance(stated, str) else None
    summary = f"{checkpoint.source.name} ({model_type or 'no model type'}): {len(rows)} tensors, {weights:,} values"
    note = why_no_source(checkpoint)
    listing = CheckpointListing(source=checkpoint.source, model_type=model_type, note=note, tensors=listed)
    lines = [f"{summary}, {show_size(size)}", *filter(None, [note]), ""]
    lines += table([("tensor", "dtype", "shape", "size"), *rows], "<<>>")
    return listing.as_json() | {"model_type": model_type}, lines


def _statistics(found: StatisticsFile) -> Listing:
    manifest = found.manifest
    rows = [(name, f"{entry.samples:.0f}") for name, entry in manifest.matrices.items()]
    summary = f"{found.path}: statistics of {manifest.model}, from {manifest.tokens:,} tokens ({manifest.text})"
    lines = table([("matrix", "effective tokens"), *rows], "<>")
    return {"kind": "statistics", **manifest.as_json()}, [summary, "", *lines]


def _plan(path: Path, plan: Plan) -> Listing:
    document = {"kind": "plan", "edited": plan.edited, **plan.as_json()}
    if holds_trees(plan.target):
        nodes = plan_nodes(plan)
        return document | {"decisions": totals(nodes)}, [*plan_lines(path, plan), "", *tree_lines(nodes)]
    rows: list[tuple[object, ...]] = [("tensor", "shape", "decision", "format", "size", "loss", "runner-up", "why")]
    for name, entry in plan.tensors.items():
        bits = f"{entry.cost_params.bits} bits" if entry.cost_params and entry.cost_params.bits else ""
        format = (entry.format or bits if entry.decision == "QUANTIZE" else entry.dtype) or ""
        size, loss = "" if entry.bytes is None else show_size(entry.bytes), f"{entry.loss:.2e}" if entry.loss else ""
        facts = (
            ("", "", "", "edited since it was planned")
            if entry.edited
            else (size, loss, entry.runner_up, "; ".join(filter(None, (entry.why, entry.note))))
        )
        rows.append((name, show_shape(entry.shape), entry.decision, format, *(fact or "" for fact in facts)))
    rows += [(name, "", "dropped", "", "", "", "", why) for name, why in plan.dropped.items()]
    return document, [*plan_lines(path, plan), "", *table(rows, "<><<>><<")]


def _ir(path: Path, ir: Ir) -> Listing:
    rows = []
    for seq, op in enumerate(ir.ops):
        params = op.params.model_dump(exclude_none=True, exclude={"chunks", "data", "order"})
        rows.append((seq, op.op, op.outputs[0], " ".join([*op.inputs, *(f"{k}={v}" for k, v in params.items())])))
    lines = table([("seq", "op", "output", "from"), *rows], "><<<")
    return {"kind": "ir", **ir.as_json()}, [ir_line(path, ir), "", *lines]


def _program(path: Path, program: Program) -> Listing:
    manifest = program.manifest
    rows = [(one.tensor, one.format, show_shape(one.shape), one.offset, one.bytes) for one in manifest.outputs]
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
        *(f"  {one.path}: {one.bytes:,} bytes, SHA-256 {one.sha256}" for one in record.artifacts),
        *([f"  failed: {record.error}"] if record.error else []),
        "",
        *table([("seq", "op", "output", "back end", "state", "ms", ""), *rows], "><<<<><"),
    ]
    return {"kind": "record", **record.as_json()}, lines
