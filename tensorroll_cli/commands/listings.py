"""What `inspect` prints for each kind of thing: a JSON document, and lines."""

import math
from pathlib import Path
from typing import Any

from ..backends.circuits.trace import GateTrace
from ..checkpoint import Checkpoint
from ..checkpoint.safetensors_file import is_container
from ..checkpoint.shards import INDEX
from ..documents import read_json
from ..errors import DamagedError
from ..execution.record import Record, format_shares
from ..formats import FORMATS
from ..ir.ops import Ir
from ..ir.program import MANIFEST, Program
from ..planning.document import Plan
from ..planning.statistics import Statistics, is_statistics
from ..sizes import show_size
from ..stages import read_stage
from ..targets import COMPRESSED
from ..targets.compressed.folder import our_files, weights_in
from ..targets.gguf.container import Scalar, read_header
from ..targets.gguf.splits import parts_of, read_whole
from ..targets.roll.container import Container
from .summaries import counted, headline, ir_line, plan_lines, program_line, share_lines
from .terminal import table
from .trees import container_nodes, plan_nodes, show_shape, total_lines, totals, tree_lines

Listing = tuple[dict[str, Any], list[str]]


def describe(text: str) -> Listing:
    path, start = Path(text), b""
    if path.is_file():
        with path.open("rb") as file:
            start = file.read(4)
    if is_container(path):
        return _container(Container(path))
    if start == b"GGUF" or path.suffix == ".gguf":
        return _gguf(path)
    if path.is_dir() and our_files(path):
        return _folder(path)
    if not (path / MANIFEST).exists() and (path.suffix != ".json" or path.name == INDEX):
        return (
            _statistics(Statistics(path)) if path.is_file() and is_statistics(path) else _checkpoint(Checkpoint(text))
        )
    keys = read_json(path) if path.is_file() else {}
    if "record_version" in keys:
        return _record(path, Record.read(path))
    if "trace_version" in keys:
        return _trace(path, GateTrace.read(path))
    match read_stage(path):
        case Plan() as plan:
            return _plan(path, plan)
        case Ir() as ir:
            return _ir(path, ir)
        case Program() as program:
            return _program(path, program)


def _trace(path: Path, trace: GateTrace) -> Listing:
    lines = [f"{path}: {counted(len(trace.circuits), 'circuit')}; the checksum matches"]
    for index, one in enumerate(trace.circuits):
        readout = f"{one.shots:,} shots" if one.shots else "exact"
        lines.append(f"circuit {index}: {one.n_qubits} qubits, {readout}, {one.blocks:,} blocks in {len(one.ops)} ops")
        for gate in one.gates:
            angle = "" if gate.angle is None else f" by {gate.angle:g}"
            lines.append(f"  {gate.gate} {' '.join(map(str, gate.qubits))}{angle}")
    return {"kind": "trace", **trace.as_json()}, lines


def _container(container: Container) -> Listing:
    nodes = container_nodes(container)
    decisions = totals(nodes)
    weights = sum(one["weights"] for name, one in decisions.items() if name != "MERGED")
    tensors = {name: described.as_json() for name, described in container.tensors.items()}
    return (
        {
            "kind": "roll",
            "bytes": container.bytes,
            **container.manifest.as_json(),
            "tensors": tensors,
            "decisions": decisions,
        },
        [*tree_lines(nodes), "", headline(container.path, container.bytes, weights), *total_lines(nodes)],
    )


def _checkpoint(checkpoint: Checkpoint) -> Listing:
    tensors = checkpoint.tensors.values()
    listed = [
        {"name": one.name, "dtype": one.dtype, "shape": one.shape, "bytes": one.bytes, "file": one.path.name}
        for one in tensors
    ]
    rows = [(one.name, one.dtype, show_shape(one.shape), show_size(one.bytes)) for one in tensors]
    weights, size = sum(math.prod(one.shape) for one in tensors), sum(one.bytes for one in tensors)
    model_type = checkpoint.side_file("config.json").get("model_type")
    summary = f"{checkpoint.source.name} ({model_type or 'no model type'}): {len(rows)} tensors, {weights:,} values"
    return (
        {"kind": "checkpoint", "source": checkpoint.source.as_json(), "model_type": model_type, "tensors": listed},
        [*table([("tensor", "dtype", "shape", "size"), *rows], "<<>>"), "", f"{summary}, {show_size(size)}"],
    )


def _statistics(found: Statistics) -> Listing:
    manifest = found.manifest
    rows = [(name, f"{entry.samples:.0f}") for name, entry in manifest.matrices.items()]
    summary = f"{found.path}: statistics of {manifest.model}, from {manifest.tokens:,} tokens ({manifest.text})"
    return {"kind": "statistics", **manifest.as_json()}, [
        *table([("matrix", "effective tokens"), *rows], "<>"),
        "",
        summary,
    ]


def _plan(path: Path, plan: Plan) -> Listing:
    document = {"kind": "plan", "edited": any(entry.edited for entry in plan.tensors.values()), **plan.as_json()}
    if plan.target not in ("gguf", COMPRESSED):
        nodes = plan_nodes(plan)
        return document | {"decisions": totals(nodes)}, [*tree_lines(nodes), "", *plan_lines(path, plan)]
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
    return document, [
        *table(rows, "<><<>><<"),
        "",
        *plan_lines(path, plan),
    ]


def _ir(path: Path, ir: Ir) -> Listing:
    rows = []
    for seq, op in enumerate(ir.ops):
        params = op.params.model_dump(exclude_none=True, exclude={"chunks", "data", "order"})
        rows.append((seq, op.op, op.outputs[0], " ".join([*op.inputs, *(f"{k}={v}" for k, v in params.items())])))
    return {"kind": "ir", **ir.as_json()}, [
        *table([("seq", "op", "output", "from"), *rows], "><<<"),
        "",
        ir_line(path, ir),
    ]


def _program(path: Path, program: Program) -> Listing:
    manifest = program.manifest
    rows = [(one.tensor, one.format, show_shape(one.shape), one.offset, one.bytes) for one in manifest.outputs]
    lines = table([("tensor", "format", "shape", "offset", "bytes"), *rows], "<<>>>")
    return {"kind": "program", **manifest.as_json()}, [*lines, "", program_line(path, manifest)]


def _record(path: Path, record: Record) -> Listing:
    rows = [
        (
            op.seq,
            op.op,
            " ".join(op.outputs),
            op.backend,
            op.state,
            "" if op.ms is None else f"{op.ms:.1f}",
            op.reason or "",
        )
        for op in record.ops
    ]
    executed = sum(op.state == "EXECUTED" for op in record.ops)
    lines = [
        *table([("seq", "op", "output", "back end", "state", "ms", ""), *rows], "><<<<><"),
        "",
        f"{path}: {executed} of {len(rows)} ops executed in {record.seconds:.1f} s on {record.threads} threads",
        *(f"  {one.path}: {one.bytes:,} bytes, SHA-256 {one.sha256}" for one in record.artifacts),
        *([f"  failed: {record.error}"] if record.error else []),
    ]
    return {"kind": "record", **record.as_json()}, lines


def _folder(path: Path) -> Listing:
    files = our_files(path)
    weights = [weight for file in files for weight in weights_in(file).values()]
    tensors = [(one.name, one.format, one.shape, one.whole.bytes, one.codes.path.name) for one in weights]
    shares = format_shares((format, math.prod(shape), size) for _, format, shape, size, _ in tensors)
    rows = [(name, format, show_shape(shape), show_size(size)) for name, format, shape, size, _ in tensors]
    size = sum(file.stat().st_size for file in files)
    lines = [
        *table([("tensor", "format", "shape", "size"), *rows], "<<>>"),
        "",
        headline(path, size, sum(share.weights for share in shares.values())),
        *share_lines(shares),
    ]
    listed = [dict(zip(("name", "format", "shape", "bytes", "file"), one, strict=True)) for one in tensors]
    return {"kind": COMPRESSED, "bytes": size, "tensors": listed}, lines


def _gguf(path: Path) -> Listing:
    from gguf import GGMLQuantizationType

    header, parts = read_whole(path), {part: read_header(part) for part in parts_of(path)}
    names = {int(kind): kind.name for kind in GGMLQuantizationType}
    spans, tensors = {name: span for own in parts.values() for name, span in own.spans().items()}, []
    for one in header.tensors:
        format = names.get(one.ggml_type, f"type {one.ggml_type}")
        size = FORMATS[format].bytes_of(one.shape) if format in FORMATS else max(spans[one.name].stop - one.offset, 0)
        if one.offset + max(size, bool(math.prod(one.shape))) > parts[one.path].file_bytes:
            raise DamagedError(f"{one.path}: it is cut short at {one.name}; download or build it again")
        tensors.append((one.name, format, one.shape, one.offset, size))
    metadata = {
        key: value if isinstance(value, Scalar) else f"[{len(value)} items]" for key, value in header.metadata.items()
    }
    shares = format_shares((format, math.prod(shape), size) for _, format, shape, _, size in tensors)
    rows = [(name, format, show_shape(shape), show_size(size)) for name, format, shape, _, size in tensors]
    lines = [
        *table(
            [(key, f"{value:.7g}" if isinstance(value, float) else str(value)[:72]) for key, value in metadata.items()],
            "<<",
        ),
        "",
        *table([("tensor", "format", "shape", "size"), *rows], "<<>>"),
        "",
        headline(path, header.file_bytes, sum(share.weights for share in shares.values())),
        *share_lines(shares),
    ]
    listed = [dict(zip(("name", "format", "shape", "offset", "bytes"), one, strict=True)) for one in tensors]
    return {"kind": "gguf", "bytes": header.file_bytes, "metadata": metadata, "tensors": listed}, lines
