"""The record of a run: what happened to each op, and the checksums of what was written."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Literal, Self

from pydantic import JsonValue, NonNegativeFloat

from .. import __version__
from ..backends.circuits.trace import GateTrace
from ..ir.ops import Emit, Ir
from ..ir.ops.data import Load
from ..planning.document import Curve, Plan
from ..runtime.documents import Document, StatedSize
from ..runtime.files import HIDDEN, beside
from ..sources.location import Source
from ..targets.artifact import Overhead
from ..targets.shards import holds_weights


class OpRecord(Document):
    seq: int
    op: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    backend: str
    state: Literal["EXECUTED", "NOT EXECUTED", "FAILED"]
    ms: float | None = None
    detail: dict[str, JsonValue] | None = None
    reason: str | None = None


class RecordedFile(Document):
    path: str
    """Relative to the record's folder."""
    bytes: StatedSize
    sha256: str


class FormatShare(Document):
    tensors: int
    weights: int
    bytes: int


class Worker(Document):
    name: str
    pieces: int
    devices: tuple[str, ...]


class Planned(Document):
    """What the planner expected to lose. Its losses come from samples, before the artifact was made."""

    budget: str | None = None
    overhead: Overhead | None = None
    measured_kl: float | None = None
    padding: str | None = None
    estimates_kl: bool
    """Otherwise a loss is a weighted relative error."""
    curve: Curve
    losses: dict[str, NonNegativeFloat]
    """By the names that are stored. Tensors that lose nothing are left out."""

    @classmethod
    def of(cls, plan: Plan, ir: Ir) -> Self | None:
        """None for a plan that was written or edited by hand."""
        if not (plan.signature and plan.curve) or plan.edited:
            return None
        unplaced = {name: entry.loss for name, entry in plan.tensors.items() if entry.loss}
        sources: dict[str, list[str]] = {}
        losses: dict[str, float] = {}
        for op in ir.ops:
            if isinstance(op, Load) and op.params.tensor is not None:
                names = [op.params.tensor]
            else:
                names = [name for value in op.inputs for name in sources[value]]
            sources[op.outputs[0]] = names
            loss = sum(unplaced.pop(name, 0) for name in names) if isinstance(op, Emit) else 0
            if isinstance(op, Emit) and loss:
                losses[op.tensor] = losses.get(op.tensor, 0) + loss
        known = {"budget": plan.budget, "overhead": plan.overhead, "measured_kl": plan.measured_kl}
        return cls(
            **known, padding=plan.padding, estimates_kl=plan.estimated_kl is not None, curve=plan.curve, losses=losses
        )


class Record(Document):
    record_version: Literal[1] = 1
    tensorroll: str
    target: str
    source: Source | None = None
    backend: str
    threads: int
    seconds: float
    error: str | None = None
    artifacts: tuple[RecordedFile, ...] = ()
    formats: dict[str, FormatShare] = {}
    trace: GateTrace | None = None
    """Of a program for a simulator, whether it ran or not."""
    simulated_blocks: int | None = None
    """Fewer than the trace has where some are all zeros, which are no state."""
    resumed_pieces: int | None = None
    """Made by an earlier run, and checked by this one. The ops' times include theirs; `seconds` does not."""
    workers: tuple[Worker, ...] | None = None
    planned: Planned | None = None
    """Of a run that began from a plan as the planner wrote it."""
    ops: tuple[OpRecord, ...]

    @property
    def weight_bytes(self) -> int:
        """What a budget covers."""
        weights = [file for file in self.artifacts if holds_weights(file.path.split("/", 1)[-1])]
        return sum(file.bytes for file in (weights if self.artifacts[1:] else self.artifacts))

    @classmethod
    def unplanned(cls, target: str, source: Source, backend: str, error: str) -> Self:
        """The record of a run whose back end failed before there was a plan, so that it has no ops."""
        return cls(
            tensorroll=__version__,
            target=target,
            source=without_paths(source),
            backend=backend,
            threads=0,
            seconds=0,
            error=without_folders(error),
            ops=(),
        )


def format_shares(tensors: Iterable[tuple[str, int, int]]) -> dict[str, FormatShare]:
    """Totals of (format, weights, bytes), the most bytes first."""
    totals: dict[str, tuple[int, int, int]] = {}
    for format, weights, size in tensors:
        before = totals.get(format, (0, 0, 0))
        totals[format] = (before[0] + 1, before[1] + weights, before[2] + size)
    ordered = sorted(totals.items(), key=lambda item: -item[1][2])
    return {
        format: FormatShare(tensors=count, weights=weights, bytes=size) for format, (count, weights, size) in ordered
    }


def _near(artifact: Path, suffix: str) -> Path:
    """Beside it; or within it, if it is a folder that nothing can be written beside."""
    within = artifact / f"{HIDDEN}{suffix}"
    if artifact.is_dir() and (within.exists() or not os.access(artifact.parent, os.W_OK)):
        return beside(artifact, suffix) if beside(artifact, suffix).exists() else within
    return beside(artifact, suffix)


def record_path(artifact: Path) -> Path:
    return _near(artifact, ".run.json")


def failure_path(artifact: Path) -> Path:
    return _near(artifact, ".failed.json")


def is_record(path: Path) -> bool:
    """By its first key, so that one that was cut short counts."""
    with path.open("rb") as file:
        return b'"record_version"' in file.read(32)


def without_paths(source: Source) -> Source:
    """The source without local paths, since a record lies beside what people upload."""
    adapter = without_paths(source.adapter) if source.adapter else None
    return source.model_copy(update={"model": source.hub_id or Path(source.model).name, "adapter": adapter})


def without_folders(message: str) -> str:
    """Each absolute path in it becomes its last name."""
    return re.sub(r"(?<![\w.:/~-])/(?:(?:(?![:;,] | /)[^/\n])+/)+", "", message)
