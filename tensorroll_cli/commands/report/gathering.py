"""From each thing that `inspect` takes to the facts of a report."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ...backends.circuits.trace import GateTrace
from ...execution.checksums import checksums
from ...execution.record import Planned, Record, record_path
from ...ir.ops import Ir
from ...ir.program import HEADER, MANIFEST, Program
from ...planning.document import Plan
from ...runtime.errors import InputError
from ...runtime.jobs import Resources
from ...sources.checkpoint import Checkpoint
from ...sources.location import Source
from ...statistics.file import StatisticsFile
from ...targets import open_artifact
from ...targets.artifact import Artifact
from ..subjects import Subject, open_subject, why_no_source
from ..summaries import counted
from ..views import view_of
from .facts import Facts, TensorFacts
from .items import ir_items, output_items, plan_items, whole_item

_NOT_FROM_A_PLAN = (
    "The record holds no losses. They are kept only by a run that begins from a plan as `plan` wrote it, as "
    "`quantize` does: not from an edited plan, an IR or a program."
)


def inputs_of(path: Path, subject: Subject) -> list[Path]:
    if isinstance(subject, Checkpoint):
        return subject.files()
    if isinstance(subject, Program):
        folder = path if path.is_dir() else path.parent
        return [folder / name for name in (MANIFEST, HEADER, *subject.manifest.sources)]
    if isinstance(subject, Artifact):
        return [*subject.files, record_path(subject.written_as), *subject.path.glob("*.json")]
    return [path, *(path.parent / file.path for file in (subject.artifacts if isinstance(subject, Record) else ()))]


def gather(path: Path, subject: Subject) -> Facts:
    title = path.resolve().name if path.name in ("", "..") else path.name
    match subject:
        case Artifact():
            return _with_record(_artifact(title, subject), subject)
        case Record():
            return _record(title, path, subject)
        case Plan():
            return _plan(title, subject)
        case Ir():
            items, notes = ir_items(subject)
            trees = subject.target is not None and view_of(subject.target).has_trees
            return Facts(title, "IR", _name(subject.source), None, items, trees, notes=notes)
        case Program(manifest=program):
            items = output_items(program.outputs)
            trees = view_of(program.target).has_trees
            return Facts(title, "program", _name(program.ir.source), program.bytes, items, trees, program=program)
        case Checkpoint():
            tensors = subject.tensors.values()
            items = [whole_item(tensor.name, tensor.dtype, tensor.shape, tensor.bytes) for tensor in tensors]
            notes = list(filter(None, [why_no_source(subject)]))
            return Facts(
                subject.source.name, "checkpoint", None, sum(tensor.bytes for tensor in tensors), items, notes=notes
            )
        case StatisticsFile(manifest=manifest):
            held = f"It measures the inputs of {len(manifest.matrices):,} matrices on {manifest.tokens:,} tokens"
            return Facts(title, "statistics", manifest.model, no_tensors=f"{held}, and chooses no formats.")
        case GateTrace():
            held = f"It holds the gates of {counted(len(subject.circuits), 'circuit')}"
            return Facts(title, "gate trace", no_tensors=f"{held}, and no tensors: give its program's folder.")


def _name(source: Source | None) -> str | None:
    return source.name if source else None


def _artifact(title: str, artifact: Artifact) -> Facts:
    view = view_of(artifact.target.name)
    items = [TensorFacts(node, format) for node, format in view.artifact_tensors(artifact)]
    return Facts(title, artifact.target.noun, artifact.source_name, artifact.bytes, items, view.has_trees)


def _describes(record: Record, files: Sequence[Path]) -> bool:
    spans = [(file, range(file.stat().st_size)) for file in files]
    if not {len(span) for _, span in spans} <= {file.bytes for file in record.artifacts}:
        return False
    return {digest.hex() for digest in checksums(spans, Resources())} <= {file.sha256 for file in record.artifacts}


def _recorded(facts: Facts, record: Record) -> Facts:
    source = record.source.name if record.source else facts.source
    return replace(facts, source=source, record=record, planned=record.planned, no_losses=_NOT_FROM_A_PLAN)


def _with_record(facts: Facts, artifact: Artifact) -> Facts:
    fault = "is not beside it"
    beside = record_path(artifact.written_as)
    if beside.exists():
        fault = "is of another file"
        try:
            record = Record.read(beside)
        except InputError:
            fault = "is damaged"
        else:
            if _describes(record, artifact.files):
                return _recorded(facts, record)
    why = f"Only the record can tell, and {beside.name} {fault}."
    return replace(facts, no_losses=why, no_run=why)


def _record(title: str, path: Path, record: Record) -> Facts:
    trees = view_of(record.target).has_trees
    lacking = "The run wrote no artifact." if record.error else "Only the artifact can tell, and it is not beside this."
    facts = Facts(title, "record", None, record.weight_bytes or None, (), trees, no_tensors=lacking)
    if record.artifacts:
        first = path.parent / record.artifacts[0].path
        artifact = first.parent if "/" in record.artifacts[0].path else first
        try:
            if first.is_file() and _describes(record, open_artifact(artifact).files):
                facts = replace(facts, tensors=_tensors_in(artifact).tensors)
            elif first.is_file():
                facts = replace(facts, no_tensors=f"Only the artifact can tell, and {artifact.name} has changed.")
        except InputError:
            facts = replace(facts, no_tensors=f"Only the artifact can tell, and {artifact.name} is damaged.")
    return _recorded(facts, record)


def _tensors_in(path: Path) -> Facts:
    """Of an artifact or, where `restore` wrote the file, of a checkpoint."""
    subject = open_subject(str(path))
    return _artifact(path.name, subject) if isinstance(subject, Artifact) else gather(path, subject)


def _plan(title: str, plan: Plan) -> Facts:
    facts = Facts(title, "plan", _name(plan.source), tensors=plan_items(plan), trees=view_of(plan.target).has_trees)
    if plan.bytes is None or plan.edited:
        how = "written by hand" if plan.bytes is None else "edited since it was planned"
        note = f"It was {how}; `lower` gives its size. Tensors that it leaves out are preserved."
        return replace(facts, notes=[note], no_losses=f"The plan was {how}, so its losses have not been measured.")
    losses = {name: entry.loss for name, entry in plan.tensors.items() if entry.loss and entry.loss > 0}
    kl = plan.estimated_kl is not None
    planned = Planned(budget=plan.budget, estimates_kl=kl, curve=plan.curve or (), losses=losses)
    return replace(facts, bytes=plan.bytes, planned=planned)
