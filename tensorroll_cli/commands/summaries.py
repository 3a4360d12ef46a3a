"""Documents, as lines for people."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..execution.record import Planned, Record, record_path
from ..ir.ops import Ir
from ..ir.program import ProgramManifest
from ..planning.document import Plan
from ..runtime.sizes import show_size
from ..targets import TARGETS, target_named
from .results import Built, RunResult
from .views import share_lines, view_of


def headline(path: object, size: int, weights: int) -> str:
    return f"{path}: {show_size(size)} ({size:,} bytes), {8 * size / max(weights, 1):.2f} bits a weight"


def run_summary(paths: Sequence[Path], records: Sequence[Record], seconds: float) -> tuple[dict[str, Any], list[str]]:
    lines = [line for path, record in zip(paths, records, strict=True) for line in artifact_lines(path, record)]
    return artifacts_json(paths, records, seconds), [*lines, closing_line(records[0], seconds)]


def artifact_lines(path: Path, record: Record) -> list[str]:
    weights = sum(share.weights for share in record.formats.values())
    first, *others = record.artifacts
    if others:
        files = f"{len(record.artifacts)} files from {path.parent / first.path} on"
    else:
        files = f"SHA-256 {first.sha256[:16]}..."
    return [
        headline(path, record.weight_bytes, weights),
        *share_lines(record.formats, view_of(record.target).stored_unit),
        *_budget_lines(record.weight_bytes, record.planned),
        f"  {files}, recorded in {record_path(path)}",
    ]


def _budget_lines(size: int, plan: Plan | Planned | None) -> list[str]:
    """What --fit and --max-kl have found."""
    if plan is None:
        return []
    lines = []
    if overhead := plan.overhead:
        lines.append(
            f"  at {overhead.context:,} tokens: {show_size(size)} of weights + {show_size(overhead.cache)} of KV cache "
            f"+ {show_size(overhead.compute)} of compute buffers = {show_size(size + overhead.bytes)}"
        )
    if plan.measured_kl is not None:
        lines.append(f"  KL divergence {plan.measured_kl:.5f}, as `eval` measures it")
    return lines


def closing_line(record: Record, seconds: float) -> str:
    if not record.simulated_blocks:
        return f"Done in {seconds:.1f} s on {'cpu' if record.trace else record.backend}."
    device = next(op.detail["device"] for op in record.ops if op.backend == record.backend and op.detail and op.ms)
    return f"Done in {seconds:.1f} s: {counted(record.simulated_blocks, 'block')} on {device}, all else on cpu."


def artifacts_json(paths: Sequence[Path], records: Sequence[Record], seconds: float) -> dict[str, Any]:
    def built(path: Path, record: Record) -> Built:
        weights = sum(share.weights for share in record.formats.values())
        files = tuple(file.model_copy(update={"path": str(path.parent / file.path)}) for file in record.artifacts)
        return Built(
            path=files[0].path if target_named(record.target).suffix else str(path),
            bytes=record.weight_bytes,
            sha256=None if files[1:] else files[0].sha256,
            files=files if files[1:] else None,
            record=str(record_path(path)),
            backend=record.backend,
            weights=weights,
            bits_per_weight=8 * record.weight_bytes / max(weights, 1),
            overhead=record.planned and record.planned.overhead,
            measured_kl=record.planned and record.planned.measured_kl,
            formats=record.formats,
        )

    return RunResult(artifacts=tuple(map(built, paths, records)), seconds=round(seconds, 3)).as_json()


def plan_lines(path: Path, plan: Plan) -> list[str]:
    if plan.bytes is None or plan.weights is None:
        return [f"{path}: a plan for {len(plan.tensors)} tensors; the others are preserved"]
    if plan.edited:
        return [f"{path}: edited since it was planned at {plan.bytes:,} bytes; `lower` gives its new size"]
    title = f"{path}, for {_artifact(plan.target)} at {plan.budget}"
    lines = [headline(title, plan.bytes, plan.weights), *view_of(plan.target).plan_totals(plan)]
    if plan.dropped:
        lines.append(f"  dropped: {len(plan.dropped)} tensors")
    if plan.padding:
        lines.append(f"  {plan.padding}")
    lines += _budget_lines(plan.bytes, plan)
    if plan.estimated_kl and plan.measured_kl is None:
        lines.append(f"  KL divergence about {plan.estimated_kl}: a rough estimate; `eval` measures it")
    return lines


def _artifact(target: str | None) -> str:
    return f"a {TARGETS[target].noun}" if target in TARGETS else f"the target {target}"


def op_counts(ir: Ir) -> dict[str, int]:
    return dict(Counter(op.op for op in ir.ops))


def ir_line(path: Path, ir: Ir) -> str:
    return f"{path}: {len(ir.ops)} ops: " + ", ".join(f"{count} {name}" for name, count in op_counts(ir).items())


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def program_line(path: Path, manifest: ProgramManifest) -> str:
    pieces = sum(-(-output.rows // output.piece_rows) for output in manifest.outputs)
    return (
        f"{path}: {len(manifest.ir.ops)} ops for {manifest.backend}; {counted(len(manifest.outputs), 'output')} in "
        f"{counted(pieces, 'piece')}, for {_artifact(manifest.target)} of {manifest.bytes:,} bytes"
        + (f", with {len(manifest.sources)} source files" if manifest.sources else "")
    )
