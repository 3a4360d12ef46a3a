"""The plan: what each tensor becomes, and why."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

import xxhash
from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveInt,
    model_validator,
)

from ..formats import FormatName
from ..formats.forms import Angles, Depth, HaarSize, Qubits, Seed, Shots, check_angles
from ..runtime import limits
from ..runtime.documents import Document, OutputDocument, StatedShape, StatedSize, parse, read_document, within
from ..runtime.errors import InputError, nearest
from ..sources.location import Source
from ..sources.scan import Scan
from ..statistics.references import StatisticsFiles, StatisticsRef
from ..targets.artifact import Overhead
from ..targets.target import TargetOptions

Decision = Literal[
    "PRESERVE", "QUANTIZE", "FACTORIZE", "PRUNED", "MERGED", "ROUTED", "RECONSTRUCTED", "QUANTUM-ENCODED", "SPLIT"
]


def _decision_named(name: object) -> object:
    if not isinstance(name, str):
        return name
    name = name.strip().upper()
    if name not in get_args(Decision):
        raise ValueError(f"unknown decision {name!r}; {nearest(name, get_args(Decision))}")
    return name


TargetName = Annotated[str, AfterValidator(lambda name: name.strip().lower().replace("_", "-"))]
Curve = tuple[tuple[StatedSize, NonNegativeFloat], ...]
"""The bytes of a file and its loss, smallest first."""


class Candidate(Document):
    format: FormatName
    bytes: int
    loss: float


class CostParams(Document):
    bits: int | None = None
    # These belong to decisions that GGUF cannot hold.
    rank: PositiveInt | None = None
    keep: NonNegativeInt | None = None
    depth: Depth | None = None
    n_qubits: Qubits | None = None
    angles: Angles | None = None
    shots: Shots | None = None
    size: HaarSize | None = None
    seed: Seed | None = None

    @model_validator(mode="after")
    def _an_angle_a_qubit(self) -> Self:
        check_angles(self.angles, self.n_qubits)
        return self


class Group(Document):
    rows: PositiveInt
    format: FormatName


class TensorPlan(Document):
    decision: Annotated[Decision, BeforeValidator(_decision_named)]
    format: FormatName | None = None
    cost_params: CostParams | None = None
    guide: StatisticsRef | None = None
    # These are for the roll container.
    axis: NonNegativeInt | None = None
    halves: tuple["TensorPlan", "TensorPlan"] | None = None
    first: "TensorPlan | None" = None
    balance: Literal["columns", "rows"] | None = None
    rotation: Literal["circuit", "haar"] | None = None
    groups: tuple[Group, ...] | None = None
    # The rest explains and checks; editing it changes no bytes.
    why: str | None = None
    note: str | None = None
    runner_up: FormatName | None = None
    twin: str | None = None
    shape: StatedShape | None = None
    dtype: str | None = None
    bytes: StatedSize | None = None
    loss: float | None = None
    candidates: tuple[Candidate, ...] = Field((), exclude_if=lambda candidates: not candidates)
    scan: Scan | None = None
    signature: str | None = None
    """Of a tree as it was planned."""

    @classmethod
    def merged_into(cls, twin: str | None, **facts: Any) -> Self:
        return cls(decision="MERGED", twin=twin, bytes=0, why=f"identical to {twin}, and stored once", **facts)

    def signed(self) -> Self:
        deciding = self.model_dump_json(exclude={"why", "scan", "signature"}, exclude_none=True)
        return self.model_copy(update={"signature": xxhash.xxh32_hexdigest(deciding.encode())})

    @property
    def edited(self) -> bool:
        """Whether the decision is no longer the one that `bytes` and `loss` describe."""
        if self.signature:
            return self.signature != self.signed().signature
        planned = [
            candidate.format
            for candidate in self.candidates
            if (candidate.bytes, candidate.loss) == (self.bytes, self.loss)
        ]
        return bool(planned) and {"QUANTIZE": self.format, "PRESERVE": self.dtype}.get(self.decision) not in planned


class Plan(OutputDocument):
    plan_version: Literal[1] = 1
    target: TargetName | None = None
    source: Source | None = None
    target_options: TargetOptions = TargetOptions()
    guide_files: StatisticsFiles = StatisticsFiles()
    budget: str | None = None
    budget_bytes: int | None = None
    bytes: StatedSize | None = None
    """Of the finished file; at most that, but for a GGUF file in one part."""
    overhead: Overhead | None = None
    """Under --fit: what the runtime takes beside the file."""
    weights: StatedSize | None = None
    padding: str | None = None
    """What `target_options.padded` does, in words."""
    estimated_kl: float | None = None
    """The sum of the losses, where statistics make them estimates of KL divergence."""
    measured_kl: float | None = None
    """Under --max-kl: what `eval` found for this plan's file."""
    curve: Curve | None = None
    """What other budgets would have given, from the same measurement."""
    signature: str | None = None
    """Of the choices and the losses as they were planned."""
    tensors: Annotated[dict[str, TensorPlan], within(limits.TENSORS)]
    dropped: dict[str, str] = {}

    def signed(self) -> Self:
        calibrated = [bool(file) for file in (self.guide_files.statistics, self.guide_files.imatrix)]
        digest = xxhash.xxh64(ascii([self.target, self.bytes, self.curve, calibrated]).encode())
        digest.update(ascii(self.target_options.padded).encode() if self.target_options.padded else b"")
        for name, entry in sorted(self.tensors.items()):
            deciding = entry.model_dump_json(exclude={"why", "note", "scan", "candidates"}, exclude_none=True)
            digest.update(f"{name!a}{deciding}".encode())
        return self.model_copy(update={"signature": digest.hexdigest()})

    @property
    def edited(self) -> bool:
        """Whether its size, its losses or its curve may no longer describe it."""
        if self.signature:
            return self.signature != self.signed().signature
        return any(entry.edited for entry in self.tensors.values())

    @classmethod
    def read(cls, path: str | Path) -> Self:
        """Accepts the short form too: tensor names and their decisions, with nothing around them."""
        data = read_document(Path(path))
        if "plan_version" in data or (isinstance(data.get("tensors"), dict) and "decision" not in data["tensors"]):
            return parse(cls, data, path)
        if not all(isinstance(entry, dict) for entry in data.values()):
            raise InputError(f"{path}: not a plan; give what `plan` wrote, or an object of tensor names and decisions")
        return parse(cls, {"tensors": data}, path)
